"""The header of a safetensors file: a length, then JSON that gives each tensor a range of the data."""

import json
import math
import re
from collections import Counter
from itertools import repeat
from operator import add, itemgetter, sub
from typing import Any, NamedTuple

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

_INTEGER = "[1-9][0-9]{0,18}+|0"
_ROW = re.compile(
    r'"([^"\\\x00-\x1f]*+)": ?\{("dtype": ?"[A-Z0-9_]++", ?"shape": ?\[[0-9, ]*+\]), ?'
    rf'"data_offsets": ?\[({_INTEGER}), ?({_INTEGER})\]\}}'
)


class _Kind(NamedTuple):
    """A dtype and a shape, checked once for all the tensors that have them."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    nbytes: int
    code: str


class _Table(NamedTuple):
    """A header by columns. Loops over those run in C, which counts with 100,000 tensors."""

    metadata: Any
    keys: list[str]
    kinds: list[_Kind]
    begins: list[int]
    ends: list[int]


def read_safetensors(cursor: Cursor) -> Header:
    source, where = cursor.source, cursor.source.name
    length = int.from_bytes(cursor.take(8), "little")
    limits.check(where, length, limits.HEADER_BYTES, "bytes of header")
    data = cursor.take(length)
    table = _split(where, data) or _parse(where, data)
    metadata = {} if table.metadata is None else table.metadata
    if type(metadata) is not dict or not all(type(value) is str for value in metadata.values()):
        raise damaged(where, "its __metadata__ does not map strings to strings")
    limits.check(where, len(table.keys), limits.TENSORS, "tensors")
    entries = _entries(source, cursor.position, table)
    _annotate(where, entries, metadata)
    return Header("safetensors", entries, metadata)


def _split(where: str, data: bytes) -> _Table | None:
    """Take apart a header that is laid out as the reference writes it, without an object per tensor."""
    try:
        pieces = _ROW.split(data.decode(), limits.TENSORS)
        keys, texts = pieces[1::5], pieces[2::5]
        if not keys or not {",", ", "}.issuperset(pieces[5:-1:5]) or "__metadata__" in keys:
            return None
        # The rows must close the outer object, in which only the metadata comes before them.
        before = parse_json(where, f'{pieces[0]}"":0}}'.encode())
        if pieces[-1].strip(" ") != "}" or before.keys() - {"__metadata__"} != {""}:
            return None
        kinds = {}
        for text, key in dict(zip(texts, keys, strict=True)).items():
            info = json.loads(f"{{{text}}}")
            kinds[text] = _kind(where, key, info["dtype"], info["shape"])
    except ValueError:
        # `_parse` says what is wrong.
        return None
    begins, ends = list(map(int, pieces[3::5])), list(map(int, pieces[4::5]))
    return _Table(before.get("__metadata__"), keys, list(map(kinds.__getitem__, texts)), begins, ends)


def _parse(where: str, data: bytes) -> _Table:
    header = parse_json(where, data)
    if type(header) is not dict:
        raise damaged(where, "its header is not a JSON object")
    table = _Table(header.pop("__metadata__", None), list(header), [], [], [])
    kinds: dict[tuple[Any, ...], _Kind] = {}
    for key, info in header.items():
        try:
            signature = (info["dtype"], *info["shape"])
            begin, end = info["data_offsets"]
            kind = kinds.get(signature)
        except (KeyError, TypeError, ValueError):
            raise damaged(where, f"tensor {quote(key)} lacks a dtype, shape or data_offsets") from None
        if kind is None:
            kind = kinds[signature] = _kind(where, key, info["dtype"], info["shape"])
        if type(begin) is not int or type(end) is not int:
            raise damaged(where, f"tensor {quote(key)} has the range {quote([begin, end])}")
        table.kinds.append(kind)
        table.begins.append(begin)
        table.ends.append(end)
    return table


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
    return _Kind(shape, dtype, nbytes, code)


def _entries(source: Source, start: int, table: _Table) -> dict[str, Entry]:
    _, keys, kinds, begins, ends = table
    shapes, dtypes, lengths, codes = (list(map(itemgetter(field), kinds)) for field in range(4))
    if list(map(sub, ends, begins)) != lengths:
        at = next(at for at, length in enumerate(lengths) if ends[at] - begins[at] != length)
        fault = f"takes {lengths[at]:,} bytes, but its range is {quote([begins[at], ends[at]])}"
        raise damaged(source.name, f"tensor {quote(keys[at])} {fault}")
    end = start + _tiled_length(source.name, table)
    if end > source.size:
        raise truncated(source.name, source.size, end)
    if end < source.size:
        raise damaged(source.name, f"{source.size - end:,} bytes follow its last tensor")

    # `Entry(...)` would be a Python call for each tensor.
    offsets, none = map(add, begins, repeat(start)), repeat(None)
    rows = zip(repeat(source), offsets, shapes, dtypes, none, none, none)
    entries = dict(zip(keys, map(tuple.__new__, repeat(Entry), rows), strict=True))
    if len(entries) != len(keys):
        raise damaged(source.name, f"it has the duplicate key {quote(Counter(keys).most_common(1)[0][0])}")
    if not _PACKED_BITS.keys().isdisjoint(codes):
        for key, kind, begin in zip(keys, kinds, begins, strict=True):
            if kind.code in _PACKED_BITS:
                entries[key] = _unpacked(source, key, start + begin, kind)
    return entries


def _unpacked(source: Source, key: str, offset: int, kind: _Kind) -> Entry:
    shape, dtype, nbytes, code = kind
    if code == "F4":
        return Entry(nibbles(source, offset, nbytes), 0, shape, dtype)
    reason = f"is {code}, whose bit order is not defined. Leave it out, or save it in another dtype."
    return unreadable(source, key, shape, dtype, reason)


def _tiled_length(where: str, table: _Table) -> int:
    """Return the length of the data, which the ranges must cover once."""
    if table.begins == [0, *table.ends[:-1]]:
        return table.ends[-1]
    position = 0
    for begin, end, key in sorted(zip(table.begins, table.ends, table.keys, strict=True)):
        if begin != position:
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
