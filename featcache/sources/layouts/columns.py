"""Works out which column of a table is which: by the user's word, its name, or what it holds."""

from collections.abc import Sequence

from featcache.errors import FeatcacheError, name_some
from featcache.sources.formats import has_image_suffix
from featcache.sources.listing import spread
from featcache.sources.names import folded, split_named
from featcache.sources.tables.cells import Grid
from featcache.sources.tables.finder import ROWS_TRIED, Finder

# Without case, spaces or punctuation.
PATH_NAMES = {
    *("path", "filepath", "relativepath", "file", "filename", "fname", "id", "idcode", "isicid"),
    *(
        image + rest
        for image in ("image", "img")
        for rest in ("", "id", "name", "path", "file", "filename", "filepath", "index")
    ),
}
LABEL_NAMES = {
    *("labels", "cls", "dx", "diagnosis", "finding", "findings", "findinglabels", "target"),
    *("species", "breed", "grade", "level", "tags", "labelname", "labelid"),
    *(word + rest for word in ("class", "category") for rest in ("", "id", "name", "label")),
}
KNOWN_NAMES = {"label", "split", "group", *LABEL_NAMES}


def column_named(grid: Grid, name: str) -> int | None:
    matches = [at for at, found in enumerate(grid.names) if folded(found) == folded(name)]
    if len(matches) > 1:
        raise FeatcacheError(f"{grid.where} has two columns named {name!r}. Remove one.")
    return matches[0] if matches else None


def required_column(grid: Grid, name: str) -> int:
    if (at := column_named(grid, name)) is None:
        found = name_some(filter(None, grid.names), 12)
        raise FeatcacheError(f"{grid.where} has no column {name!r}; it has {found}.")
    return at


def named_columns(grid: Grid, role: str, given: str | None, before: str | None) -> list[int]:
    """Where a role's cells are: in one column, in several for `site+patient`, or in none.

    A column that is `given` must be there. One that was named `before` is used if it is.
    """
    for name in [given] if given else filter(None, [before, role]):
        joined = role in ("group", "label") and name not in grid.names
        parts = name.split("+") if joined else [name]
        found = [at for part in parts if (at := column_named(grid, part)) is not None]
        if len(found) == len(parts):
            return found
        if given not in (None, role):
            return [required_column(grid, part) for part in parts]
    return []


def path_column(grid: Grid, given: str | None, before: str | None, finder: Finder) -> int:
    if named := named_columns(grid, "path", given, before):
        return named[0]
    if not grid.rows:
        raise FeatcacheError(f"{grid.where} has no rows.")
    if grid.path_column is not None:
        return grid.path_column
    rows = spread(grid.rows, ROWS_TRIED)
    every = range(len(grid.names))
    usual = [at for at in every if folded(grid.names[at]) in PATH_NAMES]
    # An id beside a file's name gives way to it. A bare row number is no id.
    for among, test in (
        (usual, has_image_suffix),
        (every, has_image_suffix),
        (usual, finder.holds),
        (every, lambda cell: not cell.isdecimal() and finder.holds(cell)),
        (usual, bool),
    ):
        fitting = [at for at in among if 2 * sum(test(row[at]) for row in rows) > len(rows)]
        if len(fitting) == 1:
            return fitting[0]
        if fitting:
            raise _unclear(grid, fitting, "names the images", "path")
    if usual:
        return usual[0]
    raise FeatcacheError(
        f"{grid.where} has no column 'path', and none of {name_some(grid.names, 12)} names images "
        "that can be found. Name it with `columns.path`, or check `root`."
    )


def usual_label_column(grid: Grid, spare: Sequence[int]) -> list[int]:
    """One with a usual name. Of a class's number and its name, the name."""
    usual = [at for at in spare if folded(grid.names[at]) in LABEL_NAMES and any(grid.column(at))]
    if len(usual) > 1:
        worded = [at for at in usual if any(cell[:1].isalpha() for cell in grid.column(at))]
        if len(worded) != 1 or not all(go_together(grid, worded[0], at) for at in usual):
            raise _unclear(grid, usual, "holds the labels", "label")
        return worded
    return usual


def column_of_splits(grid: Grid, spare: Sequence[int]) -> list[int]:
    """One that holds nothing but the names of splits, whatever it is called."""
    values = {at: set(grid.column(at)) - {""} for at in spare}
    fitting = [at for at in spare if values[at] and all(map(split_named, values[at]))]
    if len(fitting) > 1:
        raise _unclear(grid, fitting, "holds the splits", "split")
    return fitting


def go_together(grid: Grid, one: int, other: int) -> bool:
    """Whether each value in one column always stands beside the same value in the other."""
    ours, theirs = grid.column(one), grid.column(other)
    return len(set(zip(ours, theirs, strict=True))) == len(set(ours)) == len(set(theirs))


def _unclear(grid: Grid, columns: Sequence[int], does: str, role: str) -> FeatcacheError:
    names = name_some(grid.names[at] for at in columns)
    return FeatcacheError(
        f"{grid.where}: cannot tell which of {names} {does}. Name it with `columns.{role}`."
    )
