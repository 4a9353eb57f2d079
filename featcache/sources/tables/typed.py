"""A table's cells as text, from files whose values have types: workbooks, Parquet and JSON."""

import io
import json
import math
import re
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from featcache.errors import DamagedFileError, FeatcacheError
from featcache.limits import MAX_IMAGES, MAX_TABLE_BYTES, refuse_past
from featcache.sources.storage.archives import check_checksums
from featcache.sources.tables.grid import ABSENT, Grid
from featcache.textfiles import parse_json

JOIN = "|"  # between the labels of a row that has several
NESTED = re.compile(r'\[?\{\s*".*":.*\}\]?', re.DOTALL)
# Labelling tools' exports, by keys that each has.
EXPORTS = {
    "Label Studio's full export": {"data", "annotations"},
    "a COCO file": {"images", "annotations"},
    "Labelbox's export": {"data_row"},
    "a VGG Image Annotator project": {"_via_img_metadata"},
}


def text_of(value: object) -> str:
    """A value as a CSV would have it. A spreadsheet holds 12 as 12.0, and pandas holds a gap as NaN."""
    if value is ABSENT:
        return ABSENT
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, dict) or (isinstance(value, list) and dict in map(type, value)):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, list):
        return JOIN.join(map(text_of, value))
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace").strip()
    return str(value).strip()


def is_nested(cell: str) -> bool:
    """Whether a cell holds JSON objects, in place of a value."""
    return bool(NESTED.fullmatch(cell))


def nested_export(where: object, keys: Iterable[str]) -> FeatcacheError:
    """The refusal of a file whose images or labels lie inside nested objects."""
    found = set(keys)
    name = next((name for name, own in EXPORTS.items() if own <= found), "a nested export")
    return FeatcacheError(
        f"{where} looks like {name}, which is not read. Export or write a CSV with a row for each "
        "image, and plain columns for its path and its label."
    )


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


def is_json_table(text: str) -> bool:
    """Whether JSON is a list of rows, or has a row on each line, and is not one large object."""
    return bool(re.match(r"\s*(\[|\{.*\}[ \t]*\n\s*\{)", text))


def json_grid(text: str, where: object) -> Grid:
    """The table in JSON: an object on each line, or one list of objects."""
    if text.lstrip().startswith("["):
        objects = parse_json(text, where)
    elif not is_json_table(text) and str(where).lower().endswith(".json"):
        whole = parse_json(text, where)
        raise nested_export(where, whole if isinstance(whole, dict) else ())
    else:
        lines = enumerate(text.split("\n"), 1)
        objects = [parse_json(line, f"{where}, line {n},") for n, line in lines if line.strip()]
    return Grid.of_records(where, list(records_of(objects, where)))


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
    columns = {
        name: [text_of(_named(value, class_names.get(name))) for value in table[name].to_pylist()]
        for name in names
    }
    return Grid(where, columns, range(1, count + 1))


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
    """The class's name for its number. -1 is no label, as in a test split whose labels are withheld."""
    if names and isinstance(value, list):
        return [_named(each, names) for each in value]
    if names and isinstance(value, int) and value < len(names):
        return names[value] if value >= 0 else ABSENT
    return value
