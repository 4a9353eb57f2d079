"""Proposes the groups that the paths give: folders of patients, or the name that copies share."""

import re
from collections import defaultdict

from featcache.errors import FeatcacheError, name_some
from featcache.records import Layout
from featcache.sources.layouts.instructions import Instructions
from featcache.sources.layouts.levels import NAMED_UNIT, PERSON, UNIT_WORDS, Levels
from featcache.sources.layouts.masks import IMAGE_FOLDERS, MASK_FOLDER
from featcache.sources.names import split_named
from featcache.sources.tables.grid import Grid
from featcache.table.table import Table

# `0047` and `s3` name a patient only inside a class. `patient12` does wherever it is.
NUMBERED_UNIT = re.compile(rf"({UNIT_WORDS}|s|id)?[ _-]?\d+([ _-].*)?", re.IGNORECASE)
# Roboflow names the altered copies of SOURCE.jpg as SOURCE_jpg.rf.HASH.jpg.
ROBOFLOW_SOURCE = r"[^/]+(?=\.rf\.[0-9A-Za-z]+\.\w+$)"


def with_groups(
    layout: Layout, levels: Levels, grid: Grid, told: Instructions, *, folders_are_classes: bool
) -> Layout:
    """The layout with the groups that the paths give, unless it has some.

    Where the `folders_are_classes`, any others inside them need a meaning, or else a question.
    """
    if told.groups == "folders" and (layout.group or told.given.group):
        raise FeatcacheError(
            f"{levels.where}: `groups=folders` cannot apply, since the groups are named by "
            f"{name_some(layout.group or [told.given.group])}. Pass `groups=auto`."
        )
    if layout.group or told.groups == "none":
        return layout
    if (said := told.levels("group")) is not None:
        return levels.counted_in(layout.but(group=levels.require(said, "group")))
    class_level = next((at for at in layout.label if isinstance(at, int)), 0)
    free = [
        at
        for at in _free_levels(layout, levels)
        if not _may_be_classes(levels.names(at), layout, grid)
    ]
    inside_class = [at for at in free if at > class_level] if folders_are_classes else []
    for level in free:
        plain = NUMBERED_UNIT if level in inside_class else NAMED_UNIT
        is_insisted_on = told.groups == "folders" and (level in inside_class or free == [level])
        is_plain = all(map(plain.fullmatch, _units_at(levels, level)))
        if (is_insisted_on or is_plain) and not _only_sorts_patients(levels, level):
            return levels.counted_in(layout.but(group=[level]))
    if told.groups == "folders":
        choices = f" with {levels.choices(free, 'group')}" if free else ""
        raise FeatcacheError(
            f"{levels.where}: `groups=folders` finds no folders of patients. Pass `groups=auto`{choices}."
        )
    for level in inside_class:
        _ask_about_groups(levels, class_level, level)
    is_roboflow = any(".rf." in path and re.search(ROBOFLOW_SOURCE, path) for path in grid.paths)
    return layout.but(group_pattern=ROBOFLOW_SOURCE) if is_roboflow else layout


def possible_groups_note(
    table: Table, layout: Layout, levels: Levels, told: Instructions
) -> list[str]:
    """A note on folders that outnumber the classes, where a table gives labels but no groups."""
    if "group" in table.stated or told.groups == "none" or told.said("group"):
        return []
    many = [at for at in _free_levels(layout, levels) if len(levels.names(at)) > len(table.classes)]
    if not many:
        return []
    return [f"No column names the patients. If folders do, pass {levels.choices(many, 'group')}."]


def _free_levels(layout: Layout, levels: Levels) -> list[int]:
    """The levels that have no meaning yet, and several names that could be patients'."""
    taken = {*layout.label, *layout.split}
    return [at for at in levels.telling if at not in taken and len(_units_at(levels, at)) > 1]


def _units_at(levels: Levels, level: int) -> set[str]:
    """The names at a level that could be patients', as `images`, `masks` and `train` could not."""
    return {
        name
        for name in levels.names(level)
        if name.casefold() not in IMAGE_FOLDERS
        and not MASK_FOLDER.fullmatch(name.casefold())
        and not split_named(name)
    }


def _may_be_classes(names: set[str], layout: Layout, grid: Grid) -> bool:
    """Whether folders such as `p16` and `p53` are no more than the classes that columns give."""
    columns = layout.label_columns
    classes = len(set(grid.columns[columns[0]])) if len(columns) == 1 else len(columns)
    return len(names) <= classes and not any(map(PERSON.match, names))


def _only_sorts_patients(levels: Levels, level: int) -> bool:
    """Whether the folders only share out those below by their first digits: `p10/p10000032`."""
    pairs = levels.pairs(level, levels.next_below(level))
    return bool(pairs) and all(
        re.fullmatch(re.escape(outer) + r"\d{3,}", inner) for outer, inner in pairs
    )


def _ask_about_groups(levels: Levels, class_level: int, level: int) -> None:
    """Stop if a class holds several folders at that level, since they may be patients."""
    units, inside = _units_at(levels, level), defaultdict(set)
    for label, name in levels.pairs(class_level or level, level):
        if name in units:
            inside[label if class_level else ""].add(name)
    if several := [sorted(names) for names in inside.values() if len(names) > 1]:
        raise FeatcacheError(
            f"{levels.where}: {'a class' if class_level else 'it'} holds the folders "
            f"{name_some(min(several), 3)}. If each is a patient or a scene, whose images must stay "
            "on one side of a split, pass `groups=folders`. If not, pass `groups=none`. If they are "
            f"the classes, pass `columns.label={level}`."
        )
