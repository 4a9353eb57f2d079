"""Reads a table of images, for `extract`, for corrected labels and for `predict` alike."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from featcache.errors import FeatcacheError, UnreadableImageError, name_some
from featcache.limits import require_among
from featcache.records import Columns
from featcache.sources.groups import group_column, may_name_groups
from featcache.sources.layouts import columns
from featcache.sources.layouts.files import excluded, sort_files
from featcache.sources.layouts.masks import masks_among
from featcache.sources.listing import Entry, Listing, clean_path
from featcache.sources.names import folded, is_code, readable, split_named
from featcache.sources.storage.base import Tree
from featcache.sources.tables import labels
from featcache.sources.tables.cells import Grid
from featcache.sources.tables.finder import Finder
from featcache.sources.tables.grids import read_grid
from featcache.textfiles import read_bytes, unguarded

# Columns of the tables that featcache writes, which hold nothing to read back.
OWN_COLUMNS = {"guess", "status"}


@dataclass(frozen=True)
class LabelTable:
    """A table's rows, which of label, split and group it has, and the columns that went unread.

    `set_aside` are the rows with no single label. `wording` is by label, from a column of names.
    A table `to_fill_in` is one that `suggest` wrote.
    """

    entries: list[Entry]
    present: set[str]
    unused: list[str]
    notes: list[str]
    set_aside: list[Entry]
    wording: dict[str, str]
    to_fill_in: bool


def finder_in(tree: Tree, exclude: Sequence[str] = ()) -> Finder:
    @cache
    def images() -> list[str]:
        paths = [path for path in sort_files(tree).images if not excluded(path, exclude)]
        masks = masks_among(paths)
        return [path for path in paths if path not in masks]

    def same(one: str, other: str) -> bool:
        try:
            return tree.size(one) == tree.size(other) and tree.read(one) == tree.read(other)
        except UnreadableImageError:
            return False

    return Finder(images, lambda path: tree.size(path) is not None, same)


def load_grid(path: Path, finder: Finder, *keys: str | None) -> Grid:
    return read_grid(read_bytes(path), path, list(filter(None, keys)), finder)


def read_label_table(
    path: Path,
    given: Columns = Columns(),
    *,
    before: Columns = Columns(),
    find_groups: bool = True,
    finder: Finder | None = None,
    classes: Collection[str] = (),
) -> LabelTable:
    """The `given` columns must be there. Those named `before` are used if they are.

    With a `finder`, the paths become those of the files. `classes` are those that exist already.
    """
    finder = finder or Finder()
    grid = load_grid(path, finder, given.path, before.path)
    return label_table(grid, given, before, find_groups, finder, classes)


def listed_paths(grid: Grid, given: Columns, finder: Finder) -> tuple[list[str], list[str]]:
    """Only the images of a table, whatever is wrong with its labels; and notes."""
    cells = grid.column(columns.path_column(grid, given.path, None, finder))
    entries = [Entry(_path(cell)) for cell in cells if cell]
    entries, notes = finder.resolve(entries, grid.where)
    return [entry.path for entry in entries], notes


def label_table(
    grid: Grid,
    given: Columns,
    before: Columns,
    find_groups: bool,
    finder: Finder,
    classes: Collection[str] = (),
) -> LabelTable:
    chosen = {"path": [columns.path_column(grid, given.path, before.path, finder)]}
    for role in ("label", "split", "group"):
        chosen[role] = columns.named_columns(
            grid, role, getattr(given, role), getattr(before, role)
        )
    choice = given if given.finding or given.several else before
    require_among(("drop", "keep"), several=choice.several or "drop")
    notes: list[str] = []

    def spare() -> list[int]:
        taken = {at for found in chosen.values() for at in found}
        names = enumerate(map(folded, grid.names))
        return [at for at, name in names if name and at not in taken and name not in OWN_COLUMNS]

    def take(role: str, found: list[int]) -> None:
        if found != chosen[role]:
            chosen[role] = found
            which = f"column{'s' * (len(found) > 1)} {name_some(grid.names[at] for at in found)}"
            notes.append(f"Taking the {which} as the {role}s.")

    take("split", chosen["split"] or columns.column_of_splits(grid, spare()))
    take("label", _label_columns(grid, chosen["label"], spare(), choice))
    row_labels = _labels(grid, chosen["label"], choice, classes, notes)
    if find_groups and not chosen["group"]:
        named = {folded(grid.names[at]): at for at in spare()}
        candidates = {n: _joined(grid, [at]) for n, at in named.items() if may_name_groups(n)}
        if found := group_column(candidates, [label or "" for label in row_labels], grid.where):
            take("group", [named[found]])
    wording = _wording(grid, chosen["label"], spare(), row_labels)

    cells = (_joined(grid, chosen[role]) for role in ("path", "split", "group"))
    entries, kept = [], []
    for line, label, path, split, group in zip(grid.lines, row_labels, *cells, strict=True):
        if path:
            entries.append(Entry(_path(path), label or "", _split(split, grid, line), group))
            kept.append(label is not None)
        elif label:
            raise FeatcacheError(f"{grid.where}, line {line}: a label with no path.")
    entries, path_notes = finder.resolve(entries, grid.where)
    if dropped := kept.count(False):
        notes.append(f"Left out {dropped:,} rows that have no single, certain label.")
    return LabelTable(
        [entry for entry, keep in zip(entries, kept, strict=True) if keep],
        present={role for role, found in chosen.items() if found} - {"path"},
        unused=[grid.names[at] for at in spare()],
        notes=notes + path_notes,
        set_aside=[entry for entry, keep in zip(entries, kept, strict=True) if not keep],
        wording=wording,
        to_fill_in="guess" in map(folded, grid.names),
    )


def listing_of(table: LabelTable, root: Path) -> Listing:
    notes = list(table.notes)
    lacking = [
        f"`columns.{role}`" for role in ("label", "split", "group") if role not in table.present
    ]
    if table.unused and lacking:
        notes.append(
            f"Not reading the columns {name_some(table.unused)}. If you need one, name it with "
            f"{' or '.join(lacking)}."
        )
    return Listing(root, table.entries, wording=table.wording, notes=notes, columns=table.present)


def _label_columns(grid: Grid, named: list[int], spare: list[int], choice: Columns) -> list[int]:
    """One column of labels, or a column of 0 and 1 for each class."""
    if len(named) > 1 or (named and folded(grid.names[named[0]]) in columns.KNOWN_NAMES):
        return named
    if not named and (usual := columns.usual_label_column(grid, spare)):
        return usual
    # A slip in one cell must be reported, and not silently cost a class.
    slips = 0 if named else 0.2
    marked = sorted(at for at in named + spare if labels.is_class_column(grid.column(at), slips))
    if named:
        # One of several columns that together give each row its one class stands for them all.
        is_one_of_them = named[0] in marked and not choice.finding
        rows = labels.findings_in_columns(grid, marked) if is_one_of_them else [()]
        return marked if all(map(labels.is_single, rows)) else named
    if len(marked) > 1:
        return marked
    # In a list with no header the columns are called by their numbers, and the first may count rows.
    if len(spare) != 1 or grid.names[spare[0]] not in ("1", "2", "3"):
        return []
    counts_rows = grid.names[spare[0]] == "1" and len(set(grid.column(spare[0]))) == len(grid.rows)
    return [] if counts_rows else spare


def _labels(
    grid: Grid, found: list[int], choice: Columns, classes: Collection[str], notes: list[str]
) -> list[str | None]:
    if not found:
        return [""] * len(grid.rows)
    is_the_finding = folded(grid.names[found[0]]) == folded(choice.finding or "")
    if len(found) == 1 and not is_the_finding:
        cleaned, said = labels.cleaned_labels(list(map(unguarded, grid.column(found[0]))), classes)
        notes += said
        rows = labels.findings_in_labels(cleaned, classes)
        return labels.one_label_each(rows, choice, grid.where)
    return labels.one_label_each(labels.findings_in_columns(grid, found), choice, grid.where)


def _wording(
    grid: Grid, label: list[int], spare: list[int], row_labels: list[str | None]
) -> dict[str, str]:
    """For labels that are codes, from a column beside them that has their names."""
    found = set(filter(None, row_labels))
    for at in spare if len(label) == 1 and all(map(is_code, found)) else ():
        if folded(grid.names[at]) in columns.LABEL_NAMES and columns.go_together(
            grid, label[0], at
        ):
            names = dict(zip(row_labels, grid.column(at), strict=True))
            return {code: readable(names[code]) for code in found if not is_code(names[code])}
    return {}


def _joined(grid: Grid, found: list[int]) -> list[str]:
    parts = ([unguarded(row[at]) for at in found] for row in grid.rows)
    return ["+".join(part) if all(part) else "" for part in parts]


def _path(cell: str) -> str:
    return clean_path(
        unguarded(cell) if cell.isascii() else labels.INVISIBLE.sub("", unguarded(cell))
    )


def _split(cell: str, grid: Grid, line: int) -> str:
    split = split_named(labels.visible(cell)) if cell else ""
    if split is None:
        raise FeatcacheError(
            f"{grid.where}, line {line}: the split {cell!r} is not train, val or test."
        )
    return split
