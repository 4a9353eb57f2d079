"""Applies corrected labels, splits and groups from a table, with no images at hand."""

import difflib
import logging
import re
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from featcache.catalogue.table import UNLABELLED, ImageTable
from featcache.errors import FeatcacheError, name_some
from featcache.limits import MAX_CLASSES, refuse_past
from featcache.records import ClassName, Columns
from featcache.sources.layouts.tables import read_label_table
from featcache.sources.listing import Entry, clean_path, is_absolute
from featcache.sources.names import folded, natural_order, readable
from featcache.sources.source import check_splits
from featcache.sources.tables.finder import Finder
from featcache.store.cache import Cache

log = logging.getLogger(__name__)


SHORTEST_SLIP = 5  # letters; `cat` and `car` are two classes


class Corrected(NamedTuple):
    """`classes` are the cache's own, and then any that the tables bring."""

    images: ImageTable
    classes: list[ClassName]


def corrected_images(
    cache: Cache, tables: Sequence[Path], columns: Columns = Columns()
) -> Corrected:
    """The cache's images, with each table's labels, splits and groups applied in turn."""
    images, labels = cache.images, list(cache.classes)
    for path in tables:
        images = _corrected(images, labels, cache, path, columns)
    labelled = images.take(images.labelled)
    check_splits(list(zip(labelled.path, labelled.split, strict=True)), name_some(tables))
    added = [ClassName(label=new, wording=readable(new)) for new in labels[len(cache.classes) :]]
    return Corrected(images, [*cache.header.dataset.classes, *added])


def paths_in(cache: Cache, typed: Sequence[str]) -> list[str]:
    """What the cache calls each of the paths in a table. One that it lacks stays as it is."""
    entries = [Entry(clean_path(path)) for path in typed if path]
    found = iter(_finder(cache).resolve(entries, cache.path)[0] if entries else ())
    known = set(cache.images.path)
    return [path and _stored_as(next(found).path, known) for path in typed]


def same_but_for_case(label: str, classes: Sequence[str]) -> str | None:
    """The class of that name, or else the only one that differs from it just in case."""
    if label in classes:
        return label
    alike = [known for known in classes if known.casefold() == label.casefold()]
    return alike[0] if len(alike) == 1 else None


def likely_slip_for(label: str, classes: Sequence[str]) -> str | None:
    """The class that a new label is probably a mistyping of. `stage II` is none of `stage I`."""

    def numbering(text: str) -> list[str]:
        return re.findall(r"\d+|\b[ivx]+\b|\b\w\b|[+-]$", text.casefold())

    def is_one_edit_from(known: str) -> bool:
        """A letter added, dropped or changed, or two swapped. A first letter may negate: atypical."""
        ours, theirs = folded(label), folded(known)
        blocks = difflib.SequenceMatcher(None, ours, theirs).get_matching_blocks()
        unmatched = max(len(ours), len(theirs)) - sum(block.size for block in blocks)
        return ours[:1] == theirs[:1] and unmatched <= (
            max(len(ours), len(theirs)) >= SHORTEST_SLIP
        )

    same_number = (known for known in classes if numbering(known) == numbering(label))
    return next(filter(is_one_edit_from, same_number), None)


def _corrected(
    images: ImageTable, labels: list[str], cache: Cache, path: Path, names: Columns
) -> ImageTable:
    """Images and columns that the file leaves out stay as they are. New classes join `labels`."""
    finder = _finder(cache)
    table = read_label_table(path, names, finder=finder, classes=labels)
    if not table.present:
        raise FeatcacheError(
            f"{path} has none of the columns label, split and group. Name one with `columns.label`."
        )
    if table.unused:
        log.warning(f"{path}: not reading the columns {name_some(table.unused)}.")
    for note in table.notes:
        log.warning(f"{path}: {note}")
    columns = {role: getattr(images, role).copy() for role in table.present}
    numbers = _label_numbers({entry.label for entry in table.entries}, labels, path)
    entries = [*table.entries, *(entry for entry in table.set_aside if finder.holds(entry.path))]
    for rows, entry in _matched(entries, cache, path):
        for role, column in columns.items():
            if role == "label" and (entry.label or not table.to_fill_in):
                column[rows] = numbers[entry.label]
            elif role != "label" and getattr(entry, role):  # a gap must not part a patient's images
                column[rows] = getattr(entry, role)
    changed = {role: int((new != getattr(images, role)).sum()) for role, new in columns.items()}
    log.info(
        f"{path} changes " + ", ".join(f"{changed[role]} {role}s" for role in sorted(changed)) + "."
    )
    corrected = replace(images, **columns)
    # An image that lay beside the splits is labelled in order to be trained on.
    joining = corrected.labelled & ~images.labelled & (corrected.split == "")
    if any(corrected.split[corrected.labelled]):
        corrected = replace(corrected, split=np.where(joining, "train", corrected.split))
    return corrected


def _finder(cache: Cache) -> Finder:
    known = [*cache.images.path, *(file.path for file in cache.skipped)]
    return Finder(lambda: known, set(known).__contains__)


def _stored_as(path: str, known: Container[str]) -> str:
    """The cache's paths are relative to a root that it does not record."""
    names = path.split("/")
    endings = ("/".join(names[at:]) for at in range(len(names) if is_absolute(path) else 1))
    return next((ending for ending in endings if ending in known), path)


def _label_numbers(found: set[str], labels: list[str], path: Path) -> dict[str, int]:
    numbers = {"": UNLABELLED} | {label: at for at, label in enumerate(labels)}
    refuse_past(MAX_CLASSES, len(found | set(labels)), "classes", path)
    known = list(labels)
    for label in sorted(found - set(numbers), key=natural_order):
        if same := same_but_for_case(label, labels):
            numbers[label] = labels.index(same)
        elif meant := likely_slip_for(label, known):
            raise FeatcacheError(
                f"{path}: there is no class {label!r}. Did you mean {meant!r}? If it is a new "
                "class, add it with `add_prompts()` and `classes`."
            )
        else:
            numbers[label] = len(labels)
            labels.append(label)
    if added := labels[len(known) :]:
        log.warning(f"{path} brings the new classes {name_some(added)}.")
    return numbers


def _matched(entries: list[Entry], cache: Cache, path: Path) -> list[tuple[list[int], Entry]]:
    rows_by_path = defaultdict(list)
    for row, stored in enumerate(cache.images.path):
        rows_by_path[stored].append(row)
    skipped = {file.path for file in cache.skipped}
    matched: dict[str, Entry] = {}
    unknown = []
    for entry in entries:
        stored = _stored_as(entry.path, rows_by_path)
        if stored not in rows_by_path:
            unknown += [entry.path] * (entry.path not in skipped)
        elif matched.setdefault(stored, entry)[1:] != entry[1:]:
            raise FeatcacheError(f"{path} lists {entry.path} twice, with different values.")
    if unknown and (not matched or cache.header.dataset.train_per_class is None):
        raise FeatcacheError(
            f"{path}: {cache.path} holds no image {name_some(unknown, 3)}. Its paths look like "
            f"{cache.images.path[0]!r}."
        )
    if unknown:
        log.info(f"{path}: {len(unknown)} rows are not in the cache, which `train_per_class` cut.")
    return [(rows_by_path[stored], entry) for stored, entry in matched.items()]
