"""The operation that gives a quantised weight's values, and the model that is made of such weights."""

import math
from dataclasses import replace

import numpy as np

from xbuf._core.boxes import Box, box_sizes, whole
from xbuf._core.dtypes import FLOAT32, Array, DType
from xbuf._core.errors import FormatError
from xbuf._expr import models, ops
from xbuf._expr.ops import CatalogRef, Computed, Op
from xbuf._families import schemes
from xbuf._families.weights import Matrix, Weight
from xbuf._formats import side_files as sides
from xbuf._formats.catalog import Codec
from xbuf._formats.faults import quote
from xbuf._host import copying, decoders
from xbuf._host.decoders import Decoder


class Dequantise(Computed):
    """The float32 matrix of a `Weight`. A block needs its own codes, and the scales and zeros of its own groups."""

    cut, temporaries, is_quantised = (0, 1), 0.25, True
    block_limit = copying.DECODED_BLOCK

    def __init__(self, ref: CatalogRef, weight: Weight) -> None:
        self._weight, inputs = weight, list[Op]()
        for matrix in filter(None, (weight.codes, weight.scales, weight.zeros)):
            inputs.append(ops.reshape(ref.tensor(matrix.key), matrix.stored_shape))
        keys = filter(None, (weight.group_index, weight.table_key, *weight.scale_keys))
        inputs += [ops.reshape(tensor, [tensor.size]) for tensor in map(ref.tensor, keys)]
        super().__init__(weight.codes.shape, FLOAT32, inputs)

    def widen(self, box: Box) -> Box:
        return self._weight.codes.aligned(box)

    def _groups(self, box: Box) -> Box:
        """Return the box of the scales that a block needs."""
        weight = self._weight
        return tuple(
            (0, weight.scales.shape[axis])
            if weight.is_shuffled and axis == weight.input_axis
            else (weight.group_of(axis, low), weight.group_of(axis, high - 1) + 1)
            for axis, (low, high) in enumerate(box)
        )

    def needs(self, box: Box) -> list[tuple[Op, Box]]:
        weight, groups = self._weight, self._groups(box)
        boxes = [weight.codes.stored_box(box), weight.scales.stored_box(groups)]
        boxes += [weight.zeros.stored_box(groups)] if weight.zeros else []
        boxes += [(box[weight.input_axis],)] if weight.group_index else []
        return list(
            zip(self.inputs, [*boxes, *(whole(op.shape) for op in self.inputs[len(boxes) :])], strict=True)
        )

    def decoder(self, box: Box, operands: list[Array]) -> Decoder:
        weight, groups, given = self._weight, self._groups(box), iter(operands)
        (top, _), (left, _) = groups
        codes, scales = next(given), next(given)
        # `decode_scales` may overwrite floats, so it gets a copy even of float32.
        if scales.dtype.kind not in "iu" and (scales.dtype != FLOAT32 or weight.decode_scales):
            scales, stored = np.empty(scales.shape, FLOAT32), scales
            copying.copy_into(scales, stored)
        decoder = Decoder(
            (box[0][1] - box[0][0], box[1][1] - box[1][0]),
            codes,
            weight.codes.packing,
            weight.codes.bits,
            row_groups=(weight.group_of(0, np.arange(*box[0])) - top).astype(np.int32),
            group=weight.group[1],
            phase=box[1][0] % weight.group[1],
        )
        if weight.zeros or weight.zero_offset:
            zeros = (
                _numbers(weight.zeros, next(given), groups) if weight.zeros else np.zeros(box_sizes(groups))
            )
            decoder = decoder._replace(zeros=np.add(zeros, weight.zero_offset, dtype=np.float32, order="C"))
        if weight.group_index:
            (start, stop), index = groups[weight.input_axis], next(given)
            in_order = weight.group_of(weight.input_axis, np.arange(*box[weight.input_axis]))
            if (
                index.min() < start
                or index.max() >= stop
                or not (weight.is_shuffled or (index == in_order).all())
            ):
                raise FormatError(
                    f"Tensor {quote(weight.group_index)} names a group that the config does not allow. "
                    "Check its group_size and desc_act, or download the checkpoint again."
                )
            index = (index - start).astype(np.int32)
            decoder = (
                decoder._replace(column_groups=index)
                if weight.input_axis
                else decoder._replace(row_groups=index)
            )
        if (table := next(given) if weight.table_key else weight.table) is not None:
            decoder = decoder._replace(table=np.asarray(table, np.float32))
        if weight.decode_scales:
            with np.errstate(all="ignore"):
                scales = weight.decode_scales(scales, top * weight.scales.shape[1] + left, *given)
        return decoder._replace(scales=np.ascontiguousarray(scales, np.float32))

    def compute(self, box: Box, operands: list[Array]) -> Array:
        return self.decoder(box, operands).values()


def _numbers(matrix: Matrix, stored: Array, box: Box) -> Array:
    corners = zip(box, matrix.aligned(box), strict=True)
    crop = tuple(slice(low - start, high - start) for (low, high), (start, _) in corners)
    return decoders.unpack(stored, matrix.packing, matrix.bits)[crop]


def dequantised(ref: CatalogRef, dtype: DType) -> CatalogRef:
    """Return the model with floats of `dtype` in place of its quantised weights, and without their scales."""
    entries = ref.catalog.entries
    weights, dropped = schemes.find(ref.catalog, ref.side_files)
    values = {}
    for key, weight in weights.items():
        op = (
            ops.reshape(Dequantise(ref, weight), weight.shape)
            if math.prod(weight.shape)
            else ops.Zeros(weight.shape, FLOAT32)
        )
        values[key] = (
            ops.Transpose(op, [*range(len(op.shape) - 2), len(op.shape) - 1, len(op.shape) - 2])
            if weight.is_transposed
            else op
        )
    # GGUF's blocks are floats from the start, and only have to be rounded.
    values |= {
        key: ref.tensor(key)
        for key, entry in entries.items()
        if isinstance(entry.codec, Codec) and entry.codec.block
    }
    new_keys = {weight.codes.key: key for key, weight in weights.items()}
    kept = {
        new_keys.get(key, key): entry
        for key, entry in entries.items()
        if key in new_keys or key not in dropped
    }
    side_files: sides.SideFiles = sides.Without(ref.side_files, schemes.CONFIG_FILES)
    if (plain := models.unquantised(config := ref.side_files.config())) != config:
        given = sides.Given({sides.CONFIG: sides.as_json(plain)})
        side_files = sides.Layered(sides.Without(side_files, [sides.CONFIG]), given)
    expressions = {key: op for key, op in ref.expressions.items() if key in kept}
    model = CatalogRef(replace(ref.catalog, entries=kept), expressions, side_files)
    return models.with_ops(model, {key: ops.cast(op, dtype) for key, op in values.items()})
