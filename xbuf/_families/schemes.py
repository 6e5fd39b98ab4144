"""One function for each quantisation scheme: from its settings and a tensor's key to the weight stored there."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from xbuf._core import dtypes
from xbuf._core.dtypes import Array
from xbuf._core.errors import FormatError, MissingFileError, XbufError
from xbuf._families.weights import Matrix, Weight
from xbuf._formats import side_files as sides
from xbuf._formats.catalog import Catalog, Entry
from xbuf._formats.cursor import each
from xbuf._formats.faults import quote
from xbuf._formats.jsontext import parse_json

Settings: TypeAlias = Mapping[str, Any]
Found: TypeAlias = tuple[str, Weight] | None
"""The unquantised model's key and its weight, if a tensor holds a weight's codes."""

CONFIG_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}
"""Where settings are kept if not in `config.json`, and for which scheme."""
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
_E8M0 = np.arange(256, dtype=np.uint8).view("float8_e8m0fnu").astype(np.float32)
_FLOAT8_SCALES = ("_scale_inv", "_scale")
# These endings belong to no unquantised model.
_PARTS = (
    ".qweight",
    ".qzeros",
    ".weight_packed",
    ".weight_scale",
    ".weight_scale_inv",
    ".absmax",
    ".SCB",
    "_proj_blocks",
)
_ACTIVATIONS = tuple(
    f".{of}_{part}"
    for of in ("input", "output", "activation", "q", "k", "v", "kv")
    for part in ("scale", "zero_point", "global_scale")
)
_LONGEST_NOTE = 4096


class _Tensors:
    """A checkpoint's tensors, checked against what a scheme expects of them."""

    def __init__(self, entries: Mapping[str, Entry], scheme: str) -> None:
        self.entries, self._scheme = entries, scheme

    def contradiction(self, key: str, fault: str) -> FormatError:
        return FormatError(
            f"Tensor {quote(key)} {fault}, which contradicts the {self._scheme} quantisation in the config. "
            "Check that the config and all the weight files are from one model."
        )

    def get(self, key: str, *kinds: str, rank: int | None = None) -> Entry:
        """Return a tensor whose dtype has one of these names, or is of one of these kinds."""
        if key not in self.entries:
            raise self.contradiction(key, "is missing")
        entry = self.entries[key]
        if rank not in (None, len(entry.shape)) or (
            kinds and {dtypes.kind(entry.dtype), entry.dtype.name}.isdisjoint(kinds)
        ):
            raise self.contradiction(key, f"is {entry.dtype}{list(entry.shape)}")
        return entry

    def matrix(self, matrix: Matrix, *kinds: str) -> Matrix:
        """Check that a tensor holds a matrix. Its leading axes may be apart, and a single row or column may be flat."""
        shape, wanted = self.get(matrix.key, *kinds).shape, matrix.stored_shape
        if math.prod(shape) != math.prod(wanted) or not (shape[-1:] == wanted[-1:] or 1 in wanted):
            raise self.contradiction(matrix.key, f"is {list(shape)}, where {list(wanted)} is needed")
        return matrix

    def sized(self, key: str, size: int, *kinds: str) -> str:
        return self.matrix(Matrix(key, (1, size)), *kinds).key

    def read(self, key: str) -> Array:
        """Return a small tensor that describes a weight."""
        source, offset, shape, dtype, strides, _, _, codec = self.get(key, "int")
        if (
            strides
            or codec
            or (nbytes := math.prod(shape) * dtype.itemsize) > _LONGEST_NOTE
            or offset + nbytes > source.size
        ):
            raise self.contradiction(key, "is no short list of numbers in a file")
        return np.frombuffer(source.read(offset, nbytes), dtype)

    def grouped(
        self, codes: Matrix, shape: Sequence[int], scales: str, group: Sequence[int], *kinds: str
    ) -> Weight:
        """Return a weight with a scale for each group, in which a size below 1 means a whole axis."""
        height = shape[-2] if len(shape) > 2 and group[0] > 1 else 0
        rows, columns = (
            size if size > 0 else max(whole, 1) for size, whole in zip(group, codes.shape, strict=True)
        )
        count = math.prod(shape[:-2]) * -(-height // rows) if height else -(-codes.shape[0] // rows)
        matrix = self.matrix(Matrix(scales, (count, -(-codes.shape[1] // columns))), *kinds or ["float"])
        return Weight(tuple(shape), codes, matrix, (rows, columns), height=height)


def _number(value: Any) -> int:
    if type(value) is not int or not -1 <= value < 1 << 30:
        raise ValueError(f"{quote(value)} is no size")
    return value


def _is_float8(entry: Entry) -> bool:
    return entry.dtype.name.startswith("float8") and entry.dtype.name != "float8_e8m0fnu"


def _plain(tensors: _Tensors, key: str, scales: str, group: Sequence[int]) -> Weight:
    """A weight with a byte for each value. Scales of uint8 are powers of two."""
    shape = tensors.get(key).shape
    codes = Matrix(key, (math.prod(shape[:-1]), shape[-1] if shape else 1))
    weight = tensors.grouped(codes, shape, scales, group, "float", "uint8")
    return weight._replace(decode_scales=_powers) if tensors.get(scales).dtype == np.uint8 else weight


def _powers(scales: Array, _: int) -> Array:
    return _E8M0.take(scales)


def _float4(tensors: _Tensors, key: str, scales: str, group: int, in_blocks: bool = False) -> Weight:
    stored = tensors.get(key, "uint8").shape
    *outer, columns = (
        (*stored[:-2], 2 * stored[-2] * stored[-1]) if in_blocks else (*stored[:-1], 2 * stored[-1])
    )
    codes = Matrix(key, (math.prod(outer), columns), "low", 4, 8)
    weight = tensors.grouped(
        codes, (*outer, columns), scales, (1, group), "float" if group == 16 else "uint8"
    )
    return weight._replace(table=_E2M1, decode_scales=None if group == 16 else _powers)


def fp8(tensors: _Tensors, settings: Settings, key: str) -> Found:
    if not _is_float8(entry := tensors.entries[key]) or key.endswith(_FLOAT8_SCALES):
        return None
    names = [key + ending for ending in _FLOAT8_SCALES] + [key.removesuffix("weight") + "scale"]
    scales = next((name for name in names if name in tensors.entries), names[0])
    if block := settings.get("weight_block_size"):
        return key, _plain(tensors, key, scales, list(map(_number, block)))
    shape = tensors.get(scales).shape
    is_per_row = math.prod(shape) > 1 and shape in (entry.shape[:-1], (*entry.shape[:-1], 1))
    is_per_expert = len(entry.shape) > 2 and math.prod(shape) > 1
    return key, _plain(
        tensors, key, scales, (1 if is_per_row else entry.shape[-2] if is_per_expert else 0, 0)
    )


def mxfp4(tensors: _Tensors, settings: Settings, key: str) -> Found:
    """gpt-oss's experts. Their unquantised form has the inputs first."""
    if not key.endswith("_blocks"):
        return None
    stem = key.removesuffix("_blocks")
    tensors.get(key, rank=4)
    return stem, _float4(tensors, key, f"{stem}_scales", 32, in_blocks=True)._replace(is_transposed=True)


def modelopt(tensors: _Tensors, settings: Settings, key: str) -> Found:
    """NVIDIA's float8, and its NVFP4, whose second scale multiplies."""
    method = settings.get("quantization", settings).get("quant_algo")
    if method not in ("FP8", "NVFP4"):
        raise _unknown(f"modelopt {method}")
    if not (key.endswith(".weight") and tensors.entries[key].dtype == np.uint8):
        return fp8(tensors, {}, key)
    second = [tensors.sized(f"{key}_scale_2", 1, "float32")]
    weight = _float4(tensors, key, f"{key}_scale", 16)
    return key, weight._replace(
        scale_keys=second, decode_scales=lambda scales, _, factor: np.multiply(scales, factor, out=scales)
    )


def compressed_tensors(tensors: _Tensors, settings: Settings, key: str) -> Found:
    """A config may have several groups of settings. The one that counts is the one that the tensors fit."""
    entry, stem = tensors.entries[key], key.removesuffix("_packed")
    if not stem.endswith(".weight") or (key == stem and not (_is_float8(entry) or entry.dtype == np.int8)):
        return None
    sparsity = (settings.get("sparsity_config") or {}).get("format", "dense")
    if sparsity != "dense" or settings.get("transform_config") or "marlin" in str(settings.get("format")):
        raise _unknown("compressed-tensors with sparsity, transforms or Marlin's layout")
    options = [group["weights"] for group in settings["config_groups"].values() if group.get("weights")]
    found, errors = [], []
    for option in options:
        try:
            found.append(_compressed(tensors, option, key, stem, len(options) == 1))
        except FormatError as error:
            errors.append(error)
    if len({weight[:4] for weight in found}) > 1:
        raise tensors.contradiction(key, "fits several of the config's groups")
    if not found:
        raise errors[-1]
    return stem, found[0]


def _compressed(tensors: _Tensors, option: Settings, key: str, stem: str, is_sole: bool) -> Weight:
    bits, strategy, scales = _number(option["num_bits"]), option.get("strategy"), f"{stem}_scale"
    size = _number(option.get("group_size") or 0)
    groups: dict[str, Any] = {"tensor": (0, 0), "channel": (1, 0), "block": option.get("block_structure")}
    group = list(map(_number, groups.get(strategy or "group" * bool(size) or "tensor", (1, size))))
    entry, zeros = tensors.entries[key], f"{stem}_zero_point"
    if key == stem:
        tensors.get(key, "float" if option.get("type") == "float" else "int8")
        weight = _plain(tensors, key, scales, group)
        stored_zeros = Matrix(zeros, weight.scales.shape)
    elif option.get("type") == "float":
        if bits != 4 or size not in (16, 32):
            raise tensors.contradiction(key, f"is packed, but as floats of {bits} bits in groups of {size}")
        weight = _float4(tensors, key, scales, size)
        stored_zeros = Matrix(zeros, weight.scales.shape)
        if size == 16:
            keys = [tensors.sized(f"{stem}_global_scale", 1, "float32")]
            weight = weight._replace(
                scale_keys=keys,
                decode_scales=lambda scales, _, divisor: np.divide(scales, divisor, out=scales),
            )
    else:
        # The shape is stored too, but reading it takes a request for each weight of a remote checkpoint.
        rows, words = tensors.get(key, "int32", rank=2).shape
        is_implied = is_sole and size > 0 and size * bits % 32 == 0 and words * 32 % (size * bits) == 0
        rows, columns = (rows, words * 32 // bits) if is_implied else tensors.read(f"{stem}_shape").tolist()
        codes = tensors.matrix(Matrix(key, (rows, columns), "low", bits))
        weight = tensors.grouped(codes, codes.shape, scales, group)._replace(notes=[f"{stem}_shape"])
        stored_zeros = Matrix(zeros, weight.scales.shape)
        # Codes are stored with half their range added, and so are packed zeros. Early versions did not pack those.
        if not option.get("symmetric", True) and tensors.get(zeros).dtype == np.int32:
            stored_zeros = stored_zeros._replace(packing="down", bits=bits)
        else:
            weight = weight._replace(zero_offset=1 << bits - 1)
    if not 1 <= bits <= 8 or (
        entry.dtype.itemsize == 1 and key == stem and option.get("type") == "float" and bits != 8
    ):
        raise tensors.contradiction(key, f"cannot hold values of {bits} bits")
    if option.get("symmetric", True):
        # Early versions stored zeros all the same.
        if zeros in tensors.entries and tensors.entries[zeros].dtype == np.int32:
            raise tensors.contradiction(zeros, "holds packed zero points for a symmetric weight")
        weight = weight._replace(zeros=tensors.matrix(stored_zeros)) if zeros in tensors.entries else weight
    else:
        weight = weight._replace(zeros=tensors.matrix(stored_zeros))
    if (index := f"{stem}_g_idx") in tensors.entries or option.get("actorder") in ("group", "dynamic", True):
        weight = weight._replace(
            group_index=tensors.sized(index, weight.codes.shape[1], "int"), is_shuffled=True
        )
    return weight


def _inputs_first(tensors: _Tensors, stem: str, codes: Matrix, group: int, zeros: str) -> Weight:
    weight = tensors.grouped(tensors.matrix(codes), codes.shape, f"{stem}scales", (group, 1))
    stored_zeros = tensors.matrix(Matrix(f"{stem}qzeros", weight.scales.shape, zeros, codes.bits), "int32")
    return weight._replace(zeros=stored_zeros, is_transposed=True, input_axis=0)


def gptq(tensors: _Tensors, settings: Settings, key: str) -> Found:
    """The first version of the format stores each zero less one."""
    version = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    if (
        version not in ("gptq", "gptq_v2")
        or settings.get("is_marlin_format")
        or not 2 <= (bits := _number(settings["bits"])) <= 8
    ):
        raise _unknown(f"gptq in the format {version} with {settings['bits']} bits")
    if not key.endswith(".qweight"):
        return None
    stem, (words, outputs) = key.removesuffix("qweight"), tensors.get(key, "int32", rank=2).shape
    is_shuffled = settings.get("desc_act", f"{stem}g_idx" in tensors.entries)
    index = f"{stem}g_idx" if f"{stem}g_idx" in tensors.entries or is_shuffled else None
    inputs = math.prod(tensors.get(index, "int", rank=1).shape) if index else words * 32 // bits
    codes = Matrix(key, (inputs, outputs), "down", bits)
    weight = _inputs_first(tensors, stem, codes, _number(settings.get("group_size", -1)), "low")
    return f"{stem}weight", weight._replace(
        zero_offset=int(version == "gptq"), group_index=index, is_shuffled=bool(is_shuffled)
    )


def awq(tensors: _Tensors, settings: Settings, key: str) -> Found:
    version, bits = (
        str(settings.get("version") or settings.get("format") or "gemm").lower(),
        settings.get("bits", settings.get("w_bit", 4)),
    )
    if version != "gemm" or bits != 4 or settings.get("backend") == "llm-awq":
        raise _unknown(f"awq in the version {version} with {bits} bits")
    if not key.endswith(".qweight"):
        return None
    stem, (inputs, words) = key.removesuffix("qweight"), tensors.get(key, "int32", rank=2).shape
    group = _number(settings.get("group_size", settings.get("q_group_size", 128)))
    return f"{stem}weight", _inputs_first(
        tensors, stem, Matrix(key, (inputs, 8 * words), "awq", 4), group, "awq"
    )


def bitsandbytes(tensors: _Tensors, settings: Settings, key: str) -> Found:
    """NF4 and FP4. Their groups run through the flattened weight, whose shape is in a note of JSON."""
    if settings.get("load_in_8bit"):
        raise _unknown("bitsandbytes with 8 bits")
    entry, notes = (
        tensors.entries[key],
        [f"{key}.quant_state.bitsandbytes__{kind}" for kind in ("nf4", "fp4")],
    )
    if f"{key}.absmax" not in tensors.entries and not (key.endswith(".weight") and entry.dtype == np.uint8):
        return None
    note = notes[notes[1] in tensors.entries]
    state = parse_json(f"Tensor {quote(note)}", tensors.read(note).tobytes())
    shape, group = tuple(map(_number, state["shape"])), _number(state["blocksize"])
    size, width = math.prod(shape), 8 * entry.dtype.itemsize
    has_rows = shape[-1] % group == 0 and group % 8 == 0
    codes = Matrix(key, (size // shape[-1], shape[-1]) if has_rows else (1, size), "high", 4, width)
    tensors.sized(key, math.prod(codes.stored_shape))
    scales = Matrix(f"{key}.absmax", (codes.shape[0], -(-codes.shape[1] // group)))
    tensors.sized(
        scales.key, count := math.prod(scales.shape), "uint8" if "nested_offset" in state else "float"
    )
    weight = Weight(
        shape,
        codes,
        scales,
        (1, group),
        table_key=tensors.sized(f"{key}.quant_map", 16, "float"),
        notes=[note],
    )
    if "nested_offset" not in state:
        return key, weight
    nested = _number(state["nested_blocksize"])
    keys = [
        tensors.sized(f"{key}.nested_{name}", n, "float32")
        for name, n in (("quant_map", 256), ("absmax", -(-count // nested)))
    ]
    return key, weight._replace(
        scale_keys=keys,
        decode_scales=partial(_nested, scales.shape[1], nested, np.float32(state["nested_offset"])),
    )


def _nested(
    width: int, group: int, offset: np.float32, codes: Array, first: int, table: Array, factors: Array
) -> Array:
    positions = first + np.add.outer(np.arange(len(codes)) * width, np.arange(codes.shape[1]))
    return table.take(codes) * factors.take(positions // group) + offset  # type: ignore[no-any-return]


SCHEMES: dict[str, Callable[[_Tensors, Settings, str], Found]] = {
    "fp8": fp8,
    "fbgemm_fp8": fp8,
    "mxfp4": mxfp4,
    "modelopt": modelopt,
    "compressed-tensors": compressed_tensors,
    "gptq": gptq,
    "awq": awq,
    "bitsandbytes": bitsandbytes,
}


def _unknown(scheme: Any) -> FormatError:
    return FormatError(
        f"xbuf cannot dequantise {quote(scheme)}. It knows {', '.join(SCHEMES)}. For another scheme, write its "
        "formula as a map, and lay that over the stored keys with |."
    )


def _settings(side_files: sides.SideFiles) -> Settings:
    config = side_files.config()
    for part in (config, config.get("text_config")):
        for name in ("quantization_config", "compression_config"):
            if isinstance(part, dict) and isinstance(found := part.get(name), dict):
                return {"quant_method": "bitsandbytes", **found} if "load_in_4bit" in found else found
    for name, scheme in CONFIG_FILES.items():
        with suppress(MissingFileError):
            return {"quant_method": scheme} | sides.json_object(name, side_files.read(name))
    return {}


def find(catalog: Catalog, side_files: sides.SideFiles) -> tuple[dict[str, Weight], set[str]]:
    """Return a checkpoint's quantised weights by their unquantised keys, and the stored keys that go away."""
    entries, settings = catalog.entries, _settings(side_files)
    if not settings:
        if part := next((key for key in entries if key.endswith(_PARTS)), None):
            raise FormatError(
                f"Tensor {quote(part)} is part of a quantised weight, but no config names the scheme. Open the model's "
                "folder, or add a config.json with checkpoint | xbuf.template({}, side_files=...)."
            )
        return {}, set()
    if (scheme := str(settings.get("quant_method"))) not in SCHEMES:
        raise _unknown(scheme)
    tensors = _Tensors(entries, scheme)

    def weight_at(key: str) -> Found:
        try:
            return SCHEMES[scheme](tensors, settings, key)
        except XbufError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
            raise FormatError(
                f"The {scheme} settings for tensor {quote(key)} are incomplete or invalid ({quote(error)}). "
                "Correct the config's quantization_config."
            ) from None

    is_remote = any(file.concurrency for file in catalog.files)
    weights = dict(filter(None, each(weight_at, list(entries), remote=is_remote)))
    dropped = {key for weight in weights.values() for key in weight.keys}
    for key in entries:
        if key not in dropped and key.endswith((*_PARTS, "_proj_scales")):
            raise tensors.contradiction(key, "belongs to no quantised weight")
        if key in weights and key not in dropped:
            raise tensors.contradiction(key, "is stored both quantised and not")
    return weights, dropped | {key for key in entries if weights and key.endswith(_ACTIVATIONS)}
