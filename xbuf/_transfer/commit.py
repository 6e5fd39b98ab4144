"""Replacing a checkpoint on disk in one step.

Everything is written under hidden names first. One rename, or one removal of an index, then changes which
files a reader chooses; until that moment it chooses the old ones, and they are deleted only afterwards.
"""

import ctypes
import fcntl
import json
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from xbuf._core.errors import ArgumentError, XbufError
from xbuf._files import folders
from xbuf._files.catalog import Catalog
from xbuf._files.local import LocalFile, LocalFolder
from xbuf._transfer import headers
from xbuf._transfer.headers import File

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_OUR_WEIGHTS = re.compile(r"model(-\d{5}-of-\d{5}(\.xbuf-[0-9a-f]{8})?)?\.safetensors")


def destination(path: str | os.PathLike[str]) -> tuple[Path, str | None]:
    """Return the folder to write in, and the name of the one file if the path is not that folder."""
    if "://" in os.fspath(path):
        raise ArgumentError(
            f"save writes to a mounted file system, not to {path!r}. Save to a folder, then upload it."
        )
    target = Path(path).expanduser().absolute()
    is_file = target.name.lower().endswith(".safetensors")
    if not os.fspath(path) or (target.exists() and target.is_dir() == is_file):
        raise ArgumentError(
            f"Cannot save to {os.fspath(path)!r}, which is a {'folder' if target.is_dir() else 'file'}: "
            "a path that ends in .safetensors names one file, and any other path a folder."
        )
    return (target.parent, target.name) if is_file else (target, None)


class Draft:
    """The hidden files of one save."""

    def __init__(self, folder: Path, name: str | None, files: list[File], token: str) -> None:
        self._folder, self._name, self._files, self._token = folder, name, files, token
        self._made: list[Path] = []
        self._prefix = f".{(name or 'model')[:100]}.xbuf-"
        self.paths = [self._hidden(str(number)) for number in range(len(files))]

    def _hidden(self, label: str) -> Path:
        return self._folder / f"{self._prefix}{self._token}-{label}.tmp"

    def _drafts(self, token: str) -> list[Path]:
        pattern = re.compile(re.escape(self._prefix) + token + r"-\w+\.tmp")
        return [path for path in self._folder.iterdir() if pattern.fullmatch(path.name)]

    def create(self) -> None:
        """Make the files with their headers, after removing those of a killed save, which may fill the disk."""
        self._made = [folder for folder in (self._folder, *self._folder.parents) if not folder.exists()]
        self._folder.mkdir(parents=True, exist_ok=True)
        for folder in self._made:
            _sync(folder.parent)
        with _locked(self._folder):
            for path in self._drafts("[0-9a-f]{8}"):
                path.unlink(missing_ok=True)
        for path, file in zip(self.paths, self._files, strict=True):
            with path.open("xb") as stream:
                stream.write(file.header)
                stream.truncate(file.size)
                _reserve(stream.fileno(), file.size)

    def discard(self) -> None:
        """Remove what was not committed, and the folders that were made only for that."""
        with suppress(OSError):
            for path in self._drafts(self._token):
                path.unlink()
            for folder in self._made:
                folder.rmdir()

    def commit(self, beside: Mapping[str, bytes], source: Catalog | None) -> None:
        """Make the written files the checkpoint. `beside` are small files to put next to them."""
        with _locked(self._folder):
            if self._name:
                self.paths[0].replace(self._folder / self._name)
                _sync(self._folder)
            else:
                self._commit_folder(beside, source)

    def _commit_folder(self, beside: Mapping[str, bytes], source: Catalog | None) -> None:
        folder = self._folder
        present, indexed = {path.name for path in folder.iterdir()}, _indexed(folder / _INDEX)
        others = {name for name in present - {_INDEX} if name.lower().endswith(".safetensors.index.json")}
        foreign = {name for other in others for name in _indexed(folder / other)}
        old = (indexed | set(filter(_OUR_WEIGHTS.fullmatch, present))) - foreign
        old |= _replaced_source(folder, source)
        names = self._names(indexed | foreign, bool(others))
        # Whatever takes room is written before anything is moved.
        small = {name: self._write(f"small{at}", data) for at, (name, data) in enumerate(beside.items())}
        index = None if names == [_SINGLE] else self._write("index", headers.index(self._files, names))
        try:
            for name, draft in (*small.items(), *zip(names, self.paths, strict=True)):
                draft.replace(folder / name)
            _sync(folder)
            if index:
                index.replace(folder / _INDEX)
            elif _INDEX in present:
                (folder / _INDEX).unlink()
        except BaseException:
            # The files are asked, since Ctrl-C may come just after the step that commits.
            if index.exists() if index else (folder / _INDEX).exists():
                for name in set(names) - present:
                    with suppress(OSError):
                        (folder / name).unlink()
            raise
        _sync(folder)
        # An index goes before the files that it names.
        for name in sorted(old - {*names, _INDEX}, key=lambda name: not name.endswith(".json")):
            (folder / name).unlink(missing_ok=True)
        _sync(folder)

    def _names(self, indexed: set[str], has_other_index: bool) -> list[str]:
        """Return names for the weight files that no reader takes for part of another checkpoint."""
        count = len(self._files)
        # A lone file outranks all but an index, so beside another's index, or named by ours, it needs one too.
        if count == 1 and not has_other_index and _SINGLE not in indexed:
            return [_SINGLE]
        # Readers pass over the infix unless an index names it. Usual names are safe behind our own index.
        names = [f"model-{number + 1:05}-of-{count:05}.safetensors" for number in range(count)]
        if indexed.intersection(names) or _chosen(self._folder) not in ([], [_INDEX]):
            return [name.replace(".safetensors", f".xbuf-{self._token}.safetensors") for name in names]
        return names

    def _write(self, label: str, data: bytes) -> Path:
        with (path := self._hidden(label)).open("xb") as stream:
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
        return path


