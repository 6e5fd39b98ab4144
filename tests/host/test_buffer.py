"""Making, reading and writing host buffers."""

import array
import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from xbuf import HostBuffer, Layout, Shape, ShapeError, Storage, XbufError

LARGE = (700, 900)
"""Enough for several blocks of the threaded kernels, with ragged edges."""


def counting(shape, dtype="int32"):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)


@pytest.mark.parametrize(
    "source", [bytearray(3), array.array("i", [0, 0]), memoryview(bytearray(2)), np.zeros(2)]
)
def test_wrapping_shares_memory(source):
    buffer = HostBuffer(source, "x")
    buffer[1] = 5
    assert (source[1], buffer.owns_memory, buffer.storage) == (5, False, None)


def test_lists_scalars_and_strings():
    assert HostBuffer([[1, 2]], "a b").shape == Shape(a=1, b=2)
    assert (HostBuffer(2.5).shape, HostBuffer(2.5).item()) == ((), 2.5)
    assert HostBuffer([["to", "be"]]).T.copy().nth(1) == "be"
    assert HostBuffer.full((2,), "word", "U").array.tolist() == ["word"] * 2


def test_integers_in_a_list_are_not_rounded():
    assert HostBuffer([1, 2**64 - 1]).array.tolist() == [1, 2**64 - 1]
    assert HostBuffer([-1, 2**63 + 1]).array.tolist() == [-1, 2**63 + 1]
    assert HostBuffer.zeros(2, "uint64").assign([1, 2**63 + 1]).array.tolist() == [1, 2**63 + 1]


@pytest.mark.parametrize(
    "buffer",
    [HostBuffer(b"ab"), HostBuffer.from_bytes(b"ab", 2, "int8"), HostBuffer([1]).broadcast_to((2,))],
    ids=["bytes", "from_bytes", "broadcast"],
)
def test_read_only_stays_read_only(buffer):
    for view in (buffer, buffer[::-1], buffer.unsqueeze("x").T, HostBuffer(buffer)):
        with pytest.raises(XbufError, match=r"read-only. Write to a .copy\(\)"):
            view.fill(0)
    assert not buffer.is_contiguous or (buffer.bytes().readonly and not buffer.items().flags.writeable)
    assert buffer.copy().fill(3).array.tolist() == [3, 3]


def test_from_bytes():
    data = bytearray(counting(6, "int16").tobytes())
    view = HostBuffer.from_bytes(data, {"a": 2, "b": 2}, "int16", strides=(-6, 2), offset=8)
    assert view.array.tolist() == [[4, 5], [1, 2]]
    assert view.layout == Layout({"a": 2, "b": 2}, (-6, 2), 8, 2)
    view[0, 0] = 9
    assert data[8] == 9
    assert HostBuffer.from_bytes(data, 3, "int16", strides=(0,), offset=2).array.tolist() == [1, 1, 1]
    assert HostBuffer.from_bytes(b"", (0, 3)).shape == (0, 3)
    assert HostBuffer.from_bytes(b"\0\x80\x3f", (), "bfloat16", offset=1).item() == 1


@pytest.mark.parametrize("shape", [(), (0, 3), (5, 3), (1 << 20,)])
@pytest.mark.parametrize("dtype", ["bool", "int4", "bfloat16", "complex128"])
def test_allocations_are_aligned_and_owned(shape, dtype):
    zeros, ones = HostBuffer.zeros(shape, dtype), HostBuffer.full(shape, 1, dtype)
    for buffer in (zeros, ones, HostBuffer.empty(shape, dtype), ones.T.copy().T.copy()):
        assert (buffer.shape, buffer.dtype, buffer.owns_memory, buffer.is_contiguous) == (
            shape,
            dtype,
            True,
            True,
        )
        assert (buffer.layout.offset, buffer.size and buffer.array.ctypes.data % 64) == (0, 0)
        assert not buffer[...].owns_memory
    assert zeros.bytes() == np.zeros(shape, dtype).tobytes()
    assert ones.bytes() == np.ones(shape, dtype).tobytes()


