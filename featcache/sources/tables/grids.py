"""Finds the rows and the header of a table, as people and spreadsheets save them."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import NamedTuple

from featcache.errors import FeatcacheError, name_some
from featcache.limits import MAX_IMAGES, refuse_past
from featcache.sources.formats import (
    IMAGE_SUFFIXES,
    JSON_SUFFIXES,
    WORKBOOK_SUFFIXES,
    has_image_suffix,
    suffix_of,
)
from featcache.sources.layouts.columns import KNOWN_NAMES, PATH_NAMES
from featcache.sources.names import folded, split_named
from featcache.sources.tables.cells import Grid, json_grid, open_parquet, parquet_grid, sheets_of
from featcache.sources.tables.finder import Finder
from featcache.textfiles import as_text

SEPARATORS = ",;\t|"
HEADER_WITHIN_ROWS = 50
# A path, which may hold spaces if it ends in a suffix; then the rest of the line.
PATH_AND_REST = re.compile(
    rf"(.+?(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})|\S+)(?:\s+(.*))?", re.IGNORECASE
)

Rows = Iterable[tuple[int, list[str]]]


class _Header(NamedTuple):
    """Of the ways to read a file, the one with the highest `fit` is taken."""

    fit: tuple[int, ...]
    line: int
    names: list[str]
    path_column: int | None = None


def read_grid(data: bytes, where: object, keys: Sequence[str], finder: Finder) -> Grid:
    """keys: what the user has called the column of paths, if anything."""
    suffix = suffix_of(str(where))
    if suffix == ".parquet":
        with open_parquet(data, where) as file:
            return parquet_grid(file, where)
    if suffix in JSON_SUFFIXES:
        return json_grid(as_text(data, where), where)
    path_names = {*map(folded, keys), *PATH_NAMES}
    if suffix in WORKBOOK_SUFFIXES:
        return _workbook_grid(sheets_of(data, where), where, path_names, finder)
    text = as_text(data, where)
    ways = {mark: partial(_csv_rows, text, mark, where) for mark in SEPARATORS}
    ways |= {"words": partial(_words, text), "path and rest": partial(_path_and_rest, text)}
    headers = _headers({way: rows() for way, rows in ways.items()}, path_names, finder)
    if not headers:
        raise _no_header(where, keys)
    way = max(headers, key=lambda way: headers[way].fit)
    grid = _grid(ways[way](), headers[way], where)
    _check_quotes(grid, way, finder)
    return grid


def _no_header(where: object, keys: Sequence[str]) -> FeatcacheError:
    return FeatcacheError(
        f"{where} has no header with a column {(keys or ['path'])[0]!r}, and no column of images "
        "that can be found. The columns are path,label[,split,group]; name others with "
        "`columns.path` and `columns.label`, or check `root`."
    )


def _csv_rows(text: str, separator: str, where: object) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            yield line, [cell.strip() for cell in cells]
            line = reader.line_num + 1
    except csv.Error as error:
        raise FeatcacheError(f"{where}, line {line}: {error}. Is a quote left open?") from None


def _words(text: str) -> Iterator[tuple[int, list[str]]]:
    """Nothing, unless every line has as many words as the others."""

    def rows() -> Iterator[tuple[int, list[str]]]:
        lines = enumerate(io.StringIO(text), 1)
        return ((n, line.split()) for n, line in lines if line.strip() and line[0] != "#")

    widths = (len(words) for _, words in rows())
    first = next(widths, 0)
    if all(width == first for width in widths):
        yield from rows()


def _path_and_rest(text: str) -> Iterator[tuple[int, list[str]]]:
    for number, line in enumerate(io.StringIO(text), 1):
        if not line.startswith("#") and (match := PATH_AND_REST.fullmatch(line.strip())):
            yield number, [cell for cell in match.groups() if cell]


def _headers(ways: dict[str, Rows], path_names: set[str], finder: Finder) -> dict[str, _Header]:
    """For each way of reading that finds one. By content only if none names a column of paths."""
    heads: dict[str, list[tuple[int, list[str]]]] = {way: [] for way in ways}
    for way, rows in ways.items():
        with suppress(FeatcacheError):  # if this is the right way, reading the rows reports it
            heads[way].extend(islice((row for row in rows if any(row[1])), HEADER_WITHIN_ROWS))
    named = {way: found for way in ways if (found := _named_header(heads[way], path_names))}
    return named or {
        way: found for way in ways if (found := _header_by_content(heads[way], finder))
    }


def _named_header(head: Rows, path_names: set[str]) -> _Header | None:
    """A title may hold such a name too, so the row with the most known names wins."""
    named: list[_Header] = []
    for line, cells in head:
        names = set(map(folded, cells))
        if any(map(has_image_suffix, cells)):
            if named:
                break
        elif names & path_names:
            known = len(names & (path_names | KNOWN_NAMES))
            named.append(_Header((known, sum(map(bool, cells))), line, cells))
    return max(named, key=lambda header: header.fit, default=None)


def _header_by_content(head: list[tuple[int, list[str]]], finder: Finder) -> _Header | None:
    """The row above the first image. In a list with none, the columns are called 1, 2 and so on."""
    for at, (line, cells) in enumerate(head):
        found = [column for column, cell in enumerate(cells) if finder.names_image(cell)]
        if not found:
            continue
        path_at = max(found, key=lambda column: has_image_suffix(cells[column]))
        width = Counter(len(row) for _, row in head[at:]).most_common(1)[0][0]
        fit = finder.holds(cells[path_at]), width
        above = head[at - 1][1] if at else []
        if len(above) >= width and sum(map(bool, above)) >= min(width, 2):  # a title fills one cell
            return _Header(fit, head[at - 1][0], above)
        numbers = [str(column + 1) for column in range(max(width, len(cells)))]
        return _Header(fit, line - 1, numbers, path_at)
    return None


def _grid(rows: Rows, header: _Header, where: object) -> Grid:
    width, names = len(header.names), [folded(name) for name in header.names]
    lines, kept = [], []
    for line, cells in rows:
        if line <= header.line or not any(cells):
            continue
        if any(cells[width:]):
            raise FeatcacheError(
                f"{where}, line {line}: more cells than the header has. Put quotes around a value "
                "that holds the separator."
            )
        # Tables that were joined end to end repeat their header.
        is_repeat = folded(cells[0]) == names[0] and list(map(folded, cells)) == names
        if not is_repeat or header.path_column is not None:
            lines.append(line)
            kept.append((cells + [""] * width)[:width])
            refuse_past(MAX_IMAGES, len(kept), "rows", where)
    return Grid(where, header.names, kept, lines, header.path_column)


def _check_quotes(grid: Grid, separator: str, finder: Finder) -> None:
    """A cell may hold a line break. But between two stray quotes it holds other images' rows."""
    for line, cells in zip(grid.lines, grid.rows, strict=True):
        for cell in (cell for cell in cells if "\n" in cell):
            inner = [part.split(separator) for part in cell.split("\n") if separator in part]
            if any(finder.names_image(piece.strip(' "')) for parts in inner for piece in parts):
                raise FeatcacheError(
                    f"{grid.where}, line {line}: a quote is left open, and takes in the rows after "
                    "it. Remove it, or write it twice inside a quoted cell."
                )


def _workbook_grid(
    sheets: dict[str, list[list[str]]], where: object, path_names: set[str], finder: Finder
) -> Grid:
    """The one sheet that lists images, or a sheet for each split."""
    headers = _headers({n: enumerate(rows, 1) for n, rows in sheets.items()}, path_names, finder)
    if not headers:
        raise _no_header(where, ())
    grids = {name: _grid(enumerate(sheets[name], 1), h, where) for name, h in headers.items()}
    if len(grids) == 1:
        return grids.popitem()[1]
    if not all(map(split_named, grids)):
        raise FeatcacheError(
            f"{where}: the sheets {name_some(grids)} all list images. Hide all but one, or name "
            "them train, val and test."
        )
    records = [{"split": name} | row for name, grid in grids.items() for row in grid.records()]
    return Grid.of_records(records, where)
