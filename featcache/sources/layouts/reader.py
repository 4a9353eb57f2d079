"""Carries a layout out. It guesses nothing: each label, split and group is where the layout says."""

import posixpath
import re
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from featcache.errors import FeatcacheError, name_some
from featcache.records import Columns, Layout
from featcache.sources.layouts.levels import steps_to
from featcache.sources.listing import Listing
from featcache.sources.names import is_code, readable, split_in, split_named
from featcache.sources.tables.grid import ABSENT, Grid
from featcache.sources.tables.labels import GAP, RowLabels, labels_in
from featcache.table.spelling import comparable, visible
from featcache.table.table import NO_ENTRY, Table
from featcache.textfiles import unguarded


def read_layout(
    layout: Layout,
    grid: Grid,
    root: Path,
    *,
    folders: Sequence[str] | None = None,
    classes: Collection[str] = (),
    keep_set_aside: bool = False,
) -> Listing:
    """The table of a source's images, with every column that is not a path, a split or a group.

    Args:
        grid: The source's cells. Its paths are the files' own.
        folders: Each row's folder, in which levels are counted. By default that of its path.
        classes: Labels that exist already.
        keep_set_aside: Keep the rows that have no single, certain label, as unlabelled ones.
    """
    cells = _Cells(grid, layout, folders)
    splits = cells.splits()
    groups, group_notes = cells.groups()
    label_columns = cells.label_columns(splits)
    labels = cells.labels(label_columns, classes)
    taken = {grid.path_column, *layout.split, *(layout.group if len(layout.group) == 1 else ())}
    described = {
        name: [unguarded(cell) if cell else "" for cell in column]
        for name, column in {**grid.columns, **label_columns}.items()
        if name not in taken or name in label_columns
    }

    def stated(places: Sequence[str | int], values: list[str]) -> list[str] | None:
        """An empty column says "none", and so clears a cache's. Missing folders say nothing."""
        return values if any(values) or str in map(type, places) else None

    table = Table.of(
        grid.paths,
        label=stated(layout.label, labels.names),
        split=stated(layout.split, splits),
        group=stated(layout.group, groups),
        columns=described,
    )
    if (lacks_path := table.labelled & (table.path == "")).any():
        line = grid.lines[int(lacks_path.argmax())]
        raise FeatcacheError(f"{grid.where}, line {line}: a label with no path.")
    notes = [*labels.notes, *group_notes]
    set_aside = np.array(labels.set_aside, bool)
    if set_aside.any():
        fate = "No label for" if keep_set_aside else "Left out"
        notes.append(f"{fate} {set_aside.sum():,} rows that have no single, certain label.")
    table = table.take((table.path != "") & (~set_aside | keep_set_aside))
    return Listing(root, table, layout, _wording(grid, layout, labels.names), notes=notes)


def describe(layout: Layout) -> str:
    """A layout in words."""

    def places(found: Sequence[str | int], joined_by: str) -> str:
        if len(found) > 2:
            return f"the columns {name_some(found)}"
        words = (f"folder level {at}" if isinstance(at, int) else f"column {at!r}" for at in found)
        return joined_by.join(words)

    roles = {
        "paths": places([layout.path] if layout.path not in ("", "path") else [], ""),
        "labels": places(layout.label, " and ") or "nowhere",
        "splits": places(layout.split, " or "),
        "groups": "the files' names" if layout.group_pattern else places(layout.group, " and "),
        "wording": places([layout.wording] if layout.wording else [], ""),
    }
    parts = [f"{role} from {where}" for role, where in roles.items() if where]
    if layout.tables:
        parts.append(f"columns in {name_some(layout.tables, 3)}")
    if layout.passed_through:
        parts.append(f"not counting the folders {name_some(layout.passed_through, 3)}")
    if layout.unlabelled:
        parts.append(f"no labels from the folders in {name_some(layout.unlabelled, 3)}")
    parts += [f"{count:,} {what} left out" for what, count in layout.left_out.items()]
    return f"Layout: {'; '.join(parts)}."


