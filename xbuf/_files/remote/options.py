"""The `storage_options` of the schemes that xbuf serves itself."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

from xbuf._core.errors import ArgumentError
from xbuf._files.remote.retry import RETRIES


@dataclass(frozen=True, repr=False)
class Options:
    """What HTTP and the hub share. There is no `repr`, since the values hold secrets."""

    retries: int = RETRIES
    timeout: float = 30
    """The seconds that a connection may stay silent."""

    @classmethod
    def parse(cls, scheme: str, given: Mapping[str, Any]) -> Self:
        known = [option.name for option in fields(cls)]
        if unknown := [key for key in given if key not in known]:
            raise ArgumentError(
                f"{scheme}:// has no storage option {unknown[0]!r}. Its options are {', '.join(known)}."
            )
        return cls(**given)


@dataclass(frozen=True, repr=False)
class WebOptions(Options):
    headers: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, repr=False)
class HubOptions(Options):
    token: str | bool | None = None
    endpoint: str | None = None
    cache_dir: str | None = None
    local_files_only: bool = False
    download: bool = True
    """Whether files may be added to the cache."""
