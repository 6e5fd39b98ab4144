"""Casts between all pairs of dtypes, against exact rational arithmetic."""

import math
from fractions import Fraction
from functools import cache

import ml_dtypes
import numpy as np
import pytest

from xbuf import HostBuffer, XbufError

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (2, 4, 8, 16, 32, 64)]
FLOATS = [
    *("float16", "bfloat16", "float32", "float64", "float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn"),
    *(f"float8_{kind}" for kind in ("e3m4", "e4m3", "e4m3fn", "e4m3fnuz", "e4m3b11fnuz", "e5m2", "e5m2fnuz")),
    "float8_e8m0fnu",
]
DTYPES = ["bool", *INTEGERS, *FLOATS, "complex64", "complex128"]
MISFIT = "misfit"


@cache
def limits(dtype):
    """The bits after the point, the least normal exponent, and the greatest value."""
    info = ml_dtypes.finfo(dtype)
    return int(info.nmant), int(info.minexp), Fraction(float(info.max))


@cache
def exact(value, dtype):
    """What a Python int or float must become."""
    if dtype == "bool":
        return value != 0
    if dtype in INTEGERS:
        info = ml_dtypes.iinfo(dtype)
        return int(value) if abs(value) < math.inf and info.min <= int(value) <= info.max else MISFIT
    if math.isnan(value):
        return MISFIT if dtype.startswith(("float4", "float6_")) else value
    if math.isinf(value):
        return MISFIT if "fn" in dtype else value
    digits, least, most = limits(dtype)
    size = abs(Fraction(value))
    if dtype == "float8_e8m0fnu":  # Powers of two alone: no zero, and no sign.
        if value <= 0:
            return MISFIT
        size = max(size, Fraction(2) ** least)
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    step = Fraction(2) ** (max(exponent, least) - digits)
    rounded = round(size / step) * step
    return math.copysign(rounded, value) if rounded <= most else MISFIT


def hard_numbers(target):
    """The ends of a dtype's range, and values halfway between two of its own."""
    if target == "bool":
        return [0, 1]
    if target in INTEGERS:
        info = ml_dtypes.iinfo(target)
        return [int(info.min) - 1, int(info.min), int(info.max), int(info.max) + 1]
    digits, least, most = limits(target)
    top = math.frexp(most)[1] - 1
    halves = [
        Fraction(2) ** power * (1 + Fraction(odd, 2 << digits))
        for power in (least, 0, 12, 30, 60, 63, top)
        for odd in (1, 3)
        if power <= top
    ]
    tiny = Fraction(2) ** (least - digits)
    return [*halves, most, most + Fraction(2) ** (top - digits - 1), tiny, tiny / 2, tiny * 3 / 2]


@cache
def samples(source, target):
    """Every value of a narrow dtype; of a wider one, those at and beside the target's hard numbers."""
    dtype = np.dtype(source)
    if source == "bool":
        return np.array([False, True])
    if dtype.itemsize == 1:
        info = ml_dtypes.iinfo(source) if source in INTEGERS else ml_dtypes.finfo(source)
        return np.arange(1 << info.bits, dtype="uint8").view(dtype)
    numbers = [0, 1, Fraction(1, 2), *hard_numbers(target), *hard_numbers(source)]
    numbers += [-number for number in numbers]
    if source in INTEGERS:
        near = {int(number) + off for number in numbers for off in (-1, 0, 1)}
        return np.array(sorted(n for n in near if exact(n, source) != MISFIT), dtype)
    held = [float(n) for n in numbers if abs(n) <= limits(source)[2]]
    bits = np.array([*held, math.inf, -math.inf]).astype(dtype).view(f"u{dtype.itemsize}")
    return np.unique(np.concatenate([bits - 1, bits, bits + 1])).view(dtype)


def python_values(array):
    with np.errstate(invalid="ignore"):
        return array.tolist() if array.dtype.name in ["bool", *INTEGERS] else array.astype("f8").tolist()