class _Cells:
    """A source's cells, by column or by level of folders."""

    def __init__(self, grid: Grid, layout: Layout, folders: Sequence[str] | None) -> None:
        self._grid, self._layout = grid, layout
        self._folders = folders or [path.rpartition("/")[0] for path in grid.paths]

    def at(self, place: str | int) -> Sequence[str]:
        if isinstance(place, str):
            return self._grid.columns[place]
        passed_through, unlabelled = set(self._layout.passed_through), set(self._layout.unlabelled)
        names = {}
        for folder in set(self._folders):
            steps = steps_to(folder, passed_through, unlabelled)
            name = posixpath.basename(steps[place - 1]) if place <= len(steps) else ""
            # macOS stores accents decomposed; a name that is not UTF-8 keeps its bytes as escapes.
            names[folder] = visible(name).encode(errors="backslashreplace").decode()
        return [names[folder] for folder in self._folders]

    def splits(self) -> list[str]:
        splits = [""] * len(self._grid)
        for place in self._layout.split:
            cells = self.at(place)
            meant = {cell: self._split(cell, place) for cell in dict.fromkeys(cells)}
            splits = [split or meant[cell] for split, cell in zip(splits, cells, strict=True)]
        return splits

    def _split(self, cell: str, place: str | int) -> str:
        if isinstance(place, int) or not cell or GAP.fullmatch(cell):
            return split_in(cell) or ""
        if split := split_named(visible(cell)):
            return split
        line = self._grid.lines[self.at(place).index(cell)]
        raise FeatcacheError(
            f"{self._grid.where}, line {line}: the split {cell!r} is not train, val or test."
        )

    def groups(self) -> tuple[list[str], list[str]]:
        """Each row's group, and notes. A row with a placeholder, such as `#N/A`, has none."""
        if self._layout.group_pattern:
            return matched_parts(re.compile(self._layout.group_pattern), self._grid.paths), []
        if not self._layout.group:
            return [""] * len(self._grid), []
        rows = list(zip(*map(self.at, self._layout.group), strict=True))
        names = {cell for row in rows for cell in row}
        nobody = {name for name in names if not comparable(name)}
        groups = ["+".join(map(unguarded, row)) if nobody.isdisjoint(row) else "" for row in rows]
        if not nobody or names == {""}:
            return groups, []
        return groups, [
            f"{groups.count(''):,} images have no patient or scene, but {name_some(sorted(nobody))}. "
            "They are in no group, so nothing keeps them on one side of a split."
        ]

    def label_columns(self, splits: Sequence[str]) -> dict[str, Sequence[str]]:
        """The columns that give the labels, with a gap for each image that nobody has described.

        Those are in no table, or in a split whose labels are all withheld. Left empty, they would
        pass for healthy.
        """
        columns = {name: self.at(name) for name in self._layout.label_columns}
        if not columns:
            return {}
        rows = list(zip(splits, zip(*columns.values(), strict=True), strict=True))
        with_labels = {split for split, cells in rows if any(cells)}
        is_known = [
            split in with_labels and not all(cell is ABSENT for cell in cells)
            for split, cells in rows
        ]
        return {
            name: [cell if known else NO_ENTRY for cell, known in zip(cells, is_known, strict=True)]
            for name, cells in columns.items()
        }

    def labels(self, columns: dict[str, Sequence[str]], classes: Collection[str]) -> RowLabels:
        layout, count = self._layout, len(self._grid)
        if columns:
            choice = Columns(finding=layout.finding, several=layout.several)
            return labels_in(columns, choice, self._grid.where, classes)
        names = list(self.at(layout.label[0])) if layout.label else [""] * count
        return RowLabels(names, [False] * count, [])


def matched_parts(pattern: re.Pattern[str], paths: Sequence[str]) -> list[str]:
    """The part of each path that a pattern matches, or ""."""
    return [match[0] if match else "" for match in map(pattern.search, paths)]


def _wording(grid: Grid, layout: Layout, labels: Sequence[str]) -> dict[str, str]:
    if not layout.wording or layout.finding:
        return {}
    names = dict(zip(labels, grid.columns[layout.wording], strict=True))
    return {code: readable(name) for code, name in names.items() if code and not is_code(name)}
