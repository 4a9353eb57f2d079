"""Applies corrected labels, splits and groups from a CSV, with no images at hand."""

import logging
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from featcache.catalogue.table import UNLABELLED, ImageTable
from featcache.errors import FeatcacheError, name_some
from featcache.sources.listing import Entry, folded, is_absolute
from featcache.sources.source import check_splits
from featcache.sources.tables import read_label_table
from featcache.store.cache import Cache

log = logging.getLogger(__name__)


def corrected_images(cache: Cache, tables: Sequence[Path]) -> ImageTable:
    """The cache's images, with each table's labels, splits and groups applied in turn."""
    images = cache.images
    for path in tables:
        images = _corrected(images, cache, path)
    labelled = images.take(images.labelled)
    check_splits(list(zip(labelled.path, labelled.split, strict=True)), name_some(tables))
    return images


def _corrected(images: ImageTable, cache: Cache, path: Path) -> ImageTable:
    """Images that the file does not list, and columns that it does not have, stay as they are."""
    table = read_label_table(path)
    if not table.present:
        raise FeatcacheError(f"{path} has none of the columns label, split and group.")
    if table.unused:
        log.warning(f"{path}: not reading the columns {name_some(table.unused)}.")
    for note in table.notes:
        log.warning(f"{path}: {note}")
    columns = {role: getattr(images, role).copy() for role in table.present}
    numbers = _label_numbers({entry.label for entry in table.entries}, cache, path)
    for rows, entry in _matched(table.entries, cache, path):
        for role, column in columns.items():
            column[rows] = numbers[entry.label] if role == "label" else getattr(entry, role)
    changed = {role: int((new != getattr(images, role)).sum()) for role, new in columns.items()}
    log.info(
        f"{path} changes " + ", ".join(f"{changed[role]} {role}s" for role in sorted(changed)) + "."
    )
    return replace(images, **columns)


def _label_numbers(labels: set[str], cache: Cache, path: Path) -> dict[str, int]:
    numbers = {"": UNLABELLED} | {label: at for at, label in enumerate(cache.classes)}
    for label in labels - set(numbers):
        alike = [
            at for at, known in enumerate(cache.classes) if known.casefold() == label.casefold()
        ]
        if len(alike) != 1:
            close = [known for known in cache.classes if folded(known) == folded(label)]
            raise FeatcacheError(
                f"{path}: {cache.path} has no class {label!r}, and so no prompts for it; it has "
                f"{name_some(close or cache.classes, 10)}. A new class needs `extract()`."
            )
        numbers[label] = alike[0]
    return numbers


def _matched(entries: list[Entry], cache: Cache, path: Path) -> list[tuple[list[int], Entry]]:
    rows_by_path = defaultdict(list)
    for row, stored in enumerate(cache.images.path):
        rows_by_path[unicodedata.normalize("NFC", stored)].append(row)
    skipped = {file.path for file in cache.skipped}
    matched: dict[str, Entry] = {}
    unknown = []
    for entry in entries:
        names = unicodedata.normalize("NFC", entry.path).split("/")
        # The cache's paths are relative to a root that it does not record.
        starts = range(len(names) if is_absolute(entry.path) else 1)
        stored = next((p for at in starts if (p := "/".join(names[at:])) in rows_by_path), None)
        if stored is None:
            unknown += [entry.path] * (entry.path not in skipped)
        elif matched.setdefault(stored, entry)[1:] != entry[1:]:
            raise FeatcacheError(f"{path} lists {entry.path} twice, with different values.")
    if not matched or (unknown and cache.header.dataset.train_per_class is None):
        raise FeatcacheError(
            f"{path}: {cache.path} holds no image {name_some(unknown, 3)}. Its paths look like "
            f"{cache.images.path[0]!r}."
        )
    if unknown:
        log.info(f"{path}: {len(unknown)} rows are not in the cache, which `train_per_class` cut.")
    return [(rows_by_path[stored], entry) for stored, entry in matched.items()]
