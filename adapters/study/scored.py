"""The images that a study is scored on: the cache's own, or a test cache's."""

import logging
from dataclasses import dataclass

import numpy as np

from adapters.episodes.dataset import Dataset
from adapters.episodes.draws import Episode
from featcache import FeatcacheError
from featcache.internal import name_some, records, shared_images

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ScoredSet:
    """Another cache's `rows` are the query of every draw; `columns` are its classes in the source.

    `barred` is a mask of the source's images that overlap those rows.
    """

    dataset: Dataset
    rows: np.ndarray | None = None
    columns: list[int] | None = None
    barred: np.ndarray | None = None

    def query(self, episode: Episode) -> np.ndarray:
        return episode.query if self.rows is None else self.rows


def outside_set(source: Dataset, other: Dataset, separate_patients: bool) -> ScoredSet:
    ours, theirs = source.cache, other.cache
    whose = f"{ours.path} and {theirs.path}"
    records.require_same_encoders(ours.header.encoders, theirs.header.encoders, whose)
    other.require_classes()
    column_of = {label: at for at, label in enumerate(source.labels)}
    if unknown := [label for label in other.labels if label not in column_of]:
        raise FeatcacheError(
            f"{theirs.path} has the labels {name_some(unknown)}, which {ours.path} lacks; it has "
            f"{name_some(source.labels, 10)}. Classes are matched by label."
        )
    images = other.images
    rows = np.flatnonzero(images.labelled & images.in_split(images.test_split or ""))
    if missing := set(range(len(other.labels))) - set(images.label[rows].tolist()):
        names = name_some(other.labels[at] for at in sorted(missing))
        raise FeatcacheError(f"{theirs.path} has no test image of {names}.")
    if len(other.labels) < len(source.labels):
        log.info(
            f"Scoring on the {len(other.labels)} of {len(source.labels)} classes in {theirs.path}."
        )
    tested = images.take(images.overlapping(np.isin(np.arange(len(images)), rows)))
    barred = shared_images(ours, source.images, theirs, tested, separate_patients)
    return ScoredSet(other, rows, [column_of[label] for label in other.labels], barred)
