"""Gives a file its name only once it is whole and on disk."""

import os
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from featcache.errors import FeatcacheError

TEMPORARY_NAMES = f".*.{'[0-9a-f]' * 32}.tmp"


class OvertakenError(FeatcacheError):
    """Another run changed the same output while this one was writing."""

    def __init__(self, path: Path) -> None:
        super().__init__(f"Another run changed {path} meanwhile. Run it again.")


class CannotWriteError(FeatcacheError):
    """A full disk, a quota or a lack of permission."""


@contextmanager
def atomic_file(
    path: Path,
    *,
    scratch: Path | None = None,
    still_wanted: Callable[[], bool] = lambda: True,
    private: bool = False,
) -> Iterator[BinaryIO]:
    """Write in `scratch` (by default beside `path`), sync, and rename. A failure leaves no file.

    A file that is replaced passes on its permissions. A new `private` one is for its owner alone.
    """
    target = path.resolve()  # through a link, so that the file itself is replaced
    folder = scratch or target.parent
    temporary = folder / f".{target.name[:40]}.{uuid.uuid4().hex}.tmp"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if scratch is None:
            remove_abandoned(folder)
        mode = 0o600 if private or target.exists() else 0o666
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            _claim(file)
            yield file
            file.flush()
            os.fsync(file.fileno())
            if not still_wanted():
                raise OvertakenError(path)
            copy_permissions(target, temporary)
            if sys.platform == "win32":  # it cannot rename an open file; elsewhere the lock stays
                file.close()
            temporary.replace(target)
        _sync_folder(target.parent)
    except FileNotFoundError:
        raise OvertakenError(path) from None
    except OSError as error:
        raise CannotWriteError(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        with suppress(OSError):
            temporary.unlink()


def write_text(path: Path, text: str, *, private: bool = False) -> None:
    with atomic_file(path, private=private) as file:
        file.write(text.encode(errors="backslashreplace"))


def copy_permissions(original: Path, copy: Path) -> None:
    """Nobody may read `copy` who may not read `original`, if that exists."""
    if not original.exists():
        return
    status = original.stat()
    mode = status.st_mode & 0o777
    if sys.platform != "win32" and copy.stat().st_gid != status.st_gid:
        try:
            os.chown(copy, -1, status.st_gid)
        except OSError:
            mode &= ~0o070 | (mode & 0o007) << 3  # another group gets what everybody gets
    if copy.is_dir():
        mode |= 0o700 | (mode & 0o044) >> 2
    with suppress(OSError):  # some mounts have no permissions to set
        copy.chmod(mode)


def remove_abandoned(folder: Path) -> None:
    """Delete what killed writers left there. A live writer holds a lock on its file."""
    with suppress(OSError):
        for path in folder.glob(TEMPORARY_NAMES):
            with suppress(OSError):
                with path.open("r+b") as file:
                    abandoned = _claim(file)
                if abandoned:
                    path.unlink()


def _claim(file: BinaryIO) -> bool:
    """False if another process holds the file. Windows, instead, refuses to delete an open file."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
    return True


def _sync_folder(folder: Path) -> None:
    # Makes the rename durable before parts are deleted. Windows and some mounts cannot.
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
