"""Users' text, JSON and TOML files, with errors that name the file and the cause; and our CSV."""

import codecs
import csv
import io
import json
import os
import re
import tomllib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from featcache.errors import FeatcacheError, first_fault, name_some
from featcache.limits import MAX_KEY_PARTS, MAX_TABLE_BYTES, refuse_past

Schema = TypeVar("Schema", bound=BaseModel)
SEPARATORS = ",;\t|"
FORMULA = re.compile(r"[\t\r]|\s*[=+@-]")
KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
LONG_KEY = re.compile(rf"(?:\.{KEY_PART}){{{MAX_KEY_PARTS}}}")
PLAIN_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")


def read_bytes(path: Path) -> bytes:
    try:
        refuse_past(MAX_TABLE_BYTES, path.stat().st_size, "bytes", path)
        return path.read_bytes()
    except OSError as error:
        raise FeatcacheError(f"Cannot read {path}: {error.strerror}.") from None


def as_text(data: bytes, where: object) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError:
        raise FeatcacheError(f"{where} is not UTF-8 text. Save it again as UTF-8.") from None


def read_text(path: Path) -> str:
    return as_text(read_bytes(path), path)


def read_json(path: Path) -> Any:
    return parse_json(read_text(path), path)


def parse_json(text: str, where: object) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if repeated := [key for key, n in Counter(key for key, _ in pairs).items() if n > 1]:
            raise FeatcacheError(f"{where} has the key {name_some(repeated)} twice. Merge them.")
        return dict(pairs)

    try:
        return json.loads(text, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        raise FeatcacheError(f"{where} is not valid JSON: {_cause(error)}.") from None


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    if LONG_KEY.search(text):  # tomllib's memory grows with the square of a key's parts
        raise FeatcacheError(f"{path}: a key is past the limit of {MAX_KEY_PARTS} parts.")
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise FeatcacheError(f"{path} is not valid TOML: {_cause(error)}.") from None


def _cause(error: Exception) -> str:
    """Without Python's advice to programmers, which it adds for a number of thousands of digits."""
    return str(error).partition("; use sys.")[0]


def validated(schema: type[Schema], content: object, where: object) -> Schema:
    try:
        return schema.model_validate(content)
    except ValidationError as error:
        raise FeatcacheError(f"{where}: {first_fault(error)}.") from None


def csv_rows(
    text: str, separator: str, where: object, *, as_typed: bool = False
) -> Iterator[tuple[int, list[str]]]:
    """The one CSV parser: each row's line number and cells.

    Spaces around a cell are dropped. With `as_typed` they stay, and a stray quote is an error.
    """
    reader = csv.reader(
        io.StringIO(text), delimiter=separator, skipinitialspace=not as_typed, strict=as_typed
    )
    line = 1
    try:
        for cells in reader:
            yield line, cells if as_typed else [cell.strip() for cell in cells]
            line = reader.line_num + 1
    except csv.Error as error:
        raise FeatcacheError(f"{where}, line {line}: {error}. Is a quote left open?") from None


@dataclass
class EditableCsv:
    """A user's CSV file, to be changed and saved again with its own separator, rows and columns.

    `rows` are as typed, the header first. Pass a cell that you add through `guarded`.
    """

    rows: list[list[str]] = field(default_factory=list)
    separator: str = ","
    has_byte_order_mark: bool = False

    @classmethod
    def read(cls, path: Path) -> "EditableCsv":
        data = read_bytes(path)
        text = as_text(data, path)
        separator = max(SEPARATORS, key=text.partition("\n")[0].count)
        rows = [cells for _, cells in csv_rows(text, separator, path, as_typed=True)]
        return cls(rows, separator, data.startswith(codecs.BOM_UTF8))

    def text(self) -> str:
        buffer = io.StringIO()
        csv.writer(buffer, delimiter=self.separator, lineterminator=os.linesep).writerows(self.rows)
        # Excel reads a file as UTF-8 only while it keeps the mark that Excel gave it.
        return ("\ufeff" if self.has_byte_order_mark else "") + buffer.getvalue()


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    """CSV in which no text can run as a spreadsheet formula: such a cell gains a leading quote."""
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(map(guarded, row) for row in rows)
    return buffer.getvalue()


def csv_records(path: Path) -> list[dict[str, str]]:
    """The rows of a file that `csv_text` wrote."""
    rows = (cells for _, cells in csv_rows(read_text(path), ",", path, as_typed=True) if cells)
    header = next(rows, [])
    return [dict(zip(header, map(unguarded, cells), strict=False)) for cells in rows]


def unguarded(cell: str) -> str:
    """Undo `csv_text`'s quote, so that a file that we wrote can be read back."""
    return cell[1:] if cell.startswith("'") and FORMULA.match(cell, 1) else cell


def guarded(cell: Any) -> Any:
    """The cell, with a quote before it if a spreadsheet would run it as a formula."""
    if isinstance(cell, str) and FORMULA.match(cell) and not PLAIN_NUMBER.fullmatch(cell):
        return "'" + cell
    return cell
