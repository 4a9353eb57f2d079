"""Reads CSV files as spreadsheets save them."""

import csv
import io
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from featcache.errors import FeatcacheError, name_some
from featcache.limits import MAX_IMAGES, refuse_past
from featcache.records import Columns
from featcache.sources.groups import group_column, may_name_groups
from featcache.sources.listing import Entry, clean_path, folded, split_named
from featcache.textfiles import read_text, unguarded

SEPARATORS = ",;\t|"
HEADER_WITHIN_ROWS = 50
ROLES = ("path", "label", "split", "group")


class Table:
    """The rows under the first line that names the column `key`."""

    def __init__(self, path: Path, key: str) -> None:
        self.path = path
        self._text = read_text(path)
        found = [header for mark in SEPARATORS if (header := self._find_header(mark, key))]
        if not found:
            raise FeatcacheError(
                f"{path} has no header with a column {key!r}. The columns are "
                "path,label[,split,group]; name others with `columns.path` and `columns.label`."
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
    notes: list[str]


def read_label_table(
    path: Path, given: Columns = Columns(), *, before: Columns = Columns(), find_groups: bool = True
) -> LabelTable:
    """The `given` columns must be there. Those named `before` are used if they are."""
    table = Table(path, given.path or before.path or "path")
    lines, rows = [], []
    for line, cells in table.rows():
        lines.append(line)
        rows.append(cells)
        refuse_past(MAX_IMAGES, len(rows), "rows", path)

    def cells_of(columns: list[int]) -> list[str]:
        parts = ([unguarded(row[at]) for at in columns] for row in rows)
        return ["+".join(part) if all(part) else "" for part in parts]

    chosen = {
        role: _columns(table, role, getattr(given, role), getattr(before, role)) for role in ROLES
    }
    notes = []
    if find_groups and not chosen["group"]:
        taken = {at for columns in chosen.values() for at in columns}
        spare = {folded(name): at for at, name in enumerate(table.names) if at not in taken}
        candidates = {name: cells_of([at]) for name, at in spare.items() if may_name_groups(name)}
        if found := group_column(candidates, cells_of(chosen["label"]), path):
            chosen["group"] = [spare[found]]
            notes.append(f"Taking the column {table.names[spare[found]]!r} as the groups.")
    typed = map(Entry, *(cells_of(chosen[role]) for role in ROLES))
    entries = [_checked(entry, f"{path}, line {n}") for n, entry in zip(lines, typed, strict=True)]
    used = {at for columns in chosen.values() for at in columns}
    return LabelTable(
        [entry for entry in entries if entry.path],
        present={role for role, columns in chosen.items() if columns} - {"path"},
        unused=[name for at, name in enumerate(table.names) if name and at not in used],
        notes=notes,
    )


def _columns(table: Table, role: str, given: str | None, before: str | None) -> list[int]:
    """Where a role's cells are: in one column, in several for `site+patient`, or in none."""
    for name in [given] if given else filter(None, [before, role]):
        joined = role == "group" and name not in table.names
        parts = name.split("+") if joined else [name]
        found = [at for part in parts if (at := table.column(part)) is not None]
        if len(found) == len(parts):
            return found
        if given not in (None, role):
            return list(map(table.required, parts))
    return []


def _checked(typed: Entry, where: str) -> Entry:
    if not typed.path:
        if typed.label:
            raise FeatcacheError(f"{where}: a label with no path.")
        return typed
    split = split_named(typed.split) if typed.split else ""
    if split is None:
        raise FeatcacheError(f"{where}: the split {typed.split!r} is not train, val or test.")
    label = unicodedata.normalize("NFC", typed.label)
    return Entry(clean_path(typed.path), label, split, typed.group)
