"""The HTTP library under huggingface_hub, whose exceptions pass through it.

huggingface_hub 1 is built on httpx and 2 on httpx2. They have one interface, but separate classes.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from huggingface_hub.errors import HfHubHTTPError

if TYPE_CHECKING:
    import httpx2 as httpx
else:
    httpx = import_module(HfHubHTTPError.__bases__[0].__module__.partition(".")[0])

__all__ = ["httpx"]
