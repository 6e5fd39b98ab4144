"""Printing, and text files."""

import ml_dtypes
import numpy as np
import pytest

from xbuf import FormatError, HostBuffer, XbufError


@pytest.fixture
def path(tmp_path):
    return tmp_path / "values.txt"


def test_repr_is_one_line_without_values():
    buffer = HostBuffer(np.zeros((2, 3), "bfloat16"), "batch _")
    assert repr(buffer) == str(buffer) == f"{buffer}" == "HostBuffer(bfloat16[batch=2, 3])"
    assert f"address={buffer.array.ctypes.data:#x}" in f"{buffer:v}"


@pytest.mark.parametrize(
    ("values", "spec", "text"),
    [
        (np.arange(8), "d", "[0, 1, 2, 3, 4, 5, 6, 7]"),
        (np.arange(9), "02x", "[00, 01, 02, 03, ..., 05, 06, 07, 08]"),
        (np.array([-1, 7], "int4"), "+d", "[-1, +7]"),
        (np.array([0.5, np.nan], "float8_e4m3fn"), ".3f", "[0.500, nan]"),
        (np.float32([0.1]), "", "[0.1]"),
        (np.array(1.5, "bfloat16"), ".2f", "1.50"),
        (np.zeros((0, 3)), ".1f", "[]"),
        ([True, False], "", "[True, False]"),
        ([1 + 2j], ".1f", "[1.0+2.0j]"),
        (["a", "b\n"], "", r"['a', 'b\n']"),
    ],
)
def test_pretty(values, spec, text):
    assert HostBuffer(values).pretty(spec) == text


def test_long_axes_show_their_first_and_last_four():
    lines = f"{HostBuffer.arange(10**6).reshape((1000, 1000)):d}".splitlines()
    assert (len(lines), lines[0], lines[4]) == (9, "[[0, 1, 2, 3, ..., 996, 997, 998, 999],", " ...,")


@pytest.mark.parametrize(
    "dtype",
    [
        *(
            "bool",
            "int4",
            "int8",
            "uint32",
            "int64",
            "uint64",
            ">i8",
            ">f4",
            "float16",
            "bfloat16",
            "float32",
        ),
        *(
            "float64",
            "float8_e4m3fn",
            "float8_e5m2",
            "float8_e8m0fnu",
            "float4_e2m1fn",
            "complex64",
            "complex128",
        ),
    ],
)
def test_every_dtype_comes_back_exactly_and_numpy_reads_it(path, dtype):
    dtype = np.dtype(dtype)
    data = np.random.default_rng(0).integers(0, 256, 600 * dtype.itemsize, "uint8")
    data &= 1 if dtype.kind == "b" else 15 if dtype in (ml_dtypes.int4, ml_dtypes.float4_e2m1fn) else 255
    values = data.view(dtype).reshape(20, 30).T
    HostBuffer(values).savetxt(path)
    assert len(path.read_text().splitlines()) == 600
    ours = HostBuffer.loadtxt(path, {"a": 30, "b": 20}, dtype)
    assert (ours.tags, ours.dtype) == (("a", "b"), dtype)
    with np.errstate(invalid="ignore"):
        numbers = values == values
        theirs = np.loadtxt(path, dtype if dtype.kind in "iuc" else float).astype(dtype).reshape(30, 20)
        for found in (ours.array, theirs):
            assert found[numbers].tobytes() == values[numbers].tobytes()
            assert (found != found)[~numbers].all()


@pytest.mark.parametrize(
    "values", [np.zeros((0, 2)), np.array(-0.0), np.array(["día", "x"]), np.arange(70_000)]
)
def test_odd_buffers_come_back(path, values):
    HostBuffer(values).savetxt(path)
    assert HostBuffer.loadtxt(path, values.shape, values.dtype).bytes() == values.tobytes()


@pytest.mark.parametrize(
    "data",
    [
        b"1\n-2\n30\n4",
        b"\xef\xbb\xbf1\r\n-2\r\n30\r\n4\r\n",
        b"1\r-2\r30\r4\r",
        b"# title 7\n\n  1\t-2 # 8\n\n30   4\n\n",
        b"1, -2\n30, 4\n",
        b"1,-2,\n30,4,\n,,\n",
        b'"1";"-2"\n"30";"4"\n',
        b"1.000e+00 -2.0\n3e1 +4\n",
    ],
)
@pytest.mark.parametrize("dtype", ["int8", "bfloat16"])
def test_files_as_people_save_them(path, data, dtype):
    path.write_bytes(data)
    assert HostBuffer.loadtxt(path, (2, 2), dtype).array.tolist() == [[1, -2], [30, 4]]


@pytest.mark.parametrize(
    ("data", "dtype", "message"),
    [
        (b"1\n\n# note\n2 x\n4", "float32", "line 4: 'x' is not a value of float32"),
        (b"a,b\n1,2\n3,4", "int32", "line 1: 'a' is not a value of int32.*start the line with '#'"),
        (b"1 2\n3.5 4", "int32", "line 2: '3.5' is not a value"),
        (b"1 2 3\nnan", "int32", "line 2: 'nan' is not a value"),
        (b"1 2 3\nsNaN", "int32", "line 2: 'sNaN' is not a value"),
        (b"1 2 3\n256", "uint8", "line 2: '256' does not fit uint8"),
        (b"1 2 3\n-1", "uint64", "line 2: '-1' does not fit uint64"),
        (b"1 2 3\n1e999999999", "int64", "line 2: .* does not fit"),
        (b"1 2 3\n1e999", "float64", "line 2: '1e999' does not fit"),
        (b"1 2 3\n1e5", "float16", "line 2: '1e5' does not fit"),
        (b"true False 1\n2", "bool", "line 2: '2' is not a value of bool"),
        (b"1 2 3", "int32", r"holds 3 values, but Shape\(embed=4\) needs 4"),
        (b"1 2 3 4 5", "int32", "holds 5 values"),
        (b"1,2\n3,#N/A", "int32", r"holds 3 values \(line 1 has 2 and line 2 has 1\).*'#' starts a comment"),
        (b"", "int32", "holds 0 values"),
        (b"1,5;2,5", "float32", "line 1: .*decimal"),
        (b"1,,2\n3,4", "float32", "line 1: .*empty"),
        ("1 2 3 4".encode("utf-16"), "int32", "not UTF-8"),
    ],
)
def test_bad_files(path, data, dtype, message):
    path.write_bytes(data)
    with pytest.raises(FormatError, match=rf"values\.txt.*{message}"):
        HostBuffer.loadtxt(path, {"embed": 4}, dtype)


def test_a_missing_file(path):
    with pytest.raises(FileNotFoundError, match=r"values\.txt' does not exist"):
        HostBuffer.loadtxt(path, 1)


def test_strings_that_would_not_come_back_are_refused(path):
    with pytest.raises(XbufError, match="'two words' would not come back"):
        HostBuffer(["two words"]).savetxt(path)
    assert not path.exists()
