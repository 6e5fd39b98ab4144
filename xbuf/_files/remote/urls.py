"""From a URL to the place that it names."""

from collections.abc import Mapping
from typing import Any

from xbuf._core.errors import ArgumentError
from xbuf._files.source import Folder


def locate(
    url: str, revision: str | None, storage_options: Mapping[str, Any] | None
) -> tuple[Folder, str | None]:
    """Return the folder of a URL, and the name of its file, or `None` if it names the folder itself."""
    scheme, _, rest = url.partition("://")
    scheme, options = scheme.lower(), dict(storage_options or {})
    if scheme not in ("hf", "http", "https", "s3", "gs"):
        raise ArgumentError(f"Cannot open a {scheme!r} URL. Use hf://, https://, http://, s3:// or gs://.")
    if revision is not None and scheme != "hf":
        raise ArgumentError(f"Only hf:// has revisions. Leave revision= out for {scheme}://.")

    # Each of these modules imports a client library that the other schemes do without.
    if scheme == "hf":
        from xbuf._files.remote import hub

        return hub.locate(rest, revision, options)
    if scheme in ("http", "https"):
        from xbuf._files.remote import web

        return web.locate(url, options)
    from xbuf._files.remote import bucket

    return bucket.locate(scheme, rest, options)
