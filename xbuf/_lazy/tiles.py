"""Cutting pieces into tiles: copies small enough to go through the cache, held as rows of one array.

Pieces of one form are cut together, so Python's work grows with the number of views and shards, and
not with the number of stacked tensors or of tiles.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from xbuf._core.dtypes import Array, DType
from xbuf._core.nest import Loop, Nest, block_sizes
from xbuf._files.source import Source
from xbuf._host import copying, memory
from xbuf._host.copying import Form
from xbuf._lazy.nodes import Memory, Stored
from xbuf._lazy.pieces import Piece

SOURCE = 8
"""The column after those of a step, which numbers the tile's source."""

# The bytes of a file that are read into the scratch at once; they should still be in L2 when they are copied.
WINDOW_BYTES = 512 << 10
# A transpose writes whole cache lines only if its band has a multiple of this many rows.
_ROW_UNIT = 64
# Fewer rows than this make the runs in the destination too short.
_LEAST_ROWS = 128
# How far a band may outgrow the window to get its rows.
_STRETCH = 6


class _Kind(NamedTuple):
    """What pieces must share in order to be cut alike."""

    loops: tuple[Loop, ...]
    dtypes: tuple[DType, ...]
    window: int
    sparse: int | None
    """The innermost loop whose gaps are not worth reading through, or -1. `None` for a source in memory."""


