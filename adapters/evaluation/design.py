"""The design of an evaluation: which images are scored, and by what. A fitted model's is here."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from adapters.evaluation.scored import Scored
from adapters.fitted.model import Model
from adapters.fitted.model_file import hash_numbers
from featcache import Cache, FeatcacheError
from featcache.internal import NEARLY_ALL, Table, limits, name_some, records

log = logging.getLogger(__name__)

MOST_IMAGES_TIMES_CLASSES = 200_000_000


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
    in_pool: int = 0


class Design(ABC):
    """All that is settled before any image is scored, so that a slip is refused at once.

    Attributes:
        images: The cache's table, with the true labels.
        target: The column that those came from, if not the cache's own labels.
        promised: The class that has a threshold, if any.
        model: The fitted model; None in a cross-validation.
        fold_column: The column whose values are left out in turn, if any.
        shots: The labels per class that each fold is fitted on; None for all of them.
    """

    images: Table
    target: str | None
    classes: list[str]
    encoders: Sequence[records.EncoderInfo]
    selection: Selection
    promised: str | None
    model: Model | None = None
    fold_column: str = ""
    shots: int | None = None

    @abstractmethod
    def score(self) -> list[Scored]:
        """Each method's answers for the selected images."""


class ModelOnNewImages(Design):
    """A fitted model, on images that share nothing with its training."""

    model: Model

    def __init__(
        self,
        model: Model,
        cache: Cache,
        images: Table,
        target: str | None,
        separate_patients: bool,
        encoder_copy: str | None,
        any_split: bool,
    ) -> None:
        self.model, self.images, self.target = model, images, target
        self._cache, self._encoder_copies = cache, limits.listed(encoder_copy)
        self.classes, self.encoders = model.classes, model.description.encoders
        self.promised = model.rule.threshold.label if model.rule.threshold else None
        self.selection = _select(model, cache, images, separate_patients, any_split)
        require_scorable(self.selection.rows, self.classes, cache.path)

    def score(self) -> list[Scored]:
        model, images, rows = self.model, self.images, self.selection.rows
        labels = _in_models_classes(images.label[rows], images.classes, model, self._cache.path)
        scores, unfamiliar = model.score_rows(self._cache, rows, self._encoder_copies)
        scored = Scored(
            method=model.method,
            rows=rows,
            names=images.path[rows],
            labels=labels,
            units=images.units()[rows],
            scores=scores,
            fold=np.zeros_like(rows),
            rules=[model.rule],
            fold_names=[],
            unfamiliar=unfamiliar,
        )
        return [scored]


def require_scorable(rows: np.ndarray, classes: Sequence[str], where: object) -> None:
    size = len(rows) * len(classes)
    limits.refuse_past(MOST_IMAGES_TIMES_CLASSES, size, "images x classes", where)


def _select(
    model: Model, cache: Cache, images: Table, separate_patients: bool, any_split: bool
) -> Selection:
    """The test split of the model's own cache, or every labelled image of another.

    any_split: the user has picked the splits.
    """
    trace, split = model.trace, images.test_split
    if trace is None and not split:
        raise FeatcacheError(
            f"A model from featcache 0.1 has no record of its training images, and {cache.path} has no "
            "test split. Fit it again."
        )
    wanted, which = images.labelled, "all labelled images"
    is_own = _is_own_cache(model, images)
    if split and is_own and not (any_split and trace):
        wanted, which = wanted & images.in_split(split), f"the {split} split"
    if not wanted.any():
        if images.labelled.any():
            raise FeatcacheError(f"`where` picks no labelled image in {which} of {cache.path}.")
        raise FeatcacheError(f"{cache.path} has no labelled image to score. Give `labels`.")

    shared = trace.overlapping(cache, images, separate_patients) if trace else np.zeros_like(wanted)
    rows, left_out = usable_rows(
        images, wanted, {"share a picture or a patient with the model's training": shared}
    )
    if trace and not is_own and (wanted & shared).any():
        _mention_namesakes(wanted & shared & ~trace.overlapping(cache, images, True), cache)
    if not len(rows):
        reasons = " and ".join(f"{count:,} {why}" for why, count in left_out.items())
        raise FeatcacheError(
            f"Nothing is left to test on in {cache.path}: of {which}, {reasons}. Cross-validate, by "
            "giving the cache alone with `folds=5`; or mark some rows as 'test' in a table of "
            "`labels`, and fit again."
        )
    in_pool = 0
    if model.adapter.needs.pool and model.seen_unlabelled is not None:
        in_pool = int(np.isin(hash_numbers(images.sha256[rows]), model.seen_unlabelled).sum())
    return Selection(rows, which, left_out, in_pool)


def _mention_namesakes(by_id_alone: np.ndarray, cache: Cache) -> None:
    """Two hospitals may each number their patients from 1."""
    if by_id_alone.any():
        log.warning(
            f"{by_id_alone.sum():,} images of {cache.path} share only a patient's id with the model's "
            "training. If those are other people, pass `separate_patients`."
        )


def usable_rows(
    images: Table, wanted: np.ndarray, unusable: dict[str, np.ndarray]
) -> tuple[np.ndarray, dict[str, int]]:
    """One row for each `wanted` picture; and how many are left out, by reason. The rest are masks."""
    left_out = {}
    for reason, mask in (unusable | {"are filed under two labels": images.conflicting()}).items():
        left_out[reason] = int((wanted & mask).sum())
        wanted = wanted & ~mask
    rows = np.sort(images.distinct_rows(wanted))
    left_out["are copies of another"] = int(wanted.sum()) - len(rows)
    return rows, {reason: count for reason, count in left_out.items() if count}


def _is_own_cache(model: Model, images: Table) -> bool:
    """Whether it holds the images that the model was fitted on. With no record of those, it may."""
    if model.trace and len(model.trace.sha256):
        return model.trace.is_from(images)
    if model.seen_unlabelled is None:
        return True
    found = np.isin(model.seen_unlabelled, hash_numbers(images.sha256))
    return bool(len(found) and found.mean() >= NEARLY_ALL)


def _in_models_classes(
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
