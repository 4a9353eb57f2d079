"""The names that people give to a table's columns, and which column names the images."""

import re
from collections.abc import Sequence

from featcache.errors import FeatcacheError, name_some
from featcache.sources.formats import IMAGE_SUFFIXES, has_image_suffix
from featcache.sources.listing import spread
from featcache.sources.names import bare
from featcache.sources.tables.finder import ROWS_TRIED, Finder
from featcache.sources.tables.grid import Grid
from featcache.sources.tables.typed import is_nested, nested_export

# As `bare` spells them.
PATH_NAMES = {
    *("path", "filepath", "relativepath", "file", "filename", "fname", "id", "idcode", "isicid"),
    *(
        image + rest
        for image in ("image", "img")
        for rest in ("", "id", "name", "path", "file", "filename", "filepath", "index")
    ),
}
LABEL_NAMES = {
    *(
        "label",
        "labels",
        "cls",
        "dx",
        "diagnosis",
        "finding",
        "findings",
        "findinglabels",
        "target",
    ),
    *("species", "breed", "grade", "level", "tags", "labelname", "labelid", "choice"),
    *(word + rest for word in ("class", "category") for rest in ("", "id", "name", "label")),
}
KNOWN_NAMES = {"split", "group", *LABEL_NAMES}
NAMES_AN_IMAGE = re.compile(f'({"|".join(map(re.escape, IMAGE_SUFFIXES))})["?]', re.IGNORECASE)


def path_column(grid: Grid, finder: Finder, given: str | None, before: str | None = None) -> str:
    """The column that names the images. The `given` one must be there; one named `before` may be."""
    if given:
        return grid.require(given)
    if named := (before and grid.find(before)) or grid.find("path"):
        return named
    if not len(grid):
        raise FeatcacheError(f"{grid.where} has no rows.")
    if grid.path_column:
        return grid.path_column
    tried = {name: spread(cells, ROWS_TRIED) for name, cells in grid.columns.items()}
    _refuse_nested_paths(grid, tried)
    usual = [name for name in tried if bare(name) in PATH_NAMES]
    # An id beside a file's name gives way to it. A bare row number is no id.
    for among, test in (
        (usual, has_image_suffix),
        (tried, has_image_suffix),
        (usual, finder.holds),
        (tried, lambda cell: not cell.isdecimal() and finder.holds(cell)),
        (usual, bool),
    ):
        fitting = [name for name in among if sum(map(test, tried[name])) > len(tried[name]) / 2]
        if len(fitting) == 1:
            return fitting[0]
        if fitting:
            raise unclear(grid, fitting, "names the images", "path")
    if usual:
        return usual[0]
    raise FeatcacheError(
        f"{grid.where} has no column 'path', and none of {name_some(grid.columns, 12)} names images "
        f"that can be found. Name it with `columns.path`.{finder.advice}"
    )


def unclear(grid: Grid, names: Sequence[str], does: str, role: str) -> FeatcacheError:
    return FeatcacheError(
        f"{grid.where}: cannot tell which of {name_some(names)} {does}. Name it, as in "
        f"`columns.{role}={names[0]}`."
    )


def _refuse_nested_paths(grid: Grid, tried: dict[str, list[str]]) -> None:
    """Where only nested cells name the files, an `id` beside them numbers tasks and not images."""
    cells = [cell for column in tried.values() for cell in column]
    if any(map(has_image_suffix, cells)):
        return
    if any(is_nested(cell) and NAMES_AN_IMAGE.search(cell) for cell in cells):
        raise nested_export(grid.where, grid.columns)
