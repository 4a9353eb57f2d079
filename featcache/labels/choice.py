"""`table_for`: the one way from a cache and a command's options to the table that it works on."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from featcache.catalogue.columns import TYPED_LABELS
from featcache.errors import FeatcacheError, name_some
from featcache.labels.names import same_but_for_case
from featcache.labels.tables import LabelsTable, laid_over, read_labels
from featcache.limits import MAX_CLASSES, AnyPath, listed, refuse_past
from featcache.records import Columns
from featcache.sources.tables.labels import labels_in
from featcache.store.cache import Cache, ClassTexts
from featcache.store.patients import in_own_naming
from featcache.table.spelling import loosely, natural_order
from featcache.table.table import NO_ENTRY, UNLABELLED, Table, check_splits, member

log = logging.getLogger(__name__)

Where = Mapping[str, object] | str | Sequence[str] | None
"""{"view": ["PA", "AP"]}, or "view=PA,AP", or several such texts. A row must meet them all."""

VALUES_LISTED = 20


def table_for(
    cache: Cache,
    labels: Sequence[AnyPath] = (),
    columns: Columns = Columns(),
    target: str | None = None,
    where: Where = None,
    other_columns: Sequence[str] = (),
) -> Table:
    """The cache's table, as a command's options change it. It has the cache's rows, in order.

    Args:
        labels: Tables to lay over the cache's, in turn.
        columns: How to read those tables. `finding` and `several` apply to a `target`, if any.
        target: The column that gives the labels, in place of the cache's own.
        where: The rows to pick. The others are neither `picked` nor `labelled`.
        other_columns: Any more that the command will read, so that a table of just those is of use.
    """
    conditions = _conditions(where)
    answers = answer_column(target, columns) if target else None
    wanted = [*listed(target), *listed(answers), *(name for name, _ in conditions), *other_columns]
    tables = _read(cache, list(map(Path, labels)), columns, target, wanted)
    _require_some_use(tables, wanted, target)
    images = cache.images
    for table in tables:
        images = laid_over(images, table, cache)
    if any("group" in each.table.stated for each in tables):
        images = in_own_naming(cache, images)
    picked = _picked(images, conditions, cache.path)
    if target is not None:
        images = _labelled_by(images, column_named(images, target, cache.path), columns, cache.path)
    if answers != target:
        images = _with_answers(images, str(answers), cache.path)
    images = _with_new_labels_in_training(images, cache.images)
    check_splits(images, name_some(labels) or cache.path)
    return replace(images, picked=picked)


def answer_column(target: str | None, columns: Columns) -> str:
    """Where a table keeps new labels. An answer about one finding says nothing of the others."""
    if target and columns.finding:
        return f"{target}: {columns.finding}"
    return target or "label"


def texts_for(cache: Cache, images: Table, target: str | None) -> ClassTexts:
    """The cache's classes and prompts for that target, by which `images` are labelled."""
    if target is None:
        return cache.texts
    if stored := same_but_for_case(target, list(cache.targets)):
        return cache.targets[stored]
    # The column that gave the cache's labels is kept under its own name too.
    in_both = (images.label != UNLABELLED) & cache.images.labelled
    is_the_labels = np.array_equal(images.label_names[in_both], cache.images.label_names[in_both])
    return cache.texts if is_the_labels and in_both.any() else ClassTexts()


def column_named(images: Table, name: str, where: object) -> str:
    """The table's own name for a column, or an error that lists them."""
    if found := same_but_for_case(name, images.column_names):
        return found
    names = [known for known in images.column_names if any(images.column(known))]
    raise FeatcacheError(
        f"{where} has no column {name!r}. It has {name_some(names, VALUES_LISTED) or 'none'}. Bring "
        "another in a table of `labels`."
    )


def _read(
    cache: Cache, paths: list[Path], columns: Columns, target: str | None, wanted: list[str]
) -> list[LabelsTable]:
    """The `labels` tables. An option for which there is no table is refused."""
    if target is not None:
        if columns.label:
            raise FeatcacheError("`target` and `columns.label` both name the labels. Give one.")
        columns = replace(columns, finding=None, several=None)
    # Under a target, the tables' own labels are read only if they are asked for, and as they are.
    with_labels = target is None or "label" in map(str.casefold, wanted)
    how = columns if target is None else replace(columns, several="keep" if with_labels else None)
    tables = [read_labels(cache, path, how, with_labels) for path in paths]
    if target is None and not columns.label:
        _require_no_guess_at(wanted, tables, cache)
    elif target is not None and (own := _source_of_the_labels(cache.images, target)):
        tables = [_with_label_column_as(own, each) for each in tables]
    has_labels = any("label" in each.table.stated for each in tables)
    for name, value in vars(columns).items():
        if value and name in ("finding", "several") and not has_labels:
            raise FeatcacheError(
                f"`columns.{name}` needs labels to work on. Give a table of `labels`, or name one of "
                "the cache's columns with `target`; `target=label` is its own labels."
            )
        if value and not tables:
            raise FeatcacheError(f"`columns.{name}` is for a table of `labels`, and none is given.")
    return tables


def _require_no_guess_at(wanted: list[str], tables: list[LabelsTable], cache: Cache) -> None:
    """A column such as `category` passes for the labels, but an option that names it casts doubt."""
    layout = cache.header.dataset.layout
    known = ["label", *(layout.label_columns if layout else ())]
    for each in tables:
        for name in each.label_columns:
            if same_but_for_case(name, wanted) and not same_but_for_case(name, known):
                raise FeatcacheError(
                    f"{each.path}: cannot tell whether the column {name!r} holds the labels. If so, "
                    f"pass `columns.label={name}`. If it only describes the images, pass "
                    "`columns.label=none`."
                )


