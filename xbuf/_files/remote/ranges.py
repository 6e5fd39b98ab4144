"""One version of a remote file, read by range requests."""

import os
import tempfile
import threading
import weakref
from abc import abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from typing import NamedTuple

from xbuf._core.errors import AccessError, FormatError, XbufError
from xbuf._files.local import LocalFile
from xbuf._files.remote.retry import TransientError, retry
from xbuf._files.source import Source

FIRST_BLOCK = 128 << 10
"""Opening fetches this much: enough for the header of a usual shard, in about one round trip."""
CHUNK = 1 << 20
"""A body arrives in pieces of this size: larger ones take more memory, smaller ones more calls."""


class Version(NamedTuple):
    """What a server says of a file. `None` stands for what it does not say."""

    size: int | None
    etag: str | None = None
    modified: str | None = None

    def contradicts(self, other: "Version") -> bool:
        if None not in (self.size, other.size) and self.size != other.size:
            return True
        # Mirrors of one file agree on its ETag, but not always on its date.
        if self.etag and other.etag:
            return self.etag != other.etag
        return bool(self.modified and other.modified) and self.modified != other.modified


class Reply(NamedTuple):
    version: Version
    span: range | None
    """The bytes that the body holds, or `None` where the server has not answered with a range."""
    chunks: Iterable[bytes]


class RemoteFile(Source):
    """A file on a server, as it was when this object was made. Every reply is checked against that."""

    # A larger gap saves round trips, and fetches bytes that belong to other hosts' shards.
    gap = 256 << 10
    # Large enough to hide the latency of a request, small enough to spread a tensor over connections.
    request = 8 << 20
    concurrency = 16

    def __init__(self, name: str, retries: int) -> None:
        self.name, self._retries = name, retries
        self._copying = threading.Lock()
        self._version, self._has_ranges, self._first = retry(name, retries, self._probe)
        self.size = self._copy().size if self._version.size is None else self._version.size

    @abstractmethod
    def _get(self, span: range | None) -> AbstractContextManager[Reply]:
        """Ask once for a range, which may reach past the end, or for the whole file."""

    def read(self, offset: int, length: int) -> bytes:
        # Headers come this way. Weights come by `read_into`, which asks the server and so sees a change.
        known = self._first[offset : offset + length]
        return known + super().read(offset + len(known), length - len(known))

    def read_into(self, offset: int, out: memoryview) -> None:
        def attempt() -> None:
            # A try starts where the last one broke off, and a server may send less than it is asked for.
            nonlocal offset, out
            while out.nbytes and self._has_ranges and not self.local:
                with self._get(range(offset, offset + out.nbytes)) as reply:
                    self._check(reply.version)
                    if reply.span is None:
                        self._has_ranges = False
                        return
                    self._check_span(reply.span, offset, out.nbytes)
                    for chunk in _exactly(len(reply.span), reply.chunks):
                        out[: len(chunk)] = chunk
                        offset, out = offset + len(chunk), out[len(chunk) :]

        retry(self.name, self._retries, attempt)
        if out.nbytes:
            self._copy().read_into(offset, out)

    def prepare(self, nbytes: int) -> None:
        if self.local or (nbytes and not self._has_ranges):
            self._copy().prepare(nbytes)

    def _probe(self) -> tuple[Version, bool, bytes]:
        # A GET, because a presigned URL does not allow HEAD.
        with self._get(range(FIRST_BLOCK)) as reply:
            chunks, first = reply.chunks, bytearray()
            if reply.version.size is None:
                return reply.version, False, b""
            if reply.span is not None:
                self._check_span(reply.span, 0, FIRST_BLOCK)
                return reply.version, True, b"".join(_exactly(len(reply.span), chunks))
            for chunk in _exactly(reply.version.size, chunks):
                first += chunk
                if len(first) >= FIRST_BLOCK:
                    break
            return reply.version, False, bytes(first)

    def _copy(self) -> LocalFile:
        """Return the copy on disk. Where there is none, make one that lasts as long as this object."""
        with self._copying:
            if self.local is None:
                try:
                    descriptor, path = tempfile.mkstemp(prefix="xbuf-")
                    os.close(descriptor)
                    remove = weakref.finalize(self, _remove, path, os.getpid())
                    try:
                        retry(self.name, self._retries, lambda: self._download(path))
                    except BaseException:
                        remove()
                        raise
                except XbufError:
                    raise
                except OSError as error:
                    raise AccessError(
                        f"{self.name} is not served by ranges, and a temporary copy cannot be written: "
                        f"{error.strerror}. Point TMPDIR at a disk with room for it."
                    ) from error
                self.local = LocalFile(path)
            return self.local

    def _download(self, path: str) -> None:
        with self._get(None) as reply, open(path, "wb") as file:
            self._check(reply.version)
            size = self._version.size
            file.writelines(reply.chunks if size is None else _exactly(size, reply.chunks))

    def _check(self, version: Version) -> None:
        if version.contradicts(self._version):
            raise changed(self.name)

    def _check_span(self, span: range, offset: int, length: int) -> None:
        if span.start != offset or not 0 < len(span) <= length:
            raise AccessError(
                f"The server of {self.name} sends bytes {span.start} to {span.stop} when it is asked for "
                f"{offset} to {offset + length}. Download the file, and open the copy."
            )


def changed(name: str) -> FormatError:
    return FormatError(f"{name} has changed since it was opened. Open it again.")


def _exactly(length: int, chunks: Iterable[bytes]) -> Iterable[bytes]:
    """Pass on the chunks of a body, and fail if they are not `length` bytes in all."""
    for chunk in chunks:
        length -= len(chunk)
        if length < 0:
            raise TransientError("the server sends more bytes than it announces")
        yield chunk
    if length:
        raise TransientError(f"the reply ends {length} bytes early")


def _remove(path: str, owner: int) -> None:
    # A forked worker inherits the finalizer, but its parent still reads the file.
    if os.getpid() == owner:
        with suppress(FileNotFoundError):
            os.remove(path)
