"""Which images are eligible for a support set, and which are scored (docs/adapt.md).

It follows from the seed and the images' hashes alone. How the support set is then picked from the
eligible images is the business of draws.py.
"""

import hashlib
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from featcache.internal import Table

POOL_IMAGES = 2000


def seeded(*parts: object) -> bytes:
    """A sort key that shuffles."""
    return hashlib.sha256(":".join(map(str, parts)).encode()).digest()


def unlabelled_rows(images: Table) -> np.ndarray:
    """The images that could be labelled and trained on: each picture once, in order of hash."""
    held_out = images.in_split("test") | images.in_split("val")
    known_pictures = set(images.picture[images.labelled])
    is_new = np.array([picture not in known_pictures for picture in images.picture], bool)
    return images.distinct_rows(is_new & ~images.overlapping(held_out))


class Sides(NamedTuple):
    """Rows of the cache. With no splits and no groups they overlap, until a support is drawn."""

    eligible: np.ndarray
    scored: np.ndarray
    unlabelled: np.ndarray


@dataclass
class Partition:
    """Unless `scores_own_images`, no image is set aside for a query beyond the test split.

    `barred` is a mask of the images that overlap a query in another cache. `with_pool` says that
    images outside the support will be looked at, so they cannot be the query too.
    """

    images: Table
    scores_own_images: bool = True
    barred: np.ndarray | None = None
    with_pool: bool = False

    def __post_init__(self) -> None:
        images = self.images
        barred = np.zeros(len(images), bool) if self.barred is None else self.barred
        eligible = images.eligible_rows()
        self._eligible = eligible[~barred[eligible]]
        unlabelled = unlabelled_rows(images) if self.with_pool else eligible[:0]
        self._unlabelled = unlabelled[~barred[unlabelled]]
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
        has_groups = any(images.patient[images.labelled])
        self.halved_for_pool = self.scores_the_rest and self.with_pool and not has_groups
        self.holds_out_groups = self.scores_the_rest and (has_groups or self.with_pool)
        if self.holds_out_groups:
            units = "groups" if has_groups else "images, and takes its pool from the others"
            self.findings.append(f"There are no splits, so each seed tests on half of the {units}.")

    def sides(self, seed: int) -> Sides:
        images = self.images
        if self.holds_out_groups:
            scored = self._half_of_the_groups(seed)
            leaking = images.overlapping(scored)
            eligible, unlabelled = (r[~leaking[r]] for r in (self._eligible, self._unlabelled))
            return Sides(eligible, np.flatnonzero(scored), unlabelled)
        scored = images.labelled & (images.in_split(images.test_split) | self.scores_the_rest)
        return Sides(self._eligible, np.flatnonzero(scored), self._unlabelled)

    def _half_of_the_groups(self, seed: int) -> np.ndarray:
        """Every other group of each class, so that no class falls wholly on one side by chance.

        It deals patients and not units, so that published draws stay as they are. `sides` then bars
        the rest of a scored patient's unit.
        """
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
