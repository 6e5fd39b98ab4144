"""Pulling a copy down the tree of a lazy buffer, until it reads from nodes that hold or compute elements."""

import bisect
import math
from collections.abc import Iterator
from typing import NamedTuple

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


def pull_box(node: Node, box: Box | None = None, *, logical: bool = False) -> list[Piece]:
    """Return the pieces that copy a box of a node, or all of it, into a row-major array."""
    if box is None or box == whole(node.shape):
        nest = Nest(0, 0, ((node.size, 1, 1),) if node.size > 1 else ())
        return pull(node, nest, logical=logical) if node.size else []
    return pull(node, Nest.of_box(node.shape, box), logical=logical) if all(box_sizes(box)) else []


def pull(node: Node, nest: Nest, casts: tuple[DType, ...] = (), *, logical: bool = False) -> list[Piece]:
    """Return the pieces that make a copy out of a node.

    They are ready to read: the addresses in a `Memory` node count bytes, and those in a strided tensor
    follow its strides. `logical` pieces say instead which elements are used: their addresses stay in
    row-major order, and they have no tables and no staging.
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
            elif isinstance(node, Take):
                for part in _along(node, nest, limit):
                    tabled = None if logical or len(node.runs) <= _FEW_RUNS else _tabled(node, part, casts)
                    pieces += tabled or []
                    waiting += [] if tabled else [(node.sliced, part, casts)]
            else:
                pieces += [Piece(node, part, casts) for part in _settle(node, nest, limit, logical)]
        except TooManyPiecesError:
            pieces.append(Piece(node.flat, nest, casts))
    return pieces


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


def _tabled(node: Take, nest: Nest, casts: tuple[DType, ...]) -> list[Piece] | None:
    """Return scattered indices as tables, if the axis is one plain loop in every piece of the child."""
    size, unit = node.shape[node.axis], math.prod(node.shape[node.axis + 1 :])
    length = node.child.shape[node.axis]
    moving = [loop for loop in nest.loops if loop[1] // unit % size]
    is_probe = any(abs(dst) >= _MARK // 2 for dst in (nest.dst, *(step for _, _, step in nest.loops)))
    if is_probe or any(step % unit or step >= size * unit for _, step, _ in moving):
        return None

    def in_child(address: int) -> int:
        return address // (size * unit) * (length * unit) + address % unit

    others = [
        (count, in_child(src), dst) for count, src, dst in nest.loops if (count, src, dst) not in moving
    ]
    src, dst = nest.unroll(moving)
    indices = node.indices[src // unit % size]
    tabled = []
    for piece in pull(node.child, Nest.of(in_child(nest.src), 0, [*others, (length, unit, _MARK)]), casts):
        marked = [loop for loop in piece.nest.loops if loop[0] == length and abs(loop[2]) == _MARK]
        if not marked or piece.table is not None or isinstance(piece.node, Computed):
            return None
        loop = piece.nest.loops.index(marked[0])
        # A reversed axis starts at its far end.
        turn, step = (0, marked[0][1]) if marked[0][2] > 0 else (length - 1, -marked[0][1])
        tabled.append(piece._replace(nest=piece.nest.part(loop, turn, turn + 1), table=(indices * step, dst)))
    return tabled
