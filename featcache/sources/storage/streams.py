"""Images in containers that can only be read from front to back: Parquet columns and .npz arrays."""

import io
import math
import re
import threading
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import IO, Any

import numpy as np

from featcache.errors import DamagedFileError, FeatcacheError, UnreadableImageError, name_some
from featcache.limits import MAX_IMAGES, MAX_TABLE_BYTES, refuse_past
from featcache.sources.names import split_in
from featcache.sources.storage.archives import check_checksums, open_zip, refusing_damage
from featcache.sources.storage.base import check_bytes, file_stamp
from featcache.sources.tables.grid import Grid
from featcache.sources.tables.typed import open_parquet, parquet_grid, text_of

REMEMBERED_BYTES = 128 * 1024**2
OPEN_STREAMS = 3
ROWS_AT_ONCE = 16
ABSENT = "unreadable: no such image in the container"


class Streams:
    """Gives any item of a stream that can only be read in order.

    It keeps the latest items, since threads ask a little out of order.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open: dict[Hashable, tuple[int, Iterator[bytes]]] = {}
        self._recent: dict[tuple[Hashable, int], bytes] = {}
        self._bytes = 0
        self._damage: DamagedFileError | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Streams, ()

    def item(
        self, stream: tuple[Path, object], index: int, start: Callable[[], Iterator[bytes]]
    ) -> bytes:
        with self._lock:
            if self._damage:
                raise self._damage
            if (stream, index) in self._recent:
                return self._recent[stream, index]
            position, items = self._open.pop(stream, (math.inf, iter(())))
            if position > index:
                position, items = 0, start()
            try:
                for at in range(int(position), index + 1):
                    with refusing_damage(stream[0], f"image {at} of part {stream[1]}"):
                        self._remember((stream, at), next(items))
            except DamagedFileError as error:
                self._damage = error  # so that later requests do not unpack it all again
                raise
            self._open[stream] = index + 1, items
            if len(self._open) > OPEN_STREAMS:
                del self._open[next(iter(self._open))]
            return self._recent[stream, index]

    def _remember(self, key: tuple[Hashable, int], item: bytes) -> None:
        self._bytes += len(item) - len(self._recent.pop(key, b""))
        self._recent[key] = item
        if self._bytes > REMEMBERED_BYTES:
            for old in list(self._recent)[: len(self._recent) // 4]:
                self._bytes -= len(self._recent.pop(old))


class ParquetImages:
    """A column of image files' bytes, bare or as Hugging Face's {bytes, path}.

    An id is the row's number, and then the file's name if there is one: `000012/cat.jpg`.
    """

    def __init__(self, root: Path, streams: Streams) -> None:
        self.root, self._streams, self._stamp = root, streams, file_stamp(root.stat())
        with open_parquet(root, root) as file:
            self._column = _image_column(file.schema_arrow, root)
            groups = [file.metadata.row_group(at) for at in range(file.num_row_groups)]
        self._starts = [0, *accumulate(group.num_rows for group in groups)]
        self._mean_sizes = [group.total_byte_size // max(group.num_rows, 1) for group in groups]

    @property
    def holds_images(self) -> bool:
        return bool(self._column)

    def unread(self) -> list[str]:
        """The columns that hold nested objects, in which labels may lie."""
        with open_parquet(self.root, self.root) as file:
            nested = [field.name for field in file.schema_arrow if "struct<" in str(field.type)]
        return [name for name in nested if name != self._column.removesuffix(".bytes")]

    def grid(self) -> Grid:
        image = self._column.removesuffix(".bytes")
        with open_parquet(self.root, self.root) as file:
            grid = parquet_grid(file, self.root, without=image)
            names = [None] * self._starts[-1]
            if image != self._column and "path" in file.schema_arrow.field(image).type.names:
                names = file.read([f"{image}.path"]).flatten().column(0).to_pylist()
        ids = (
            f"{at:06}" + ("/" + re.split(r"[/\\]", name)[-1] if name else "")
            for at, name in enumerate(names)
        )
        return grid.with_paths(list(ids))

    def stamp(self, path: str) -> str:
        check_bytes(self._mean_sizes[self._place(path)[0]])
        return self._stamp

    def read(self, path: str) -> bytes:
        group, row = self._place(path)
        check_bytes(self._mean_sizes[group])
        return self._streams.item((self.root, group), row, partial(self._images, group))

    def _place(self, path: str) -> tuple[int, int]:
        number = path.partition("/")[0]
        if not number.isdecimal() or int(number) >= self._starts[-1]:
            raise UnreadableImageError(ABSENT)
        group = int(np.searchsorted(self._starts, int(number), "right")) - 1
        return group, int(number) - self._starts[group]

    def _images(self, group: int) -> Iterator[bytes]:
        with open_parquet(self.root, self.root) as file:
            for batch in file.iter_batches(
                ROWS_AT_ONCE, [group], [self._column], use_threads=False
            ):
                for cell in batch.column(0).to_pylist():
                    yield (cell["bytes"] if isinstance(cell, dict) else cell) or b""


def _image_column(schema: Any, where: Path) -> str:
    """Empty if the file is only a table."""
    from pyarrow import types

    columns = {}
    for field in schema:
        if types.is_struct(field.type) and "bytes" in field.type.names:
            columns[field.name] = f"{field.name}.bytes"
        elif types.is_binary(field.type) or types.is_large_binary(field.type):
            columns[field.name] = field.name
    for name in ("image", "img"):
        if name in columns:
            return columns[name]
    if len(columns) > 1:
        raise FeatcacheError(
            f"{where}: any of {name_some(columns)} may hold the images. Name that one 'image'."
        )
    return next(iter(columns.values()), "")


class NpzImages:
    """MedMNIST's `train_images` with `train_labels`, or Keras's `x_train` with `y_train`.

    An id is the array's name and the image's number. Its bytes are an .npy file of that image.
    """

    def __init__(self, root: Path, streams: Streams) -> None:
        self.root, self._streams, self._stamp = root, streams, file_stamp(root.stat())
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._image_bytes: dict[str, int] = {}
        with open_zip(root) as archive:
            self._names = [name.removesuffix(".npy") for name in archive.namelist()]
            for name in filter(_labels_for, self._names):
                with refusing_damage(root, name), archive.open(f"{name}.npy") as file:
                    shape, dtype = self._header(file, name)
                self._shapes[name] = shape
                self._image_bytes[name] = math.prod(shape[1:]) * dtype.itemsize

    def unread(self) -> list[str]:
        """The arrays that are neither images nor their labels."""
        read = {*self._shapes, *map(_labels_for, self._shapes)}
        return [name for name in self._names if name not in read]

    def grid(self) -> Grid:
        if not self._shapes:
            raise FeatcacheError(
                f"{self.root} has no array such as 'images', 'train_images' or 'x_train'. It has "
                f"{name_some(self._names)}."
            )
        # An array has one checksum, at its end. So it is checked here, once, before any image is used.
        with open_zip(self.root) as archive:
            check_checksums(archive, self.root)
        records: list[dict[str, str]] = []
        for name, shape in self._shapes.items():
            refuse_past(MAX_IMAGES, len(records) + shape[0], "images", self.root)
            for at, cells in enumerate(self._labels(_labels_for(name), shape[0])):
                records.append({"path": f"{name}/{at:06}", "split": split_in(name) or "", **cells})
        return replace(Grid.of_records(self.root, records), path_column="path")

    def stamp(self, path: str) -> str:
        self._place(path)
        return self._stamp

    def read(self, path: str) -> bytes:
        name, index = self._place(path)
        return self._streams.item((self.root, name), index, partial(self._images, name))

    def _place(self, path: str) -> tuple[str, int]:
        name, _, number = path.rpartition("/")
        if not number.isdecimal() or int(number) >= self._shapes.get(name, [0])[0]:
            raise UnreadableImageError(ABSENT)
        check_bytes(self._image_bytes[name])
        return name, int(number)

    def _header(self, file: IO[bytes], name: str) -> tuple[tuple[int, ...], np.dtype]:
        try:
            is_first = np.lib.format.read_magic(file) == (1, 0)
            read = (
                np.lib.format.read_array_header_1_0
                if is_first
                else np.lib.format.read_array_header_2_0
            )
            shape, by_columns, dtype = read(file)
        except ValueError as error:
            raise FeatcacheError(f"{self.root}: {name} is no array: {error}.") from None
        is_cube = len(shape) == 4 and shape[1] == shape[2] == shape[3] > 4
        if len(shape) not in (3, 4) or is_cube or dtype.kind not in "buif":
            raise FeatcacheError(
                f"{self.root}: {name} is {dtype} {list(shape)}, and not numbers [images, height, "
                "width] or the same with bands. Volumes are not read."
            )
        if by_columns:
            raise FeatcacheError(f"{self.root}: {name} is in Fortran's order. Save it in C's.")
        return shape, dtype

    def _images(self, name: str) -> Iterator[bytes]:
        with open_zip(self.root) as archive, archive.open(f"{name}.npy") as file:
            shape, dtype = self._header(file, name)
            fields = {"descr": dtype.str, "fortran_order": False, "shape": shape[1:]}
            np.lib.format.write_array_header_1_0(header := io.BytesIO(), fields)
            while values := file.read(self._image_bytes[name]):
                yield header.getvalue() + values

    def _labels(self, name: str, count: int) -> list[dict[str, str]]:
        """Each image's cells: its label or, where it has several numbers, a mark for each class."""
        if name not in self._names:
            return [{}] * count
        with open_zip(self.root) as archive, archive.open(f"{name}.npy") as file:
            refuse_past(MAX_TABLE_BYTES, archive.getinfo(file.name).file_size, "bytes", self.root)
            try:
                labels = np.lib.format.read_array(file, allow_pickle=False)
            except (ValueError, MemoryError) as error:
                raise FeatcacheError(f"{self.root}: cannot read {name}: {error}.") from None
        if labels.shape[:1] != (count,):
            raise FeatcacheError(
                f"{self.root}: {name} is {list(labels.shape)}, for {count} images."
            )
        rows = labels.reshape(count, math.prod(labels.shape[1:]))
        names = ["label"] if rows.shape[1] == 1 else list(map(str, range(rows.shape[1])))
        return [dict(zip(names, map(text_of, row), strict=True)) for row in rows.tolist()]


def _labels_for(array: str) -> str:
    """The name of the labels that go with an array of images. Empty for any other array."""
    for images, labels in (("images", "labels"), ("imgs", "labels"), ("x", "y"), ("X", "y")):
        words = array.split("_")
        if images in words:
            return "_".join(labels if word == images else word for word in words)
    return ""
