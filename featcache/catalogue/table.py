"""The table of images that a cache's rows align on, and which of them must be kept apart."""

from collections import Counter
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from featcache.catalogue.twins import FINGERPRINT_BYTES, components, first_twins
from featcache.sources.groups import comparable

UNLABELLED = -1
SPLITS = ("train", "val", "test")
NOT_GIVEN = np.empty(0)


class Skipped(NamedTuple):
    path: str
    reason: str


@dataclass(frozen=True)
class ImageTable:
    """One array a column. `label` indexes the classes; an empty split or group means none.

    `picture` is the same for copies and twins: it is the lowest `sha256` among them.
    """

    path: np.ndarray
    sha256: np.ndarray
    label: np.ndarray
    split: np.ndarray
    group: np.ndarray
    picture: np.ndarray = field(default_factory=lambda: NOT_GIVEN)
    fingerprint: np.ndarray = field(default_factory=lambda: NOT_GIVEN)

    def __post_init__(self) -> None:
        if self.picture is NOT_GIVEN:
            object.__setattr__(self, "picture", self.sha256)
        if self.fingerprint is NOT_GIVEN:
            unknown = np.zeros((len(self), FINGERPRINT_BYTES), np.uint8)
            object.__setattr__(self, "fingerprint", unknown)

    def __len__(self) -> int:
        return len(self.path)

    def take(self, rows: np.ndarray) -> "ImageTable":
        return ImageTable(*(getattr(self, column.name)[rows] for column in fields(self)))

    def with_twins(self) -> "ImageTable":
        """The same table, with `picture` worked out from the fingerprints."""
        hashes, rows, hash_of_row = np.unique(self.sha256, return_index=True, return_inverse=True)
        return replace(self, picture=hashes[first_twins(self.fingerprint[rows])][hash_of_row])

    @property
    def labelled(self) -> np.ndarray:
        return np.asarray(self.label != UNLABELLED)

    @property
    def training(self) -> np.ndarray:
        """Mask of the labelled images that a support set may come from."""
        return np.asarray(self.labelled & ((self.split == "train") | (self.split == "")))

    @property
    def test_split(self) -> str | None:
        return scored_split(set(self.split[self.labelled]))

    def in_split(self, split: str | None) -> np.ndarray:
        return np.asarray(self.split == split)

    @cached_property
    def patient(self) -> np.ndarray:
        """`group` in one spelling, so that `P1` is `p1`. Compare these, and show those."""
        spelling = {group: comparable(group) for group in set(self.group)}
        return np.array([spelling[group] for group in self.group], object)

    def units(self) -> np.ndarray:
        """A number for each row, shared by all that a patient or a picture ties together."""
        patient = np.where(self.patient == "", self.picture, self.patient)
        names, nodes = np.unique(np.concatenate([self.picture, patient]), return_inverse=True)
        return components(len(names), *np.split(nodes, 2))[nodes[: len(self)]]

    def conflicting(self) -> np.ndarray:
        """Mask of the pictures that are filed under more than one label."""
        labelled = self.labelled
        pairs = set(zip(self.picture[labelled], self.label[labelled].tolist(), strict=True))
        label_counts = Counter(picture for picture, _ in pairs)
        return member(self.picture, {picture for picture, n in label_counts.items() if n > 1})

    def overlapping(self, held_out: np.ndarray) -> np.ndarray:
        """Mask of the rows that share a picture or a patient with those under the mask `held_out`."""
        pictures = set(self.picture[held_out])
        # A copy can be the only row that says which patient a held-out image shows.
        patients = set(self.patient[member(self.picture, pictures)]) - {""}
        return member(self.picture, pictures | set(self.picture[member(self.patient, patients)]))

    def overlapping_other(self, other: "ImageTable") -> np.ndarray:
        """The same for the images of another cache."""
        columns = ([getattr(table, c.name) for table in (self, other)] for c in fields(self))
        both = ImageTable(*map(np.concatenate, columns)).with_twins()
        return both.overlapping(np.arange(len(both)) >= len(self))[: len(self)]

    def leaking(self) -> np.ndarray:
        """Mask of the images outside the test split that overlap it."""
        in_test = self.in_split(self.test_split)
        return np.asarray(self.overlapping(in_test) & ~in_test)

    def distinct_rows(self, mask: np.ndarray) -> np.ndarray:
        """One row for each picture under the mask, in order of hash."""
        rows = np.flatnonzero(mask)
        # Of two copies, take one with a patient, however the rows are ordered.
        rows = rows[np.lexsort((self.sha256[rows], self.patient[rows] == ""))]
        rows = rows[np.unique(self.picture[rows], return_index=True)[1]]
        return np.asarray(rows[np.argsort(self.sha256[rows])])

    def eligible_rows(self) -> np.ndarray:
        """The training images that a support set may hold, each once, in order of hash."""
        return self.distinct_rows(self.training & ~self.conflicting() & ~self.leaking())


def scored_split(labelled_splits: set[str]) -> str | None:
    """`test`, or `val` where no test image has a label."""
    return next((name for name in ("test", "val") if name in labelled_splits), None)


def member(values: np.ndarray, of: np.ndarray | set[str]) -> np.ndarray:
    """np.isin for strings, in linear time."""
    known = set(of)
    return np.fromiter((value in known for value in values), bool, len(values))
