"""A table's cells as text, from files whose values have types: workbooks, Parquet and JSON."""

import io
import json
import math
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from featcache.errors import DamagedFileError, FeatcacheError
from featcache.limits import MAX_IMAGES, MAX_TABLE_BYTES, refuse_past
from featcache.sources.storage.archives import check_checksums
from featcache.textfiles import parse_json

JOIN = "|"  # between the labels of a row that has several


@dataclass(frozen=True)
class Grid:
    """Named columns. Each row has one cell a column, and a place such as `line 7` for messages.

    `path_column` is set where the file itself says which column names the images.
    """

    where: object
    names: list[str]
    rows: list[list[str]]
    lines: Sequence[int]
    path_column: int | None = None

    @classmethod
    def of_records(cls, records: Sequence[Mapping[str, str]], where: object) -> Self:
        refuse_past(MAX_IMAGES, len(records), "rows", where)
        names = list(dict.fromkeys(name for record in records for name in record))
        rows = [[record.get(name, "") for name in names] for record in records]
        return cls(where, names, rows, range(1, len(rows) + 1))

    def records(self) -> Iterator[dict[str, str]]:
        return (dict(zip(self.names, row, strict=True)) for row in self.rows)

    def column(self, at: int) -> list[str]:
        return [row[at] for row in self.rows]

    def with_paths(self, paths: Sequence[str]) -> Self:
        """With those as its first column, in place of any that is called `path`."""
        kept = [at for at, name in enumerate(self.names) if name.casefold() != "path"]
        rows = [[p, *(row[at] for at in kept)] for p, row in zip(paths, self.rows, strict=True)]
        return replace(
            self, names=["path", *(self.names[at] for at in kept)], rows=rows, path_column=0
        )


def text_of(value: object) -> str:
    """As a CSV would have it. A spreadsheet holds 12 as 12.0, and pandas holds a gap as NaN."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, list):
        return JOIN.join(map(text_of, value))
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace").strip()
    return str(value).strip()


def sheets_of(data: bytes, where: object) -> dict[str, list[list[str]]]:
    """The rows of each visible sheet. A merged cell's value is in every cell that it covers."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    sheets, tells_merges = {}, not str(where).lower().endswith(".ods")
    try:
        if zipfile.is_zipfile(io.BytesIO(data)):
            archive = zipfile.ZipFile(io.BytesIO(data))
            unpacked = sum(member.file_size for member in archive.infolist())
            refuse_past(MAX_TABLE_BYTES, unpacked, "bytes", where)
            check_checksums(archive, where)
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(data))
        for about in workbook.sheets_metadata:
            if about.visible != SheetVisibleEnum.Visible:
                continue
            sheet = workbook.get_sheet_by_name(about.name, load_merged_cells=tells_merges)
            rows = [list(map(text_of, row)) for row in sheet.to_python(skip_empty_area=False)]
            for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
                for row in rows[top + 1 : bottom + 1]:
                    row[left : left + 1] = rows[top][left : left + 1]
            sheets[about.name] = rows
    except (CalamineError, zipfile.BadZipFile) as error:
        raise FeatcacheError(f"{where} is not a workbook that can be read: {error}.") from None
    return sheets


def json_grid(text: str, where: object) -> Grid:
    """An object on each line, or one list of objects."""
    if text.lstrip().startswith("["):
        objects = parse_json(text, where)
    else:
        lines = enumerate(text.split("\n"), 1)
        objects = [parse_json(line, f"{where}, line {n},") for n, line in lines if line.strip()]
    return Grid.of_records(list(records_of(objects, where)), where)


def records_of(objects: Iterable[object], where: object) -> Iterator[dict[str, str]]:
    for fields in objects:
        if not isinstance(fields, dict):
            raise FeatcacheError(
                f"{where}: each row must be an object, with a key for each column."
            )
        yield {name: text_of(value) for name, value in fields.items()}


@contextmanager
def open_parquet(source: Path | bytes, where: object) -> Iterator[Any]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    readable = pyarrow.BufferReader(source) if isinstance(source, bytes) else source
    try:
        # With a buffer, a row group is read a page at a time and not whole.
        with ParquetFile(
            readable, buffer_size=1024**2, pre_buffer=False, page_checksum_verification=True
        ) as file:
            yield file
    except (pyarrow.ArrowException, OSError) as error:
        raise DamagedFileError(f"{where} is damaged, or is not a Parquet file: {error}") from None


def parquet_grid(file: Any, where: object, without: str = "") -> Grid:
    """The columns of text and numbers. Hugging Face's class numbers become their names."""
    from pyarrow import types

    def is_plain(kind: Any) -> bool:
        if types.is_list(kind) or types.is_large_list(kind):
            return is_plain(kind.value_type) and not types.is_floating(kind.value_type)
        return not (types.is_nested(kind) or "binary" in str(kind))

    count = file.metadata.num_rows
    refuse_past(MAX_IMAGES, count, "rows", where)
    names = [f.name for f in file.schema_arrow if f.name != without and is_plain(f.type)]
    table, class_names = file.read(names), _class_names(file.schema_arrow)
    columns = [
        [text_of(_named(value, class_names.get(name))) for value in table[name].to_pylist()]
        for name in names
    ]
    rows = [[column[at] for column in columns] for at in range(count)]
    return Grid(where, names, rows, range(1, count + 1))


def _class_names(schema: Any) -> dict[str, list[str]]:
    """By column, from the ClassLabel features that the `datasets` library records."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        # A list of labels is `[feature]`, or in later releases `{"feature": feature}`.
        inner = {
            n: f[0] if isinstance(f, list) else f.get("feature", f) for n, f in features.items()
        }
        return {n: f["names"] for n, f in inner.items() if f.get("_type") == "ClassLabel"}
    except (TypeError, LookupError, ValueError, AttributeError):
        return {}


def _named(value: Any, names: list[str] | None) -> Any:
    """-1 is no label, as in a test split whose labels are withheld."""
    if names and isinstance(value, list):
        return [_named(each, names) for each in value]
    if names and isinstance(value, int) and value < len(names):
        return names[value] if value >= 0 else None
    return value
