"""Parts: small closed files of encoded rows, kept beside the output until it is assembled."""

import time
import uuid
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Self

import numpy as np

from featcache.atomic import copy_permissions, remove_abandoned
from featcache.catalogue.catalogue import FileFacts
from featcache.limits import MAX_VIEWS
from featcache.records import Identity, Provenance, Record
from featcache.rules import CLEAN, ViewRecipe
from featcache.store.container import Container
from featcache.store.writer import Reserved, new_container, text_array

PART_SECONDS = 20.0
PART_BYTES = 32 * 1024**2
# While one part waits for the disk, others are checksummed and written.
PARTS_AT_ONCE = 4

RowKey = tuple[str, int]
"""An image's SHA-256, and its view's number or CLEAN."""


class PartHeader(Record):
    """`afresh` marks the parts of a run with `overwrite`. With no rows there is no `provenance`."""

    identity: Identity
    recipe: ViewRecipe
    provenance: list[Provenance]
    afresh: bool = False


class Part(Container):
    """An open part. /features has every layer side by side, and /files what its run saw of files."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, "part")

    def row_keys(self) -> list[RowKey]:
        hashes = self.strings("sha256")
        views = self.indices("view", len(hashes), CLEAN, MAX_VIEWS)
        return list(zip(hashes, views.tolist(), strict=True))

    def files(self) -> dict[str, FileFacts]:
        paths = self.strings("files/path")
        columns = (self.strings(f"files/{name}", len(paths)) for name in FileFacts._fields)
        return {
            path: FileFacts(stamp, sha256, patient, bytes.fromhex(fingerprint))
            for path, stamp, sha256, patient, fingerprint in zip(paths, *columns, strict=True)
        }


class PartFolder:
    """CACHE.h5.parts. File names begin with the encoder's identity, so encoders never mix."""

    def __init__(self, output: Path) -> None:
        self.output = output.resolve()
        self.path = self.output.with_name(self.output.name + ".parts")

    def parts(self, identity: Identity | None = None) -> list[Path]:
        try:
            return sorted(self.path.glob(f"{identity.digest[:16] if identity else ''}*.h5"))
        except FileNotFoundError:  # a finished run has just removed the folder
            return []

    def new_name(self, identity: Identity) -> Path:
        return self.path / f"{identity.digest[:16]}-{uuid.uuid4().hex}.h5"

    def make(self) -> None:
        """As private as the cache that it will update."""
        with suppress(OSError):  # it is there already; or else writing in it will say why not
            self.path.mkdir()
            copy_permissions(self.output, self.path)

    def remove(self, parts: list[Path]) -> None:
        for path in parts:
            path.unlink(missing_ok=True)
        remove_abandoned(self.path)
        with suppress(OSError):  # not empty
            self.path.rmdir()


class PartWriter:
    """Collects rows and closes a part every few seconds. Other threads write it."""

    def __init__(self, folder: PartFolder, width: int, header: Callable[[], PartHeader]) -> None:
        self._folder, self._width, self._header = folder, width, header
        self._threads = ThreadPoolExecutor(PARTS_AT_ONCE)
        self._writing: deque[Future[None]] = deque()
        self._start_part()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # Also after an error or Ctrl-C: what is encoded is kept.
        with self._threads:
            self._close_part()
            for writing in self._writing:
                writing.result()

    def add(self, keys: list[RowKey], features: np.ndarray) -> None:
        self._batches.append((keys, features))
        self._bytes += features.nbytes
        if self._bytes >= PART_BYTES or time.monotonic() - self._opened >= PART_SECONDS:
            self._close_part()

    def add_file(self, path: str, facts: FileFacts) -> None:
        self._files[path] = facts

    def _start_part(self) -> None:
        self._batches: list[tuple[list[RowKey], np.ndarray]] = []
        self._files: dict[str, FileFacts] = {}
        self._bytes, self._opened = 0, time.monotonic()

    def _close_part(self) -> None:
        if self._batches or self._files:
            part = self._header(), self._batches, self._files
            self._writing.append(self._threads.submit(self._write, *part))
        self._start_part()
        while self._writing and (self._writing[0].done() or len(self._writing) > PARTS_AT_ONCE):
            self._writing.popleft().result()

    def _write(
        self,
        header: PartHeader,
        batches: list[tuple[list[RowKey], np.ndarray]],
        files: dict[str, FileFacts],
    ) -> None:
        keys = [key for batch_keys, _ in batches for key in batch_keys]
        arrays: dict[str, np.ndarray | Reserved] = {
            "sha256": text_array(sha256 for sha256, _ in keys),
            "view": np.array([view for _, view in keys], "<i4"),
            "features": Reserved((len(keys), self._width)),
            "files/path": text_array(files),
            "files/stamp": text_array(file.stamp for file in files.values()),
            "files/sha256": text_array(file.sha256 for file in files.values()),
            "files/patient": text_array(file.patient for file in files.values()),
            "files/fingerprint": text_array(file.fingerprint.hex() for file in files.values()),
        }
        self._folder.make()
        path, start = self._folder.new_name(header.identity), 0
        with new_container(path, "part", header, arrays, scratch=self._folder.path) as writer:
            for _, features in batches:
                writer.put("features", start + np.arange(len(features)), features)
                start += len(features)
