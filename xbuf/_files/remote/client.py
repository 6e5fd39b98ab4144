"""The HTTP library that huggingface_hub brings, and its failures as xbuf's errors."""

import functools
from importlib import import_module
from typing import TYPE_CHECKING

from huggingface_hub.errors import HfHubHTTPError

from xbuf._core.errors import AccessError, MissingFileError, printable
from xbuf._files.remote.retry import TransientError, is_transient

if TYPE_CHECKING:
    import httpx2 as httpx
else:
    # huggingface_hub 1 is built on httpx and 2 on httpx2. They have one interface, but separate exceptions.
    httpx = import_module(HfHubHTTPError.__bases__[0].__module__.partition(".")[0])

__all__ = ["describe", "httpx", "plain_client", "refusal"]


def refusal(name: str, response: httpx.Response, remedy: str) -> Exception:
    """Return the error for a status. `remedy` says how to get access."""
    status = response.status_code
    answer = f"the server answers {status} {httpx.codes.get_reason_phrase(status)}".rstrip()
    if is_transient(status):
        pause = response.headers.get("retry-after", "")
        return TransientError(answer, float(pause) if pause.isdecimal() else 0)
    if status in (404, 410):
        return MissingFileError(f"{name} does not exist: {answer}. Check the URL.")
    return AccessError(
        f"Cannot read {name}: {answer}. {remedy if status in (401, 403) else 'Check the URL.'}"
    )


def describe(error: Exception) -> str:
    return printable(f"{type(error).__name__} ({error})")


@functools.cache
def plain_client(process: int) -> httpx.Client:
    """One pool of connections per process. The hub's own client would obey HF_HUB_OFFLINE."""
    return httpx.Client()
