"""Which of a cache's images a model may be scored on, and the scores of their patients."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from adapters.fitted.model import Model
from adapters.fitted.model_file import hash_numbers
from featcache import Cache, FeatcacheError
from featcache.internal import NEARLY_ALL, Table, name_some


class Selection(NamedTuple):
    """The images that are scored.

    Attributes:
        rows: Of the cache.
        images: Which they are, in words.
        left_out: How many others were left out, by reason.
        in_pool: How many of them the model learnt from without their labels.
    """

    rows: np.ndarray
    images: str
    left_out: dict[str, int]
    in_pool: int


def select(model: Model, cache: Cache, images: Table, separate_patients: bool) -> Selection:
    """The test split of the model's own cache, or every labelled image of another."""
    trace, split = model.trace, images.test_split
    if trace is None and not split:
        raise FeatcacheError(
            f"A model from featcache 0.1 has no record of its training images, and {cache.path} has no "
            "test split. Fit it again."
        )
    wanted, which = images.labelled, "all labelled images"
    if split and _is_own_cache(model, images):
        wanted, which = wanted & images.in_split(split), f"the {split} split"
    if not wanted.any():
        raise FeatcacheError(f"{cache.path} has no labelled image to score. Give `labels`.")

    shared = trace.overlapping(cache, images, separate_patients) if trace else np.zeros_like(wanted)
    conflicting = images.conflicting()
    usable = wanted & ~shared & ~conflicting
    rows = np.sort(images.distinct_rows(usable))
    left_out = {
        "share a picture or a patient with the model's training": int((wanted & shared).sum()),
        "are filed under two labels": int((wanted & ~shared & conflicting).sum()),
        "are copies of another": int(usable.sum()) - len(rows),
    }
    left_out = {why: count for why, count in left_out.items() if count}
    if not len(rows):
        reasons = " and ".join(f"{count:,} {why}" for why, count in left_out.items())
        raise FeatcacheError(
            f"Nothing is left to test on in {cache.path}: of {which}, {reasons}. Mark some rows as "
            "'test' in a table of `labels`, and fit again; or use another cache."
        )
    in_pool = 0
    if model.adapter.needs.pool and model.seen_unlabelled is not None:
        in_pool = int(np.isin(hash_numbers(images.sha256[rows]), model.seen_unlabelled).sum())
    return Selection(rows, which, left_out, in_pool)


def _is_own_cache(model: Model, images: Table) -> bool:
    """Whether it holds the images that the model was fitted on. With no record of those, it may."""
    if model.trace and len(model.trace.sha256):
        return model.trace.is_from(images)
    if model.seen_unlabelled is None:
        return True
    found = np.isin(model.seen_unlabelled, hash_numbers(images.sha256))
    return bool(len(found) and found.mean() >= NEARLY_ALL)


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


def by_patient(
    scores: np.ndarray, labels: np.ndarray, patients: np.ndarray, positive: int | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each patient's first image, the log of their images' mean probability, and their label.

    scores: log probabilities [images, classes]. A patient is `positive` if any of their images is.
    """
    names, first, patient, sizes = np.unique(
        patients, return_index=True, return_inverse=True, return_counts=True
    )
    summed = np.full((len(names), scores.shape[1]), -np.inf)
    np.logaddexp.at(summed, patient, scores.astype(np.float64))

    own_label = labels[first]
    disagrees = labels != own_label[patient]
    if positive is not None:
        own_label[patient[labels == positive]] = positive
        disagrees &= own_label[patient] != positive
    if disagrees.any():
        mixed = name_some(names[np.unique(patient[disagrees])])
        raise FeatcacheError(
            f"The images of {mixed} have different labels, so `per=group` has no one answer for "
            "them. If a patient is of one class once any image is, name it with `positive`."
        )
    return first, summed - np.log(sizes)[:, None], own_label
