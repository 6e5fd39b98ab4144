"""`save`."""

import hashlib
import math
import os
import secrets
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import jax

from xbuf._core.dtypes import DTypeLike
from xbuf._core.errors import AccessError, ArgumentError, MissingFileError, PlanError, XbufError
from xbuf._core.units import parse_bytes
from xbuf._device import sharding
from xbuf._device.hosts import Hosts
from xbuf._files.catalog import Catalog
from xbuf._files.local import LocalFile, LocalFolder
from xbuf._files.opening import open_catalog
from xbuf._host.memory import collector_paused
from xbuf._lazy import schedule
from xbuf._lazy.checkpoint import Checkpoint
from xbuf._lazy.claims import Assembler
from xbuf._lazy.nodes import Contents
from xbuf._transfer import commit, headers, outputs
from xbuf._transfer.leaves import tree_dtype
from xbuf._transfer.load import take_apart
from xbuf._transfer.plans import warn
from xbuf._transfer.progress import Progress, reporting
from xbuf._transfer.writing import Writer

_BESIDE = (".json", ".txt", ".model", ".jinja", ".tiktoken")
# What is asked for where a folder cannot be listed.
_USUALLY_BESIDE = (
    "config.json generation_config.json preprocessor_config.json tokenizer.json tokenizer_config.json "
    "tokenizer.model special_tokens_map.json vocab.json vocab.txt merges.txt chat_template.jinja"
)


def save(
    tree: Any,
    path: str | os.PathLike[str],
    *,
    views: Any = None,
    rest: Literal["copy", "drop", "error"] = "copy",
    dtype: DTypeLike = None,
    metadata: Mapping[str, str] | None = None,
    max_shard_size: int | str = "5GB",
    progress: Progress = None,
) -> None:
    """Write a pytree of arrays and buffers, or a `Checkpoint`, as safetensors.

    The save streams, and is atomic and durable: whatever happens, the old checkpoint or the new one is
    there, whole. If any array spans processes, all of them must call this.

    - `path`: one file if it ends in `.safetensors`; otherwise a folder, which gets `model.safetensors`, or
      shards of up to `max_shard_size` and an index.
    - `views`: the views that the tree was loaded through. They run backwards, so the result has the keys,
      shapes and dtypes of their checkpoint. Without them, keys are the tree's dotted paths.
    - `rest`: what becomes of the keys that the views do not read: "copy", "drop" or "error".
    - `dtype`: converts floats of 16 bits or more, as in `load`.
    - `metadata`: strings to store in the header. `progress` is as in `load`.

    >>> xbuf.save({"w": np.zeros((8, 4), "float32")}, "model")
    >>> views = {"kernel": xbuf.open("model")["w"].T}
    >>> params = xbuf.load(views)
    >>> xbuf.save({"kernel": params["kernel"] + 1}, "tuned", views=views)
    >>> tuned = xbuf.open("tuned")["w"]
    >>> tuned, tuned[0, 0].to_host().item()
    (LazyBuffer(float32[8, 4]), 1.0)
    """
    hosts = Hosts(
        jax.distributed.is_initialized()
        and any(sharding.spans_processes(getattr(leaf, "sharding", None)) for leaf in jax.tree.leaves(tree))
    )
    token = hosts.exchange(secrets.token_hex(4))[0]
    floats = tree_dtype(dtype)
    assembler = Assembler(hosts.index, floats)

    def plan() -> _Save:
        if rest not in ("copy", "drop", "error"):
            raise ArgumentError(f"rest must be 'copy', 'drop' or 'error', not {rest!r}.")
        if not isinstance(path, str | os.PathLike):
            raise ArgumentError(
                f"Cannot save to a {type(path).__name__}. The tree comes first, then the path."
            )
        source = None
        if views is not None:
            tensors, source = outputs.through_views(tree, views, rest, floats, hosts, assembler)
        elif isinstance(tree, Checkpoint):
            tensors, source = outputs.copies(tree._contents, tree, floats), tree._contents
        else:
            tensors = outputs.as_they_are(take_apart(tree)[0], floats, hosts)
        if source and source.catalog.unread and rest != "drop":
            warn(
                f"The tensors of {source.catalog.unread} are left out, as it cannot be rebuilt without running "
                "its code. To keep them, save its state_dict() with PyTorch, and open that.",
                UserWarning,
            )
        most_bytes = parse_bytes(max_shard_size, "max_shard_size")
        return _Save(tensors, source, path, metadata, most_bytes, token, hosts, assembler)

    with collector_paused():
        planned = hosts.each(plan)
    try:
        planned.run(progress)
    finally:
        assembler.cache.clear()
    if rounded := next(filter(None, hosts.exchange(assembler.rounded or "")), None):
        warn(
            f"Saving rounded values to the checkpoint's dtype, first in {rounded}. "
            "Pass dtype= to choose what is stored."
        )


