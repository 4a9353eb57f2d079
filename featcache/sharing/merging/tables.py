"""Joins the caches' tables. An image is the same one wherever its hash is."""

import logging
from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import product

import numpy as np

from featcache.errors import FeatcacheError, name_some
from featcache.store.cache import Cache
from featcache.store.patients import comparable_groups
from featcache.table.table import NO_ROW, Table, check_splits

log = logging.getLogger(__name__)

CONFLICTS_LISTED = 50

Roles = tuple[str, str, str]
"""A row's label, split and patient."""


def image_tables(caches: Sequence[Cache]) -> list[Table]:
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
            images = images.with_hashes(map(hash_of.get, images.path, images.sha256))
        tables.append(images)
    return tables


def _precedence(cache: Cache, caches: Sequence[Cache]) -> tuple[bool, int]:
    return cache.header.encoder.library == "arrays", caches.index(cache)


def joined_table(
    caches: Sequence[Cache], tables: list[Table], classes: list[str], separate_patients: bool
) -> tuple[Table, str]:
    """The merged images, and the name of the key behind their groups."""
    groups, group_key = comparable_groups(caches, tables, separate_patients)
    tables = [
        table.with_cells(path=folder + table.path, group=group)
        for table, folder, group in zip(tables, _folders(caches, tables), groups, strict=True)
    ]
    _refuse_conflicts(caches, tables)
    merged = tables[0]
    for later in tables[1:]:
        merged = _with_rows_of(merged, later)
    check_splits(merged, "The merged cache")
    return merged.with_classes(classes).with_twins(), group_key


def _folders(caches: Sequence[Cache], tables: list[Table]) -> list[str]:
    """Where one path names two images, as at two sites, each cache's paths go under its name."""
    named = {pair for table in tables for pair in zip(table.path, table.sha256, strict=True)}
    if len(named) == len({path for path, _ in named}):
        return [""] * len(caches)
    stems = [cache.path.stem for cache in caches]
    return [f"{s}/" if stems.count(s) == 1 else f"{s}-{at}/" for at, s in enumerate(stems, 1)]


def _refuse_conflicts(caches: Sequence[Cache], tables: list[Table]) -> None:
    """One cache may already file a picture under two labels. Another must then not add a third."""
    known: dict[str, tuple[Cache, set[str]]] = {}
    conflicts = []
    for cache, table in zip(caches, tables, strict=True):
        labelled = table.take(table.labelled)
        labels, paths = defaultdict(set), dict(zip(labelled.sha256, labelled.path, strict=True))
        for sha256, label in zip(labelled.sha256, labelled.label_names, strict=True):
            labels[sha256].add(label)
        for sha256, own in labels.items():
            first, earlier = known.setdefault(sha256, (cache, own))
            if not (own <= earlier or earlier <= own):
                conflicts.append(
                    f"{paths[sha256]}: {name_some(sorted(earlier))} in {first.path}, "
                    f"{name_some(sorted(own))} in {cache.path}"
                )
    if conflicts:
        lines = conflicts[:CONFLICTS_LISTED]
        if len(conflicts) > len(lines):
            lines.append(f"and {len(conflicts) - len(lines):,} more")
        raise FeatcacheError(
            f"The caches disagree on the labels of {len(conflicts):,} images. Mend them at the "
            "source, and `extract()` again, which encodes nothing.\n  " + "\n  ".join(lines)
        )


def _with_rows_of(earlier: Table, later: Table) -> Table:
    """A later row that agrees with an earlier one fills its gaps. Any other is added, as a copy."""
    partner = _partners(earlier, later)
    paired = np.flatnonzero(partner != NO_ROW)
    both = Table.joined([earlier, later]).with_twins()  # either may lack the fingerprint
    # Each pair is one image, and every other row an image of its own.
    image = np.arange(len(both))
    image[len(earlier) + partner[paired]] = paired
    both, differing = both.without_disagreements(image)
    if differing:
        log.warning(f"Emptied the cells of {name_some(differing)} on which the caches disagree.")

    partner_in_both = np.full(len(both), NO_ROW)
    partner_in_both[paired] = len(earlier) + partner[paired]
    filled = both.overlay(both, partner_in_both)
    return filled.take(image == np.arange(len(both)))


def _partners(earlier: Table, later: Table) -> np.ndarray:
    """For each earlier row, a later row of the same file that contradicts none of its roles.

    A blank tile can have a million copies, so rows are never compared two by two. They are sorted
    by which roles they have filled, and two such kinds are joined on the roles that both have.
    """
    partner, is_taken = np.full(len(earlier), NO_ROW), np.zeros(len(later), bool)
    our_kinds, their_kinds = _by_filled_roles(earlier), _by_filled_roles(later)
    for needs_same_path, ours, theirs in product((True, False), our_kinds, their_kinds):
        shared = [at for at in ours if at in theirs]
        waiting: dict[object, deque[int]] = defaultdict(deque)
        for row, roles in their_kinds[theirs]:
            if not is_taken[row]:
                waiting[_key(later, row, roles, shared, needs_same_path)].append(row)
        for row, roles in our_kinds[ours]:
            candidates = waiting.get(_key(earlier, row, roles, shared, needs_same_path))
            if candidates and partner[row] == NO_ROW:
                partner[row] = candidates.popleft()
                is_taken[partner[row]] = True
    return partner


def _by_filled_roles(table: Table) -> dict[tuple[int, ...], list[tuple[int, Roles]]]:
    """The rows and their roles, by the positions of the roles that are filled; the fullest first."""
    kinds = defaultdict(list)
    for row, roles in enumerate(zip(table.label_names, table.split, table.patient, strict=True)):
        kinds[tuple(at for at, cell in enumerate(roles) if cell)].append((row, roles))
    return {filled: kinds[filled] for filled in sorted(kinds, key=len, reverse=True)}


def _key(table: Table, row: int, roles: Roles, shared: list[int], with_path: bool) -> object:
    path = table.path[row] if with_path else None
    return table.sha256[row], path, *(roles[at] for at in shared)