def _chosen(folder: Path) -> list[str] | None:
    """Return the files that a reader would start from: none in a folder without weights, `None` if it is unclear."""
    try:
        return folders.choose(LocalFolder(folder))
    except XbufError:
        return None if any(path.suffix == ".safetensors" for path in folder.iterdir()) else []


def _indexed(index: Path) -> set[str]:
    """Return the weight files beside an index that it names."""
    try:
        names = json.loads(index.read_bytes())["weight_map"].values()
        return {
            name
            for name in map(os.path.normpath, names)
            if "/" not in name and name.lower().endswith(".safetensors")
        }
    except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return set()


def is_in(folder: Path, source: Catalog) -> bool:
    return (
        isinstance(source.folder, LocalFolder)
        and folder.exists()
        and source.folder.path.resolve() == folder.resolve()
    )


def _replaced_source(folder: Path, source: Catalog | None) -> set[str]:
    """Return the safetensors files of the checkpoint that is being saved over, whatever they are called."""
    if not (source and source.is_folder and source.format == "safetensors" and is_in(folder, source)):
        return set()
    paths = [file.path for file in source.files if isinstance(file, LocalFile)]
    names = {path.name for path in paths if path.parent.resolve() == folder.resolve()}
    return names | {source.index} if source.index else names


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Keep two saves from committing to one folder at once, on the file systems that have locks."""
    fd = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):
            fcntl.flock(fd, fcntl.LOCK_EX)
        yield
    finally:
        os.close(fd)


def _reserve(fd: int, size: int) -> None:
    """Ask for a file's blocks in one go, which makes writing them quicker. A refusal does no harm."""
    # `os.posix_fallocate` would write to every block on a file system that cannot do this.
    if sys.platform == "linux":
        ctypes.CDLL(None).fallocate(fd, 0, ctypes.c_int64(0), ctypes.c_int64(size))


def _sync(folder: Path) -> None:
    fd = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