@pytest.mark.parametrize("strides", [(4, 8), (32, 8), (-12, 4), (-4, -8)])
def test_custom_strides(strides):
    buffer = HostBuffer.zeros((2, 3), "int32", strides).assign(counting((2, 3)))
    assert (buffer.strides, buffer.storage.capacity) == (strides, buffer.layout.span)
    assert_array_equal(buffer.array, counting((2, 3)))
    words = buffer.storage.view(buffer.storage.capacity // 4, "int32").array
    assert [words[buffer.layout.offset_of(index) // 4] for index in buffer.indices()] == list(range(6))


@pytest.mark.parametrize("k", [-5, -1, 0, 2, 4])
def test_eye(k):
    assert_array_equal(HostBuffer.eye((2, 3, 4), "int8", k).array, [np.eye(3, 4, k)] * 2)
    assert_array_equal(HostBuffer.eye(np.int64(3), k=k).array, np.eye(3, k=k, dtype="float32"), strict=True)


@pytest.mark.parametrize(
    ("bounds", "dtype"),
    [
        ((8,), "int32"),
        ((-3, 12, 2), "int32"),
        ((5, 0, -2), "uint8"),
        ((5, 0), "uint8"),
        ((-128, 128), "int8"),
        ((-8, 8), "int4"),
        ((200_000,), "float32"),
        ((2**64 - 3, 2**64), "uint64"),
        ((2**63 - 2, 2**63 + 2), "uint64"),
        ((-(2**63), 2**63, 2**62 + 1), "int64"),
        ((0, 2**72, 2**70), "float64"),
    ],
)
def test_arange_is_exact(bounds, dtype):
    buffer = HostBuffer.arange(*bounds, dtype=dtype, tag="i")
    assert (buffer.array.tolist(), buffer.dtype, buffer.tags) == (list(range(*bounds)), dtype, ("i",))


@pytest.mark.parametrize("bounds", [(0, 1, 0.25), (2.5,), (1, -1.1, -0.5), (0.5, 3)])
def test_arange_of_fractions(bounds):
    assert_array_equal(HostBuffer.arange(*bounds, dtype="float64").array, np.arange(*bounds))


@pytest.mark.parametrize("shape", [(), (0, 2), (3, 4, 5), LARGE])
def test_generate(shape):
    def fn(*indices):
        return sum(index * 1000**axis for axis, index in enumerate(indices))

    assert_array_equal(HostBuffer.generate(shape, fn, "int32").array, np.fromfunction(fn, shape))


def test_readers():
    buffer = HostBuffer(counting((2, 3)), "a b")
    assert (buffer.strides, buffer.nbytes, buffer.size, buffer.ndim, buffer.dim("b")) == (
        (12, 4),
        24,
        6,
        2,
        3,
    )
    assert [buffer.T.nth(n) for n in range(6)] == [buffer.T[at].item() for at in buffer.T.indices()]
    assert [row.array.tolist() for row in buffer.T] == [[0, 3], [1, 4], [2, 5]]
    assert buffer[:1].T.is_contiguous
    buffer.items("int32")[1] = 10
    buffer.bytes()[8] = 20
    assert buffer.array[0].tolist() == [0, 10, 20]


@pytest.mark.parametrize("shape", [(5, 7), LARGE])
@pytest.mark.parametrize("dtype", ["uint8", "bfloat16", "float64", "complex128", "S3"])
def test_copy_assign_and_fill_follow_strides(shape, dtype):
    values = (counting(shape) % 251).astype(dtype)
    for view in (lambda x: x.T, lambda x: x[::-1, ::2], lambda x: x[1:, ::-1].T):
        assert_array_equal(view(HostBuffer(values)).copy().array, view(values), strict=True)
        ours, theirs = HostBuffer.zeros(shape, dtype), np.zeros(shape, dtype)
        for value in (view(values).copy(), view(values)[0], view(values)[:, :1], values[1, 1]):
            view(ours)[...] = view(theirs)[...] = value
            assert ours.bytes() == theirs.tobytes()


@pytest.mark.parametrize("size", [6, 600])
def test_assign_is_safe_on_overlap(size):
    for target, source in [(np.s_[1:], np.s_[:-1]), (np.s_[:-1], np.s_[1:]), (np.s_[:], np.s_[::-1, ::-1])]:
        buffer, expected = HostBuffer(counting((size, size))), counting((size, size))
        buffer[target], expected[target] = buffer[source], expected[source].copy()
        assert_array_equal(buffer.array, expected)
    assert_array_equal(buffer.assign(buffer.T).array, expected.T)


def test_assign_goes_by_tag_and_converts():
    source = HostBuffer(counting((3, 3)), "b a")
    for value in (source, source.lazy(), source.to_device()):
        assert_array_equal(HostBuffer.zeros({"a": 3, "b": 3}).assign(value).array, source.array.T)


def test_a_failed_assign_writes_nothing():
    values, buffer = np.ones(LARGE, "int32"), HostBuffer.zeros(LARGE, "uint8")
    values[-1, -1] = -1
    with pytest.raises(XbufError, match="-1 does not fit uint8"):
        buffer.assign(values)
    assert not buffer.array.any()


def test_four_bit_values_unpack_low_nibble_first():
    assert np.asarray(HostBuffer(b"\x21\xf8").lazy().bitcast("int4")).tolist() == [1, 2, -8, -1]
    assert (
        HostBuffer(np.array([1, 2, -8, -1], "int4")).lazy().bitcast("uint8").to_host().bytes() == b"\x21\xf8"
    )


def test_storage_grows_and_keeps_its_contents():
    storage = Storage(8)
    tail, before = storage.sub(4), storage.view(2, "int32").assign([1, 2])
    assert storage.ensure(4).view(2, "int32").array.ctypes.data == before.array.ctypes.data
    tail.sub(4).ensure(3 << 20).view(1, "int32").fill(3)
    assert (storage.capacity, tail.capacity) == (8 + (3 << 20), 4 + (3 << 20))
    assert storage.view(4, "int32").array.tolist() == [1, 2, 3, 0]
    assert storage.view(1).array.ctypes.data % 64 == 0
    assert before.array.tolist() == [1, 2]


@pytest.mark.parametrize("size", [100, 1 << 20])
def test_no_view_dangles(size):
    buffer = HostBuffer.arange(size)
    views = [buffer[::-1][::-1], buffer.items(), buffer.bytes().cast("i"), buffer.storage.view(size, "int32")]
    buffer.resize(2 * size).fill(-1).storage.ensure(16 * size)
    block = weakref.ref(views[1].base)
    del buffer
    gc.collect()
    assert HostBuffer.full(size, -2, "int32").nth(0) == -2
    assert all(np.array_equal(view, np.arange(size)) for view in views)
    views.clear()
    assert block() is None


def test_resize_reuses_what_fits():
    buffer = HostBuffer.zeros((4, 4))
    address, storage = buffer.array.ctypes.data, buffer.storage
    for shape in (Shape(a=2), Shape(), Shape(a=2, b=8)):
        assert (buffer.resize(shape).shape, buffer.array.ctypes.data) == (shape, address)
    assert (buffer.resize(17).storage, storage.capacity, buffer.array.shape) == (storage, 68, (17,))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: HostBuffer([[1], [2, 3]]), "do not make an array"),
        (lambda: HostBuffer(np.ma.array([1], mask=[True])), "has no mask"),
        (lambda: HostBuffer(HostBuffer([1]).lazy()), r"Call its .to_host\(\)"),
        (lambda: HostBuffer.zeros(2, "float31"), "'float31' is not a dtype"),
        (lambda: HostBuffer.zeros(2, "U"), "give a length"),
        (lambda: HostBuffer.zeros(2, "float8_e8m0fnu"), "0 does not fit float8_e8m0fnu"),
        (lambda: HostBuffer.from_bytes(bytes(9), 2), "takes 8 bytes, but 9 were given"),
        (lambda: HostBuffer.from_bytes(bytes(8), 2, offset=1), "from byte 1 to 9, outside the 8"),
        (lambda: HostBuffer.from_bytes(bytes(8), 2, strides=(-4,)), "from byte -4"),
        (lambda: HostBuffer.from_bytes([1, 2], 2, "uint8"), "takes bytes"),
        (lambda: HostBuffer.full(2, 300, "uint8"), r"300 does not fit uint8 \(0 to 255\)"),
        (lambda: HostBuffer.full(2, [1, 2]), "one value"),
        (lambda: HostBuffer.zeros(2).fill(None), "None"),
        (lambda: HostBuffer.eye((3,)), "two axes"),
        (lambda: HostBuffer.arange(129, dtype="int8"), "128 does not fit int8"),
        (lambda: HostBuffer.arange(-1, 2, dtype="uint64"), "does not fit uint64"),
        (lambda: HostBuffer.arange(3, dtype="bool"), "2 does not fit bool"),
        (lambda: HostBuffer.arange(0, 1, 0.5), "Pass dtype='float32'"),
        (lambda: HostBuffer.arange(0, 1, 0), "step other than 0"),
        (lambda: HostBuffer.generate(LARGE, lambda i, j: i, "uint8"), "does not fit uint8"),
        (lambda: HostBuffer.generate(4, lambda i: i[:2]), r"gave the shape \(2,\)"),
        (lambda: HostBuffer.zeros((2, 2)).T.items(), r"not contiguous.*\.copy\(\)"),
        (lambda: HostBuffer.zeros((2, 2)).T.bytes(), "not contiguous"),
        (lambda: HostBuffer.zeros(2).items("int32"), "does not hold int32"),
        (lambda: HostBuffer.zeros({"a": 2}).item(), r"float32\[a=2\]\) has 2 elements"),
        (lambda: HostBuffer.zeros(2).nth(2), "out of range"),
        (lambda: HostBuffer.zeros(2)[:].resize(1), "borrows its memory"),
        (lambda: HostBuffer.zeros(3, "uint8").bitcast("int16"), "whole number of 16-bit values"),
        (lambda: HostBuffer.zeros(3, "uint8").bitcast("int4"), r"Call .lazy\(\) first"),
        (lambda: HostBuffer.zeros(3, "uint8").bitcast("bool"), "no valid bool"),
        (lambda: list(HostBuffer(1)), "no axis to iterate"),
        (lambda: bool(HostBuffer(0)), "no truth value"),
        (lambda: 0 in HostBuffer([0]), "does not compare values"),
        (lambda: HostBuffer({1, 2}), "A set is no array"),
        (lambda: HostBuffer.eye(2, k=0.5), "k must be an integer"),
        (lambda: HostBuffer.zeros(2, ">i4").bitcast("float32"), r"byte order.*astype\('int32'\)"),
        (lambda: Storage(-1), "cannot be negative"),
        (lambda: Storage(4).sub(5), "Call ensure first"),
        (lambda: Storage(4).view(2), r"Call ensure\(8\) first"),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises(XbufError, match=message):
        call()


def test_errors_show_shapes_with_their_tags():
    with pytest.raises(ShapeError, match=r"Shape\(embed=3\) to Shape\(vocab=2, embed=4\)"):
        HostBuffer.zeros({"vocab": 2, "embed": 4}).assign(HostBuffer.zeros({"embed": 3}))
