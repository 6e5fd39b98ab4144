"""The one strided, converting copy, behind `load`, `save` and `HostBuffer`.

Work arrives as a table of steps. The vector kernel runs a whole table in one call where it was built and
knows every form in it; otherwise NumPy runs the steps one by one, with the same result.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from xbuf._core import dtypes
from xbuf._core.dtypes import BFLOAT16, FLOAT32, Array, DType
from xbuf._core.errors import CastError
from xbuf._core.layout import row_major
from xbuf._core.nest import Loop, Nest, block_sizes, box_sizes, grid, whole
from xbuf._host import casts, memory, threads

kernel: Any
try:
    from xbuf._host import _kernel as kernel
except ImportError:
    kernel = None
if os.environ.get("XBUF_KERNEL") == "0":
    kernel = None

# The columns of a table of steps; `Step` in _kernel.c says what they mean.
OFFSET, LENGTH, ROWS, PITCH, FORM, OUT, DST, SRC = range(8)
DIRECT = -1
"""In place of a form: the step reads straight into its destination."""

_MAX_LOOPS = 8
# The unit of work of a copy in memory: large beside Python's cost per call, small beside the cache.
BLOCK_BYTES = 1 << 20
# The rows that a transposing copy takes together. Fewer mean short writes; more fall out of the cache.
BAND_ROWS = 256
# Past this size a destination will not stay in the cache, so the kernel writes around it.
STREAM_BYTES = 8 << 20


class Form(NamedTuple):
    """A copy without its place: loops that step in bytes, and the dtypes that the values pass through."""

    loops: tuple[Loop, ...]
    dtypes: tuple[DType, ...]

    @property
    def nbytes(self) -> int:
        """The bytes that it writes."""
        return math.prod(count for count, _, _ in self.loops) * self.dtypes[-1].itemsize

    @property
    def is_plain(self) -> bool:
        """Whether it moves one unbroken run of bytes."""
        itemsize = self.dtypes[0].itemsize
        return len(self.dtypes) == 1 and all(loop[1:] == (itemsize, itemsize) for loop in self.loops)

    @property
    def across(self) -> int | None:
        """The outer loop that is contiguous in the destination, which makes the copy a transpose."""
        steps = [abs(dst_step) for _, _, dst_step in self.loops[:-1]]
        return steps.index(self.dtypes[-1].itemsize) if self.dtypes[-1].itemsize in steps else None

    def resized(self, counts: Sequence[int]) -> Form:
        loops = zip(counts, self.loops, strict=True)
        return Form(tuple((count, src, dst) for count, (_, src, dst) in loops if count > 1), self.dtypes)

    def block(self, nbytes: int) -> tuple[int, ...]:
        """Return the loop counts of a block of about `nbytes` that is quick to copy."""
        counts = [count for count, _, _ in self.loops]
        limit = max(1, nbytes // max(dtype.itemsize for dtype in self.dtypes))
        if (across := self.across) is None:
            return block_sizes(counts, limit)
        counts[across] = min(counts[across], BAND_ROWS, limit)
        return block_sizes(counts, limit, (loop for loop in range(len(counts)) if loop != across))


class StepError(Exception):
    """A cast failed. The arguments are the number of the step's destination, and the `CastError`."""


@lru_cache(maxsize=1 << 12)
def _encode(form: Form) -> tuple[int, ...]:
    """Return a form as the kernel takes it, or zeros if the kernel does not know it."""
    same = len(form.dtypes) == 1 and form.dtypes[0].itemsize in (1, 2, 4, 8, 16)
    if len(form.loops) > _MAX_LOOPS or not (
        same or form.dtypes in ((FLOAT32, BFLOAT16), (BFLOAT16, FLOAT32))
    ):
        return (0,) * (3 + 3 * _MAX_LOOPS)
    loops = list(form.loops)
    if form.across is not None:
        loops.insert(len(loops) - 2, loops.pop(form.across))
    loops = [(1, 0, 0)] * (2 - len(loops)) + loops
    numbers = [number for loop in loops + [(1, 0, 0)] * (_MAX_LOOPS - len(loops)) for number in loop]
    return form.dtypes[0].itemsize, form.dtypes[-1].itemsize, len(loops), *numbers


