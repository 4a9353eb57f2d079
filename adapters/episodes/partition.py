"""Which images are eligible for a support set, and which are scored (docs/adapt.md).

It follows from the seed and the images' hashes alone. How the support set is then picked from the
eligible images is the business of draws.py.
"""

import hashlib
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from featcache import ImageTable


def seeded(*parts: object) -> bytes:
    """A sort key that shuffles."""
    return hashlib.sha256(":".join(map(str, parts)).encode()).digest()


class Sides(NamedTuple):
    """Rows of the cache. With no splits and no groups they overlap, until a support is drawn."""

    eligible: np.ndarray
    scored: np.ndarray


@dataclass
class Partition:
    """Unless `scores_own_images`, no image is set aside for a query beyond the test split.

    `barred` is a mask of the images that overlap a query in another cache.
    """

    images: ImageTable
    scores_own_images: bool = True
    barred: np.ndarray | None = None

    def __post_init__(self) -> None:
        images = self.images
        barred = np.zeros(len(images), bool) if self.barred is None else self.barred
        eligible = images.eligible_rows()
        self._eligible = eligible[~barred[eligible]]
        self.findings = []
        if count := len(eligible) - len(self._eligible):
            self.findings.append(
                f"Images that overlap the test cache, and are never drawn: {count}."
            )

        # A validation split that is scored is never tuned on.
        tunable = images.in_split("val") & (images.test_split == "test") & images.labelled
        unusable = barred | images.conflicting() | images.leaking()
        self.validation_rows = images.distinct_rows(tunable & ~unusable)

        self.scores_the_rest = self.scores_own_images and not images.test_split
        self.holds_out_groups = self.scores_the_rest and any(images.patient[images.labelled])
        if self.holds_out_groups:
            self.findings.append("There are no splits, so each seed tests on half of the groups.")

    def sides(self, seed: int) -> Sides:
        images = self.images
        if self.holds_out_groups:
            scored = self._half_of_the_groups(seed)
            leaking = images.overlapping(scored)
            return Sides(self._eligible[~leaking[self._eligible]], np.flatnonzero(scored))
        scored = images.labelled & (images.in_split(images.test_split) | self.scores_the_rest)
        return Sides(self._eligible, np.flatnonzero(scored))

    def _half_of_the_groups(self, seed: int) -> np.ndarray:
        """Every other group of each class, so that no class falls wholly on one side by chance."""
        images = self.images
        members = defaultdict(list)
        for row in sorted(np.flatnonzero(images.labelled), key=lambda row: images.sha256[row]):
            members[images.patient[row] or images.picture[row]].append(row)
        by_class = defaultdict(list)
        for rows in sorted(members.values(), key=lambda rows: list(images.sha256[rows])):
            by_class[images.label[rows[0]]].append(rows)
        shuffled = []
        for groups in by_class.values():
            shuffled += sorted(
                groups, key=lambda rows: seeded("group", seed, images.sha256[rows[0]])
            )
        held_out = np.zeros(len(images), bool)
        held_out[[row for rows in shuffled[1::2] for row in rows]] = True
        return held_out