class Tiles:
    """The tiles of some pieces.

    `table` has the columns of a step, with OFFSET and LENGTH the range that each tile needs of its source,
    and then SOURCE, which counts through `sources`.
    """

    def __init__(self, pieces: Sequence[tuple[int, Piece]], window: int) -> None:
        """Cut pieces, each given with the number of its destination. No window should exceed `window` bytes."""
        self.sources: list[Source | Array] = []
        self.forms: dict[Form, int] = {}
        self._window = window
        self._numbers: dict[int, int] = {}
        # Single rows are gathered in lists, as a call of NumPy for each would cost more than all the rest.
        self._rows: defaultdict[_Kind, list[tuple[int, int, int, int]]] = defaultdict(list)
        self._tables: defaultdict[_Kind, list[Array]] = defaultdict(list)
        self._siblings: defaultdict[int, list[Nest]] = defaultdict(list)
        self._filled: dict[tuple[int, int], int] = {}
        for _, piece in pieces:
            self._siblings[id(piece.node)].append(piece.nest)
        for out, piece in pieces:
            self._add(out, piece)
        for kind, rows in self._rows.items():
            self._tables[kind].append(np.array(rows, np.int64))
        cut = [
            part for kind, tables in self._tables.items() for part in self._cut(kind, np.concatenate(tables))
        ]
        self.table = np.concatenate(cut) if cut else np.empty((0, SOURCE + 1), np.int64)

    def _number(self, key: object, source: Source | Array) -> int:
        number = self._numbers.setdefault(id(key), len(self.sources))
        if number == len(self.sources):
            self.sources.append(source)
        return number

    def _add(self, out: int, piece: Piece) -> None:
        node, nest, casts, table = piece
        if isinstance(node, Memory):
            data, start = memory.bytes_under(node.array)
            kind = _Kind(nest.loops, (node.dtype, *casts), min(copying.BLOCK_BYTES, self._window), None)
            number, src = self._number(node, data), start + nest.src
            if table is None:
                self._rows[kind].append((number, src, out, nest.dst))
            else:
                self._tables[kind].append(_columns(number, src + table[0], out, nest.dst + table[1]))
            return

        assert isinstance(node, Stored)
        entry = node.contents.catalog.entries.get(node.keys[0]) or node.entries()[0]
        source, itemsize = entry.source.local or entry.source, entry.dtype.itemsize
        stacked = len(node.keys) > 1
        outer = [loop for loop in nest.loops if loop[1] >= node.tensor_size] if stacked else []
        loops = nest.loops[len(outer) :]
        kind = _Kind(
            tuple((count, src * itemsize, dst) for count, src, dst in loops),
            # They differ once the checkpoint has been saved over with another dtype.
            (node.dtype, *casts) if entry.dtype == node.dtype else (entry.dtype, node.dtype, *casts),
            min(source.request // 2 or WINDOW_BYTES, self._window),
            self._sparse(node, loops, source.gap // itemsize),
        )
        if not stacked and table is None:
            self._rows[kind].append(
                (self._number(source, source), entry.offset + nest.src * itemsize, out, nest.dst)
            )
            return
        address, dst = nest.unroll(outer)
        if table is not None:
            address, dst = np.add.outer(address, table[0]).ravel(), np.add.outer(dst, table[1]).ravel()
        tensor, address = (
            np.divmod(address, node.tensor_size) if stacked else (np.zeros_like(address), address)
        )
        sources, which, offsets = node.places()
        numbers = np.zeros(len(sources), np.int64)
        for at in np.flatnonzero(np.bincount(which[tensor])).tolist():
            source = sources[at].local or sources[at]
            numbers[at] = self._number(source, source)
        self._tables[kind].append(
            _columns(numbers[which[tensor]], offsets[tensor] + address * itemsize, out, dst)
        )

    def _sparse(self, node: Stored, loops: Sequence[Loop], gap: int) -> int:
        """Return the innermost loop with wide gaps that the other shards of the node do not fill."""
        for at in reversed(range(len(loops))):
            step = loops[at][1]
            if step - _span(loops[at + 1 :]) > gap:
                if (id(node), step) not in self._filled:
                    spans = {
                        nest.src % step: _span(loop for loop in nest.loops if loop[1] < step)
                        for nest in self._siblings[id(node)]
                    }
                    self._filled[id(node), step] = sum(spans.values())
                if step - self._filled[id(node), step] > gap:
                    return at
        return -1

    def _cut(self, kind: _Kind, starts: Array) -> Iterable[Array]:
        """Yield the tiles of the pieces of one kind, given the source, offset, out and element of each."""
        itemsize = kind.dtypes[-1].itemsize
        # A repeated source goes outermost, so that the inner loop stays a contiguous one.
        loops = sorted(
            ((count, src, dst * itemsize) for count, src, dst in kind.loops), key=lambda loop: loop[1] != 0
        )
        form = Form(tuple(loops), kind.dtypes)
        block, gathered = (form.block(kind.window), None) if kind.sparse is None else _block(form, kind)
        # Along each loop there are whole blocks, and maybe a rest.
        choices = [
            [(size, count // size, 0), *([(count % size, 1, count - count % size)] if count % size else [])]
            for (count, _, _), size in zip(loops, block, strict=True)
        ]
        for choice in itertools.product(*choices):
            tile = [(size, src, dst) for (size, _, _), (_, src, dst) in zip(choice, loops, strict=True)]
            rows, pitch = (1, 0) if gathered is None else tile[gathered][:2]
            length = (
                _span(loop for at, loop in enumerate(tile) if at != gathered) - 1 + kind.dtypes[0].itemsize
            )
            if gathered is not None:
                tile[gathered] = (rows, length, tile[gathered][2])
            number = self.forms.setdefault(
                Form(tuple(loop for loop in tile if loop[0] > 1), kind.dtypes), len(self.forms)
            )
            both = list(zip(choice, loops, strict=True))
            first = Nest(
                sum(at * src for (_, _, at), (_, src, _) in both),
                sum(at * dst for (_, _, at), (_, _, dst) in both),
                (),
            )
            src, dst = first.unroll(
                (times, size * src, size * dst) for (size, times, _), (_, src, dst) in both if times > 1
            )
            table = np.empty((len(starts), len(src), SOURCE + 1), np.int64)
            table[:] = 0, length, rows, pitch, number, 0, 0, 0, 0
            table[..., SOURCE], table[..., copying.OUT] = starts[:, :1], starts[:, 2:3]
            table[..., copying.OFFSET] = starts[:, 1:2] + src
            table[..., copying.DST] = starts[:, 3:] * itemsize + dst
            yield table.reshape(-1, SOURCE + 1)


def _columns(*columns: int | Array) -> Array:
    return np.stack(np.broadcast_arrays(*columns), axis=1)


def _span(loops: Iterable[Loop]) -> int:
    return 1 + sum((count - 1) * step for count, step, _ in loops)


def _block(form: Form, kind: _Kind) -> tuple[tuple[int, ...], int | None]:
    """Return the loop counts of a tile of a file, and the loop, if any, whose turns are read one by one."""
    assert kind.sparse is not None
    loops, across = form.loops, form.across
    # Moving the repeats to the front has shifted the other loops.
    sparse = kind.sparse + sum(step == 0 for _, step, _ in loops) if kind.sparse >= 0 else -1

    def dense(limit: int, outermost: int) -> list[int]:
        """Take as much as one read of `limit` bytes holds, from the innermost loop outward."""
        counts, span = [1 if step else count for count, step, _ in loops], form.dtypes[0].itemsize
        for at in range(len(loops) - 1, outermost, -1):
            count, step, _ = loops[at]
            counts[at] = min(count, max(1, (limit - span) // step + 1)) if step else count
            span += (counts[at] - 1) * step
            if counts[at] < count:
                break
        return counts

    counts, gathered = dense(kind.window, sparse), None
    if across is not None and counts[across] < loops[across][0]:
        rows = min(loops[across][0], max(_LEAST_ROWS, counts[across] - counts[across] % _ROW_UNIT))
        if across > sparse and rows * loops[across][1] <= _STRETCH * kind.window:
            counts = dense(_STRETCH * kind.window, across)
        else:
            counts, gathered = dense(kind.window // rows, max(across, sparse)), across
        counts[across] = rows
    most = max(1, 2 * _STRETCH * kind.window // max(dtype.itemsize for dtype in form.dtypes))
    return block_sizes(counts, most), gathered
