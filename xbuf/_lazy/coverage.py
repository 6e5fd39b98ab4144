"""Which elements of which tensors some views read."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from xbuf._core.dtypes import Array
from xbuf._core.nest import Box, Loop, Nest
from xbuf._lazy.nodes import Computed, Contents, Node, Stored, Take, walk
from xbuf._lazy.pieces import picks, pull, pull_box
from xbuf._lazy.takes import picking

_MASK_SIZE = 1 << 24


def by_key(node: Stored, nest: Nest) -> Iterator[tuple[str, Nest]]:
    """Split a logical piece of stacked tensors into a nest for each tensor."""
    outer = [loop for loop in nest.loops if loop[1] >= node.tensor_size]
    if not outer:
        yield node.keys[nest.src // node.tensor_size], nest._replace(src=nest.src % node.tensor_size)
        return
    addresses, starts = nest.unroll(outer)
    for address, dst in zip(addresses.tolist(), starts.tolist(), strict=True):
        tensor, src = divmod(address, node.tensor_size)
        yield node.keys[tensor], Nest(src, dst, nest.loops[len(outer) :])


def mask(nests: Iterable[Nest], size: int) -> Array:
    """Return which of the first `size` source addresses the nests visit."""
    visited = np.zeros(size, bool)
    for nest in nests:
        nest.source_view(visited)[...] = True
    return visited


def covers(nests: Sequence[Nest], size: int) -> bool:
    """Return whether the nests visit every source address below `size`."""
    if sum(nest.size for nest in nests) < size:
        return False
    merged = _union(nests)
    if not size or _sources(0, [(size, 1, 0)]) in merged:
        return True
    for start in range(0, size, _MASK_SIZE):
        stop = min(start + _MASK_SIZE, size)
        parts = (part._replace(src=part.src - start) for nest in merged for part in nest.clip(start, stop))
        if not mask(parts, stop - start).all():
            return False
    return True


def _sources(src: int, loops: Iterable[Loop]) -> Nest:
    return Nest.of(src, 0, [(count, step, 0) for count, step, _ in loops if step])


def _union(nests: Sequence[Nest]) -> set[Nest]:
    """Return fewer nests that visit the same source addresses, by joining those whose inner runs touch."""
    found = {_sources(nest.src, nest.loops) for nest in nests}
    while len(found) > 1:
        groups: defaultdict[tuple[Loop, ...], list[list[int]]] = defaultdict(list)
        for src, _, loops in sorted(found):
            has_run = bool(loops) and loops[-1][1] == 1
            stop, spans = src + (loops[-1][0] if has_run else 1), groups[loops[:-1] if has_run else loops]
            if spans and src <= spans[-1][1]:
                spans[-1][1] = max(spans[-1][1], stop)
            else:
                spans.append([src, stop])
        joined = {
            _sources(low, [*outer, (high - low, 1, 0)])
            for outer, spans in groups.items()
            for low, high in spans
        }
        if len(joined) == len(found):
            break
        found = joined
    return found


def reads(node: Node, box: Box | None = None) -> Iterator[tuple[Stored, Nest]]:
    """Yield the logical pieces of stored tensors that a box of a node is made from, through any function."""
    blocks: defaultdict[Computed, set[Box]] = defaultdict(set)
    waiting = pull_box(node, box, logical=True, takes=True)
    while waiting:
        leaf, nest, _, _ = waiting.pop()
        if isinstance(leaf, Take) and (picked := picks(leaf, nest)):
            # The order does not matter here, and sorted indices have few stretches.
            waiting += pull_box(picking(leaf, picked[2], np.unique(picked[0])), logical=True)
        elif isinstance(leaf, Take):
            waiting += pull(leaf, nest, logical=True)
        elif isinstance(leaf, Stored):
            yield leaf, nest
        elif isinstance(leaf, Computed):
            blocks[leaf].add(leaf.widen(nest.bounding_box(leaf.shape)))
    for computed, boxes in blocks.items():
        for need in {need for block in boxes for need in computed.needs(block)}:
            yield from reads(*need)


def unused(roots: Iterable[Node]) -> dict[Contents, list[str]]:
    """Return the keys that the nodes do not read whole, for each checkpoint that they refer to."""
    used: defaultdict[Contents, defaultdict[str, list[Nest]]] = defaultdict(lambda: defaultdict(list))
    for root in roots:
        for node in walk(root):
            if isinstance(node, Stored) and not node.size:
                used[node.contents].update({key: [] for key in node.keys})
        for stored, nest in reads(root):
            for key, part in by_key(stored, nest):
                used[stored.contents][key].append(part)
    return {
        contents: [
            key
            for key, entry in contents.catalog.entries.items()
            if key not in found or not covers(found[key], math.prod(entry.shape))
        ]
        for contents, found in used.items()
    }
