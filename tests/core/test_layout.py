import pickle

import numpy as np
import pytest

from xbuf import Layout, ShapeError

LAYOUTS = [
    Layout((2, 3, 4), itemsize=4),
    Layout((2, 3), (4, 8), itemsize=4),
    Layout((3, 2), (-16, 4), offset=40, itemsize=4),
    Layout((3, 2), (0, 4), offset=8, itemsize=4),
    Layout((1, 5, 1), (100, 4, -7), itemsize=4),
    Layout((4,), (12,), itemsize=4),
    Layout((), offset=12, itemsize=4),
    Layout((3, 0), itemsize=4),
]


def offsets(layout):
    """NumPy's view, with this layout, of memory in which each element holds its own offset."""
    memory = np.arange(0, 400, 4, "int32")
    return np.ndarray(tuple(layout.shape), "int32", memory, layout.offset, layout.strides)


@pytest.mark.parametrize("layout", LAYOUTS, ids=repr)
def test_arithmetic_agrees_with_numpy(layout):
    array = offsets(layout)
    assert [layout.unravel(n) for n in range(layout.size)] == list(np.ndindex(array.shape))
    assert [layout.offset_of(index) for index in np.ndindex(array.shape)] == array.ravel().tolist()
    assert layout.span == (np.ptp(array) + 4 if array.size else 0)
    assert layout.is_contiguous == array.flags.c_contiguous
    assert pickle.loads(pickle.dumps(layout)) == layout
    assert hash(layout.T.T) == hash(layout)


def test_a_view_of_a_view():
    layout = Layout({"a": 4, "b": 6}, itemsize=4).slice(a=(3, 0, -2)).split("b", c=2, d=3).choose(c=1).T
    np.testing.assert_array_equal(offsets(layout), 4 * np.arange(24).reshape(4, 2, 3)[3:0:-2, 1].T)
    assert layout.offset_of({"a": 1, "d": 2}) == layout.offset_of((2, 1)) == 44


def test_bounds():
    layout = Layout({"a": 2, "b": 3})
    assert [layout.in_bounds(index) for index in [(1, 2), (2, 0), (0, -1)]] == [True, False, False]
    with pytest.raises(IndexError, match=r"\(0, 3\) is out of range for Shape\(a=2, b=3\)"):
        layout.offset_of((0, 3))
    with pytest.raises(IndexError, match="Element 6 is out of range"):
        layout.unravel(6)
    with pytest.raises(ShapeError, match="has 2 parts, not 1"):
        layout.in_bounds({"b": 0})
    with pytest.raises(ShapeError, match="needs 2 strides"):
        Layout((2, 3), (1,))
    with pytest.raises(ShapeError, match="without a copy"):
        layout.T.reshape(6)
