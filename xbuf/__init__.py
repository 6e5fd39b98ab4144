"""Tagged-axis buffers in files, in host memory and on JAX devices.

Only the names in `__all__` are public. Those that need JAX import it when they are first used.
"""

import importlib
from typing import TYPE_CHECKING

from xbuf._core.errors import FormatError, PlanError, PlatformError, PrecisionWarning, ShapeError, XbufError
from xbuf._core.layout import Layout
from xbuf._core.shape import Shape
from xbuf._host.buffer import HostBuffer
from xbuf._host.storage import Storage
from xbuf._lazy.buffer import LazyBuffer, concat, stack
from xbuf._lazy.checkpoint import Checkpoint, open

__all__ = [
    "Buffer",
    "Checkpoint",
    "FormatError",
    "HostBuffer",
    "Layout",
    "LazyBuffer",
    "PlanError",
    "Platform",
    "PlatformError",
    "PrecisionWarning",
    "Shape",
    "ShapeError",
    "Storage",
    "XbufError",
    "concat",
    "load",
    "open",
    "plan",
    "save",
    "stack",
]

if TYPE_CHECKING:
    from xbuf._device.buffer import Buffer
    from xbuf._device.platform import Platform
    from xbuf._transfer.load import load, plan
    from xbuf._transfer.save import save
else:
    _NEED_JAX = {
        "Buffer": "_device.buffer",
        "Platform": "_device.platform",
        "load": "_transfer.load",
        "plan": "_transfer.load",
        "save": "_transfer.save",
    }

    def __getattr__(name: str) -> object:
        if name not in _NEED_JAX:
            raise AttributeError(f"module 'xbuf' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"xbuf.{_NEED_JAX[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return __all__
