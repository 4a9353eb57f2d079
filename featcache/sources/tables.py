"""Reads CSV files as spreadsheets save them."""

import csv
import io
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from featcache.errors import FeatcacheError, name_some
from featcache.limits import MAX_IMAGES, refuse_past
from featcache.sources.listing import Entry, clean_path, folded, split_named
from featcache.textfiles import read_text

SEPARATORS = ",;\t|"
HEADER_WITHIN_ROWS = 50
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


@dataclass(frozen=True)
class Columns:
    """The header's names for the four columns."""

    path: str = "path"
    label: str = "label"
    split: str = "split"
    group: str = "group"


class Table:
    """The rows under the first line that names the column `key`."""

    def __init__(self, path: Path, key: str) -> None:
        self.path = path
        self._text = read_text(path)
        found = [header for mark in SEPARATORS if (header := self._find_header(mark, key))]
        if not found:
            raise FeatcacheError(
                f"{path} has no header with a column {key!r}. The columns are "
                "path,label[,split,group]; name others with --path-column and --label-column."
            )
        self._separator, self._header_line, self.names = max(found, key=lambda h: len(h[2]))

    def column(self, name: str) -> int | None:
        matches = [at for at, found in enumerate(self.names) if folded(found) == folded(name)]
        if len(matches) > 1:
            raise FeatcacheError(f"{self.path} has two columns named {name!r}. Remove one.")
        return matches[0] if matches else None

    def required(self, name: str) -> int:
        if (at := self.column(name)) is None:
            found = name_some(filter(None, self.names), 12)
            raise FeatcacheError(f"{self.path} has no column {name!r}; it has {found}.")
        return at

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """(line number, one cell a column) for each row that holds anything."""
        width = len(self.names)
        header = [folded(name) for name in self.names]
        try:
            for line, cells in self._lines(self._separator, strict=True):
                if line <= self._header_line or not any(cells):
                    continue
                if any(cells[width:]):
                    raise FeatcacheError(
                        f"{self.path}, line {line}: more cells than the header has. Put quotes "
                        f"around a value that holds {self._separator!r}."
                    )
                # Tables that were joined end to end repeat their header.
                if folded(cells[0]) != header[0] or list(map(folded, cells)) != header:
                    yield line, (cells + [""] * width)[:width]
        except csv.Error as error:
            raise FeatcacheError(f"{self.path} is not a valid CSV: {error}.") from None

    def _lines(self, separator: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
        reader = csv.reader(io.StringIO(self._text), delimiter=separator, skipinitialspace=True)
        for cells in reader:
            # No name of a file or a class has a line break, but a quote left open swallows rows.
            if strict and cells and cells[-1].endswith("\n"):
                raise csv.Error(f"a quote is left open before line {reader.line_num}")
            yield reader.line_num, [cell.strip() for cell in cells]

    def _find_header(self, separator: str, key: str) -> tuple[str, int, list[str]] | None:
        try:
            for line, cells in islice(self._lines(separator, strict=False), HEADER_WITHIN_ROWS):
                if folded(key) in map(folded, cells):
                    return separator, line, cells
        except csv.Error:
            pass
        return None


@dataclass(frozen=True)
class LabelTable:
    """A table's rows, which of label, split and group it has, and the columns that went unread."""

    entries: list[Entry]
    present: set[str]
    unused: list[str]


def read_label_table(path: Path, columns: Columns) -> LabelTable:
    table = Table(path, columns.path)
    at = {
        role: table.column(name) if name == role else table.required(name)
        for role, name in vars(columns).items()
    }
    entries = []
    for line, cells in table.rows():
        row = {role: "" if index is None else _text(cells[index]) for role, index in at.items()}
        if not row["path"]:
            if row["label"]:
                raise FeatcacheError(f"{path}, line {line}: a label with no path.")
            continue
        split = split_named(row["split"]) if row["split"] else ""
        if split is None:
            raise FeatcacheError(
                f"{path}, line {line}: the split {row['split']!r} is not train, val or test."
            )
        label = unicodedata.normalize("NFC", row["label"])
        entries.append(Entry(clean_path(row["path"]), label, split, row["group"]))
        refuse_past(MAX_IMAGES, len(entries), "rows", path)
    return LabelTable(
        entries,
        present={role for role, index in at.items() if index is not None},
        unused=[
            name for index, name in enumerate(table.names) if name and index not in at.values()
        ],
    )


def csv_text(rows: Sequence[Sequence[object]]) -> str:
    """CSV in which no text can run as a spreadsheet formula: such a cell gains a leading quote."""
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(
        ["'" + cell if isinstance(cell, str) and _is_formula(cell) else cell for cell in row]
        for row in rows
    )
    return buffer.getvalue()


def _is_formula(cell: str) -> bool:
    return cell.startswith(FORMULA_STARTS) or cell.lstrip().startswith(FORMULA_STARTS)


def _text(cell: str) -> str:
    """Undo `csv_text`'s quote, so that a corrected predictions.csv can be read back."""
    return cell[1:] if cell.startswith("'") and _is_formula(cell[1:]) else cell
