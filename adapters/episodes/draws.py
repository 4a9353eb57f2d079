"""Draws the support set and the validation rows at random (docs/adapt.md).

Every choice follows from the seed and the images' hashes, so it is the same for every method, and
whatever the file names, the row order, the operating system or NumPy's version.
"""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from adapters.episodes.partition import Partition, seeded
from featcache import FeatcacheError, name_some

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


@dataclass
class Sampler:
    """`labels` name the classes, and `where` the cache, in messages."""

    partition: Partition
    labels: list[str]
    where: object
    validation: ValidationMode = "none"
    _pools: dict[int, tuple[list[np.ndarray], np.ndarray]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.images = self.partition.images
        self._held_for_validation = self.partition.validation_rows
        if self.validation == "full" and not len(self._held_for_validation):
            raise FeatcacheError(
                f"{self.where} has no validation split beside its test split. Use `validation=few`."
            )

    def allows(self, shots: int, seeds: range) -> bool:
        try:
            for seed in seeds if self.partition.holds_out_groups else seeds[:1]:
                self.draw(seed, shots)
        except FeatcacheError:
            return False
        return True

    def draw(self, seed: int, shots: int | None) -> Episode:
        """With no `shots`, the support is every eligible image."""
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
        if self.partition.scores_the_rest:
            query = self._without_copies(query, np.concatenate([support, validation]))
        self._require_queries(query, shots)
        return Episode(seed, shots or 0, support, self.images.label[support], validation, query)

    def without_support(self) -> Episode:
        """For methods that use no label, on a cache that has no training label."""
        query = self._pool(0)[1]
        self._require_queries(query, 0)
        return Episode(0, 0, NO_ROWS, NO_ROWS, NO_ROWS, query)

    def _pool(self, seed: int) -> tuple[list[np.ndarray], np.ndarray]:
        """Each class's eligible rows in the seed's order, and the rows that may be scored."""
        if seed not in self._pools:
            eligible, scored = self.partition.sides(seed)
            self._pools[seed] = self._by_class(eligible, seed), scored
        return self._pools[seed]

    def _by_class(self, rows: np.ndarray, seed: int) -> list[np.ndarray]:
        hashes, labels = self.images.sha256, self.images.label
        ordered = np.array(sorted(rows, key=lambda row: seeded(seed, hashes[row])), np.int64)
        ordered = ordered[np.argsort(labels[ordered], kind="stable")]
        return np.split(ordered, np.searchsorted(labels[ordered], np.arange(1, len(self.labels))))

    def _without_copies(self, rows: np.ndarray, of: np.ndarray) -> np.ndarray:
        pictures = self.images.picture
        used = set(pictures[of])
        return rows[np.array([picture not in used for picture in pictures[rows]], bool)]

    def _validation_split(self, seed: int, support: np.ndarray, few: int) -> np.ndarray:
        if self.validation == "none":
            return NO_ROWS
        rows = self._without_copies(self._held_for_validation, support)
        if self.validation == "full":
            return rows
        by_class = self._by_class(rows, seed)
        self._require(by_class, few, "`validation=few`", "validation")
        return np.concatenate([of_class[:few] for of_class in by_class])

    def _require(self, by_class: list[np.ndarray], count: int, purpose: str, kind: str) -> None:
        sizes = dict(zip(self.labels, map(len, by_class), strict=True))
        if short := [label for label, size in sizes.items() if size < count]:
            raise FeatcacheError(
                f"{self.where}: {purpose} takes {count} {kind} images per class, and "
                f"{name_some(short)} can give only {min(sizes.values())}, with copies, leaks and "
                "held-out groups set aside."
            )

    def _require_queries(self, query: np.ndarray, shots: int | None) -> None:
        if not self.partition.scores_own_images:
            return
        counts = np.bincount(self.images.label[query], minlength=len(self.labels))
        if missing := [label for label, n in zip(self.labels, counts, strict=True) if not n]:
            raise FeatcacheError(
                f"{self.where}: at {shots} shots, no image of {name_some(missing)} is left to test on."
            )
