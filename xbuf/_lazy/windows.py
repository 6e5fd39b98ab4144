"""Turning tiles into steps, so that each byte of a file is read once, and steps into jobs."""

from typing import NamedTuple

import numpy as np

from xbuf._core.dtypes import Array
from xbuf._files.source import Source
from xbuf._host.copying import DIRECT, FORM, LENGTH, OFFSET, PITCH, ROWS, SRC
from xbuf._lazy.tiles import SOURCE, Tiles

# Neighbours shorter than this share a read even on a local disk, where a call costs about as much as 4 KB.
_TINY = 4 << 10
_FAR = 1 << 32


class StepJob(NamedTuple):
    """Steps on one source, for one thread."""

    source: Source | Array
    steps: Array
    scratch: int
    """The bytes of scratch that it needs."""
    nbytes: int
    """The bytes that it writes."""
    reading: int
    """The bytes that it reads from a file."""


def make_jobs(tiles: Tiles, window: int, job_bytes: int) -> list[StepJob]:
    """Return jobs that write about `job_bytes` each, in the order of their sources' bytes."""
    if not len(tiles.table):
        return []
    table = tiles.table[np.lexsort((tiles.table[:, OFFSET], tiles.table[:, SOURCE]))]
    steps, numbers = np.ascontiguousarray(table[:, :SOURCE]), table[:, SOURCE]
    facts = [(1, each.request, each.gap) if isinstance(each, Source) else (0, 0, 0) for each in tiles.sources]
    in_file, request, gap = np.array(facts)[numbers].T
    written, plain = np.array([(form.nbytes, form.is_plain) for form in tiles.forms])[steps[:, FORM]].T

    # With the sources laid end to end, far apart, one pass serves them all.
    offset, length = steps[:, OFFSET].copy(), steps[:, LENGTH].copy()
    low = offset + numbers * (int((offset + length).max()) + _FAR)
    high = low + length
    ahead = np.append(_FAR, low[1:] - np.maximum.accumulate(high)[:-1])
    tiny = length < _TINY
    apart = (
        (in_file == 0)
        | ((steps[:, ROWS] > 1) & ~_repeats(table))
        | (_before(steps[:, ROWS]) != steps[:, ROWS])
    )
    # Tiles that overlap, such as the column shards of a band, always share a read. Then neighbours are
    # joined, as far as that pays.
    bands = _limited(apart | (ahead >= 0), low, np.ones_like(apart), 2 * window)
    joins = np.where(request > 0, ahead <= gap, tiny & _before(tiny) & (ahead < _TINY))
    capped = bands & (ahead < 0)
    opens = _limited(
        bands & (apart | capped | ~joins),
        low,
        bands,
        np.where(request > 0, np.minimum(request, window), min(window, 64 * _TINY)),
    )

    firsts = np.flatnonzero(opens)
    counts = np.diff(firsts, append=len(steps))
    steps[:, SRC] = offset - np.repeat(offset[firsts], counts) * in_file
    steps[:, LENGTH] = 0
    steps[firsts, LENGTH] = (np.maximum.reduceat(high, firsts) - low[firsts]) * in_file[firsts]
    direct = firsts[(counts == 1) & (plain[firsts] > 0) & (steps[firsts, ROWS] == 1) & (in_file[firsts] > 0)]
    steps[direct, FORM] = DIRECT

    # A job is one request of a remote source, and many reads of any other.
    starts = np.flatnonzero(
        _limited(
            opens & ((request > 0) | (numbers != _before(numbers))),
            np.cumsum(written) - written,
            opens,
            job_bytes,
        )
    )
    reading = steps[:, LENGTH] * steps[:, ROWS]
    totals = zip(
        starts.tolist(),
        [*starts[1:].tolist(), len(steps)],
        np.maximum.reduceat(reading * (steps[:, FORM] != DIRECT), starts).tolist(),
        np.add.reduceat(written, starts).tolist(),
        np.add.reduceat(reading, starts).tolist(),
        strict=True,
    )
    return [
        StepJob(tiles.sources[numbers[start]], steps[start:stop], *sizes) for start, stop, *sizes in totals
    ]


def _before(values: Array) -> Array:
    return np.concatenate([values[:1], values[:-1]])


def _repeats(table: Array) -> Array:
    """Return which tiles read exactly what the one before them reads."""
    reads = table[:, [OFFSET, LENGTH, ROWS, PITCH, SOURCE]]
    same: Array = (reads == _before(reads)).all(axis=1)
    return same


def _limited(opens: Array, position: Array, allowed: Array, limit: int | Array) -> Array:
    """Add openings, where they are allowed, so that no group runs on for much more than `limit`."""
    opens = np.append(True, opens[1:])
    start = position[opens][np.cumsum(opens) - 1]
    stretch = ((position - start) // limit)[allowed | opens]
    opens[allowed | opens] |= stretch != _before(stretch)
    return opens
