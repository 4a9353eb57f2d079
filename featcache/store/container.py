"""Reads the container that caches, parts and fitted models share (docs/format.md).

The file may come from a stranger or a failing disk. Its structure is vetted when it opens, and
every row is checked against its CRC32 when it is read.
"""

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal, Self

import h5py
import numpy as np
from pydantic import ValidationError

from featcache.errors import DamagedFileError, FeatcacheError, first_fault
from featcache.textfiles import Schema

FORMAT_VERSION = 3
CHECKSUMS = "crc32/"
BLOCK_BYTES = 16 * 1024**2

Kind = Literal["cache", "part", "model"]
Stamp = tuple[int, int, int] | None


def row_checksums(values: np.ndarray) -> np.ndarray:
    if not values.size:
        return np.zeros(len(values), "<u4")
    rows = np.ascontiguousarray(values).reshape(len(values), -1).view(np.uint8)
    return np.fromiter((zlib.crc32(row.data) for row in rows), "<u4", len(rows))


def stamp_of(path: Path) -> Stamp:
    """Tells one file at this name from its replacement. None if there is no file."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


class Container:
    """An open file of named arrays, with a JSON header."""

    def __init__(self, path: str | os.PathLike[str], kind: Kind | None) -> None:
        """With no `kind`, any of them opens."""
        self.path = Path(path)
        self._absolute_path = os.path.abspath(path)
        self._datasets: dict[str, h5py.Dataset] = {}
        self._checksums: dict[str, np.ndarray] = {}
        self.stamp = stamp_of(self.path)
        if self.stamp is None:
            raise FeatcacheError(f"{self.path} does not exist.")
        if not self.path.is_file() or not os.access(self.path, os.R_OK):
            raise FeatcacheError(f"{self.path} is not a file that you may read.")
        if not h5py.is_hdf5(self.path):
            raise DamagedFileError(
                f"{self.path} is not a featcache {kind or 'file'}, or is damaged."
            )
        with self._hdf5_faults():
            self._file = _open(self.path)
        try:
            with self._hdf5_faults():
                self._check_format(kind)
                self._vet(file_size=self._file.id.get_filesize())
        except FeatcacheError:
            self.close()
            raise

    def __fspath__(self) -> str:
        """So an open file will do wherever its path would."""
        return self._absolute_path

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._file.close()

    def damaged(self, cause: str) -> DamagedFileError:
        return DamagedFileError(
            f"{self.path} is damaged: {cause}. Fetch another copy, or make it again."
        )

    @property
    def array_names(self) -> list[str]:
        return [name for name in self._datasets if not name.startswith(CHECKSUMS)]

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._dataset(name).shape)

    def expect(self, name: str, kinds: str, *shape: int | None) -> int:
        """Refuse an array of another type or shape; None is any length. Returns its rows."""
        dataset = self._dataset(name)
        fits = len(shape) == dataset.ndim and all(
            wanted in (None, found) for wanted, found in zip(shape, dataset.shape, strict=True)
        )
        if dataset.dtype.kind not in kinds or not fits:
            raise self.damaged(f"/{name} has an unexpected type or shape")
        return len(dataset)

    def read(self, name: str, rows: np.ndarray | None = None) -> np.ndarray:
        """The whole array, or those rows in that order."""
        dataset = self._dataset(name)
        wanted = np.arange(len(dataset)) if rows is None else rows
        if not len(wanted):
            return np.empty((0, *dataset.shape[1:]), dataset.dtype)
        distinct, order = np.unique(wanted, return_inverse=True)
        with self._hdf5_faults():
            values = _read_sorted(dataset, distinct)
        wrong = row_checksums(values) != self.checksums(name)[distinct]
        if wrong.any():
            raise self.damaged(f"row {distinct[wrong][0]} of /{name} fails its checksum")
        if not all_finite(values):
            raise self.damaged(f"/{name} holds a value that is not finite")
        return values if np.array_equal(distinct, wanted) else values[order]

    def checksums(self, name: str) -> np.ndarray:
        """The stored CRC32 of each row."""
        if name not in self._checksums:
            with self._hdf5_faults():
                self._checksums[name] = self._dataset(CHECKSUMS + name)[...]
        return self._checksums[name]

    def blocks(self, name: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """(rows, values) over the whole array, in bounded memory."""
        dataset = self._dataset(name)
        step = max(1, BLOCK_BYTES * len(dataset) // max(dataset.nbytes, 1))
        for start in range(0, len(dataset), step):
            rows = np.arange(start, min(start + step, len(dataset)))
            yield rows, self.read(name, rows)

    def strings(self, name: str, count: int | None = None) -> np.ndarray:
        self.expect(name, "S", count)
        try:
            return np.array([text.decode() for text in self.read(name).tolist()], dtype=object)
        except UnicodeDecodeError:
            raise self.damaged(f"/{name} is not UTF-8") from None

    def indices(self, name: str, count: int | None, low: int, high: int) -> np.ndarray:
        """Whole numbers that must lie in [low, high)."""
        self.expect(name, "i", count)
        values = self.read(name).astype(np.int64)
        if ((values < low) | (values >= high)).any():
            raise self.damaged(f"/{name} holds an index out of range")
        return values

    def read_header(self, schema: type[Schema]) -> Schema:
        try:
            return schema.model_validate_json(self.strings("header", 1)[0])
        except ValidationError as error:
            raise self.damaged(f"its header is wrong at {first_fault(error)}") from None

    def _dataset(self, name: str) -> h5py.Dataset:
        if name not in self._datasets:
            raise self.damaged(f"/{name} is missing")
        return self._datasets[name]

    @contextmanager
    def _hdf5_faults(self) -> Iterator[None]:
        # h5py maps the library's errors onto most of Python's built-in ones.
        try:
            yield
        except (OSError, RuntimeError, KeyError, ValueError, TypeError) as error:
            raise self.damaged(f"HDF5 cannot read it ({error})") from None

    def _check_format(self, kind: Kind | None) -> None:
        found, version = self._file.attrs.get("format"), self._file.attrs.get("format_version")
        if not isinstance(found, bytes) or not isinstance(version, np.integer):
            raise FeatcacheError(
                f"{self.path} is an HDF5 file, but not a featcache {kind or 'file'}."
            )
        self.kind = found.decode(errors="replace").removeprefix("featcache ")
        self.format_version = int(version)
        if self.kind != (kind or self.kind):
            raise FeatcacheError(
                f"{self.path} is a featcache {self.kind}; a {kind} is needed here."
            )
        if version > FORMAT_VERSION:
            raise FeatcacheError(
                f"{self.path} has format {version}, and this featcache reads up to format "
                f"{FORMAT_VERSION}. Upgrade featcache to open it."
            )

    def _vet(self, file_size: int) -> None:
        links: dict[str, object] = {}
        self._file.visititems_links(links.__setitem__)
        for name, link in links.items():
            if not isinstance(link, h5py.HardLink):
                raise self.damaged(f"/{name} is a link, which the format forbids")
            node = self._file[name]
            if isinstance(node, h5py.Group):
                continue
            if fault := _storage_fault(node, file_size):
                raise self.damaged(f"/{name} {fault}")
            self._datasets[name] = node
        for name in self.array_names:
            self.expect(CHECKSUMS + name, "u", len(self._datasets[name]))


def _open(path: Path) -> h5py.File:
    """With no lock, unless this process has the file open with one: HDF5 insists that they agree."""
    for locking in (False, None, "best-effort"):
        with suppress(OSError):
            return h5py.File(path, "r", locking=locking)
    return h5py.File(path, "r", locking=True)


def all_finite(values: np.ndarray) -> bool:
    if values.dtype == np.float16 and values.size:
        # Many times the speed of np.isfinite, which converts each half first.
        return bool(values.view(np.int16).max() < 0x7C00 and values.view(np.uint16).max() < 0xFC00)
    return values.dtype.kind != "f" or bool(np.isfinite(values).all())


def _storage_fault(node: object, file_size: int) -> str:
    if not isinstance(node, h5py.Dataset) or not node.shape:
        return "is not an array"
    properties = node.id.get_create_plist()
    if properties.get_layout() != h5py.h5d.CONTIGUOUS or properties.get_external_count():
        return "is chunked, filtered, virtual or external, which the format forbids"
    if node.dtype.kind not in "fiuS" or not node.dtype.isnative:
        return "has a type that the format forbids"
    if max(node.nbytes, *node.shape) > file_size or node.id.get_storage_size() != node.nbytes:
        return "declares more data than the file holds"
    return ""


def _read_sorted(dataset: h5py.Dataset, rows: np.ndarray) -> np.ndarray:
    first, end = rows[0], rows[-1] + 1
    if end - first == len(rows):
        return np.asarray(dataset[first:end])
    if end - first <= 4 * len(rows):
        return np.asarray(dataset[first:end][rows - first])
    # HDF5's cost of selecting rows grows faster than their number.
    return np.concatenate([dataset[rows[at : at + 512]] for at in range(0, len(rows), 512)])
