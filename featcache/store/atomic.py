"""Gives a file its name only once it is whole and on disk."""

import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from featcache.errors import FeatcacheError

TEMPORARY_SUFFIX = ".tmp"


class OvertakenError(FeatcacheError):
    """Another run changed the same output while this one was writing."""

    def __init__(self, path: Path) -> None:
        super().__init__(f"Another run changed {path} meanwhile. Run the command again.")


@contextmanager
def atomic_file(
    path: Path, *, scratch: Path | None = None, still_wanted: Callable[[], bool] = lambda: True
) -> Iterator[BinaryIO]:
    """Write in `scratch` (by default beside `path`), sync, and rename. A failure leaves no file."""
    folder = scratch or path.parent
    temporary = folder / f".{path.name[:100]}.{uuid.uuid4().hex}{TEMPORARY_SUFFIX}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with temporary.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if not still_wanted():
            raise OvertakenError(path)
        temporary.replace(path)
        _sync_folder(path.parent)
    except FileNotFoundError:
        raise OvertakenError(path) from None
    except OSError as error:
        raise FeatcacheError(
            f"Cannot write {path}: {error.strerror}. Finished work is kept: put that right, "
            "then run the same command again."
        ) from None
    finally:
        with suppress(OSError):
            temporary.unlink()


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def refuse_to_replace_input(output: Path, *inputs: Path) -> None:
    if output.exists() and any(path.exists() and output.samefile(path) for path in inputs):
        raise FeatcacheError(f"{output} is also an input. Choose another output.")


def require_folder(path: Path) -> None:
    """Make the folder now, so that a long run does not end by finding that it cannot write."""
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FeatcacheError(f"Cannot make the folder {path}: {error.strerror}.") from None
    if not os.access(path, os.W_OK):
        raise FeatcacheError(f"You may not write in {path}. Choose another output.")


def _sync_folder(folder: Path) -> None:
    # Makes the rename durable before parts are deleted. Windows and some mounts cannot.
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
