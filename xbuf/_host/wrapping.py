"""Whatever holds values in host memory, as a NumPy array."""

from numbers import Number
from typing import Any

import numpy as np

from xbuf._core.dtypes import Array
from xbuf._core.errors import ArgumentError, ShapeError
from xbuf._host import dlpack


def as_array(data: Any) -> Array:
    """Return a view of an array, a tensor or raw memory, or a copy of a list or a scalar."""
    if isinstance(data, np.ma.MaskedArray):
        raise ArgumentError("A HostBuffer has no mask. Pass array.filled(value).")
    if isinstance(data, np.ndarray | np.generic):
        return np.asarray(data)
    if hasattr(data, "__dlpack__"):
        return dlpack.wrap(data)
    try:
        array = np.asarray(memoryview(data) if isinstance(data, bytes) else data)
    except ValueError as error:
        raise ShapeError(f"These values do not make an array: {error}") from None
    if array.dtype == object and not array.ndim and not isinstance(data, Number):
        raise ArgumentError(f"A {type(data).__name__} is no array. Pass an array, a list or a number.")
    # NumPy rounds a list to floats when only some of its integers fit int64.
    if isinstance(data, list | tuple) and array.dtype == np.float64 and (array >= 2.0**63).any():
        exact = np.array(data, object)
        if all(isinstance(value, int | np.integer) for value in exact.flat):
            return exact.astype(np.uint64) if exact.min() >= 0 else exact
    return array


def as_memory(data: Any) -> Array:
    """Return a view of an array or of raw memory; nothing else has bytes to view."""
    try:
        return np.asarray(data if hasattr(data, "__array__") else memoryview(data))
    except TypeError:
        raise ArgumentError(
            f"from_bytes takes bytes or other raw memory, not {type(data).__name__}. Use HostBuffer(values)."
        ) from None