class _Save:
    """A save that has been checked, and has touched nothing yet."""

    def __init__(
        self,
        tensors: list[outputs.Output],
        source: Contents | None,
        path: str | os.PathLike[str],
        metadata: Mapping[str, str] | None,
        max_shard_size: int,
        token: str,
        hosts: Hosts,
        assembler: Assembler,
    ) -> None:
        self._source, self._hosts = source, hosts
        self._folder, self._name = commit.destination(path)
        self._catalog = catalog = source.catalog if source else None
        kept = catalog.metadata if catalog and catalog.format == "safetensors" else {}
        self._files = headers.lay_out(
            tensors, headers.merge_metadata(kept, metadata), math.inf if self._name else max_shard_size
        )
        self._draft = commit.Draft(self._folder, self._name, self._files, token)
        self._writer = Writer(self._files, self._draft.paths, hosts, assembler)
        self._reads = outputs.reads(tensors)
        schedule.prepare(self._reads)
        self._was_intact = catalog is not None and _is_intact(catalog)
        self._beside: dict[str, bytes] = {}
        writes_folder = self._name is None and hosts.index == 0
        if catalog and catalog.is_folder and writes_folder and not commit.is_in(self._folder, catalog):
            self._beside = _files_beside(catalog)

    def run(self, progress: Progress) -> None:
        hosts = self._hosts
        digest = hashlib.sha256(b"".join(file.header for file in self._files)).hexdigest()
        if len(set(hosts.exchange(digest))) > 1:
            raise PlanError(
                "The processes are saving different things. Give them all the same tree and arguments."
            )
        try:
            hosts.first(self._draft.create)
            hosts.each(lambda: self._write(progress))
            hosts.each(self._writer.verify)
            hosts.first(lambda: self._draft.commit(self._beside, self._catalog))
        except OSError as error:
            if isinstance(error, XbufError) or error.errno is None:
                raise
            failure = AccessError(
                f"Cannot save to {self._folder / (self._name or '')}: {error.strerror}. No checkpoint there is damaged."
            )
            failure.errno = error.errno
            raise failure from error
        finally:
            self._draft.discard()
        if self._source and self._was_intact and not _is_intact(self._source.catalog):
            self._follow(self._source)

    def _follow(self, source: Contents) -> None:
        """Point the views of a checkpoint that this save has replaced at the new files."""
        folder, path = source.catalog.folder, self._folder / (self._name or "")
        # One file of a folder may have been replaced alone.
        if self._name and source.catalog.is_folder and isinstance(folder, LocalFolder):
            path = folder.path
        source.replace(open_catalog(path))

    def _write(self, progress: Progress) -> None:
        with reporting(progress, "Saving", self._writer.nbytes) as advance:
            self._writer.write(advance, max((source.concurrency for source in self._reads), default=0))


def _is_intact(catalog: Catalog) -> bool:
    """Return whether a checkpoint's local files are still those that were opened."""
    try:
        for file in catalog.files:
            if isinstance(file, LocalFile):
                file.prepare(0)
    except XbufError:
        return False
    return True


def _files_beside(catalog: Catalog) -> dict[str, bytes]:
    """Return the config and tokenizer files of a checkpoint's folder."""
    found, listed = {}, catalog.folder.files()
    for name in _USUALLY_BESIDE.split() if listed is None else listed:
        plain = Path(name).name == name and not name.startswith(".") and name != catalog.index
        if plain and name.lower().endswith(_BESIDE) and ".index." not in name.lower():
            with suppress(MissingFileError):
                found[name] = catalog.folder.read_file(name)
    return found
