"""Streaming tensors into files whose headers are written.

Each job puts a few megabytes of a file together in host memory and writes them. Where several processes
hold parts of the same stretch, each writes only its own runs of it.
"""

import itertools
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from xbuf._core import dtypes
from xbuf._core.dtypes import Array
from xbuf._core.errors import PlanError
from xbuf._device.hosts import Hosts
from xbuf._files.local import read_fully
from xbuf._host import casts, memory, threads
from xbuf._lazy import coverage
from xbuf._lazy.claims import Assembler, Region
from xbuf._transfer.headers import File
from xbuf._transfer.outputs import Output

# Large beside the cost of planning a job; with the number of threads, it bounds the memory of a save.
_JOB_BYTES = 8 << 20
_MOST_THREADS = 8
# A transpose is quick in multiples of this many rows. It is even, so 4-bit values pair up too.
_ROW_UNIT = 64
_BYTE = np.dtype(np.uint8)


class _Job(NamedTuple):
    path: Path
    offset: int
    regions: list[Region]
    mask: Region | None = None
    """Where other processes write part of the one region: that region, with everyone's claims."""

    @property
    def nbytes(self) -> int:
        return sum(map(_file_bytes, self.regions))


def _file_bytes(region: Region) -> int:
    return dtypes.packed_bytes(region.size, region.dtype)


class Writer:
    """This process's share of the writing."""

    def __init__(self, files: list[File], paths: list[Path], hosts: Hosts, assembler: Assembler) -> None:
        self._paths, self._hosts, self._assembler = paths, hosts, assembler
        self._jobs: list[_Job] = []
        self._turn = 0
        for file, path in zip(files, paths, strict=True):
            self._plan(file, path)
        self.nbytes = sum(job.nbytes for job in self._jobs)

    def _plan(self, file: File, path: Path) -> None:
        me, offset, held = self._hosts.index, len(file.header), _JOB_BYTES
        for region in (region for output in file.outputs for region in _regions(output)):
            owners = {claim.owner for claim in region.claims}
            if not owners:
                self._turn += _file_bytes(region)
                owners = {self._turn // _JOB_BYTES % self._hosts.count}
            packed = dtypes.bits(region.dtype) < 8
            if packed and len(owners) > 1:
                _check_whole_bytes(region)
            nbytes, alone = _file_bytes(region), packed or owners != {me}
            if me in owners and not alone and held + nbytes <= _JOB_BYTES:
                self._jobs[-1].regions.append(region)
                held += nbytes
            elif me in owners:
                self._jobs.append(
                    _Job(path, offset, [region.owned_by(me)], region if len(owners) > 1 else None)
                )
                held = _JOB_BYTES if alone else nbytes
            else:
                held = _JOB_BYTES
            offset += nbytes

    def write(self, progress: Callable[[int], None], concurrency: int) -> None:
        """Write everything, and return once it is on the disk."""
        spare: list[Array] = []
        largest = max(
            (sum(region.size * region.dtype.itemsize for region in job.regions) for job in self._jobs),
            default=0,
        )

        def work(job: _Job) -> int:
            with memory.borrowed(spare, largest) as out, _opened(job.path, os.O_WRONLY) as fd:
                data, dtype = self._assembler.fill(job.regions, out, shared=True), job.regions[0].dtype
                data = casts.reinterpret(data.view(dtype), _BYTE) if dtypes.bits(dtype) < 8 else data
                for start, stop in self._runs(job.mask) if job.mask else [(0, data.size)]:
                    write_fully(fd, job.offset + start, data[start:stop].data)
                # This starts the disk on these bytes now, rather than on all of them at the final sync.
                with suppress(AttributeError, OSError):
                    os.posix_fadvise(fd, job.offset, data.size, os.POSIX_FADV_DONTNEED)
            return job.nbytes

        workers = min(max(threads.cpu_count(), concurrency), _MOST_THREADS)
        threads.run_tasks([partial(work, job) for job in self._jobs], workers, progress)
        for path in self._paths:
            with _opened(path, os.O_WRONLY) as fd:
                os.fsync(fd)

    def _runs(self, region: Region) -> list[list[int]]:
        """Return the ranges of bytes of a shared region that this process writes."""
        me = self._hosts.index
        mine = coverage.mask((claim.nest for claim in region.owned_by(me).claims), region.size)
        if me == min(claim.owner for claim in region.claims) and not region.is_covered:
            mine |= ~coverage.mask((claim.nest for claim in region.claims), region.size)
        edges = np.flatnonzero(np.diff(mine, prepend=False, append=False))
        return (edges * dtypes.bits(region.dtype) // 8).reshape(-1, 2).tolist()

    def verify(self) -> None:
        """Once all processes have written, check that none has overwritten this one's values with others."""
        for job in self._jobs:
            if job.mask and job.mask.may_overlap:
                data = memory.allocate(job.nbytes)
                with _opened(job.path, os.O_RDONLY) as fd:
                    read_fully(fd, job.offset, data.data)
                self._assembler.check(job.regions[0], casts.reinterpret(data, job.mask.dtype), agreement=True)


def _regions(output: Output) -> Iterator[Region]:
    """Cut a tensor into stretches, of whole bands of rows where it has them."""
    size, step = output.shape.size, _JOB_BYTES // output.dtype.itemsize
    if size > step:
        sizes = tuple(output.shape)
        rows = [math.prod(sizes[at:]) for at in range(1, len(sizes) + 1)]
        row = next(row for row in rows if 2 * row <= step)
        step -= step % (row * (_ROW_UNIT if row * _ROW_UNIT <= step else 2))
    spans = [(claim.nest.src, claim.nest.end) for claim in output.claims]
    cuts = {*range(0, size, step), size}
    if len({claim.owner for claim in output.claims}) > 1:
        # Cutting where an unbroken shard starts leaves each side to one process.
        whole = zip(output.claims, spans, strict=True)
        cuts |= {low for claim, (low, high) in whole if claim.nest.size == high - low and low % 2 == 0}
    for start, stop in itertools.pairwise(sorted(cuts)):
        claims = [
            claim
            for claim, (low, high) in zip(output.claims, spans, strict=True)
            if low < stop and start < high
        ]
        yield Region.of(repr(output.key), output.base, (size,), ((start, stop),), claims, output.dtype)


def _check_whole_bytes(region: Region) -> None:
    for owner in {claim.owner for claim in region.claims}:
        claimed = coverage.mask((claim.nest for claim in region.owned_by(owner).claims), region.size)
        if (claimed[::2] != claimed[1::2]).any():
            raise PlanError(
                f"Two processes hold the halves of one byte of {region.name}. Shard it along another axis."
            )


@contextmanager
def _opened(path: Path, flags: int) -> Iterator[int]:
    try:
        fd = os.open(path, flags)
    except FileNotFoundError:
        raise PlanError(
            f"{path} has gone. All processes must see the same file system, "
            "and only one save at a time may write there."
        ) from None
    try:
        yield fd
    finally:
        os.close(fd)


def write_fully(fd: int, offset: int, data: memoryview) -> None:
    while data.nbytes:
        count = os.pwrite(fd, data, offset)
        offset, data = offset + count, data[count:]
