"""A cache's images as a person should see them: by its pixel rules, and only if they are its own."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from featcache import home
from featcache.errors import FeatcacheError, UnreadableImageError
from featcache.pixels.decode import decode
from featcache.sources.storage.containers import open_storage
from featcache.store.cache import Cache

IMAGES_TRIED = 8


class Pictures:
    """Finds them, or says how to.

    Args:
        cache: An open cache.
        root: The folder or archive that was extracted. By default where it was then, on this
            computer; or else the cache's own folder.
    """

    def __init__(self, cache: Cache, root: str | os.PathLike[str] | None = None) -> None:
        self._images, self._rules = cache.images, cache.header.encoder.identity.pixels
        key = f"images:{Path(cache).resolve()}"
        places = _at_or_under(Path(root)) if root else [home.recall_place(key), cache.path.parent]
        rows = range(0, len(self._images), max(len(self._images) // IMAGES_TRIED, 1))
        for place in (Path(place) for place in places if place and Path(place).exists()):
            self._storage = open_storage(place)
            if any(map(self._is_there, rows)):
                home.remember_place(key, str(place.resolve()))
                return
        raise FeatcacheError(
            f"The images of {cache.path} are not {f'in {root}' if root else 'where they were'}. Say "
            f"which folder or archive holds {self._images.path[0]!r}, with `root=DIR`."
        )

    def whole(self, row: int) -> Image.Image:
        return decode(self._bytes(row), self._rules)

    def open(self, row: int, longest_side: int) -> Image.Image:
        picture = self.whole(row)
        picture.thumbnail((longest_side, longest_side))
        return picture

    def _bytes(self, row: int) -> bytes:
        path = self._images.path[row]
        self._storage.stamp(path)  # it refuses what is too large, or no regular file
        data = self._storage.read(path)
        if hashlib.sha256(data).hexdigest() != self._images.sha256[row]:
            raise UnreadableImageError(f"{path} has changed since it was extracted.")
        return data

    def _is_there(self, row: int) -> bool:
        try:
            return bool(self._bytes(row))
        except UnreadableImageError:
            return False


def _at_or_under(root: Path) -> Iterator[Path]:
    """The `root` of a named data set often keeps its images one folder down."""
    yield root
    yield from root.glob("*/")
