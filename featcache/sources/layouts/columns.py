"""Proposes what a table's columns mean: by the user's word, their names, or what they hold."""

import re
from collections.abc import Sequence

from featcache.errors import FeatcacheError, name_some
from featcache.records import Layout
from featcache.sources.layouts.instructions import NONE, Instructions
from featcache.sources.names import bare, is_code, split_named
from featcache.sources.tables.column_names import LABEL_NAMES, unclear
from featcache.sources.tables.grid import UNNAMED, Grid
from featcache.sources.tables.labels import is_class_column
from featcache.table.spelling import comparable

# Columns of the tables that featcache writes, which hold nothing to read back.
OWN_COLUMNS = {"guess", "status"}
SLIPS = 0.2  # a mistyped cell in a class column must be reported, and not silently cost a class

_ID = r"(ids?|uid|no|nr|num|number|code|name|identifier|key)"
_UNIT = r"(patient|subject|participant|person|case|lesion|scene)"
PLAIN_GROUP = re.compile(rf"(anon|{_ID})?{_UNIT}{_ID}?|(pat|pt|subj){_ID}|mrn|group{_ID}")
POSSIBLE_GROUP = re.compile(rf"pid|(study|series|exam|slide|video|donor|animal|eye){_ID}?")
MAY_BE_A_FINDING = {"case", "lesion", "scene"}


def propose_columns(grid: Grid, path: str, told: Instructions, with_labels: bool = True) -> Layout:
    """The layout of a table whose images are in the column `path`. It stops where it is unsure."""
    label, split, group = (told.columns(grid, role) for role in ("label", "split", "group"))
    taken = {path, *(label or ()), *(split or ()), *(group or ())}
    spare = [
        name
        for name in grid.columns
        if name not in taken and bare(name) not in OWN_COLUMNS and not name.startswith(UNNAMED)
    ]
    if split is None:
        split = [] if told.given.split else _split_column(grid, spare)  # if given, it is a level
    spare = [name for name in spare if name not in split]
    if not with_labels or (label is None and told.given.label == NONE):
        label = []
    elif label is None:
        label = (
            [grid.require(told.given.label)] if told.given.label else _label_columns(grid, spare)
        )
    spare = [name for name in spare if name not in label]
    if told.groups == "none":
        group = []
    elif group is None:
        are_folders = told.levels("group") is not None or told.groups == "folders"
        group = [] if are_folders else _group_column(grid, spare, label, told)
    return Layout(
        path=path,
        label=[*label],
        split=[*split],
        group=[*group],
        wording=_wording_column(grid, spare, label),
        finding=told.choice.finding if label else None,
        several=told.choice.several if label else None,
    )


def other_columns(grid: Grid, layout: Layout) -> list[str]:
    """The columns that the layout gives no meaning."""
    taken = {
        grid.path_column,
        layout.path,
        layout.wording,
        *layout.label,
        *layout.split,
        *layout.group,
    }
    return [name for name in grid.columns if name not in taken and bare(name) not in OWN_COLUMNS]


def unread_columns_note(grid: Grid, layout: Layout) -> list[str]:
    """A note that names the columns that may hold labels, and that the layout passes over."""
    others = other_columns(grid, layout)
    if layout.label:
        named = [name for name in others if bare(name) in LABEL_NAMES or "label" in bare(name)]
        marked = [name for name in others if is_class_column(grid.columns[name])]
        others = list(dict.fromkeys(named + marked if len(marked) > 1 else named))
    if not others:
        return []
    return [
        f"Not taking labels from the columns {name_some(others, 12)}. To do so, name one, as in "
        f"`columns.label={others[0]}`."
    ]


def names_patients(column: str) -> bool:
    """Whether its name alone says so, as `patient_id` and `MRN` do, and `scene` does not."""
    return bool(PLAIN_GROUP.fullmatch(bare(column))) and bare(column) not in MAY_BE_A_FINDING


def go_together(ours: Sequence[str], theirs: Sequence[str]) -> bool:
    """Whether each value in one column always stands beside the same value in the other."""
    return len(set(zip(ours, theirs, strict=True))) == len(set(ours)) == len(set(theirs))


def _split_column(grid: Grid, spare: Sequence[str]) -> list[str]:
    """The column that holds nothing but the names of splits, whatever it is called."""
    values = {name: set(grid.columns[name]) - {""} for name in spare}
    fitting = [name for name in spare if values[name] and all(map(split_named, values[name]))]
    if len(fitting) > 1:
        raise unclear(grid, fitting, "holds the splits", "split")
    return fitting


def _label_columns(grid: Grid, spare: Sequence[str]) -> list[str]:
    """The column with a usual name; else a column of marks for each class; else a list's second."""
    cells = grid.columns
    usual = [name for name in spare if bare(name) in LABEL_NAMES and any(cells[name])]
    if len(usual) > 1:
        # A class's number beside its name is no doubt: the name is taken.
        worded = [name for name in usual if any(cell[:1].isalpha() for cell in cells[name])]
        if len(worded) != 1 or not all(go_together(cells[worded[0]], cells[n]) for n in usual):
            raise unclear(grid, usual, "holds the labels", "label")
        usual = worded
    marked = [] if usual else [name for name in spare if is_class_column(cells[name], SLIPS)]
    if usual or len(marked) > 1:
        return list(map(grid.require, usual or marked))
    # In a list with no header the columns are called by their numbers, and the first may count rows.
    if list(spare) in (["2"], ["3"]) or (list(spare) == ["1"] and len(set(cells["1"])) < len(grid)):
        return list(spare)
    return []


def _wording_column(grid: Grid, spare: Sequence[str], label: Sequence[str]) -> str:
    """For labels that are codes, a column beside them that has their names."""
    codes = grid.columns[label[0]] if len(label) == 1 else ()
    if not codes or not all(is_code(code) for code in set(codes) if code):
        return ""
    usual = (name for name in spare if bare(name) in LABEL_NAMES)
    return next((name for name in usual if go_together(codes, grid.columns[name])), "")


def _group_column(
    grid: Grid, spare: Sequence[str], label: Sequence[str], told: Instructions
) -> list[str]:
    """The column that plainly names the patients. Of several, the one that holds the others."""
    ids = {
        name: list(map(comparable, grid.columns[name]))
        for name in spare
        if PLAIN_GROUP.fullmatch(bare(name)) or POSSIBLE_GROUP.fullmatch(bare(name))
    }
    ids = {name: cells for name, cells in ids.items() if any(cells)}
    classes = len(set(grid.columns[label[0]])) if len(label) == 1 else len(label)
    plain = [
        name
        for name, cells in ids.items()
        if PLAIN_GROUP.fullmatch(bare(name))
        and (bare(name) not in MAY_BE_A_FINDING or len(set(cells)) > max(classes, 2))
    ]
    for name in plain:
        if all(_holds(ids[name], ids[other]) for other in plain):
            return [grid.require(name)]
    if doubtful := plain or [name for name, cells in ids.items() if len(set(cells)) < len(cells)]:
        raise FeatcacheError(
            f"{grid.where}: cannot tell whether {name_some(doubtful)} names the patient or scene, "
            f"whose images must stay on one side of a split. Pass `columns.group={doubtful[0]}` if it "
            f"does, or {told.no_groups_advice}."
        )
    return []


def _holds(outer: Sequence[str], inner: Sequence[str]) -> bool:
    """Whether rows that share an `inner` value always share an `outer` one."""
    seen: dict[str, str] = {}
    pairs = ((big, small) for big, small in zip(outer, inner, strict=True) if small)
    return all(big and seen.setdefault(small, big) == big for big, small in pairs)
