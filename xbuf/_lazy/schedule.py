"""Planning and running the reads that fill host memory."""

from __future__ import annotations

import math
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np

from xbuf._core.dtypes import Array
from xbuf._core.errors import CastError, ShapeError
from xbuf._core.nest import Box, block_sizes, box_sizes, enclosing, grid
from xbuf._files.local import LocalFile, read_fully
from xbuf._files.source import Source
from xbuf._host import copying, memory, threads
from xbuf._lazy.nodes import Computed, Memory, Node
from xbuf._lazy.pieces import Piece, pull, pull_box
from xbuf._lazy.tiles import Tiles
from xbuf._lazy.windows import StepJob, make_jobs

DEFAULT_BUDGET = 1 << 30
# A job is long beside Python's cost per job, and short beside a user's patience after Ctrl-C.
_JOB_BYTES = 16 << 20
_LEAST_READERS = 4


class BlockJob(NamedTuple):
    """Work out one block of a computed node, and copy pieces out of it."""

    node: Computed
    box: Box
    operands: Schedule
    pieces: list[tuple[int, Piece]]
    nbytes: int


class BlockCache:
    """The last few blocks of which only a part was wanted.

    A function that cannot be cut would otherwise run once for each chunk that is taken from its result.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._slots: dict[tuple[Computed, Box], tuple[threading.Lock, list[Array]]] = {}

    def get(self, node: Computed, box: Box, compute: Callable[[], Array]) -> Array:
        with self._lock:
            lock, held = self._slots[node, box] = self._slots.pop((node, box), (threading.Lock(), []))
            if len(self._slots) > 4:
                del self._slots[next(iter(self._slots))]
        with lock:
            if not held:
                held.append(compute())
        return held[0]

    def clear(self) -> None:
        self._slots.clear()


class Schedule:
    """The jobs that copy pieces into numbered destinations. Making one reads nothing."""

    def __init__(
        self,
        pieces: Sequence[tuple[int, Piece]],
        budget: int = DEFAULT_BUDGET,
        cache: BlockCache | None = None,
        most_threads: int | None = None,
    ) -> None:
        self._budget, self._cache = budget, cache or BlockCache()
        cpus = most_threads or threads.cpu_count()
        # What each thread may hold is several times its window: wide bands, and NumPy's temporaries.
        self._share = max(256, budget // (32 * min(cpus, 4)))
        computed: defaultdict[Computed, list[tuple[int, Piece]]] = defaultdict(list)
        plain: list[tuple[int, Piece]] = []
        for out, piece in pieces:
            (computed[piece.node] if isinstance(piece.node, Computed) else plain).append((out, piece))

        tiles = Tiles(plain, self._share)
        self._forms = copying.Forms(list(tiles.forms))
        written = int(
            np.array([form.nbytes for form in tiles.forms] or [0])[tiles.table[:, copying.FORM]].sum()
        )
        step_jobs = make_jobs(tiles, self._share, max(2 << 20, min(_JOB_BYTES, written // (4 * cpus))))
        block_jobs = [job for node, wanted in computed.items() for job in self._blocks(node, wanted)]

        self.reads: Counter[Source] = Counter()
        """The bytes that each source delivers."""
        for step_job in step_jobs:
            if isinstance(step_job.source, Source):
                self.reads[step_job.source] += step_job.reading
        for block_job in block_jobs:
            self.reads.update(block_job.operands.reads)
        self.nbytes = written + sum(job.nbytes for job in block_jobs)
        """The bytes that are written."""
        self._scratch = max((job.scratch for job in step_jobs), default=0)
        each = max([self._step_staging(step_jobs), *map(_block_staging, block_jobs)])
        waiting = 0 if most_threads else max((source.concurrency for source in self.reads), default=0)
        # On a machine with few cores, spare threads keep them busy while others wait for a cold disk.
        cpus = max(cpus, _LEAST_READERS) if self.reads and not most_threads else cpus
        self.threads = max(
            1, min(max(cpus, waiting), len(step_jobs) + len(block_jobs), budget // max(each, 1))
        )
        self.staging = each * self.threads
        """The most memory that the threads hold at once, beside the destinations."""
        self._jobs: list[StepJob | BlockJob] = [*step_jobs, *block_jobs]
        if not waiting:
            self._jobs = threads.spread(self._jobs, self.threads)

    def _step_staging(self, jobs: list[StepJob]) -> int:
        slow = (
            form
            for form, known in zip(self._forms.forms, self._forms.known, strict=False)
            if not (known and copying.kernel)
        )
        temporaries = max((form.nbytes * (1 if len(form.dtypes) == 1 else 4) for form in slow), default=0)
        decoding = (
            job.source.overhead * job.steps[:, copying.LENGTH].max()
            for job in jobs
            if isinstance(job.source, Source) and job.source.overhead
        )
        return self._scratch + temporaries + int(max(decoding, default=0))

    def _blocks(self, node: Computed, wanted: list[tuple[int, Piece]]) -> Iterator[BlockJob]:
        around = node.widen(enclosing(piece.nest.bounding_box(node.shape) for _, piece in wanted))
        block = block_sizes(box_sizes(around), min(node.block_limit, self._share), node.cut)
        cells: defaultdict[Box, list[tuple[int, Piece]]] = defaultdict(list)
        for out, piece in wanted:
            bounds = zip(piece.nest.bounding_box(node.shape), around, block, strict=True)
            touched = tuple(
                (low - (low - start) % size, min(stop, high + (start - high) % size))
                for (low, high), (start, stop), size in bounds
            )
            for cell in grid(touched, block):
                for part in piece.nest.clip_to_box(node.shape, cell):
                    cells[cell].append((out, piece._replace(nest=part)))
        for cell in sorted(cells):
            pieces = cells[cell]
            box = node.widen(enclosing(piece.nest.bounding_box(node.shape) for _, piece in pieces))
            needs = [(at, piece) for at, need in enumerate(node.needs(box)) for piece in pull_box(*need)]
            nbytes = sum(piece.nest.size * (node.dtype, *piece.casts)[-1].itemsize for _, piece in pieces)
            yield BlockJob(node, box, Schedule(needs, self._budget // 4, self._cache, 1), pieces, nbytes)

    def run(
        self,
        outs: Sequence[Array],
        name: Callable[[int], str] | None = None,
        progress: Callable[[int], None] | None = None,
        stream: bool = True,
    ) -> None:
        """Fill the destinations, which are flat bytes.

        `name` gives a destination's name for errors. `progress` is told, on this thread, of the bytes
        written since it was last called. `stream` says that the destinations will not be read again soon.
        """
        threads.run_tasks(self.tasks(outs, name, [], stream), self.threads, progress)

    def tasks(
        self,
        outs: Sequence[Array],
        name: Callable[[int], str] | None,
        scratches: list[Array],
        stream: bool = True,
    ) -> list[threads.Task]:
        """Return the jobs as functions. `scratches` holds the scratch memory that no thread is using."""
        stream = stream and self.nbytes > copying.STREAM_BYTES
        return [partial(self._work, job, outs, name, scratches, stream) for job in self._jobs]

    def _work(
        self,
        job: StepJob | BlockJob,
        outs: Sequence[Array],
        name: Callable[[int], str] | None,
        scratches: list[Array],
        stream: bool,
    ) -> int:
        if isinstance(job, BlockJob):
            with _naming(name, job.pieces[0][0]):
                block = self._compute(job)
            self._copy_out(job, block, outs, name, stream)
        elif isinstance(job.source, Source):
            with memory.borrowed(scratches, self._scratch) as scratch, _naming(name):
                self._read(job.source, job.steps, scratch, outs, stream)
        else:
            with _naming(name):
                self._forms.run(job.steps, job.source, outs, stream)
        return job.nbytes

    def _read(
        self, source: Source, steps: Array, scratch: Array, outs: Sequence[Array], stream: bool
    ) -> None:
        source = source.local or source
        if isinstance(source, LocalFile):
            with source.descriptor() as fd:
                self._forms.run(steps, scratch, outs, stream, partial(read_fully, fd), fd)
        else:
            self._forms.run(steps, scratch, outs, stream, source.read_into)

    def _compute(self, job: BlockJob) -> Array:
        def compute() -> Array:
            needs = job.node.needs(job.box)
            outs = [memory.allocate(node.nbytes_of(box)) for node, box in needs]
            job.operands.run(outs)
            return job.node.compute(
                job.box, [node.view(out, box) for (node, box), out in zip(needs, outs, strict=True)]
            )

        wanted = sum(math.prod(n for n, step, _ in piece.nest.loops if step) for _, piece in job.pieces)
        wasteful = 2 * wanted <= math.prod(box_sizes(job.box))
        return self._cache.get(job.node, job.box, compute) if wasteful else compute()

    def _copy_out(
        self,
        job: BlockJob,
        block: Array,
        outs: Sequence[Array],
        name: Callable[[int], str] | None,
        stream: bool,
    ) -> None:
        held = Memory(block)
        pieces = [
            (out, each)
            for out, piece in job.pieces
            for nest in piece.nest.into_box(job.node.shape, job.box)
            for each in pull(held, nest, piece.casts)
        ]
        Schedule(pieces, self._budget // 4, self._cache, 1).run(outs, name, stream=stream)


def _block_staging(job: BlockJob) -> int:
    """A block's operands and result, and as much again for the temporaries of its function."""
    return 2 * (job.operands.nbytes + job.node.nbytes_of(job.box)) + job.operands.staging


