"""Joins the caches' tables of images. An image is the same one wherever its hash is."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from featcache.catalogue.table import UNLABELLED, ImageTable
from featcache.errors import FeatcacheError, name_some
from featcache.sharing.groups import comparable_groups
from featcache.sources.source import check_splits
from featcache.store.cache import Cache

CONFLICTS_LISTED = 50


class _Row(NamedTuple):
    path: str
    sha256: str
    label: str
    split: str
    group: str
    fingerprint: bytes


def image_tables(caches: Sequence[Cache]) -> list[ImageTable]:
    """Features from arrays have no file to hash, so they follow the image that has their path."""
    tables = []
    for cache in caches:
        images = cache.images
        if cache.header.encoder.library == "arrays":
            others = (
                c for c in caches if c.header.encoder.identity != cache.header.encoder.identity
            )
            leader = min([*others, cache], key=lambda c: _precedence(c, caches))
            hash_of = dict(zip(leader.images.path, leader.images.sha256, strict=True))
            hashes = list(map(hash_of.get, images.path, images.sha256))
            images = replace(images, sha256=np.array(hashes, object))
        tables.append(images)
    return tables


def _precedence(cache: Cache, caches: Sequence[Cache]) -> tuple[bool, int]:
    return cache.header.encoder.library == "arrays", caches.index(cache)


def joined_table(
    caches: Sequence[Cache], tables: list[ImageTable], labels: list[str], separate_patients: bool
) -> tuple[ImageTable, str]:
    """The merged images, whose labels index `labels`; and the name of the key behind their groups."""
    groups, group_key = comparable_groups(caches, tables, separate_patients)
    folders = _folders(caches, tables)
    each = [
        _rows(cache, replace(table, path=folder + table.path, group=group))
        for cache, table, folder, group in zip(caches, tables, folders, groups, strict=True)
    ]
    _refuse_conflicts(caches, each)

    rows: list[_Row] = []
    for own in each:
        _add(rows, own)
    check_splits([(row.path, row.split) for row in rows if row.label], "The merged cache")
    path, sha256, label, split, group = (
        np.array([row[column] for row in rows], object) for column in range(5)
    )
    number = {"": UNLABELLED} | {name: at for at, name in enumerate(labels)}
    prints = np.frombuffer(b"".join(row.fingerprint for row in rows), np.uint8).reshape(
        len(rows), -1
    )
    numbers = np.array([number[name] for name in label])
    return ImageTable(
        path, sha256, numbers, split, group, fingerprint=prints
    ).with_twins(), group_key


def _rows(cache: Cache, table: ImageTable) -> list[_Row]:
    columns = table.path, table.sha256, cache.label_names(), table.split, table.group
    return list(map(_Row, *columns, map(bytes, table.fingerprint)))


def _folders(caches: Sequence[Cache], tables: list[ImageTable]) -> list[str]:
    """Where one path names two images, as at two sites, each cache's paths go under its name."""
    named = {pair for table in tables for pair in zip(table.path, table.sha256, strict=True)}
    if len(named) == len({path for path, _ in named}):
        return [""] * len(caches)
    stems = [cache.path.stem for cache in caches]
    return [f"{s}/" if stems.count(s) == 1 else f"{s}-{at}/" for at, s in enumerate(stems, 1)]


def _refuse_conflicts(caches: Sequence[Cache], each: list[list[_Row]]) -> None:
    """One cache may already file a picture under two labels. Another must then not add a third."""
    known: dict[str, tuple[Cache, set[str]]] = {}
    conflicts = []
    for cache, rows in zip(caches, each, strict=True):
        labels, paths = defaultdict(set), {}
        for row in filter(lambda row: row.label, rows):
            labels[row.sha256].add(row.label)
            paths[row.sha256] = row.path
        for sha256, own in labels.items():
            first, earlier = known.setdefault(sha256, (cache, own))
            if not (own <= earlier or earlier <= own):
                conflicts.append(
                    f"{paths[sha256]}: {name_some(sorted(earlier))} in {first.path}, "
                    f"{name_some(sorted(own))} in {cache.path}"
                )
    if conflicts:
        rest = len(conflicts) - CONFLICTS_LISTED
        lines = conflicts[:CONFLICTS_LISTED] + [f"and {rest:,} more"] * (rest > 0)
        raise FeatcacheError(
            f"The caches disagree on the labels of {len(conflicts):,} images. Mend them at the "
            "source, and `extract()` again, which encodes nothing.\n  " + "\n  ".join(lines)
        )


def _add(rows: list[_Row], later: list[_Row]) -> None:
    """A row that agrees with an earlier one fills its blanks. Any other stays, as a copy of it."""
    unmatched = defaultdict(list)
    for at, row in enumerate(rows):
        unmatched[row.sha256].append(at)
    for row in later:
        agreeing = [at for at in unmatched[row.sha256] if _agree(rows[at], row)]
        if not agreeing:
            rows.append(row)
            continue
        at = min(agreeing, key=lambda at: rows[at].path != row.path)
        unmatched[row.sha256].remove(at)
        earlier = rows[at]
        rows[at] = earlier._replace(
            label=earlier.label or row.label,
            split=earlier.split or row.split,
            group=earlier.group or row.group,
            fingerprint=earlier.fingerprint if any(earlier.fingerprint) else row.fingerprint,
        )


def _agree(one: _Row, other: _Row) -> bool:
    pairs = (one.label, other.label), (one.split, other.split), (one.group, other.group)
    return all(ours == theirs or not ours or not theirs for ours, theirs in pairs)
