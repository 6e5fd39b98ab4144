"""Putting parts of a tensor together from claims on its elements, which must agree where they overlap."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from xbuf._core import dtypes
from xbuf._core.dtypes import Array, DType
from xbuf._core.errors import PlanError
from xbuf._core.layout import Layout
from xbuf._core.nest import Box, Nest, block_sizes, box_sizes, box_slices, grid, whole
from xbuf._host import casts, memory
from xbuf._lazy import coverage, nodes, schedule
from xbuf._lazy.nodes import Node
from xbuf._lazy.pieces import Piece, pull, pull_box
from xbuf._lazy.schedule import BlockCache, Schedule

_CHECKED_AT_ONCE = 1 << 20


class Claim(NamedTuple):
    """The elements of a tensor at the nest's source addresses are those of `value` at its destination's."""

    nest: Nest
    value: Node
    owner: int
    """The process that can read the value."""
    name: str


@dataclass(frozen=True)
class Region:
    """A box of a tensor, with the claims on it addressed within the box."""

    name: str
    base: Node | None
    """What the elements that nobody claims are copied from."""
    box: Box
    claims: list[Claim]
    dtype: DType

    @staticmethod
    def of(
        name: str, base: Node | None, sizes: Sequence[int], box: Box, claims: Sequence[Claim], dtype: DType
    ) -> Region:
        """Select a box, from claims that have no carry between the axes of `sizes`."""
        if box != whole(sizes):
            claims = [
                claim._replace(nest=nest)
                for claim in claims
                for part in claim.nest.clip_to_box(sizes, box)
                for nest in part.into_box(sizes, box)
            ]
        return Region(name, base, box, list(claims), dtype)

    @cached_property
    def size(self) -> int:
        return math.prod(box_sizes(self.box))

    @cached_property
    def is_covered(self) -> bool:
        return coverage.covers([claim.nest for claim in self.claims], self.size)

    @property
    def may_overlap(self) -> bool:
        if len(self.claims) < 2 and all(_is_distinct(claim.nest) for claim in self.claims):
            return False
        return not self.is_covered or sum(claim.nest.size for claim in self.claims) > self.size

    def owned_by(self, owner: int) -> Region:
        mine = [claim for claim in self.claims if claim.owner == owner]
        return self if len(mine) == len(self.claims) else replace(self, claims=mine)


def _is_distinct(nest: Nest) -> bool:
    """Return whether each loop steps over all that the loops inside it reach."""
    reaches = itertools.accumulate(((count - 1) * step for count, step, _ in reversed(nest.loops)), initial=0)
    return all(step > reach for (_, step, _), reach in zip(reversed(nest.loops), reaches, strict=False))


def _in_memory(region: Region, piece: Piece) -> Array | None:
    """Return a region's bytes without a copy, if its one piece finds just those, in order, in host memory."""
    node, nest, converted, table = piece
    is_unbroken = nest.loops == ((region.size, region.dtype.itemsize, 1),)
    if converted or table or not (is_unbroken and isinstance(node, nodes.Memory)) or region.may_overlap:
        return None
    data, start = memory.bytes_under(node.array)
    return data[start + nest.src :][: region.size * region.dtype.itemsize]


class Assembler:
    """Fills regions with this process's claims, on whichever thread calls it."""

    def __init__(self, owner: int, chosen: DType | None) -> None:
        """`chosen` is the dtype that the caller asked for, to which rounding is no news."""
        self.owner = owner
        self.cache = BlockCache()
        self.rounded: str | None = None
        """A tensor in which a conversion has changed a value."""
        self._chosen = chosen

    def fill(self, regions: Sequence[Region], out: Array | None = None, *, shared: bool = False) -> Array:
        """Return the bytes of some regions, one after another, in `out` if that is given.

        With `shared`, the result may be the memory of a claim's value instead, and must not be written to.
        """
        unclaimed = [
            (at, piece)
            for at, region in enumerate(regions)
            if region.base and not region.is_covered
            for piece in pull_box(nodes.cast(region.base, region.dtype), region.box)
        ]
        claimed = [
            (at, piece)
            for at, region in enumerate(regions)
            for claim in region.claims
            for piece in pull(nodes.cast(claim.value, region.dtype), _once(claim.nest).reversed())
        ]
        is_single = shared and len(regions) == len(claimed) == 1
        if is_single and (ready := _in_memory(regions[0], claimed[0][1])) is not None:
            return ready
        ends = list(
            itertools.accumulate((region.size * region.dtype.itemsize for region in regions), initial=0)
        )
        data = memory.allocate(ends[-1]) if out is None else out[: ends[-1]]
        outs = [data[start:stop] for start, stop in itertools.pairwise(ends)]
        for pieces in filter(None, (unclaimed, claimed)):
            Schedule(pieces, cache=self.cache, most_threads=1).run(
                outs, lambda at: regions[at].name, stream=False
            )
        for region, part in zip(regions, outs, strict=True):
            self.check(region, part.view(region.dtype), region.may_overlap)
        return data

    def check(self, region: Region, held: Array, agreement: bool) -> None:
        """Compare each claim with what the region has come to hold: for rounding, and if asked, for agreement."""
        dtype, raw = region.dtype, dtypes.raw(region.dtype)
        # NumPy takes `None` for float64 when it compares dtypes.
        is_chosen = self._chosen is not None and dtype == self._chosen
        for claim in region.claims:
            may_round = not (is_chosen or self.rounded or _is_exact(claim.value.dtype, dtype))
            for wanted, there in self._pairs(claim, held) if agreement or may_round else ():
                if agreement and not np.array_equal(casts.convert(wanted, dtype).view(raw), there.view(raw)):
                    names = " and ".join(dict.fromkeys(each.name for each in region.claims))
                    raise PlanError(
                        f"Elements of {region.name} were read more than once, by {names}, and their copies no "
                        "longer agree. Nothing was saved. Make the copies equal, or save without views."
                    )
                if may_round and not self.rounded and _has_changed(wanted, there):
                    self.rounded = f"{region.name} from {wanted.dtype} to {dtype}"

    def _pairs(self, claim: Claim, held: Array) -> Iterator[tuple[Array, Array]]:
        """Yield blocks of a claim's values, each with the elements that it claims."""
        nest = claim.nest
        counts = [count for count, _, _ in nest.loops]
        values = nodes.Strided(claim.value, Layout(counts, [step for _, _, step in nest.loops], nest.dst))
        for box in grid(whole(counts), block_sizes(counts, _CHECKED_AT_ONCE)):
            yield schedule.read(values, box, self.cache), nest.source_view(held)[box_slices(box)]


def _once(nest: Nest) -> Nest:
    """Drop the loops that come back to the same elements; the check for agreement sees to those."""
    return nest._replace(loops=tuple(loop for loop in nest.loops if loop[1]))


def _has_changed(before: Array, after: Array) -> bool:
    """Return whether a conversion has changed a number. NaN is none."""
    wide = np.dtype("c16" if "c" in (before.dtype.kind, after.dtype.kind) else "f8")
    before, after = casts.convert(before, wide), casts.convert(after, wide)
    return bool(((before != after) & (before == before)).any())


def _is_exact(source: DType, target: DType) -> bool:
    """Return whether a conversion that succeeds has changed no value."""
    if source == target:
        return True
    if dtypes.kind(source) in ("bool", "int") and dtypes.kind(target) == "int":
        return True
    if dtypes.kind(source) == dtypes.kind(target) and dtypes.kind(source) in ("float", "complex"):
        return (
            casts.always_fits(source, target)
            and dtypes.float_info(source).nmant <= dtypes.float_info(target).nmant
        )
    return False
