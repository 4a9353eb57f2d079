"""Finds the rows and the header of a table, as people and spreadsheets save them."""

import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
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
from featcache.sources.names import bare, split_named
from featcache.sources.tables.column_names import KNOWN_NAMES, PATH_NAMES
from featcache.sources.tables.finder import Finder
from featcache.sources.tables.grid import Grid
from featcache.sources.tables.typed import json_grid, open_parquet, parquet_grid, sheets_of
from featcache.textfiles import SEPARATORS, as_text, csv_rows

HEADER_WITHIN_ROWS = 50
# A path, which may hold spaces if it ends in a suffix; then the rest of the line.
PATH_AND_REST = re.compile(
    rf"(.+?(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})|\S+)(?:\s+(.*))?", re.IGNORECASE
)

Rows = Iterable[tuple[int, list[str]]]


class _Header(NamedTuple):
    """A header, as one way of reading a file finds it. The way with the highest `fit` is taken."""

    fit: tuple[int, ...]
    line: int
    names: list[str]
    path_column: str | None = None


def read_grid(data: bytes, where: object, keys: Sequence[str], finder: Finder) -> Grid:
    """The table in a file of any kind. keys: what the user has called the column of paths, if anything."""
    suffix = suffix_of(str(where))
    if suffix == ".parquet":
        with open_parquet(data, where) as file:
            return parquet_grid(file, where)
    if suffix in JSON_SUFFIXES:
        return json_grid(as_text(data, where), where)
    path_names = {*map(bare, keys), *PATH_NAMES}
    if suffix in WORKBOOK_SUFFIXES:
        return _workbook_grid(sheets_of(data, where), where, path_names, finder)
    text = as_text(data, where)
    ways = {mark: partial(csv_rows, text, mark, where) for mark in SEPARATORS}
    ways |= {"words": partial(_words, text), "path and rest": partial(_path_and_rest, text)}
    headers = _headers({way: rows() for way, rows in ways.items()}, path_names, finder)
    if not headers:
        raise _no_header(where, keys, finder)
    way = max(headers, key=lambda way: headers[way].fit)
    grid = _grid(ways[way](), headers[way], where)
    _check_quotes(grid, way, finder)
    return grid


def _no_header(where: object, keys: Sequence[str], finder: Finder) -> FeatcacheError:
    return FeatcacheError(
        f"{where} has no header with a column {(keys or ['path'])[0]!r}, and no column of images "
        "that can be found. The columns are path,label[,split,group]; name another column of paths with "
        f"`columns.path`.{finder.advice}"
    )


def _words(text: str) -> Iterator[tuple[int, list[str]]]:
    """Rows whose cells are parted by spaces, if every line has as many words as the others."""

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
    """The header that each way of reading finds: by its names or, if none does, by the rows."""
    heads: dict[str, list[tuple[int, list[str]]]] = {way: [] for way in ways}
    for way, rows in ways.items():
        with suppress(FeatcacheError):  # if this is the right way, reading the rows reports it
            heads[way].extend(islice((row for row in rows if any(row[1])), HEADER_WITHIN_ROWS))
    named = {way: found for way in ways if (found := _named_header(heads[way], path_names))}
    return named or {
        way: found for way in ways if (found := _header_by_content(heads[way], finder))
    }


def _named_header(head: Rows, path_names: set[str]) -> _Header | None:
    """The row that names a column of paths. A title may too, so the most usual names win."""
    named: list[_Header] = []
    for line, cells in head:
        names = set(map(bare, cells))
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
        return _Header(fit, line - 1, numbers, numbers[path_at])
    return None


def _grid(rows: Rows, header: _Header, where: object) -> Grid:
    width, names = len(header.names), [bare(name) for name in header.names]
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
        is_repeat = bare(cells[0]) == names[0] and list(map(bare, cells)) == names
        if not is_repeat or header.path_column is not None:
            lines.append(line)
            kept.append((cells + [""] * width)[:width])
            refuse_past(MAX_IMAGES, len(kept), "rows", where)
    grid = Grid.of_rows(where, header.names, kept, lines)
    return replace(grid, path_column=header.path_column)


def _check_quotes(grid: Grid, separator: str, finder: Finder) -> None:
    """Refuse a cell that holds other images' rows, as one between two stray quotes does."""
    for cells in grid.columns.values():
        for line, cell in zip(grid.lines, cells, strict=True):
            if "\n" not in cell:
                continue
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
        raise _no_header(where, (), finder)
    grids = {name: _grid(enumerate(sheets[name], 1), h, where) for name, h in headers.items()}
    if len(grids) == 1:
        return grids.popitem()[1]
    if not all(map(split_named, grids)):
        raise FeatcacheError(
            f"{where}: the sheets {name_some(grids)} all list images. Hide all but one, or name "
            "them train, val and test."
        )
    return Grid.joined(where, [grid.in_split(name) for name, grid in grids.items()])
