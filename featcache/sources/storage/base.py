"""Where the images' bytes are. A source gives ids, and one of these opens them."""

import os
import stat
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from featcache.errors import FeatcacheError, UnreadableImageError
from featcache.limits import MAX_IMAGE_BYTES

CLUTTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "dicomdir"}


class Storage(Protocol):
    """Opens images by their paths. It is pickled for worker processes.

    Both methods may raise UnreadableImageError, which costs one image, or DamagedFileError.
    """

    def stamp(self, path: str) -> str:
        """Cheap to get, and different once the bytes are. Empty if there is no such thing."""

    def read(self, path: str) -> bytes: ...


class Tree(Storage, Protocol):
    """A storage of files in folders: a folder, or an archive."""

    @property
    def root(self) -> Path: ...

    def files(self) -> Iterator[str]:
        """Relative paths, without clutter."""

    def size(self, path: str) -> int | None:
        """None if there is no such file."""

    def start(self, path: str, count: int) -> bytes:
        """A file's first bytes."""


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name.casefold() in CLUTTER


def check_bytes(size: int) -> None:
    if size > MAX_IMAGE_BYTES:
        raise UnreadableImageError(f"too large: past the limit of {MAX_IMAGE_BYTES:,} bytes")


def file_stamp(status: os.stat_result) -> str:
    # A copy can restore the time of modification, but not the time of change.
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


@dataclass(frozen=True)
class Folder:
    root: Path

    def stamp(self, path: str) -> str:
        try:
            status = (self.root / path).stat()
        except OSError as error:
            raise UnreadableImageError(f"unreadable: {error.strerror}") from None
        if not stat.S_ISREG(status.st_mode):  # reading a pipe would never end
            raise UnreadableImageError("unreadable: not a regular file")
        check_bytes(status.st_size)
        return file_stamp(status)

    def read(self, path: str) -> bytes:
        return self.start(path, -1)

    def start(self, path: str, count: int) -> bytes:
        try:
            with (self.root / path).open("rb") as file:
                return file.read(count)
        except OSError as error:
            raise UnreadableImageError(f"unreadable: {error.strerror}") from None

    def size(self, path: str) -> int | None:
        file = os.path.join(self.root, path)
        return os.path.getsize(file) if os.path.isfile(file) else None

    def files(self) -> Iterator[str]:
        """Links are followed, except back into a folder above."""
        return _walk(self.root, "", above=frozenset(self.root.resolve().parents))


@dataclass(frozen=True)
class Combined:
    """Images from several places. `homes` gives each id's storage, and its id there."""

    homes: Mapping[str, tuple[Storage, str]]

    def stamp(self, path: str) -> str:
        storage, own_path = self.homes[path]
        return storage.stamp(own_path)

    def read(self, path: str) -> bytes:
        storage, own_path = self.homes[path]
        return storage.read(own_path)


def _walk(folder: Path, prefix: str, above: frozenset[Path]) -> Iterator[str]:
    # A folder is known by its real path: some network drives give every folder the inode 0.
    real = folder.resolve()
    if real in above:
        return
    try:
        children = list(os.scandir(folder))
    except OSError as error:
        raise FeatcacheError(f"Cannot list {folder}: {error.strerror}.") from None
    for child in children:
        if is_clutter(child.name):
            continue
        if os.path.isdir(child) if child.is_symlink() else child.is_dir():
            yield from _walk(Path(child), f"{prefix}{child.name}/", above | {real})
        else:
            yield prefix + child.name
