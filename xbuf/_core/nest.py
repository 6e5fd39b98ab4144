"""Loop nests: the one description of a strided copy.

A nest visits `src + sum(i * src_step)` and `dst + sum(i * dst_step)` for every combination of its loop
counters. Pulling a nest through a layout replaces its source addresses with the layout's. That is
linear only while no counter carries from one axis of the layout into the next, so a nest is first cut
into parts that have no carry.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from xbuf._core.dtypes import Array
from xbuf._core.layout import row_major, runs

Loop: TypeAlias = tuple[int, int, int]
"""A count, a step in the source and a step in the destination."""
Box: TypeAlias = tuple[tuple[int, int], ...]
"""A start and a stop on each axis."""


class TooManyPiecesError(Exception):
    """A nest falls into more parts than the caller wants to handle."""


class Nest(NamedTuple):
    """A copy of at least one element. Loops are in order of falling source step, which is never negative."""

    src: int
    dst: int
    loops: tuple[Loop, ...]

    @staticmethod
    def of(src: int, dst: int, loops: Iterable[Loop]) -> Nest:
        """Return the nest with the fewest loops that makes this copy."""
        forward = []
        for count, src_step, dst_step in loops:
            if count > 1 and src_step < 0:
                src, dst = src + (count - 1) * src_step, dst + (count - 1) * dst_step
                forward.append((-src_step, -dst_step, count))
            elif count > 1:
                forward.append((src_step, dst_step, count))
        merged: list[Loop] = []
        for src_step, dst_step, count in sorted(forward, reverse=True):
            if merged and merged[-1][1:] == (count * src_step, count * dst_step):
                count *= merged.pop()[0]
            merged.append((count, src_step, dst_step))
        return Nest(src, dst, tuple(merged))

    @staticmethod
    def of_box(sizes: Sequence[int], box: Box) -> Nest:
        """Return the copy of a box of a row-major array into a row-major array of the box's size."""
        steps, counts = row_major(sizes), box_sizes(box)
        start = sum(low * step for (low, _), step in zip(box, steps, strict=True))
        return Nest.of(start, 0, zip(counts, steps, row_major(counts), strict=True))

    @property
    def size(self) -> int:
        return math.prod(count for count, _, _ in self.loops)

    @property
    def end(self) -> int:
        """One past the highest source address."""
        return self.src + sum((count - 1) * step for count, step, _ in self.loops) + 1

    def reversed(self) -> Nest:
        """Return the same copy in the other direction."""
        return Nest.of(self.dst, self.src, ((count, dst, src) for count, src, dst in self.loops))

    def part(self, loop: int, start: int, stop: int) -> Nest:
        """Return the nest with one counter held to a range. A loop of one turn is dropped."""
        _, src_step, dst_step = self.loops[loop]
        kept = ((stop - start, src_step, dst_step),) if stop - start > 1 else ()
        loops = self.loops[:loop] + kept + self.loops[loop + 1 :]
        return Nest(self.src + start * src_step, self.dst + start * dst_step, loops)

    def without_carry(self, units: Sequence[int], limit: float = math.inf) -> list[Nest]:
        """Cut the nest so that within each part `address % unit` never wraps, for each of the units."""
        done, waiting = [], [self]
        while waiting:
            nest = waiting.pop()
            parts = next(filter(None, map(nest._cut_at_carry, units)), None)
            if parts is None:
                done.append(nest)
            else:
                waiting += parts[::-1]
            if len(done) + len(waiting) > limit:
                raise TooManyPiecesError
        return done

    def _cut_at_carry(self, unit: int) -> list[Nest] | None:
        reach = self.src % unit + sum((count - 1) * (step % unit) for count, step, _ in self.loops)
        if reach < unit:
            return None
        loop = max(range(len(self.loops)), key=lambda at: self.loops[at][1] % unit)
        count, step, dst_step = self.loops[loop]
        period = unit // math.gcd(step, unit)
        if count >= 2 * period:
            # Every `period` turns advance by whole units: those become a loop of their own.
            folded = (count // period, period * step, period * dst_step), (period, step, dst_step)
            loops = sorted(self.loops[:loop] + folded + self.loops[loop + 1 :], key=lambda each: -each[1])
            rest = [self.part(loop, count - count % period, count)] if count % period else []
            return [Nest(self.src, self.dst, tuple(loops)), *rest]
        others = reach - (count - 1) * (step % unit)
        fitting = max(1, (unit - 1 - others) // (step % unit) + 1)
        return [self.part(loop, 0, fitting), self.part(loop, fitting, count)]

    def through(
        self, sizes: Sequence[int], strides: Sequence[int], offset: int, limit: float = math.inf
    ) -> list[Nest]:
        """Replace the source addresses, which count through `sizes` in row-major order, with a layout's."""
        axes = runs(sizes, strides)
        units = row_major([size for size, _ in axes])

        def place(address: int) -> int:
            return sum(
                digit * stride for digit, (_, stride) in zip(digits(address, units), axes, strict=True)
            )

        return [
            Nest.of(offset + place(nest.src), nest.dst, [(n, place(src), dst) for n, src, dst in nest.loops])
            for nest in self.without_carry(units[:-1], limit)
        ]

    def coordinate(self, unit: int, size: int = 0) -> tuple[int, int]:
        """Return the first and last value of `address // unit % size`, which must not carry. 0 is no wrap."""
        first, steps = self._coordinate(unit, size)
        return first, first + sum((loop[0] - 1) * step for loop, step in zip(self.loops, steps, strict=True))

    def _coordinate(self, unit: int, size: int) -> tuple[int, list[int]]:
        values = [self.src, *(step for _, step, _ in self.loops)]
        first, *steps = (value // unit % size if size else value // unit for value in values)
        return first, steps

    def clip(self, start: int, stop: int, unit: int = 1, size: int = 0) -> Iterator[Nest]:
        """Yield the parts in which the `coordinate` is in a range; by default that is the address itself."""
        first, last = self.coordinate(unit, size)
        if start <= first and last < stop:
            yield self
        elif first < stop and start <= last:
            steps = self._coordinate(unit, size)[1]
            loop = steps.index(max(steps))
            count, step = self.loops[loop][0], steps[loop]
            others = last - first - (count - 1) * step
            touched = range(
                max(0, -((first + others - start) // step)), min(count, -((first - stop) // step))
            )
            inside = range(max(0, -((first - start) // step)), min(count, -((first + others - stop) // step)))
            if inside:
                yield self.part(loop, inside.start, inside.stop)
                edges = [*range(touched.start, inside.start), *range(inside.stop, touched.stop)]
            else:
                edges = list(touched)
            for turn in edges:
                yield from self.part(loop, turn, turn + 1).clip(start, stop, unit, size)

    def bounding_box(self, sizes: Sequence[int]) -> Box:
        """Return the least box that holds the source elements, of a nest with no carry between these axes."""
        spans = (self.coordinate(unit, size) for unit, size in zip(row_major(sizes), sizes, strict=True))
        return tuple((first, last + 1) for first, last in spans)

    def clip_to_box(self, sizes: Sequence[int], box: Box) -> list[Nest]:
        """Return the parts inside a box of the source, of a nest with no carry between these axes."""
        parts = [self]
        for (start, stop), unit, size in zip(box, row_major(sizes), sizes, strict=True):
            if stop - start < size:
                parts = [part for nest in parts for part in nest.clip(start, stop, unit, size)]
        return parts

    def into_box(self, sizes: Sequence[int], box: Box) -> list[Nest]:
        """Address the source within a box that holds it, as an array of its own."""
        steps = row_major(box_sizes(box))
        return self.through(sizes, steps, -sum(low * step for (low, _), step in zip(box, steps, strict=True)))

    def unroll(self, loops: Iterable[Loop]) -> tuple[Array, Array]:
        """Return the source and destination address at each turn of some of the loops."""
        src, dst = np.array([self.src]), np.array([self.dst])
        for count, src_step, dst_step in loops:
            turns = np.arange(count)
            src, dst = (
                np.add.outer(src, turns * src_step).ravel(),
                np.add.outer(dst, turns * dst_step).ravel(),
            )
        return src, dst

    def source_view(self, flat: Array) -> Array:
        """Return the source elements in a flat array, with an axis for each loop."""
        counts, steps = (
            [count for count, _, _ in self.loops],
            [step * flat.itemsize for _, step, _ in self.loops],
        )
        return np.ndarray(counts, flat.dtype, flat.view(np.uint8), self.src * flat.itemsize, steps)


def digits(address: int, units: Sequence[int]) -> list[int]:
    """Return the index of a row-major address, given the step of each axis."""
    index = []
    for unit in units:
        digit, address = divmod(address, unit)
        index.append(digit)
    return index


def whole(sizes: Sequence[int]) -> Box:
    return tuple((0, size) for size in sizes)


def box_sizes(box: Box) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in box)


def box_slices(box: Box) -> Any:
    """Return the index of a box. The `...` keeps the result an array where there are no axes."""
    return (*(slice(start, stop) for start, stop in box), ...)


def enclosing(boxes: Iterable[Box]) -> Box:
    """Return the least box around some boxes."""
    return tuple(
        (min(low for low, _ in axis), max(high for _, high in axis)) for axis in zip(*boxes, strict=True)
    )


def block_sizes(sizes: Sequence[int], limit: int, axes: Iterable[int] | None = None) -> tuple[int, ...]:
    """Shrink `axes` (by default all), one after another, until a block has at most `limit` elements."""
    block = list(sizes)
    for axis in range(len(sizes)) if axes is None else axes:
        if (size := math.prod(block)) > limit:
            most = max(1, limit // (size // block[axis]))
            block[axis] = -(-block[axis] // -(-block[axis] // most))
    return tuple(block)


def grid(box: Box, block: Sequence[int]) -> Iterator[Box]:
    """Yield the blocks that tile a box, in row-major order. Those at the far edges may be smaller."""
    return itertools.product(
        *(
            [(low, min(low + step, stop)) for low in range(start, stop, max(step, 1))]
            for (start, stop), step in zip(box, block, strict=True)
        )
    )
