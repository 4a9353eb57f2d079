"""Which images are the support, the validation rows and the query (docs/adapt.md).

Every choice follows from the seed and the images' hashes, so it is the same for every method, and
whatever the file names, the row order, the operating system or NumPy's version.
"""

import hashlib
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from featcache.catalogue.overlap import (
    conflicting,
    distinct_rows,
    drawable_rows,
    leaking,
    overlapping,
)
from featcache.catalogue.table import ImageTable, member
from featcache.errors import FeatcacheError, name_some

ValidationMode = Literal["none", "few", "full"]
FEW_VALIDATION_SHOTS = 4
NO_ROWS = np.empty(0, np.int64)


@dataclass(frozen=True, eq=False)
class Episode:
    """Rows of the cache. `labels` are the support's, as the method is told them."""

    seed: int
    shots: int
    support: np.ndarray
    labels: np.ndarray
    validation: np.ndarray
    query: np.ndarray
    label_noise: float = 0.0


def seeded(*parts: object) -> bytes:
    """A sort key that shuffles."""
    return hashlib.sha256(":".join(map(str, parts)).encode()).digest()


@dataclass
class Sampler:
    """`outside` is another cache's query. With `scored` off there is no query to set aside."""

    images: ImageTable
    labels: list[str]
    where: object
    validation: ValidationMode = "none"
    outside: ImageTable | None = None
    scored: bool = True
    _pools: dict[int, tuple[list[np.ndarray], np.ndarray]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        images = self.images
        barred = overlapping(images, self.outside) if self.outside else np.zeros(len(images), bool)
        drawable = drawable_rows(images)
        self._drawable = drawable[~barred[drawable]]
        self.findings = []
        if count := len(drawable) - len(self._drawable):
            self.findings.append(
                f"Images that overlap the --test cache, and are never drawn: {count}."
            )
        usable = images.labelled & ~(barred | conflicting(images) | leaking(images))
        has_own = images.test_split == "test"
        self._held_for_validation = distinct_rows(images, images.in_split("val") & usable & has_own)
        if self.validation == "full" and not len(self._held_for_validation):
            raise FeatcacheError(
                f"{self.where} has no validation split beside its test split. Use --validation few."
            )
        self._query_from_pool = self.scored and not self.outside and not images.test_split
        self.holds_out_groups = self._query_from_pool and any(images.group[images.labelled])
        if self.holds_out_groups:
            self.findings.append("There are no splits, so each seed tests on half of the groups.")

    def allows(self, shots: int, seeds: range) -> bool:
        try:
            for seed in seeds if self.holds_out_groups else seeds[:1]:
                self.draw(seed, shots)
        except FeatcacheError:
            return False
        return True

    def draw(self, seed: int, shots: int | None) -> Episode:
        """With no `shots`, the support is every image that may be drawn."""
        pools, query = self._pool(seed)
        spare = min(shots or FEW_VALIDATION_SHOTS, FEW_VALIDATION_SHOTS)
        from_pool = spare if self.validation == "few" and not len(self._held_for_validation) else 0
        self._require(pools, (shots or 1) + from_pool, f"{shots or 1} shots", "training")
        ends = [shots or len(pool) - from_pool for pool in pools]
        support = np.concatenate([pool[:end] for pool, end in zip(pools, ends, strict=True)])
        if from_pool:
            after = [pool[end : end + spare] for pool, end in zip(pools, ends, strict=True)]
            validation = np.concatenate(after)
        else:
            validation = self._validation_split(seed, support, spare)
        if self._query_from_pool:
            used = self.images.sha256[np.concatenate([support, validation])]
            query = query[~member(self.images.sha256[query], used)]
        if self.scored and not self.outside:
            self._require_queries(query, shots)
        return Episode(seed, shots or 0, support, self.images.label[support], validation, query)

    def without_support(self) -> Episode:
        """For methods that use no label, on a cache that has only test images."""
        query = self._pool(0)[1]
        if not self.outside:
            self._require_queries(query, 0)
        return Episode(0, 0, NO_ROWS, NO_ROWS, NO_ROWS, query)

    def _pool(self, seed: int) -> tuple[list[np.ndarray], np.ndarray]:
        """Each class's drawable rows in the seed's order, and the rows that may be scored."""
        if seed not in self._pools:
            images, rows = self.images, self._drawable
            scored = images.labelled & (images.in_split(images.test_split) | self._query_from_pool)
            if self.holds_out_groups:
                scored = self._half_of_the_groups(seed)
                rows = rows[~overlapping(images, images.take(scored))[rows]]
            self._pools[seed] = self._by_class(rows, seed), np.flatnonzero(scored)
        return self._pools[seed]

    def _by_class(self, rows: np.ndarray, seed: int) -> list[np.ndarray]:
        hashes, labels = self.images.sha256, self.images.label
        ordered = np.array(sorted(rows, key=lambda row: seeded(seed, hashes[row])), np.int64)
        ordered = ordered[np.argsort(labels[ordered], kind="stable")]
        return np.split(ordered, np.searchsorted(labels[ordered], np.arange(1, len(self.labels))))

    def _half_of_the_groups(self, seed: int) -> np.ndarray:
        """Every other group of each class, so that no class falls wholly on one side by chance."""
        images = self.images
        members = defaultdict(list)
        for row in sorted(np.flatnonzero(images.labelled), key=lambda row: images.sha256[row]):
            members[images.group[row] or images.sha256[row]].append(row)
        strata = defaultdict(list)
        for rows in sorted(members.values(), key=lambda rows: list(images.sha256[rows])):
            strata[images.label[rows[0]]].append(rows)
        shuffled = [
            rows
            for stratum in strata.values()
            for rows in sorted(
                stratum, key=lambda rows: seeded("group", seed, images.sha256[rows[0]])
            )
        ]
        held_out = np.zeros(len(images), bool)
        held_out[[row for rows in shuffled[1::2] for row in rows]] = True
        return held_out

    def _validation_split(self, seed: int, support: np.ndarray, few: int) -> np.ndarray:
        if self.validation == "none":
            return NO_ROWS
        rows, hashes = self._held_for_validation, self.images.sha256
        rows = rows[~member(hashes[rows], hashes[support])]
        if self.validation == "full":
            return rows
        by_class = self._by_class(rows, seed)
        self._require(by_class, few, "--validation few", "validation")
        return np.concatenate([of_class[:few] for of_class in by_class])

    def _require(self, by_class: list[np.ndarray], count: int, purpose: str, kind: str) -> None:
        sizes = dict(zip(self.labels, map(len, by_class), strict=True))
        if short := [label for label, size in sizes.items() if size < count]:
            raise FeatcacheError(
                f"{self.where}: {purpose} takes {count} {kind} images a class, and "
                f"{name_some(short)} can give only {min(sizes.values())}, with copies, leaks and "
                "held-out groups set aside."
            )

    def _require_queries(self, query: np.ndarray, shots: int | None) -> None:
        counts = np.bincount(self.images.label[query], minlength=len(self.labels))
        if missing := [label for label, n in zip(self.labels, counts, strict=True) if not n]:
            raise FeatcacheError(
                f"{self.where}: at {shots} shots, no image of {name_some(missing)} is left to test on."
            )
