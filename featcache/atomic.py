"""Gives a file its name only once it is whole and on disk."""

import os
import platform
import secrets
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple

from featcache.errors import FeatcacheError

TEMPORARY_NAMES = f".*.{'[0-9a-f]' * 32}.tmp"
ABANDONED_AFTER_SECONDS = 24 * 3600


class OvertakenError(FeatcacheError):
    """Another run changed the same output while this one was writing."""

    def __init__(self, path: Path) -> None:
        super().__init__(f"Another run changed {path} meanwhile. Run it again.")


class CannotWriteError(FeatcacheError):
    """A full disk, a quota or a lack of permission."""


class _Finished(NamedTuple):
    """A file that is whole and on disk, and still has its temporary name."""

    file: BinaryIO
    temporary: Path
    path: Path
    still_wanted: Callable[[], bool]


@dataclass
class _Batch:
    """The files of one `together` block. They stay open, and so locked, until `cleanup` closes."""

    cleanup: ExitStack
    finished: list[_Finished] = field(default_factory=list)
    outdated: list[Path] = field(default_factory=list)


_batch: ContextVar[_Batch | None] = ContextVar("batch", default=None)


@contextmanager
def together() -> Iterator[_Batch]:
    """The files written in this block get their names at its end, or else none of them does.

    Even a kill leaves no old file beside a new one: only some of the old, or some of the new.
    """
    if outer := _batch.get():
        yield outer
        return
    with ExitStack() as cleanup:
        token = _batch.set(batch := _Batch(cleanup))
        try:
            yield batch
        finally:
            _batch.reset(token)
        if batch.finished:
            _publish(batch.finished, batch.outdated)


@contextmanager
def atomic_file(
    path: Path,
    *,
    scratch: Path | None = None,
    still_wanted: Callable[[], bool] = lambda: True,
    private: bool = False,
) -> Iterator[BinaryIO]:
    """Write in `scratch` (by default beside `path`), sync, and rename. A failure leaves no file.

    `still_wanted` is asked just before the rename; if it says no, that is an OvertakenError.
    A file that is replaced passes on its permissions. A new `private` one is for its owner alone.
    """
    target = path.resolve()
    folder = scratch or target.parent
    temporary = folder / f".{target.name[:40]}.{_this_computer()}{secrets.token_hex(12)}.tmp"
    with together() as batch, _explained(path):
        folder.mkdir(parents=True, exist_ok=True)
        if scratch is None:
            remove_abandoned(folder)
        mode = 0o600 if private or target.exists() else 0o666
        file = open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode))  # noqa: SIM115
        batch.cleanup.callback(_discard, file, temporary)
        with suppress(OSError):  # not every file system has locks
            _lock(file.fileno(), wait=True)
        yield file
        file.flush()
        os.fsync(file.fileno())
        batch.finished.append(_Finished(file, temporary, path, still_wanted))


def remove_with_the_rest(path: Path) -> None:
    """Inside `together`: delete an old file that has no successor, when the others are replaced."""
    with together() as batch:
        batch.outdated.append(path)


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
    """Delete the temporary files that killed writers left there."""
    with suppress(OSError):
        for path in folder.glob(TEMPORARY_NAMES):
            with suppress(OSError):
                if _is_abandoned(path):
                    path.unlink()  # Windows refuses while its writer has it open


def _is_abandoned(temporary: Path) -> bool:
    """A live writer holds a lock. Where its lock might not show, only the file's age can tell."""
    is_old = time.time() - temporary.stat().st_mtime > ABANDONED_AFTER_SECONDS
    is_from_here = temporary.suffixes[-2].startswith(f".{_this_computer()}")
    with temporary.open("r+b") as file:
        try:
            _lock(file.fileno(), wait=False)
        except BlockingIOError:
            return False
        except OSError:
            return is_old
    return is_from_here or is_old


def _this_computer() -> str:
    """A tag for temporary names, since some network drives keep each computer's locks to itself."""
    return f"{zlib.crc32(platform.node().encode()):08x}"


def _lock(descriptor: int, *, wait: bool) -> None:
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))


def _publish(files: list[_Finished], outdated: list[Path]) -> None:
    """Rename the files. The old ones go first, but for the one that the first rename replaces."""
    targets = [each.path.resolve() for each in files]  # through a link, to the file itself
    with _turn_in(targets[0].parent):
        for each, target in zip(files, targets, strict=True):
            with _explained(each.path):
                if not each.still_wanted():
                    raise OvertakenError(each.path)
                copy_permissions(target, each.temporary)
        for target in [*outdated, *targets[1:]]:
            with _explained(target):
                target.unlink(missing_ok=True)
        for each, target in zip(files, targets, strict=True):
            with _explained(each.path):
                if sys.platform == "win32":  # it cannot rename an open file
                    each.file.close()
                each.temporary.replace(target)


@contextmanager
def _turn_in(folder: Path) -> Iterator[None]:
    """Let one writer at a time check and rename in a folder, and then make its renames durable.

    Windows and some mounts can do neither.
    """
    with ExitStack() as stack:
        descriptor = None
        with suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            _lock(descriptor, wait=True)
        yield
        if descriptor is not None:
            with suppress(OSError):
                os.fsync(descriptor)


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:  # a run that has finished took the scratch folder away
        raise OvertakenError(path) from None
    except OSError as error:
        raise CannotWriteError(f"Cannot write {path}: {error.strerror}.") from None


def _discard(file: BinaryIO, temporary: Path) -> None:
    with suppress(OSError):  # closing writes what is buffered, which a full disk refuses
        file.close()
    with suppress(OSError):
        temporary.unlink()
