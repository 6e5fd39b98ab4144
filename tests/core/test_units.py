import pytest

from xbuf import XbufError
from xbuf._core.units import format_bytes, parse_bytes


@pytest.mark.parametrize(
    ("size", "count"), [(7, 7), (1e9, 10**9), ("512MB", 512_000_000), ("2 GiB", 2 << 30), ("1.1k", 1100)]
)
def test_sizes(size, count):
    assert parse_bytes(size, "budget") == count


@pytest.mark.parametrize("size", [0, -1, "", "lots", "1,5GB", True, None])
def test_what_is_no_size(size):
    with pytest.raises(XbufError, match=r"budget=.* is not a size"):
        parse_bytes(size, "budget")


def test_three_digits():
    assert list(map(format_bytes, [0, 999, 999_600, 1.234e12])) == ["0 B", "999 B", "1 MB", "1.23 TB"]
