"""Planning an upload: which parts of which shards are staged together, and where."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from xbuf._core.nest import Box, block_sizes, box_sizes, grid, whole
from xbuf._device.upload import Wanted
from xbuf._host import memory
from xbuf._lazy.pieces import source_step

# Batches this large hide the cost of starting one; larger ones leave the link idle for longer at the start.
_BATCH_BYTES = 64 << 20
# Shards that alternate in the file at less than this distance must be read together, or bytes are read twice.
_APART_BYTES = 1 << 20


class Part(NamedTuple):
    """A shard, or a chunk of one. Both boxes are within the whole leaf."""

    leaf: int
    shard: Box
    box: Box


class Batch(NamedTuple):
    """Parts that are read together, and the bytes of a slot that each is staged in."""

    parts: list[Part]
    places: list[slice]

    @property
    def nbytes(self) -> int:
        return self.places[-1].stop if self.places else 0


def make_batches(wanted: Sequence[Wanted], slot: int) -> list[Batch]:
    """Lay out every shard in batches of at most `slot` bytes, where that can be done."""
    usual = min(_BATCH_BYTES, slot)
    # The largest leaves go first. Their reads then touch all of a slot's pages, on many threads.
    order = sorted(range(len(wanted)), key=lambda number: -wanted[number].node.size)
    groups = [
        [(part, memory.round_up(wanted[number].node.nbytes_of(part.box), memory.ALIGNMENT)) for part in parts]
        for number in order
        for parts in _together(number, wanted[number], usual, slot)
    ]
    totals = [sum(size for _, size in group) for group in groups]
    room, batches = max([usual, *totals]), list[Batch]()
    for group, total in zip(groups, totals, strict=True):
        if not batches or batches[-1].nbytes + total > room:
            batches.append(Batch([], []))
        for part, size in group:
            batches[-1].places.append(slice(batches[-1].nbytes, batches[-1].nbytes + size))
            batches[-1].parts.append(part)
    return batches


def _together(number: int, leaf: Wanted, usual: int, largest: int) -> Iterator[list[Part]]:
    """Yield the parts of a leaf that should share their reads. A shard stays whole if it can: chunks compile."""
    shards = list(leaf.shards)
    if not shards:
        return
    sizes, nbytes = box_sizes(shards[0]), leaf.node.nbytes_of(shards[0])
    if nbytes * len(shards) <= usual:
        yield [Part(number, shard, shard) for shard in shards]
        return
    steps = [source_step(leaf.node, shards[0], axis) for axis in range(len(sizes))]
    split = [axis for axis in range(len(sizes)) if len({shard[axis] for shard in shards}) > 1]
    alternate = [
        axis for axis in split if steps[axis] * sizes[axis] * leaf.node.dtype.itemsize < _APART_BYTES
    ]
    bands: dict[Box, list[Box]] = {}
    for shard in shards:
        bands.setdefault(tuple(shard[axis] for axis in split if axis not in alternate), []).append(shard)
    for band in bands.values():
        block = sizes
        if nbytes * len(band) > largest:
            limit = max(1, usual // len(band) // leaf.node.dtype.itemsize)
            block = block_sizes(sizes, limit, sorted(range(len(sizes)), key=steps.__getitem__, reverse=True))
        for chunk in grid(whole(sizes), block):
            yield [Part(number, shard, _shifted(chunk, shard)) for shard in band]


def _shifted(chunk: Box, shard: Box) -> Box:
    return tuple(
        (origin + start, origin + stop) for (start, stop), (origin, _) in zip(chunk, shard, strict=True)
    )
