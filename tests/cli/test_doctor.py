import re
import tempfile

import jax
import pytest

from xbuf._cli import doctor
from xbuf._host import copying


@pytest.fixture(autouse=True)
def _small_sample(monkeypatch, tmp_path):
    monkeypatch.setattr(doctor, "_SAMPLE_BYTES", 1 << 20)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def test_it_reports_what_is_here_and_why_the_rest_is_not(cli, tmp_path):
    result = cli("doctor")
    lines = result.lines
    assert (result.code, result.err) == (0, "")
    assert f"jax {jax.__version__}" in lines
    assert lines[lines.index("cpu") + 1] == "devices 8 x cpu"
    for name in ("cuda", "rocm", "tpu"):
        assert re.match(
            rf"missing .* pip install 'jax\[{name}.* JAX_PLATFORMS is 'cpu'", lines[lines.index(name) + 1]
        )
    rates = dict(re.findall(r"^(.+) (\S+) GB/s$", "\n".join(lines), re.MULTILINE))
    assert all(float(rates[name]) > 0 for name in ("cached", "to device", "to host"))
    assert not list(tmp_path.iterdir())


def test_it_says_whether_the_kernel_is_in_use(cli, monkeypatch):
    assert ("kernel the vector kernel is in use" in cli("doctor").lines) == (copying.kernel is not None)
    monkeypatch.setattr(copying, "kernel", None)
    assert "the vector kernel is not in use" in cli("doctor").out