@contextmanager
def _naming(name: Callable[[int], str] | None, out: int = 0) -> Iterator[None]:
    """Put the name of the destination on an error about its values."""
    try:
        yield
    except copying.StepError as error:
        raise CastError(f"{name(error.args[0])}: {error.args[1]}" if name else str(error.args[1])) from None
    except (CastError, ShapeError) as error:
        if name:
            error.args = (f"{name(out)}: {error}",)
        raise


def prepare(reads: Counter[Source]) -> bool:
    """Check the sources before any is read, and return whether one has moved to the local disk."""
    remote = [source for source in reads if source.request]
    # A file hears of all its tensors at once, though each may have a decoding source of its own.
    for origin, nbytes in stored(reads).items():
        origin.prepare(nbytes)
    for source, nbytes in reads.items():
        if source.origin is not source:
            source.prepare(nbytes)
    return any(source.origin.local for source in remote)


def stored(reads: Counter[Source]) -> Counter[Source]:
    """Return the bytes that are read from each file, before any decoding."""
    files: Counter[Source] = Counter()
    for source, nbytes in reads.items():
        files[source.origin] += source.stored(nbytes)
    return files


def read(node: Node, box: Box, cache: BlockCache) -> Array:
    """Return a box of a node, read on this thread."""
    out = memory.allocate(node.nbytes_of(box))
    Schedule([(0, piece) for piece in pull_box(node, box)], cache=cache, most_threads=1).run([out])
    return node.view(out, box)
