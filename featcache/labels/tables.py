"""Lays a `labels` table over a cache's own, with no images at hand."""

import logging
from contextlib import suppress
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from featcache.catalogue.columns import TYPED_LABELS
from featcache.errors import FeatcacheError, name_some
from featcache.labels.names import CacheFinder, likely_slip_for, same_but_for_case, stored_as
from featcache.limits import MAX_CLASSES, refuse_past
from featcache.records import Columns, SourceOptions
from featcache.sources.layouts.instructions import NONE
from featcache.sources.layouts.tables import read_label_table
from featcache.store.cache import Cache
from featcache.table.spelling import natural_order
from featcache.table.table import NO_ROW, ROLES, Table, member, rows_of

log = logging.getLogger(__name__)

HARDLY_ANY = 0.1


class LabelsTable(NamedTuple):
    """A `labels` table, with the cache's names for its paths.

    One `to_fill_in` was written by `suggest`, so an empty cell in it is no answer yet.
    """

    path: Path
    table: Table
    notes: list[str]
    to_fill_in: bool
    label_columns: list[str]


def read_labels(cache: Cache, path: Path, given: Columns, with_labels: bool) -> LabelsTable:
    """Read a table. What `extract` was told of its columns need not be said again."""
    said = cache.header.dataset.source or SourceOptions()
    finder, known = CacheFinder(cache), set(cache.images.path)

    def read(before: Columns, find_groups: bool = True) -> LabelsTable:
        found = read_label_table(
            path,
            given,
            before=before,
            find_groups=find_groups,
            finder=finder,
            classes=cache.classes,
            read_labels=with_labels,
        )
        table = found.table.with_cells(path=[stored_as(typed, known) for typed in found.table.path])
        label_columns = found.layout.label_columns if found.layout else []
        return LabelsTable(path, table, found.notes, found.to_fill_in, label_columns)

    names = _column_names(said)
    # These two rewrite labels, so they hold only for the table that they were given for.
    if with_labels and (said.columns.finding or said.columns.several):
        as_extracted = replace(names, finding=said.columns.finding, several=said.columns.several)
        for find_groups in (True, False) if _said_no_groups(said) else (True,):
            with suppress(FeatcacheError):
                if _gave_the_labels((found := read(as_extracted, find_groups)).table, cache.images):
                    return found
    try:
        return read(names)
    except FeatcacheError:
        if not _said_no_groups(said):
            raise
        return read(names, find_groups=False)


def _column_names(said: SourceOptions) -> Columns:
    """What was said of columns. Not of levels of folders, nor `none`: this table may bring more."""

    def name(role: str) -> str | None:
        text = getattr(said.columns, role) or ""
        is_level = text.isdigit() and not said.labelled_by_table
        return None if is_level or text in ("", NONE) else text

    return Columns(name("path"), name("label"), name("split"), name("group"))


def _said_no_groups(said: SourceOptions) -> bool:
    """That answers a question about a table's groups. A column that plainly has them still counts."""
    return NONE in (said.groups, said.columns.group)


def laid_over(images: Table, labels: LabelsTable, cache: Cache) -> Table:
    """The images with that table's cells. Rows and columns that it leaves out stay as they are."""
    for note in labels.notes:
        log.warning(f"{labels.path}: {note}")
    top = _rows_in_cache(labels.table.spelled_as(images.columns), cache, labels.path)
    if "label" in top.stated:
        top = _in_known_spelling(top, images.classes, labels.path)
    top, rows = _matched(top, images, labels.path)
    # An empty split or group never counts, since a gap must not part a patient's images.
    clearing = () if labels.to_fill_in else ("label", *top.columns)
    changed = images.overlay(top, rows, clearing)
    differing = {
        name: (changed.column(name) != images.column(name)).sum()
        for name in top.column_names
        if name in ROLES or (name in images.columns and name != TYPED_LABELS)
    }
    counts = [f"{differing.pop(role)} {role}s" for role in sorted(top.stated)]
    counts += [f"{count} cells of {name!r}" for name, count in differing.items() if count]
    if counts:
        log.info(f"{labels.path} changes {', '.join(counts)}.")
    return changed


def _gave_the_labels(table: Table, images: Table) -> bool:
    """Whether most of the cache's labels are in the table. A few may have been corrected since."""
    labelled = images.take(images.labelled)
    ours = zip(labelled.path, labelled.label_names, strict=True)
    found = rows_of(ours, zip(table.path, table.label_names, strict=True)) != NO_ROW
    return bool(found.sum() > len(labelled) / 2)


def _rows_in_cache(table: Table, cache: Cache, where: Path) -> Table:
    held = member(table.path, cache.images.path)
    unknown = table.path[~held & ~member(table.path, (file.path for file in cache.skipped))]
    if len(unknown) and held.sum() < HARDLY_ANY * min(len(table), len(cache.images)):
        raise FeatcacheError(
            f"{where}: {cache.path} holds no image {name_some(unknown, 3)}. Its paths look like "
            f"{cache.images.path[0]!r}."
        )
    if len(unknown):
        log.warning(
            f"{where}: {len(unknown):,} of its {len(table):,} rows are for images that {cache.path} "
            f"lacks ({name_some(unknown, 3)})."
        )
    return table.take(held)


def _in_known_spelling(table: Table, known: tuple[str, ...], where: Path) -> Table:
    """Labels take the case of the classes that exist. A slip of the pen is not a new class."""
    classes, found = list(known), set(table.label_names)
    refuse_past(MAX_CLASSES, len(found.union(known)), "classes", where)
    spelling = {label: label for label in found}
    for label in sorted(found - {"", *known}, key=natural_order):
        if same := same_but_for_case(label, classes):
            spelling[label] = same
        elif meant := likely_slip_for(label, known):
            raise FeatcacheError(
                f"{where}: there is no class {label!r}. Did you mean {meant!r}? If it is a new "
                "class, add it with `add_prompts()` and `classes`."
            )
        else:
            classes.append(label)
    if added := classes[len(known) :]:
        log.warning(f"{where} brings the new classes {name_some(added)}.")
    return table.with_cells(label=[spelling[label] for label in table.label_names])


def _matched(top: Table, images: Table, where: Path) -> tuple[Table, np.ndarray]:
    """`top`, and its row for each of the images.

    A path may be listed again. Descriptive cells that then differ become empty. The label, split
    and group may differ only as they do in the cache, which has a row for each.
    """
    last_listing = rows_of(top.path, top.path)
    top, differing = top.without_disagreements(last_listing)
    if differing := [name for name in differing if name != TYPED_LABELS]:
        log.warning(f"{where}: images that are listed twice differ in {name_some(differing)}.")
    rows = rows_of(images.path, top.path)
    roles = [role for role in ROLES if role in top.stated]
    theirs = list(zip(top.path, *map(top.column, roles), strict=True))
    unclear = {
        top.path[row] for row, last in enumerate(last_listing) if theirs[row] != theirs[last]
    }
    if not unclear:
        return top, rows
    ours = list(zip(images.path, *map(images.column, roles), strict=True))
    # One that is set aside, as under `several=drop`, has no row in the cache.
    with_label = set(compress(theirs, top.labelled)) if "label" in roles else set(theirs)
    unmatched = (set(ours) - set(theirs)) | (with_label - set(ours))
    if unlike := unclear & {path for path, *_ in unmatched}:
        raise FeatcacheError(f"{where} lists {min(unlike)} twice, with different values.")
    return top, np.where(member(images.path, unclear), rows_of(ours, theirs), rows)
