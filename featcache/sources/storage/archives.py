"""Zip and tar archives, read in place."""

import posixpath
import tarfile
import threading
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from featcache.errors import DamagedFileError, FeatcacheError, UnreadableImageError, name_some
from featcache.limits import MAX_IMAGES, refuse_past
from featcache.sources.storage.base import check_bytes, file_stamp, is_clutter

ABSENT = "unreadable: no such file in the archive"
READ_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
TAR_PADDING = 1024**2  # more zeros than a writer puts after the last member
OTHER_METHODS = {9: "Deflate64", 93: "Zstandard", 95: "XZ", 98: "PPMd"}


class Zip:
    """A zip archive. Each process opens it once, and its threads share that."""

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
        """The whole member, so zipfile has compared its checksum by the time it returns."""
        check_bytes(size := self._member(path).file_size)
        return self.start(path, size)

    def start(self, path: str, count: int) -> bytes:
        member = self._member(path)
        with refusing_damage(self.root, path), self._open()[0].open(member) as file:
            return file.read(count)

    def _member(self, path: str) -> zipfile.ZipInfo:
        if not (member := self._open()[1].get(path)):
            raise UnreadableImageError(ABSENT)
        return member

    def _open(self) -> tuple[zipfile.ZipFile, dict[str, zipfile.ZipInfo]]:
        with self._lock:
            if not self._opened:
                archive = open_zip(self.root)
                members = [m for m in archive.infolist() if not m.filename.endswith(("/", "\\"))]
                _refuse_unreadable(members, self.root)
                _refuse_repeats((_relative(m.filename) for m in members), self.root)
                self._opened = archive, {_relative(m.filename): m for m in members}
            return self._opened


@contextmanager
def refusing_damage(container: object, part: str) -> Iterator[None]:
    """Turn a failure to unpack a part of a container into a refusal of the whole file."""
    try:
        yield
    except (FeatcacheError, MemoryError):
        raise
    except Exception as error:  # each decompressor has errors of its own
        cause = str(error) or "it is cut short"
        raise DamagedFileError(
            f"{container} is damaged, in {part}: {cause}. Copy or download it again."
        ) from None


def check_checksums(archive: zipfile.ZipFile, where: object) -> None:
    """Unpack every member once. A member's checksum is compared only when its end is reached."""
    _refuse_unreadable(archive.infolist(), where)
    for member in archive.infolist():
        with refusing_damage(where, member.filename), archive.open(member) as file:
            while file.read(1024**2):
                pass


def _refuse_unreadable(members: Iterable[zipfile.ZipInfo], where: object) -> None:
    for member in members:
        if member.flag_bits & 1:
            raise FeatcacheError(f"{where} is locked with a password. Unpack it first.")
        if (method := member.compress_type) not in READ_METHODS:
            raise FeatcacheError(
                f"{where} is compressed with {OTHER_METHODS.get(method, f'method {method}')}, which "
                "is not read in place. Unpack the archive, and give the folder."
            )


def _refuse_repeats(names: Iterable[str], where: object) -> None:
    """An image is known by its name, so the second of two would hide the first."""
    counts = Counter(filter(_is_wanted, names))
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise FeatcacheError(
            f"{where} holds several files under one name: {name_some(repeated, 3)}. If it was joined "
            "from shards, give a folder of those. If the later files replace the earlier, unpack it."
        )


def open_zip(path: Path) -> zipfile.ZipFile:
    try:
        try:  # macOS and Linux write UTF-8 without saying so
            return zipfile.ZipFile(path, metadata_encoding="utf-8")
        except UnicodeDecodeError:
            return zipfile.ZipFile(path)
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise FeatcacheError(f"{path} is not a whole zip archive: {error}.") from None


class Tar:
    """A tar archive. It has no index, so we make one: each member's offset and size. Workers are sent it."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._stamp = file_stamp(root.stat())
        self._places: dict[str, tuple[int, int] | None] = {}
        try:
            with tarfile.open(root, "r:") as archive:
                for member in archive:
                    self._add(member)
                end = archive.offset
                _refuse_repeats((_relative(m.name) for m in archive if not m.isdir()), root)
        except tarfile.TarError as error:
            raise FeatcacheError(
                f"{root} is not a whole, uncompressed tar file: {error}."
            ) from None
        # tarfile takes a damaged or missing header for the end, which is marked by zeros.
        if self._bytes_at(end, tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise FeatcacheError(f"{root} is cut short or damaged at byte {end:,}. Copy it again.")
        if self._bytes_at(end, TAR_PADDING).strip(b"\0"):
            raise FeatcacheError(
                f"{root} goes on after its end, as tar files do that were joined with `cat`. Give a "
                "folder of the separate files."
            )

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
