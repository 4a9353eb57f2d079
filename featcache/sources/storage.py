"""Where the images' bytes are. A source gives ids, and one of these opens them."""

import stat
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from featcache.errors import UnreadableImageError
from featcache.limits import MAX_IMAGE_BYTES


class Storage(Protocol):
    """It is pickled for worker processes. Both methods may raise UnreadableImageError."""

    def stamp(self, path: str) -> str:
        """Cheap to get, and different once the bytes are. Empty if there is no such thing."""

    def read(self, path: str) -> bytes: ...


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
        if status.st_size > MAX_IMAGE_BYTES:
            raise UnreadableImageError(f"too large: past the limit of {MAX_IMAGE_BYTES:,} bytes")
        # A copy can restore the time of modification, but not the time of change.
        return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"

    def read(self, path: str) -> bytes:
        try:
            return (self.root / path).read_bytes()
        except OSError as error:
            raise UnreadableImageError(f"unreadable: {error.strerror}") from None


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
