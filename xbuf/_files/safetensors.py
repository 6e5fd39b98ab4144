"""The header of a safetensors file: a length, then JSON that gives each tensor a range of the data."""

import json
import math
from typing import Any

import ml_dtypes
import numpy as np

from xbuf._core.errors import FormatError
from xbuf._files import limits
from xbuf._files.catalog import Entry, Header
from xbuf._files.cursor import Cursor
from xbuf._files.decoding import nibbles, unreadable
from xbuf._files.faults import checked_shape, damaged, quote, truncated
from xbuf._files.jsontext import parse_json
from xbuf._files.source import Source

VERSION = "1"
VERSION_KEY = "xbuf.version"
TAGS_KEY = "xbuf.tags"
PRNG_KEY = "xbuf.prng"

_TYPES: dict[str, Any] = {
    "BOOL": np.bool,
    **{f"{kind.upper()}{8 * size}": f"{kind}{size}" for kind in "ui" for size in (1, 2, 4, 8)},
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F32": np.float32,
    "F64": np.float64,
    "C64": np.complex64,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "F4": ml_dtypes.float4_e2m1fn,
    "F6_E2M3": ml_dtypes.float6_e2m3fn,
    "F6_E3M2": ml_dtypes.float6_e3m2fn,
}
_PACKED_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}

CODES: dict[np.dtype[Any], str] = {
    np.dtype(kind): code for code, kind in _TYPES.items() if _PACKED_BITS.get(code) != 6
}
"""The code of each dtype that can be read and written."""

_Kind = tuple[tuple[int, ...], np.dtype[Any], int, bool]
"""A checked shape and dtype, the bytes that they take in the file, and whether those are packed."""


def read_safetensors(cursor: Cursor) -> Header:
    source = cursor.source
    length = int.from_bytes(cursor.take(8), "little")
    limits.check(source.name, length, limits.HEADER_BYTES, "bytes of header")
    table = parse_json(source.name, cursor.take(length))
    if type(table) is not dict:
        raise damaged(source.name, "its header is not a JSON object")
    metadata = table.pop("__metadata__", None)
    if metadata is None:
        metadata = {}
    if type(metadata) is not dict or not all(type(value) is str for value in metadata.values()):
        raise damaged(source.name, "its __metadata__ does not map strings to strings")
    limits.check(source.name, len(table), limits.TENSORS, "tensors")
    entries = _entries(source, cursor.position, table)
    _annotate(source.name, entries, metadata)
    return Header("safetensors", entries, metadata)


def _entries(source: Source, start: int, table: dict[str, Any]) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    kinds: dict[tuple[Any, ...], _Kind] = {}
    # This loop is most of the time of opening a large model, and `Entry(...)` would add a Python call.
    new = tuple.__new__
    position, in_order = 0, True
    for key, info in table.items():
        try:
            signature = (info["dtype"], *info["shape"])
            begin, end = info["data_offsets"]
            kind = kinds.get(signature)
        except (KeyError, TypeError, ValueError):
            raise damaged(source.name, f"tensor {quote(key)} lacks a dtype, shape or data_offsets") from None
        if kind is None:
            kind = kinds[signature] = _kind(source.name, key, info["dtype"], info["shape"])
        shape, dtype, nbytes, packed = kind
        if type(begin) is not int or type(end) is not int or end - begin != nbytes:
            cause = f"tensor {quote(key)} takes {nbytes:,} bytes, but its range is {quote([begin, end])}"
            raise damaged(source.name, cause)
        if begin != position:
            in_order = False
        position = end
        if packed:
            entries[key] = _unpacked(source, key, info["dtype"], start + begin, kind)
        else:
            entries[key] = new(Entry, (source, start + begin, shape, dtype, None, None, None))
    end = start + (position if in_order else _tiled_length(source.name, table))
    if end > source.size:
        raise truncated(source.name, source.size, end)
    if end < source.size:
        raise damaged(source.name, f"{source.size - end:,} bytes follow its last tensor")
    return entries


def _kind(where: str, key: str, code: Any, sizes: Any) -> _Kind:
    if code not in _TYPES:
        raise FormatError(
            f"Tensor {quote(key)} of {where} has the unknown dtype {quote(code)}. "
            "Upgrade xbuf if the dtype is new; otherwise download the file again."
        )
    shape, dtype = checked_shape(where, key, sizes), np.dtype(_TYPES[code])
    nbytes, spare = divmod(math.prod(shape) * _PACKED_BITS.get(code, 8 * dtype.itemsize), 8)
    if spare:
        raise damaged(where, f"tensor {quote(key)}, {code} of shape {shape}, does not fill whole bytes")
    return shape, dtype, nbytes, code in _PACKED_BITS


def _unpacked(source: Source, key: str, code: str, offset: int, kind: _Kind) -> Entry:
    shape, dtype, nbytes, _ = kind
    if code == "F4":
        return Entry(nibbles(source, offset, nbytes), 0, shape, dtype)
    reason = f"is {code}, whose bit order is not defined. Leave it out, or save it in another dtype."
    return unreadable(source, key, shape, dtype, reason)


def _tiled_length(where: str, table: dict[str, Any]) -> int:
    """Return the length of the data, which the ranges must cover once."""
    position = 0
    for begin, end in sorted([info["data_offsets"] for info in table.values()]):
        if begin != position:
            key = next(key for key, info in table.items() if info["data_offsets"] == [begin, end])
            fault = "follows a hole in the data" if begin > position else "overlaps the bytes before it"
            raise damaged(where, f"tensor {quote(key)} {fault}")
        position = end
    return position


def _annotate(where: str, entries: dict[str, Entry], metadata: dict[str, str]) -> None:
    """Apply xbuf's own metadata, where it still fits: other tools keep it while they change the tensors."""
    if metadata.get(VERSION_KEY, VERSION) != VERSION:
        raise FormatError(
            f"{where} was saved by a newer xbuf (file version {quote(metadata[VERSION_KEY])}; this one "
            f"reads {VERSION!r}). Upgrade xbuf."
        )
    for key, tags in _by_tensor(where, metadata, TAGS_KEY).items():
        entry = entries.get(key)
        if entry is not None and type(tags) is list and len(tags) == len(entry.shape):
            named = [tag for tag in tags if tag is not None]
            if all(type(tag) is str and tag for tag in named) and len(set(named)) == len(named):
                entries[key] = Entry(*entry[:5], tuple(tags))
    for key, name in _by_tensor(where, metadata, PRNG_KEY).items():
        entry = entries.get(key)
        if entry is not None and type(name) is str and entry.shape and entry.dtype == np.uint32:
            entries[key] = entry._replace(prng=name)


def _by_tensor(where: str, metadata: dict[str, str], name: str) -> dict[str, Any]:
    try:
        value = json.loads(metadata.get(name, "{}"))
    except (ValueError, RecursionError):
        value = None
    if type(value) is not dict:
        raise damaged(where, f"its metadata {name!r} is not a JSON object")
    return value
