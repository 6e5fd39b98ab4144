"""Pulling a copy down the tree of a lazy buffer, until it reads from nodes that hold or compute elements."""

import bisect
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from xbuf._core.dtypes import Array, DType
from xbuf._core.layout import row_major
from xbuf._core.nest import Box, Nest, TooManyPiecesError, box_sizes, whole
from xbuf._lazy.nodes import Cast, Computed, Concat, Memory, Node, Stored, Strided, Take

# Planning a piece costs about as much as copying this many elements, so smaller ones are staged instead.
_WORTH_A_PIECE = 1 << 15
_FEW_PIECES = 256
# Up to this many stretches, `take` is slices, which can be transposed in bands.
_FEW_RUNS = 128
# A destination step that no real loop has, by which a probe's loop is known again.
_MARK = 1 << 200


class Piece(NamedTuple):
    """A copy out of a `Stored`, `Memory` or `Computed` node."""

    node: Node
    nest: Nest
    casts: tuple[DType, ...]
    """The dtypes that the values pass through after the node's own."""
    table: tuple[Array, Array] | None = None
    """Offsets in the source and the destination, at each pair of which the nest is repeated."""


def pull_box(
    node: Node, box: Box | None = None, *, logical: bool = False, takes: bool = False
) -> list[Piece]:
    """Return the pieces that copy a box of a node, or all of it, into a row-major array."""
    if box is None or box == whole(node.shape):
        nest = Nest(0, 0, ((node.size, 1, 1),) if node.size > 1 else ())
        return pull(node, nest, logical=logical, takes=takes) if node.size else []
    return (
        pull(node, Nest.of_box(node.shape, box), logical=logical, takes=takes) if all(box_sizes(box)) else []
    )