def _source_of_the_labels(images: Table, target: str) -> str | None:
    """The target's column, if it is the one that gave the cache its labels."""
    name, has_label = same_but_for_case(target, list(images.columns)), images.labelled
    if not name or not has_label.any():
        return None
    return name if np.all((images.column(name) == images.label_names)[has_label]) else None


def _with_label_column_as(target: str, labels: LabelsTable) -> LabelsTable:
    """The table's column `label` corrects the target, unless it has one of the target's name."""
    table = labels.table
    if TYPED_LABELS not in table.columns or same_but_for_case(target, list(table.columns)):
        return labels
    renamed = table.with_cells(**{target: table.columns[TYPED_LABELS]}).without([TYPED_LABELS])
    return labels._replace(table=renamed)


def _require_some_use(tables: list[LabelsTable], wanted: list[str], target: str | None) -> None:
    """A table's labels may be under a name that featcache does not know."""
    for path, table, *_ in tables:
        if "label" in table.stated or any(
            same_but_for_case(n, list(table.columns)) for n in wanted
        ):
            continue
        names = ["label" if name == TYPED_LABELS else name for name in table.columns]
        unread = f"{path}: no labels are read from the columns {name_some(names, VALUES_LISTED)}."
        advice = "If one holds them, name it with `columns.label` or `target`."
        if target is not None:
            advice = f"The target is {target!r}, so a column that corrects it must have that name."
        if not table.stated:
            said = unread if names else f"{path} has only paths."
            raise FeatcacheError(f"{said} It has no split or group either. {advice}")
        if names:
            log.warning(f"{unread} {advice}")


def _conditions(where: Where) -> list[tuple[str, object]]:
    """(column, its wanted values)."""
    if isinstance(where, Mapping):
        return list(where.items())
    conditions: list[tuple[str, object]] = []
    for text in listed(where):
        name, equals, values = str(text).partition("=")
        if not equals:
            raise FeatcacheError(f"`where` takes COLUMN=A,B, and {text!r} has no '='.")
        conditions.append((name.strip(), values))
    return conditions


def _picked(images: Table, conditions: list[tuple[str, object]], where: Path) -> np.ndarray:
    picked = np.ones(len(images), bool)
    for name, wanted in conditions:
        cells = images.column(column := column_named(images, name, where))
        meets = member(cells, _values_meant(wanted, set(cells), f"{where}: the column {name!r}"))
        # One patient's id may be spelled in two ways.
        picked &= member(images.patient, images.patient[meets]) if column == "group" else meets
    if not picked.any():
        raise FeatcacheError(f"No row of {where} meets all the conditions of `where`.")
    if conditions:
        log.info(f"`where` picks {picked.sum():,} of {len(images):,} images.")
    return picked


def _values_meant(wanted: object, present: set[str], where: str) -> Iterable[str]:
    """Those of a column's values that were asked for, whatever their case, and 2.0 as well as 2."""

    def plain(value: object) -> str:
        return re.sub(r"^(-?\d+)\.0+$", r"\1", loosely(str(value)))

    known = set(map(plain, present))
    if isinstance(wanted, str) and plain(wanted) not in known:  # a value may hold a comma itself
        wanted = wanted.split(",")
    if unknown := [value for value in listed(wanted) if plain(value) not in known]:
        values = name_some(sorted(present - {""}, key=natural_order), VALUES_LISTED)
        raise FeatcacheError(f"{where} has no value {name_some(unknown)}. It has {values}.")
    asked = set(map(plain, listed(wanted)))
    return [value for value in present if plain(value) in asked]


def _labelled_by(images: Table, column: str, choice: Columns, cache_path: Path) -> Table:
    """The table with that column's values as its only labels and classes."""
    where = f"{cache_path}, column {column!r}"
    cells = [cell or NO_ENTRY for cell in images.column(column)]
    if choice.finding and column in images.columns:  # there, an empty cell is a healthy image
        cells = list(images.columns[column])
    settled = images.classes if column == "label" else ()
    may_split = choice.finding or choice.several  # a class may be a combination of findings
    labels, _, notes = labels_in({column: cells}, choice, where, () if may_split else settled)
    for note in notes:
        log.warning(f"{where}: {note}")
    images = images.with_cells(label=labels).with_classes(())
    refuse_past(MAX_CLASSES, len(images.classes), "classes", where)
    spellings: dict[str, str] = {}
    for label in images.classes:
        if (first := spellings.setdefault(loosely(label), label)) != label and label not in settled:
            raise FeatcacheError(
                f"{where}: {first!r} and {label!r} differ only in case or spacing. Spell them alike, "
                "in a table of `labels`."
            )
    return images


def _with_answers(images: Table, name: str, where: Path) -> Table:
    """The table with the answers about one finding laid over its labels. An empty one is none."""
    if not (column := same_but_for_case(name, list(images.columns))):
        return images
    cells = images.columns[column]
    typed = set(cells) - {"", NO_ENTRY}
    meant = {cell: same_but_for_case(cell, images.classes) for cell in typed} | {"": ""}
    if unknown := sorted(cell for cell in typed if not meant[cell]):
        raise FeatcacheError(
            f"{where}: the column {column!r} has {name_some(unknown)}, but its classes are "
            f"{name_some(images.classes)}."
        )
    labels = [
        meant.get(cell, was) or "" for cell, was in zip(cells, images.label_names, strict=True)
    ]
    return images.with_cells(label=labels).without([column])


def _with_new_labels_in_training(images: Table, stored: Table) -> Table:
    """An image that lay beside the splits was labelled in order to be trained on."""
    has_label = images.label != UNLABELLED
    if not any(images.split[has_label]):
        return images
    joining = has_label & ~stored.labelled & (images.split == "")
    return images.with_cells(split=np.where(joining, "train", images.split))
