"""Writes the container.

HDF5 can crash the process when a write fails, so it never touches the disk here: it lays the file
out in memory, and the bytes go through ordinary writes, which report a full disk or quota.
"""

import io
import math
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import h5py
import numpy as np
from pydantic import BaseModel
from rich.filesize import decimal

from featcache.atomic import CannotWriteError, atomic_file
from featcache.errors import FeatcacheError
from featcache.store.container import CHECKSUMS, FORMAT_VERSION, Kind, all_finite, row_checksums


@dataclass(frozen=True)
class Reserved:
    """An array too large to hold, whose rows are given later to `RowWriter.put`."""

    shape: tuple[int, ...]
    dtype: np.dtype = np.dtype("<f2")  # noqa: RUF009 (a dtype is immutable)


def text_array(texts: Iterable[str]) -> np.ndarray:
    """Fixed-width UTF-8, since HDF5 keeps variable-length strings where no checksum reaches."""
    encoded = [text.encode(errors="backslashreplace") for text in texts]
    width = max(map(len, encoded), default=0)
    return np.array(encoded, dtype=h5py.string_dtype("utf-8", max(width, 1)))


class RowWriter:
    """Fills the arrays of a laid-out file, in any order."""

    def __init__(
        self, file: BinaryIO, kind: Kind, arrays: Mapping[str, np.ndarray | Reserved], path: Path
    ) -> None:
        self._file, self._arrays, self._path = file, arrays, path
        self._unwritten = {name: np.ones(array.shape[0], bool) for name, array in arrays.items()}
        skeleton = _SparseFile()
        self._offsets = _lay_out(skeleton, kind, arrays)
        free = shutil.disk_usage(Path(file.name).parent).free
        if skeleton.size > free:
            raise CannotWriteError(
                f"Cannot write {path}: it needs {decimal(skeleton.size)} and the disk has "
                f"{decimal(free)} free."
            )
        file.truncate(skeleton.size)
        for offset, data in skeleton.writes:
            file.seek(offset)
            file.write(data)

    def put(self, name: str, rows: np.ndarray, values: np.ndarray) -> None:
        array = self._arrays[name]
        values = np.ascontiguousarray(values, array.dtype)
        if values.shape != (len(rows), *array.shape[1:]):
            raise ValueError(f"{values.shape} does not fit {len(rows)} rows of /{name}")
        if not all_finite(values):
            raise FeatcacheError(f"Cannot write {self._path}: /{name} has a non-finite value.")
        self._unwritten[name][rows] = False
        if values.size:
            self._write_runs(name, rows, values)
            self._write_runs(CHECKSUMS + name, rows, row_checksums(values))

    def check_whole(self) -> None:
        # HDF5 would read a row that was never written as zeros.
        if holes := [name for name, rows in self._unwritten.items() if rows.any()]:
            raise RuntimeError(f"rows of {holes} were never written to {self._path}")

    def _write_runs(self, name: str, rows: np.ndarray, values: np.ndarray) -> None:
        row_bytes = values.nbytes // len(values)
        starts = [0, *(np.flatnonzero(np.diff(rows) != 1) + 1).tolist()]
        for start, end in zip(starts, [*starts[1:], len(rows)], strict=True):
            self._file.seek(self._offsets[name] + int(rows[start]) * row_bytes)
            self._file.write(values[start:end].reshape(-1).view(np.uint8).data)


@contextmanager
def new_container(
    path: Path,
    kind: Kind,
    header: BaseModel,
    arrays: Mapping[str, np.ndarray | Reserved],
    *,
    scratch: Path | None = None,
    still_wanted: Callable[[], bool] = lambda: True,
) -> Iterator[RowWriter]:
    """Write the given arrays, yield for the reserved ones, then publish the file atomically."""
    arrays = {"header": text_array([header.model_dump_json()]), **arrays}
    with atomic_file(path, scratch=scratch, still_wanted=still_wanted) as file:
        writer = RowWriter(file, kind, arrays, path)
        for name, array in arrays.items():
            if isinstance(array, np.ndarray):
                writer.put(name, np.arange(len(array)), array)
        yield writer
        writer.check_whole()


def write_container(
    path: Path, kind: Kind, header: BaseModel, arrays: Mapping[str, np.ndarray]
) -> None:
    """Write arrays and a JSON header as one checksummed file, which appears only when whole."""
    with new_container(path, kind, header, arrays):
        pass


def _lay_out(
    skeleton: "_SparseFile", kind: Kind, arrays: Mapping[str, np.ndarray | Reserved]
) -> dict[str, int]:
    """Create every dataset with its space set aside but unwritten. Returns their offsets."""
    offsets = {}
    # The HDF5 1.8 structures are the oldest that carry checksums of their own.
    with h5py.File(skeleton, "w", libver=("v108", "v108")) as file:
        file.attrs["format"] = np.bytes_(f"featcache {kind}")
        file.attrs["format_version"] = np.int32(FORMAT_VERSION)
        for name, array in arrays.items():
            checksums = Reserved(array.shape[:1], np.dtype("<u4"))
            for target, spec in ((name, array), (CHECKSUMS + name, checksums)):
                early = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
                if math.prod(spec.shape):
                    early.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
                dataset = file.create_dataset(
                    target, spec.shape, spec.dtype, dcpl=early, fill_time="never"
                )
                offsets[target] = dataset.id.get_offset()
    return offsets


class _SparseFile(io.RawIOBase):
    """Records what is written where, without holding the gaps."""

    def __init__(self) -> None:
        self.writes: list[tuple[int, bytes]] = []
        self.size = self._position = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def write(self, data: Any) -> int:
        written = bytes(data)
        self.writes.append((self._position, written))
        self._position += len(written)
        self.size = max(self.size, self._position)
        return len(written)

    def truncate(self, size: int | None = None) -> int:
        self.size = self._position if size is None else size
        return self.size
