"""Parts: small closed files of encoded rows, kept beside the output until it is assembled."""

import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Self

import numpy as np

from featcache.limits import MAX_VIEWS
from featcache.pixels.rules import ViewRecipe
from featcache.store.atomic import TEMPORARY_SUFFIX
from featcache.store.container import Container
from featcache.store.header import Identity, Provenance, Record
from featcache.store.writer import text_array, write_container

CLEAN = -1
PART_SECONDS = 20.0
PART_BYTES = 32 * 1024**2

RowKey = tuple[str, int]
"""An image's SHA-256, and its view's number or CLEAN."""


class PartHeader(Record):
    identity: Identity
    recipe: ViewRecipe
    provenance: Provenance


class Part(Container):
    """An open part. Its /features holds every tap, side by side."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, "part")

    def row_keys(self) -> list[RowKey]:
        hashes = self.strings("sha256")
        views = self.indices("view", len(hashes), CLEAN, MAX_VIEWS)
        return list(zip(hashes, views.tolist(), strict=True))


def split_taps(features: np.ndarray, taps: Mapping[str, int]) -> Iterator[tuple[str, np.ndarray]]:
    return zip(taps, np.split(features, np.cumsum(list(taps.values()))[:-1], axis=1), strict=True)


class PartFolder:
    """CACHE.h5.parts. File names begin with the encoder's identity, so encoders never mix."""

    def __init__(self, output: Path, identity: Identity) -> None:
        self.path = output.with_name(output.name + ".parts")
        self._prefix = identity.digest[:16]

    def parts(self) -> list[Path]:
        try:
            return sorted(self.path.glob(f"{self._prefix}-*.h5"))
        except FileNotFoundError:  # a finished run has just removed the folder
            return []

    def new_name(self) -> Path:
        return self.path / f"{self._prefix}-{uuid.uuid4().hex}.h5"

    def remove_unfinished(self, idle_seconds: float) -> None:
        """Delete what killed writers left. A live writer that loses its file starts it again."""
        with suppress(OSError):
            for path in self.path.glob(f".*{TEMPORARY_SUFFIX}"):
                if time.time() - path.stat().st_mtime >= idle_seconds:
                    path.unlink()

    def remove(self, parts: list[Path]) -> None:
        for path in parts:
            path.unlink(missing_ok=True)
        self.remove_unfinished(idle_seconds=0)
        with suppress(OSError):  # not empty
            self.path.rmdir()


class PartWriter:
    """Collects rows and closes a part every few seconds, on a thread of its own."""

    def __init__(self, folder: PartFolder, header: Callable[[], PartHeader]) -> None:
        self._folder, self._header = folder, header
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._start_part()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # Also after an error or Ctrl-C: what is encoded is kept.
        with self._thread:
            self._close_part()
            self._wait()

    def add(self, keys: list[RowKey], features: np.ndarray) -> None:
        self._batches.append((keys, features))
        self._bytes += features.nbytes
        if self._bytes >= PART_BYTES or time.monotonic() - self._opened >= PART_SECONDS:
            self._close_part()

    def _start_part(self) -> None:
        self._batches: list[tuple[list[RowKey], np.ndarray]] = []
        self._bytes, self._opened = 0, time.monotonic()

    def _close_part(self) -> None:
        self._wait()
        if self._batches:
            self._writing = self._thread.submit(self._write, self._batches)
        self._start_part()

    def _wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _write(self, batches: list[tuple[list[RowKey], np.ndarray]]) -> None:
        keys = [key for batch_keys, _ in batches for key in batch_keys]
        arrays = {
            "sha256": text_array(sha256 for sha256, _ in keys),
            "view": np.array([view for _, view in keys], "<i4"),
            "features": np.concatenate([features for _, features in batches]),
        }
        write_container(self._folder.new_name(), "part", self._header(), arrays)
