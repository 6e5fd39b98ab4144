"""DLPack for the dtypes that NumPy refuses.

Such a tensor passes through NumPy as unsigned integers of the same width: only the type code in the
capsule is changed, so strides and write access are kept and nothing is copied.
"""

import ctypes
from typing import Any

import numpy as np

from xbuf._core import dtypes
from xbuf._core.dtypes import Array
from xbuf._core.errors import ArgumentError

_UNSIGNED = 1
_NAMES = {
    4: "bfloat16",
    7: "float8_e3m4",
    8: "float8_e4m3",
    9: "float8_e4m3b11fnuz",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
}
_CODES = {name: code for code, name in _NAMES.items()}
# Where dlpack.h puts the type code, by the name of the capsule.
_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}

_get_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _type_code(capsule: object) -> ctypes.c_uint8:
    name = _get_name(capsule)
    return ctypes.c_uint8.from_address(_get_pointer(capsule, name) + _CODE_OFFSETS[name])


def export(array: Array, **options: Any) -> Any:
    """Return the capsule of an array."""
    if array.dtype.name not in _CODES and dtypes.is_extended(array.dtype):
        raise BufferError(f"DLPack cannot describe {array.dtype} as the host holds it. Use astype first.")
    # PyTorch ends the process when it is given one.
    if not options.get("copy") and min(array.strides, default=0) < 0:
        raise BufferError("Other libraries cannot take negative strides. Call .copy() first.")
    if array.dtype.name not in _CODES:
        return array.__dlpack__(**options)
    capsule = array.view(dtypes.raw(array.dtype)).__dlpack__(**options)
    _type_code(capsule).value = _CODES[array.dtype.name]
    return capsule


class _AsUnsigned:
    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor
        self.name: str | None = None

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.tensor.__dlpack__(**options)
        code = _type_code(capsule)
        if code.value in _NAMES:
            self.name, code.value = _NAMES[code.value], _UNSIGNED
        return capsule

    def __dlpack_device__(self) -> Any:
        return self.tensor.__dlpack_device__()


def wrap(tensor: Any) -> Array:
    """Return a NumPy view of another library's tensor in host memory."""
    if getattr(tensor, "is_neg", bool)():
        raise ArgumentError("DLPack would drop this tensor's pending negation. Call .resolve_neg() first.")
    producer = _AsUnsigned(tensor)
    try:
        array: Array = np.from_dlpack(producer)
    except (BufferError, RuntimeError) as error:
        raise ArgumentError(
            f"Cannot share the memory of this {type(tensor).__name__}: {error}. It must be in host memory, "
            "in one piece; for a jax.Array on devices, use xbuf.Buffer(array).to_host()."
        ) from error
    return array.view(producer.name) if producer.name else array
