"""The table of images that a cache's rows align on."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

UNLABELLED = -1
SPLITS = ("train", "val", "test")


class Skipped(NamedTuple):
    path: str
    reason: str


@dataclass(frozen=True)
class ImageTable:
    """One array a column. `label` indexes the classes; an empty split or group means none."""

    path: np.ndarray
    sha256: np.ndarray
    label: np.ndarray
    split: np.ndarray
    group: np.ndarray

    def __len__(self) -> int:
        return len(self.path)

    def take(self, rows: np.ndarray) -> "ImageTable":
        return ImageTable(**{name: column[rows] for name, column in vars(self).items()})

    @property
    def labelled(self) -> np.ndarray:
        return np.asarray(self.label != UNLABELLED)

    @property
    def training(self) -> np.ndarray:
        """Mask of the labelled images that a support may come from."""
        return np.asarray(self.labelled & ((self.split == "train") | (self.split == "")))

    @property
    def test_split(self) -> str | None:
        return scored_split(set(self.split[self.labelled]))

    def in_split(self, split: str | None) -> np.ndarray:
        return np.asarray(self.split == split)


def scored_split(labelled_splits: set[str]) -> str | None:
    """`test`, or `val` where no test image has a label."""
    return next((name for name in ("test", "val") if name in labelled_splits), None)


def member(values: np.ndarray, of: np.ndarray | set[str]) -> np.ndarray:
    """np.isin for strings, in linear time."""
    known = set(of)
    return np.fromiter((value in known for value in values), bool, len(values))