class Forms:
    """The forms that a table of steps refers to by number."""

    def __init__(self, forms: Sequence[Form]) -> None:
        self.forms = forms
        self.table = np.array([_encode(form) for form in forms], np.int64).reshape(-1, 3 + 3 * _MAX_LOOPS)
        self.known = np.append(self.table[:, 0] > 0, True)  # The last one is DIRECT.

    def run(
        self,
        steps: Array,
        scratch: Array,
        outs: Sequence[Array],
        stream: bool,
        read: Callable[[int, memoryview], None] | None = None,
        fd: int | None = None,
    ) -> None:
        """Run steps that read through `read`, or equally from `fd`. With neither, `scratch` is the source."""
        if kernel and (fd is not None or read is None) and self.known[steps[:, FORM]].all():
            overflow = kernel.run(-1 if fd is None else fd, scratch, outs, self.table, steps, stream)
            if overflow < 0:
                return
            # NumPy finds the value for the message, in the scratch that the kernel has left.
            steps, read = steps[overflow:], None
        for offset, length, rows, pitch, form, out, dst, src in steps.tolist():
            if length and read:
                into = (outs[out][dst:] if form == DIRECT else scratch).data
                for row in range(rows):
                    read(offset + row * pitch, into[row * length : (row + 1) * length])
            if form != DIRECT:
                try:
                    copy(outs[out], dst, scratch, src, self.forms[form], stream)
                except CastError as error:
                    raise StepError(out, error) from None


def copy(out: Array, dst: int, data: Array, src: int, form: Form, stream: bool = False) -> None:
    """Copy from the byte `src` of `data` to the byte `dst` of `out`."""
    if kernel and _encode(form)[0]:
        table, step = np.array(_encode(form), np.int64), np.array([0, 0, 0, 0, 0, 0, dst, src], np.int64)
        if kernel.run(-1, data, (out,), table, step, stream) < 0:
            return
    counts, src_steps, dst_steps = zip(*form.loops, strict=True) if form.loops else ((), (), ())
    values: Array = np.ndarray(counts, form.dtypes[0], data, src, src_steps)
    for dtype in form.dtypes[1:]:
        values = casts.convert(values, dtype)
    if kernel and len(form.dtypes) > 1 and form.across is not None:
        loops = tuple(zip(counts, row_major(counts, values.itemsize), dst_steps, strict=True))
        copy(out, dst, np.ascontiguousarray(values).view(np.uint8), 0, Form(loops, form.dtypes[-1:]), stream)
        return
    values = values.view(dtypes.raw(values.dtype))
    if form.across is not None and values.strides[form.across] % 1024 == 0:
        # NumPy walks down the columns, and rows a multiple of 1 KB apart evict each other from the cache.
        padded = np.empty((*counts[:-1], counts[-1] + -(-memory.ALIGNMENT // values.itemsize)), values.dtype)
        padded[..., : counts[-1]] = values
        values = padded[..., : counts[-1]]
    np.copyto(np.ndarray(counts, values.dtype, out, dst, dst_steps), values)


def copy_into(out: Array, values: Array) -> None:
    """Copy and convert between arrays of one shape that do not overlap, on threads if they are large."""
    if out.nbytes < 32 << 10 or "other" in (dtypes.kind(out.dtype), dtypes.kind(values.dtype)):
        np.copyto(out, casts.convert(values, out.dtype))
        return
    (out_bytes, dst), (data, src) = memory.bytes_under(out), memory.bytes_under(values)
    nest = Nest.of(src, dst, zip(out.shape, values.strides, out.strides, strict=True))
    # A repeated source goes outermost, so that the inner loop stays a contiguous one.
    loops = tuple(sorted(nest.loops, key=lambda loop: loop[1] != 0))
    form = Form(loops, tuple(dict.fromkeys((values.dtype, out.dtype))))

    def work(box: tuple[tuple[int, int], ...]) -> None:
        src = nest.src + sum(start * loop[1] for (start, _), loop in zip(box, loops, strict=True))
        dst = nest.dst + sum(start * loop[2] for (start, _), loop in zip(box, loops, strict=True))
        copy(out_bytes, dst, data, src, form.resized(box_sizes(box)), out.nbytes > STREAM_BYTES)

    boxes = list(grid(whole([count for count, _, _ in loops]), form.block(BLOCK_BYTES)))
    workers = min(threads.cpu_count(), -(-len(boxes) // 4))
    threads.for_each(threads.spread(boxes, workers), work, workers)
