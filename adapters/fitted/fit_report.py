"""What `fit` finds out about a finished model. Every figure is of the model's own decisions."""

from typing import TYPE_CHECKING

import numpy as np
from pydantic import Field

from adapters.episodes.dataset import Dataset
from adapters.episodes.draws import Episode
from adapters.fitted.decisions import HeldOut
from adapters.scores.metrics import Answers, Metrics, measure
from adapters.scores.needs import Suspect, suspects_of
from adapters.scores.shortcuts import Shortcut, descriptive_columns, find_shortcuts
from featcache.internal import records

if TYPE_CHECKING:
    from adapters.fitted.model import Model


class Score(records.Record):
    """The measures of so many images."""

    images: int
    metrics: Metrics

    @classmethod
    def of(cls, log_probabilities: np.ndarray, answers: Answers) -> "Score":
        return cls(images=len(answers.labels), metrics=measure(log_probabilities, answers))


class FitReport(records.Record):
    """What `fit` found out. A model's file keeps it, apart from the suspects, which name files.

    Attributes:
        label_counts: The training labels of each class. A class with none is never predicted.
        recalls: Each class's recall on images that were held out; None where none could be.
        held_out: The measures on those images. None unless every class with a label has some.
        test: The measures on the cache's test split, if it has one.
        labels_unused: How many labelled images outside that split were not fitted on.
        shortcuts: What each descriptive column says of the training labels, the most telling first.
        suspects: The training labels that look wrong, the likeliest first.
    """

    label_counts: dict[str, int]
    recalls: dict[str, float | None]
    held_out: Score | None
    test: Score | None
    labels_unused: int
    shortcuts: list[Shortcut] = []
    suspects: list[Suspect] = Field([], exclude=True)


def report_of(
    model: "Model", dataset: Dataset, episode: Episode, held_out: HeldOut | None
) -> FitReport:
    """The model is complete by now, so the test images decide nothing."""
    images, classes = dataset.images, model.classes
    counts = np.bincount(episode.labels, minlength=len(classes))
    recalls: dict[str, float | None] = dict.fromkeys(classes)
    held_out_score = None
    if held_out:
        scores = held_out.log_probabilities
        answers = Answers.of(scores, held_out.labels, model.rule.decide(scores)[1])
        recalls = _recalls(answers, classes)
        # A class that cannot be held out is the likeliest to be missed, so a mean without it misleads.
        if len(np.unique(held_out.labels)) == np.count_nonzero(counts) > 1:
            held_out_score = Score.of(scores, answers)
    outside_test = images.labelled & ~images.in_split(images.test_split)
    return FitReport(
        label_counts=dict(zip(classes, counts.tolist(), strict=True)),
        recalls=recalls,
        held_out=held_out_score,
        test=_test_score(model, dataset),
        labels_unused=int(outside_test.sum()) - model.labels_used,
        shortcuts=_shortcuts(dataset, episode, held_out),
        suspects=suspects_of(model.adapter, dataset, episode),
    )


def _shortcuts(dataset: Dataset, episode: Episode, held_out: HeldOut | None) -> list[Shortcut]:
    names = descriptive_columns(dataset.images, dataset.cache, dataset.columns, dataset.target)
    if held_out and len(np.unique(held_out.labels)) > 1:
        rows, labels, _, scores = held_out
        return find_shortcuts(dataset.images, names, rows, scores, labels, dataset.labels)
    return find_shortcuts(
        dataset.images, names, episode.support, None, episode.labels, dataset.labels
    )


def _test_score(model: "Model", dataset: Dataset) -> Score | None:
    images = dataset.images
    scorable = images.in_split(images.test_split) & images.labelled & ~images.conflicting()
    rows = np.sort(images.distinct_rows(scorable))
    if len(np.unique(images.label[rows])) < 2 or model.adapter.needs.text_tower:
        return None
    scores, _ = model.score_rows(dataset.cache, rows)
    return Score.of(scores, Answers.of(scores, images.label[rows], model.rule.decide(scores)[1]))


def _recalls(answers: Answers, classes: list[str]) -> dict[str, float | None]:
    counts = answers.confusion(len(classes))
    sizes = counts.tp + counts.fn
    return {
        name: float(hits / size) if size else None
        for name, hits, size in zip(classes, counts.tp, sizes, strict=True)
    }
