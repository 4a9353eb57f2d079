"""Which of a cache's images a model may be scored on, and the scores of their patients."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from adapters.evaluation.measures import Cases
from adapters.fitted.model import Model
from featcache import Cache, FeatcacheError
from featcache.internal import Table, name_some


class Selection(NamedTuple):
    """`rows` of the cache, which `images` they are in words, and how many others were left out why."""

    rows: np.ndarray
    images: str
    left_out: dict[str, int]


def select(model: Model, cache: Cache, images: Table, separate_patients: bool) -> Selection:
    """The test split of the model's own cache, or every labelled image of another."""
    trace, split = model.trace, images.test_split
    if trace is None and not split:
        raise FeatcacheError(
            f"A model from featcache 0.1 has no record of its training images, and {cache.path} has no "
            "test split. Fit it again."
        )
    wanted, which = images.labelled, "all labelled images"
    if split and (trace is None or trace.is_from(images)):
        wanted, which = wanted & images.in_split(split), f"the {split} split"
    shared = trace.overlapping(cache, images, separate_patients) if trace else np.zeros_like(wanted)
    conflicting = images.conflicting()
    usable = wanted & ~shared & ~conflicting
    rows = np.sort(images.distinct_rows(usable))
    left_out = {
        "share a picture or a patient with the model's training": int((wanted & shared).sum()),
        "are filed under two labels": int((wanted & ~shared & conflicting).sum()),
        "are copies of another": int(usable.sum()) - len(rows),
    }
    if not wanted.any():
        raise FeatcacheError(f"{cache.path} has no labelled image to score. Give `labels`.")
    if not len(rows):
        raise FeatcacheError(
            f"The model was trained on all of {which} in {cache.path}, or on their patients. Give some "
            "the split `test`, in a table of `labels`, and fit again; or use another cache."
        )
    return Selection(rows, which, {why: count for why, count in left_out.items() if count})


def in_models_classes(
    labels: np.ndarray, names: Sequence[str], model: Model, where: object
) -> np.ndarray:
    """labels: numbers among the cache's `names`. Classes are matched by label."""
    number = {name: at for at, name in enumerate(model.classes)}
    if unknown := [names[at] for at in np.unique(labels) if names[at] not in number]:
        raise FeatcacheError(
            f"{where} has the labels {name_some(unknown)}, which the model lacks; it has "
            f"{name_some(model.classes, 10)}. Rename or empty them in a table of `labels`."
        )
    return np.array([number.get(name, -1) for name in names])[labels]


def by_patient(cases: Cases, patients: np.ndarray, positive: int | None) -> tuple[np.ndarray, ...]:
    """Each patient's log of the mean probability, label and unit.

    With a `positive` class, a patient has it if any of their images does.
    """
    names, first, number, sizes = np.unique(patients, True, True, True)
    summed = np.full((len(names), cases.classes), -np.inf)
    np.logaddexp.at(summed, number, cases.log_probabilities)
    labels = cases.labels[first]
    labels[number[cases.labels == positive]] = -1 if positive is None else positive
    mixed = np.unique(number[(labels[number] != cases.labels) & (labels[number] != positive)])
    if len(mixed):
        raise FeatcacheError(
            f"The images of {name_some(names[mixed])} have different labels, so `per=group` has no one "
            "answer for them. If a patient is of one class once any image is, name it with `positive`."
        )
    return summed - np.log(sizes)[:, None], labels, cases.units[first]
