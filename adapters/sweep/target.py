"""The images that a sweep is scored on: the cache's own, or another cache's under --test."""

from dataclasses import dataclass

import numpy as np

from adapters.episodes.dataset import Dataset
from adapters.episodes.draws import Episode
from featcache.console import say
from featcache.errors import FeatcacheError, name_some


@dataclass(frozen=True)
class Target:
    """Another cache's `rows` are the query of every draw; `columns` are its classes in the source."""

    dataset: Dataset
    rows: np.ndarray | None = None
    columns: list[int] | None = None

    def query(self, episode: Episode) -> np.ndarray:
        return episode.query if self.rows is None else self.rows


def outside_target(source: Dataset, other: Dataset) -> Target:
    ours, theirs = source.cache, other.cache
    if differences := ours.header.encoder.identity.differences(theirs.header.encoder.identity):
        raise FeatcacheError(
            f"{ours.path} and {theirs.path} have different encoders: {differences}."
        )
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
        say(f"Scoring on the {len(other.labels)} of {len(source.labels)} classes in {theirs.path}.")
    return Target(other, rows, [column_of[label] for label in other.labels])