def pull(
    node: Node, nest: Nest, casts: tuple[DType, ...] = (), *, logical: bool = False, takes: bool = False
) -> list[Piece]:
    """Return the pieces that make a copy out of a node.

    They are ready to read: the addresses in a `Memory` node count bytes, and those in a strided tensor
    follow its strides. `logical` pieces say instead which elements are used: their addresses stay in
    row-major order, and they have no tables and no staging. With `takes`, pieces stop at a scattered `take`.
    """
    pieces: list[Piece] = []
    waiting = [(node, nest, casts)]
    while waiting:
        node, nest, casts = waiting.pop()
        limit = math.inf if logical else max(_FEW_PIECES, nest.size // _WORTH_A_PIECE)
        try:
            if isinstance(node, Cast):
                waiting.append((node.child, nest, (node.dtype, *casts)))
            elif isinstance(node, Strided):
                parts = nest.through(node.shape, node.layout.strides, node.layout.offset, limit)
                waiting += [(node.child, part, casts) for part in parts]
            elif isinstance(node, Concat):
                for part in _along(node, nest, limit):
                    waiting += [(child, inner, casts) for child, inner in _children(node, part)]
            elif isinstance(node, Take) and takes and is_scattered(node):
                pieces += [Piece(node, part, casts) for part in _along(node, nest, limit)]
            elif isinstance(node, Take) and node.gathers and not logical:
                waiting.append((node.gathered, nest, casts))
            elif isinstance(node, Take):
                for part in _along(node, nest, limit):
                    tabled = None if logical or not is_scattered(node) else _tabled(node, part, casts)
                    pieces += tabled or []
                    waiting += [] if tabled else [(node.sliced, part, casts)]
            else:
                pieces += [Piece(node, part, casts) for part in _settle(node, nest, limit, logical)]
        except TooManyPiecesError:
            pieces.append(Piece(node.flat, nest, casts))
    return pieces


def source_step(node: Node, box: Box, axis: int) -> float:
    """Return how many elements apart in the source two neighbours along an axis are."""
    pair = tuple((start, min(stop, start + 1 + (at == axis))) for at, (start, stop) in enumerate(box))
    pieces = pull_box(node, pair, logical=True)
    if len(pieces) > 1 or not pieces[0].nest.loops:
        return math.inf
    leaf, nest = pieces[0].node, pieces[0].nest
    if isinstance(leaf, Computed):
        spans = box_sizes(nest.bounding_box(leaf.shape))
        if any(size > 1 and at not in leaf.cut for at, size in enumerate(spans)):
            return 0
    return nest.loops[0][1]


def _settle(node: Node, nest: Nest, limit: float, logical: bool) -> list[Nest]:
    if isinstance(node, Memory):
        return nest.through(node.shape, node.array.strides, 0, limit)
    if isinstance(node, Computed):
        return nest.without_carry(row_major(node.shape)[:-1], limit)
    assert isinstance(node, Stored)
    if len(node.keys) > 1:
        return nest.without_carry([node.tensor_size], limit)
    entry = node.entries()[0]
    return [nest] if logical or entry.strides is None else nest.through(entry.shape, entry.strides, 0, limit)


def _along(node: Concat | Take, nest: Nest, limit: float) -> list[Nest]:
    """Cut a nest so that its index along the node's axis is linear in its counters."""
    unit = math.prod(node.shape[node.axis + 1 :])
    return nest.without_carry([unit * node.shape[node.axis], unit], limit)


def _children(node: Concat, nest: Nest) -> Iterator[tuple[Node, Nest]]:
    size, unit = node.shape[node.axis], math.prod(node.shape[node.axis + 1 :])
    first, last = nest.coordinate(unit, size)
    for at in range(bisect.bisect_right(node.starts, first) - 1, bisect.bisect_right(node.starts, last)):
        start, stop = node.starts[at], node.starts[at + 1]
        for part in nest.clip(start, stop, unit, size) if start < stop else ():
            sizes, strides = (node.size // (size * unit), size * unit), ((stop - start) * unit, 1)
            for inner in part.through(sizes, strides, -start * unit):
                yield node.children[at], inner


def is_scattered(node: Take) -> bool:
    """Return whether a `take` has too many stretches to be handled as slices."""
    return len(node.runs) > _FEW_RUNS


def picks(node: Take, nest: Nest) -> tuple[Array, Nest, Nest] | None:
    """Split a copy out of a `take`, if no loop moves along both its axis and another.

    The result is the indices that it picks, the loops that pick them, and the copy out of the child that
    is repeated for each, as it is for index 0 and destination 0.
    """
    size, unit = node.shape[node.axis], math.prod(node.shape[node.axis + 1 :])
    moving = [loop for loop in nest.loops if loop[1] // unit % size]
    if any(step % unit or step >= size * unit for _, step, _ in moving):
        return None

    def in_child(address: int) -> int:
        return address // (size * unit) * (node.child.shape[node.axis] * unit) + address % unit

    others = [(n, in_child(src), dst) for n, src, dst in nest.loops if (n, src, dst) not in moving]
    indices = node.indices[nest.unroll(moving)[0] // unit % size]
    return indices, nest._replace(loops=tuple(moving)), Nest.of(in_child(nest.src), 0, others)


def _tabled(node: Take, nest: Nest, casts: tuple[DType, ...]) -> list[Piece] | None:
    """Return scattered indices as tables. A probe of the child's whole axis finds where each index lies."""
    is_probe = any(abs(dst) >= _MARK // 2 for dst in (nest.dst, *(step for _, _, step in nest.loops)))
    if is_probe or not (picked := picks(node, nest)):
        return None
    indices, moving, each = picked
    order = np.argsort(indices)
    indices, dst = indices[order], moving.unroll(moving.loops)[1][order]
    length, unit = node.child.shape[node.axis], math.prod(node.shape[node.axis + 1 :])
    tabled = []
    for piece in pull(node.child, Nest.of(each.src, 0, [*each.loops, (length, unit, _MARK)]), casts):
        if piece.table is not None or isinstance(piece.node, Computed):
            return None
        first = (piece.nest.dst + _MARK // 2) // _MARK
        marked = [(n, src, step // _MARK) for n, src, step in piece.nest.loops if abs(step) >= _MARK]
        offsets, held = Nest(0, first, ()).unroll(marked)
        starts = np.searchsorted(indices, held)
        times = np.searchsorted(indices, held, "right") - starts
        if total := times.sum():
            wanted = np.arange(total) + np.repeat(starts + times - np.cumsum(times), times)
            loops = tuple(loop for loop in piece.nest.loops if abs(loop[2]) < _MARK)
            rest = Nest(piece.nest.src, piece.nest.dst - first * _MARK, loops)
            tabled.append(piece._replace(nest=rest, table=(np.repeat(offsets, times), dst[wanted])))
    return tabled
