"""Opens whatever holds images: a folder, an archive, a Parquet or .npz file, or a folder of those."""

import re
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from featcache.errors import FeatcacheError, UnreadableImageError
from featcache.sources.formats import CONTAINER_SUFFIXES
from featcache.sources.storage.archives import Tar, Zip
from featcache.sources.storage.base import Folder, Storage, Tree
from featcache.sources.storage.streams import NpzImages, ParquetImages, Streams

Container = Zip | Tar | ParquetImages | NpzImages
INSIDE = re.compile(rf"(.*?(?:{'|'.join(map(re.escape, CONTAINER_SUFFIXES))}))/(.+)", re.IGNORECASE)
PACKED_SUFFIXES = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst", ".7z", ".rar")


def open_storage(location: Path) -> Storage:
    """What reads a cache's images by their `path`, given what was extracted. It lists no labels.

    Args:
        location: A folder, a container, or a table, whose paths start from its folder.
    """
    if not location.exists():
        raise FeatcacheError(f"{location} does not exist.")
    return open_container(location) or Shelf(location if location.is_dir() else location.parent)


def open_container(path: Path, streams: Streams | None = None) -> Container | None:
    """The container at that path. None for anything else, such as a Parquet file that is only a table."""
    if not path.is_file():
        return None
    if path.name.lower().endswith(PACKED_SUFFIXES):
        raise FeatcacheError(
            f"{path} is compressed as a whole, so an image in it cannot be read by itself. Unpack "
            "it, or decompress it to a plain .tar."
        )
    match path.suffix.lower():
        case ".zip":
            return Zip(path)
        case ".tar":
            return Tar(path)
        case ".npz":
            return NpzImages(path, streams or Streams())
        case ".parquet":
            images = ParquetImages(path, streams or Streams())
            return images if images.holds_images else None
    return None


def open_tree(root: Path) -> Tree:
    if root.is_dir():
        return Folder(root)
    if not isinstance(archive := open_container(root), Zip | Tar):
        raise FeatcacheError(f"`root={root}` is not a folder, nor a zip or tar archive.")
    return archive


class Shelf:
    """A folder in which an id may lead on into a container: `train-00.tar/0001.jpg`."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._streams, self._lock = Streams(), threading.Lock()
        self._containers: dict[str, Container | None] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def container(self, name: str) -> Container | None:
        with self._lock:
            if name not in self._containers:
                self._containers[name] = open_container(self.root / name, self._streams)
            return self._containers[name]

    def containers_among(self, names: Sequence[str]) -> dict[str, Container]:
        named = (
            n for n in sorted(names) if n.lower().endswith(CONTAINER_SUFFIXES + PACKED_SUFFIXES)
        )
        return {name: container for name in named if (container := self.container(name))}

    def stamp(self, path: str) -> str:
        storage, own_path = self._home(path)
        return storage.stamp(own_path)

    def read(self, path: str) -> bytes:
        storage, own_path = self._home(path)
        return storage.read(own_path)

    def _home(self, path: str) -> tuple[Storage, str]:
        try:
            if (match := INSIDE.fullmatch(path)) and (container := self.container(match[1])):
                return container, match[2]
        except (FeatcacheError, OSError) as error:
            raise UnreadableImageError(f"unreadable: {error}") from None
        return Folder(self.root), path
