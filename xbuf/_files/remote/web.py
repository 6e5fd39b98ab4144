"""Files on an HTTP server."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import SplitResult, quote, unquote, urlsplit

from xbuf._core.errors import AccessError, ArgumentError, printable
from xbuf._files.remote.client import describe, httpx, plain_client, refusal
from xbuf._files.remote.options import Options, WebOptions
from xbuf._files.remote.ranges import RemoteFile, Reply, Version
from xbuf._files.remote.retry import TransientError
from xbuf._files.source import Folder

MAX_REDIRECTS = 10


class WebFile(RemoteFile):
    """A URL. `headers` may hold secrets, so they go to the URL's own host and to no other."""

    remedy = 'Renew the signed URL, or pass storage_options={"headers": {"Authorization": ...}}.'

    def __init__(self, name: str, url: str, headers: Mapping[str, str], options: Options) -> None:
        self._url = self._target = httpx.URL(url)
        self._headers, self._timeout = headers, options.timeout
        super().__init__(name, options.retries)

    def _client(self) -> httpx.Client:
        return plain_client(os.getpid())

    def _identify(self, size: int | None, headers: Mapping[str, str]) -> Version:
        return Version(size, headers.get("etag"), headers.get("last-modified"))

    @contextmanager
    def _get(self, span: range | None) -> Iterator[Reply]:
        # Where the redirects end is remembered, which saves round trips and the hub's rate limit.
        url = start = self._target
        try:
            for _ in range(MAX_REDIRECTS):
                with self._client().stream(
                    "GET", url, headers=self._ask(url, span), timeout=self._timeout, follow_redirects=False
                ) as response:
                    if response.next_request:
                        url = response.next_request.url
                    elif response.is_error and start != self._url:
                        # The target of a redirect is often signed, and expires.
                        url = start = self._target = self._url
                    else:
                        reply = self._reply(response)
                        self._target = url
                        yield reply
                        return
        except httpx.LocalProtocolError:
            # The library's message quotes the header, which may be a secret.
            raise ArgumentError(
                f"Cannot ask for {self.name}: a header or token has characters that HTTP does not allow. "
                "Look for a stray line break in it."
            ) from None
        except httpx.RequestError as error:
            self._target = self._url
            raise TransientError(describe(error)) from None
        raise AccessError(f"{self.name} redirects in a loop. Check the URL, and whether it needs a login.")

    def _ask(self, url: httpx.URL, span: range | None) -> httpx.Headers:
        at_home = (url.scheme, url.netloc) == (self._url.scheme, self._url.netloc)
        headers = httpx.Headers(self._headers if at_home else {})
        headers["Accept-Encoding"] = "identity"
        if span:
            headers["Range"] = f"bytes={span.start}-{span.stop - 1}"
        return headers

    def _reply(self, response: httpx.Response) -> Reply:
        status, headers = response.status_code, response.headers
        # Lengths and ranges of a compressed reply count compressed bytes, and say nothing of the file.
        plain = headers.get("content-encoding", "identity") == "identity"
        if status == 200:
            size = int(headers["content-length"]) if plain and "content-length" in headers else None
            return Reply(self._identify(size, headers), None, response.iter_bytes())
        found = re.fullmatch(r"bytes (\d+)-(\d+)/(\d+)", headers.get("content-range", ""))
        if status == 206 and plain and found:
            first, last, size = map(int, found.groups())
            return Reply(self._identify(size, headers), range(first, last + 1), response.iter_bytes())
        if status in (206, 416) and "range" in response.request.headers:
            # No usable range, as for an empty or a shrunken file. A request for the whole settles it.
            return Reply(self._identify(None, headers), None, ())
        raise refusal(self.name, response, self.remedy)


class WebFolder(Folder):
    """A URL that ends with a slash. It has no listing, and its query goes with every file in it."""

    def __init__(self, url: SplitResult, options: WebOptions, spelling: Mapping[str, str]) -> None:
        # A signature covers the path as it is spelt, so a name from the user's URL is not quoted afresh.
        self._url, self._options, self._spelling = url, options, spelling
        self.name = _shown(url).rstrip("/")

    def files(self) -> None:
        return None

    def folders(self) -> list[str]:
        return []

    def folder(self, name: str) -> "WebFolder":
        return WebFolder(self._inside(name + "/"), self._options, {})

    def source(self, name: str) -> WebFile:
        url = self._inside(name)
        return WebFile(_shown(url), url.geturl(), self._options.headers, self._options)

    def _inside(self, name: str) -> SplitResult:
        return self._url._replace(path=self._url.path + self._spelling.get(name, quote(name)))


def _shown(url: SplitResult) -> str:
    """Return the URL without the parts that hold credentials."""
    return printable(f"{url.scheme}://{url.netloc.rpartition('@')[2]}{unquote(url.path)}")


def locate(url: str, options: Mapping[str, Any]) -> tuple[WebFolder, str | None]:
    try:
        parts, host = urlsplit(url), httpx.URL(url).host
    except (ValueError, httpx.InvalidURL):
        host = ""
    if not host:
        raise ArgumentError("The URL has no valid host and port. Write it as https://host/path.")
    folder, _, spelt = parts.path.rpartition("/")
    name, settings = unquote(spelt), WebOptions.parse(parts.scheme, options)
    return WebFolder(parts._replace(path=folder + "/", fragment=""), settings, {name: spelt}), name or None