def part_of(dtype):
    return {"complex64": "float32", "complex128": "float64"}.get(dtype, dtype)


@pytest.mark.parametrize("source", DTYPES)
def test_every_pair_rounds_to_nearest_even_or_refuses(source):
    for target in DTYPES:
        parts = samples(part_of(source), part_of(target))
        with np.errstate(invalid="ignore"):
            values = parts.astype(source)
        inputs = python_values(parts)
        wanted = [exact(value, part_of(target)) for value in inputs]
        fits = np.array([each is not MISFIT for each in wanted])
        result = HostBuffer(values[fits]).astype(target).array
        assert result.dtype == target
        found = iter(python_values(result.real if "complex" in target else result))
        for value, expected in zip(inputs, wanted, strict=True):
            if expected is not MISFIT:
                got = next(found)
                assert got == expected or (got != got and expected != expected), (source, value, target)
        misfits = sorted(
            np.flatnonzero(~fits), key=lambda at: abs(inputs[at]) if inputs[at] == inputs[at] else -1
        )
        for at in misfits[:8] + misfits[-2:]:
            with pytest.raises(XbufError, match=f"does not fit {target}"):
                result = HostBuffer(np.concatenate([values[fits][:3], values[at : at + 1]])).astype(target)
                print(source, inputs[at], result.pretty())


@pytest.mark.parametrize(
    ("source", "target"),
    [("float32", "bfloat16"), ("bfloat16", "float32"), ("float64", "bfloat16"), ("float32", "float8_e4m3fn")],
)
def test_large_and_lazy_casts_agree_with_small_ones(source, target):
    values = samples(source, target)
    values = values[[exact(value, target) is not MISFIT for value in python_values(values)]]
    expected = np.resize(HostBuffer(values).astype(target).array, (300, 257))
    large = HostBuffer(np.resize(values, (300, 257)))
    for result in (large.astype(target), large.T.astype(target).T, large.lazy().astype(target)):
        np.testing.assert_array_equal(python_values(np.asarray(result)), python_values(expected))


@pytest.mark.parametrize("target", [name for name in FLOATS if not name.endswith(("uz", "fnu"))])
@pytest.mark.parametrize("source", ["float64", "float32", "bfloat16", "float8_e5m2"])
def test_zero_keeps_its_sign(source, target):
    result = HostBuffer(np.array([0.0, -0.0], source)).astype(target)
    assert np.signbit(python_values(result.array)).tolist() == [False, True]


def test_an_imaginary_part_is_never_dropped():
    with pytest.raises(XbufError, match="does not fit float32"):
        HostBuffer([1 + 2j]).astype("float32")
    with pytest.raises(XbufError, match="does not fit complex64"):
        HostBuffer([1 + 1e300j]).astype("complex64")
    assert HostBuffer([1j]).astype("bool").item() is True


@pytest.mark.parametrize("size", [3, 100_000])
@pytest.mark.parametrize("target", ["float32", "bfloat16", "int16", ">i2", ">f8"])
def test_big_endian_values_convert(size, target):
    values = np.arange(size) % 100
    np.testing.assert_array_equal(HostBuffer(values.astype(">f4")).astype(target).array.astype("i8"), values)


def test_strings_convert_whole_or_not_at_all():
    assert HostBuffer(["12", "-3"]).astype("int8").array.tolist() == [12, -3]
    assert HostBuffer(["0", "1"]).astype("bool").array.tolist() == [False, True]
    assert HostBuffer([120, 3]).astype("U3").array.tolist() == ["120", "3"]
    with pytest.raises(XbufError, match="'120' does not fit <U2"):
        HostBuffer([120]).astype("U2")
    with pytest.raises(XbufError, match="Cannot convert"):
        HostBuffer(["twelve"]).astype("int8")


def test_python_integers_past_64_bits():
    assert HostBuffer([2**70]).astype("float32").item() == 2.0**70
    with pytest.raises(XbufError, match="does not fit int64"):
        HostBuffer([2**70]).astype("int64")
