"""Zip and tar archives, read in place."""

import posixpath
import tarfile
import threading
import zipfile
from collections.abc import Iterator
from pathlib import Path

from featcache.errors import FeatcacheError, UnreadableImageError
from featcache.limits import MAX_IMAGES, refuse_past
from featcache.sources.storage import check_bytes, file_stamp, is_clutter

ABSENT = "unreadable: no such file in the archive"


class Zip:
    """Each process opens it once, and its threads share that."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._lock = threading.Lock()
        self._opened: tuple[zipfile.ZipFile, dict[str, zipfile.ZipInfo]] | None = None

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return Zip, (self.root,)

    def files(self) -> Iterator[str]:
        return filter(_is_wanted, self._open()[1])

    def size(self, path: str) -> int | None:
        member = self._open()[1].get(path)
        return member.file_size if member else None

    def stamp(self, path: str) -> str:
        member = self._member(path)
        check_bytes(member.file_size)
        return f"{member.file_size}:{member.date_time}:{member.CRC}"

    def read(self, path: str) -> bytes:
        check_bytes(size := self._member(path).file_size)
        return self.start(path, size)

    def start(self, path: str, count: int) -> bytes:
        member = self._member(path)
        if member.flag_bits & 1:
            raise UnreadableImageError("unreadable: the archive is locked with a password")
        try:
            with self._open()[0].open(member) as file:
                return file.read(count)
        except Exception as error:  # each decompressor has errors of its own
            raise UnreadableImageError(f"unreadable: {error}") from None

    def _member(self, path: str) -> zipfile.ZipInfo:
        if not (member := self._open()[1].get(path)):
            raise UnreadableImageError(ABSENT)
        return member

    def _open(self) -> tuple[zipfile.ZipFile, dict[str, zipfile.ZipInfo]]:
        with self._lock:
            if not self._opened:
                archive = open_zip(self.root)
                members = (m for m in archive.infolist() if not m.filename.endswith(("/", "\\")))
                self._opened = archive, {_relative(m.filename): m for m in members}
            return self._opened


def open_zip(path: Path) -> zipfile.ZipFile:
    try:
        try:  # macOS and Linux write UTF-8 without saying so
            return zipfile.ZipFile(path, metadata_encoding="utf-8")
        except UnicodeDecodeError:
            return zipfile.ZipFile(path)
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise FeatcacheError(f"{path} is not a whole zip archive: {error}.") from None


class Tar:
    """A tar has no index, so we make one: each member's offset and size. Workers are sent it."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._stamp = file_stamp(root.stat())
        self._places: dict[str, tuple[int, int] | None] = {}
        try:
            with tarfile.open(root, "r:") as archive:
                for member in archive:
                    self._add(member)
                end = archive.offset
        except tarfile.TarError as error:
            raise FeatcacheError(
                f"{root} is not a whole, uncompressed tar file: {error}."
            ) from None
        # tarfile takes a damaged or missing header for the end, which is marked by zeros.
        if self._bytes_at(end, tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise FeatcacheError(f"{root} is cut short or damaged at byte {end:,}. Copy it again.")

    def files(self) -> Iterator[str]:
        return filter(_is_wanted, self._places)

    def size(self, path: str) -> int | None:
        place = self._places.get(path)
        return place[1] if place else None

    def stamp(self, path: str) -> str:
        check_bytes(self._place(path)[1])
        return self._stamp

    def read(self, path: str) -> bytes:
        offset, size = self._place(path)
        check_bytes(size)
        return self._bytes_at(offset, size)

    def start(self, path: str, count: int) -> bytes:
        offset, size = self._place(path)
        return self._bytes_at(offset, min(size, count))

    def _add(self, member: tarfile.TarInfo) -> None:
        name = _relative(member.name)
        if member.islnk():
            self._places[name] = self._places.get(_relative(member.linkname))
        elif not member.isdir():
            is_whole = member.isreg() and not member.issparse()
            self._places[name] = (member.offset_data, member.size) if is_whole else None
        refuse_past(4 * MAX_IMAGES, len(self._places), "files", self.root)

    def _place(self, path: str) -> tuple[int, int]:
        if not (place := self._places.get(path)):
            is_link = path in self._places
            raise UnreadableImageError("unreadable: not a regular file" if is_link else ABSENT)
        return place

    def _bytes_at(self, offset: int, count: int) -> bytes:
        try:
            with open(self.root, "rb") as file:
                file.seek(offset)
                return file.read(count)
        except OSError as error:
            raise UnreadableImageError(f"unreadable: {error.strerror}") from None


def _relative(name: str) -> str:
    return posixpath.normpath("/" + name.replace("\\", "/")).lstrip("/")


def _is_wanted(path: str) -> bool:
    return not any(map(is_clutter, path.split("/")))
