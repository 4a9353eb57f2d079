"""Draws the support set and the validation rows at random (docs/adapt.md).

Every choice follows from the seed and the images' hashes, so it is the same for every method, and
whatever the file names, the row order, the operating system or NumPy's version.
"""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from adapters.episodes.partition import POOL_IMAGES, Partition, Sides, seeded
from featcache import FeatcacheError
from featcache.internal import name_some

ValidationMode = Literal["none", "few", "full"]
Pick = Literal["random", "suggested"]
FEW_VALIDATION_SHOTS = 4
NO_ROWS = np.empty(0, np.int64)


@dataclass(frozen=True, eq=False)
class Episode:
    """Rows of the cache. `labels` are the support's, as the method is told them.

    The `pool` is a sample of other training images, whose labels no method is told. `pick` is how a
    simulated expert chose the support; it is empty for a draw of so many from each class.
    """

    seed: int
    shots: int
    support: np.ndarray
    labels: np.ndarray
    validation: np.ndarray
    query: np.ndarray
    label_noise: float = 0.0
    pool: np.ndarray = field(default_factory=lambda: NO_ROWS)
    pick: str = ""


@dataclass
class Sampler:
    """`labels` name the classes, and `where` the cache, in messages."""

    partition: Partition
    labels: list[str]
    where: object
    validation: ValidationMode = "none"
    _sides: dict[int, tuple[Sides, list[np.ndarray]]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.images = self.partition.images
        self._held_for_validation = self.partition.validation_rows
        if self.validation == "full" and not len(self._held_for_validation):
            raise FeatcacheError(
                f"{self.where} has no validation split beside its test split. Use `validation=few`."
            )

    def allows(self, shots: int | None, seeds: range) -> bool:
        try:
            for seed in seeds if self.partition.holds_out_groups else seeds[:1]:
                self.draw(seed, shots)
        except FeatcacheError:
            return False
        return True

    def draw(self, seed: int, shots: int | None) -> Episode:
        """With no `shots`, the support is every eligible image, and a class may have none."""
        sides, by_class = self._shuffled_sides(seed)
        spare = min(shots or FEW_VALIDATION_SHOTS, FEW_VALIDATION_SHOTS)
        kept_back = spare if self.validation == "few" and not len(self._held_for_validation) else 0
        if shots or kept_back:
            self._require(by_class, (shots or 1) + kept_back, f"{shots or 1} shots", "training")
        ends = [shots or len(rows) - kept_back for rows in by_class]
        support = np.concatenate([rows[:end] for rows, end in zip(by_class, ends, strict=True)])
        if kept_back:
            after = [rows[end : end + spare] for rows, end in zip(by_class, ends, strict=True)]
            validation = np.concatenate(after)
        else:
            validation = self._validation_split(seed, support, spare)
        query, used = sides.scored, np.concatenate([support, validation])
        if self.partition.scores_the_rest:
            query = self._without_copies(query, used)
        self._require_queries(query, shots)
        pool = self._pool(sides, used, seed) if self.partition.with_pool else NO_ROWS
        labels = self.images.label[support]
        return Episode(seed, shots or 0, support, labels, validation, query, pool=pool)

    def without_support(self) -> Episode:
        """For methods that use no label, on a cache that has no training label."""
        query = self._shuffled_sides(0)[0].scored
        self._require_queries(query, 0)
        return Episode(0, 0, NO_ROWS, NO_ROWS, NO_ROWS, query)

    def shuffled(self, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """The eligible rows in the seed's order, whatever their class; and the rows to score."""
        sides, _ = self._shuffled_sides(seed)
        self._require_queries(sides.scored, 0)
        return sides.eligible, sides.scored

    def _shuffled_sides(self, seed: int) -> tuple[Sides, list[np.ndarray]]:
        """With the eligible rows in the seed's order: all together, and by class."""
        if seed not in self._sides:
            sides = self.partition.sides(seed)
            eligible = self._in_order(sides.eligible, seed)
            self._sides[seed] = sides._replace(eligible=eligible), self._by_class(eligible)
        return self._sides[seed]

    def _pool(self, sides: Sides, used: np.ndarray, seed: int) -> np.ndarray:
        others = np.concatenate([sides.eligible[~np.isin(sides.eligible, used)], sides.unlabelled])
        return self._in_order(others, seed)[:POOL_IMAGES]

    def _in_order(self, rows: np.ndarray, seed: int) -> np.ndarray:
        hashes = self.images.sha256
        return np.array(sorted(rows, key=lambda row: seeded(seed, hashes[row])), np.int64)

    def _by_class(self, rows: np.ndarray) -> list[np.ndarray]:
        labels = self.images.label
        ordered = rows[np.argsort(labels[rows], kind="stable")]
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
        by_class = self._by_class(self._in_order(rows, seed))
        self._require(by_class, few, "`validation=few`", "validation")
        return np.concatenate([of_class[:few] for of_class in by_class])

    def _require(self, by_class: list[np.ndarray], count: int, purpose: str, kind: str) -> None:
        sizes = dict(zip(self.labels, map(len, by_class), strict=True))
        if (fewest := min(sizes.values())) < count:
            short = [label for label, size in sizes.items() if size == fewest]
            raise FeatcacheError(
                f"{self.where}: {purpose} takes {count} {kind} images per class, and "
                f"{name_some(short)} can give only {fewest}, with copies, leaks and "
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
