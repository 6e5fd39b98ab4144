"""Range requests over HTTP, whichever client carries them: redirects, statuses and validators."""

import re
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from http.client import responses
from typing import NamedTuple
from urllib.parse import urljoin, urlsplit

from xbuf._core.errors import AccessError, ArgumentError, MissingFileError
from xbuf._files.remote.ranges import RemoteFile, Reply, Version
from xbuf._files.remote.retry import TransientError

MAX_REDIRECTS = 10


class Response(NamedTuple):
    status: int
    headers: Mapping[str, str]
    """Looked up without regard to case."""
    chunks: Iterable[bytes]


class HttpFile(RemoteFile):
    """A URL. `headers` may hold secrets, so they go to the URL's own host and to no other."""

    remedy: str
    """How to get access, when the server denies it."""

    def __init__(self, name: str, url: str, headers: Mapping[str, str], retries: int) -> None:
        self._url = self._target = url
        self._headers = {key.lower(): value for key, value in headers.items()}
        super().__init__(name, retries)

    @abstractmethod
    def _send(self, url: str, headers: Mapping[str, str]) -> AbstractContextManager[Response]:
        """Make one GET and follow no redirect. A failure of the network is a `TransientError`."""

    def _identify(self, size: int | None, headers: Mapping[str, str]) -> Version:
        return Version(size, headers.get("etag"), headers.get("last-modified"))

    @contextmanager
    def _get(self, span: range | None) -> Iterator[Reply]:
        # Where the redirects end is remembered, which saves round trips and the hub's rate limit.
        url = start = self._target
        try:
            for _ in range(MAX_REDIRECTS):
                with self._send(url, self._ask(url, span)) as response:
                    if response.status // 100 == 3 and "location" in response.headers:
                        url = urljoin(url, response.headers["location"])
                    elif response.status >= 400 and start != self._url:
                        # The target of a redirect is often signed, and expires.
                        url = start = self._target = self._url
                    else:
                        reply = self._reply(response, span)
                        self._target = url
                        yield reply
                        return
        except TransientError:
            self._target = self._url
            raise
        raise AccessError(f"{self.name} redirects in a loop. Check the URL, and whether it needs a login.")

    def _ask(self, url: str, span: range | None) -> dict[str, str]:
        at_home = urlsplit(url)[:2] == urlsplit(self._url)[:2]
        headers = (self._headers if at_home else {}) | {"accept-encoding": "identity"}
        return headers | {"range": f"bytes={span.start}-{span.stop - 1}"} if span else headers

    def _reply(self, response: Response, span: range | None) -> Reply:
        status, headers, chunks = response
        # Lengths and ranges of a compressed reply count compressed bytes, and say nothing of the file.
        plain = headers.get("content-encoding", "identity") == "identity"
        if status == 200:
            length = headers.get("content-length", "")
            return Reply(
                self._identify(int(length) if plain and length.isdecimal() else None, headers), None, chunks
            )
        found = re.fullmatch(r"bytes (\d+)-(\d+)/(\d+)", headers.get("content-range", ""))
        if status == 206 and span and plain and found:
            first, last, size = map(int, found.groups())
            return Reply(self._identify(size, headers), range(first, last + 1), chunks)
        if status in (206, 416) and span:
            # No usable range, as for an empty or a shrunken file. A request for the whole settles it.
            return Reply(self._identify(None, headers), None, ())
        raise refusal(self.name, status, headers, self.remedy)


def refusal(name: str, status: int, headers: Mapping[str, str], remedy: str) -> Exception:
    """Return the error for a status."""
    answer = f"the server answers {status} {responses.get(status, '')}".rstrip()
    if status in (408, 429) or status >= 500:
        pause = headers.get("retry-after", "")
        return TransientError(answer, float(pause) if pause.isdecimal() else 0)
    if status in (404, 410):
        return MissingFileError(f"{name} does not exist: {answer}. Check the URL.")
    return AccessError(
        f"Cannot read {name}: {answer}. {remedy if status in (401, 403) else 'Check the URL.'}"
    )


def check_headers(headers: Mapping[str, str]) -> None:
    """Refuse what a client would refuse with a message that quotes the secret."""
    for name, value in headers.items():
        if not (isinstance(value, str) and re.fullmatch(r"([!-~]+([ \t]+[!-~]+)*)?", value)):
            raise ArgumentError(
                f"The value for the header {name!r} is not one line of ASCII text. "
                "Look for a stray space or line break in it, or in the token."
            )
