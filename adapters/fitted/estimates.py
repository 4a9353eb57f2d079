"""What `fit` measures of a finished model: held-out scores, a threshold from those, a test score."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from adapters.episodes.dataset import Dataset
from adapters.episodes.draws import Episode
from adapters.fitted.decisions import OwnScores, Threshold, decide
from adapters.fitted.model import HeldOut, Model
from adapters.scores.metrics import Answers, measure
from featcache import FeatcacheError, internal


def add_estimates(model: Model, episode: Episode, held_out: Tensor | None) -> None:
    """held_out: logits [support and stand-ins, classes], NaN where an image could not be held out."""
    counts = np.bincount(episode.labels, minlength=len(model.classes))
    model.label_counts = dict(zip(model.classes, counts.tolist(), strict=True))
    model.recalls = dict.fromkeys(model.classes)
    if held_out is None:
        return
    held_out = held_out[: len(episode.support)]
    known = held_out.isfinite().all(1)
    scores = model.adapter.log_probabilities(held_out[known]).cpu().numpy()
    rows, labels = (values[known.cpu().numpy()] for values in (episode.support, episode.labels))
    model.held_out_scores = HeldOut(rows, labels, scores)
    model.own_scores = OwnScores.of(scores, labels)
    answers = Answers.of(scores, labels)
    for label in np.unique(answers.labels):
        own = answers.predicted[answers.labels == label]
        model.recalls[model.classes[label]] = float((own == label).mean())
    model.left_out = len(scores)
    # A class that cannot be held out is the likeliest to be missed, so a mean without it misleads.
    if None not in model.recalls.values():
        model.leave_one_out = measure(scores, answers)


def add_threshold(model: Model, dataset: Dataset, label: int, sensitivity: float) -> None:
    if model.own_scores is None or model.held_out_scores is None:
        raise FeatcacheError(
            f"`sensitivity` needs held-out scores, and {model.method} gave none here."
        )
    (cut,) = model.own_scores.cuts(sensitivity, [label], model.classes)
    threshold = Threshold(label=model.classes[label], sensitivity=sensitivity, log_odds=cut)
    model.description = model.description.model_copy(update={"threshold": threshold})
    if not model.adapter.needs.labels:  # even zero-shot has now learnt from those images
        model.trace = internal.Trace.of_training(
            dataset.cache, dataset.images, model.held_out_scores.rows
        )


def add_test_score(model: Model, dataset: Dataset) -> None:
    """It is only reported. The model is complete by now, so the test images decide nothing."""
    images, needs = dataset.images, model.adapter.needs
    in_test = images.in_split(images.test_split)
    model.labels_unused = int((images.labelled & ~in_test).sum()) - model.labels_used
    rows = np.sort(images.distinct_rows(in_test & images.labelled & ~images.conflicting()))
    if len(np.unique(images.label[rows])) < 2 or needs.text_tower:
        return
    scores, _ = model.score_rows(dataset.cache, rows)
    predicted = decide(scores, scores.argmax(1), model.description.threshold, model.classes)
    answers = replace(Answers.of(scores, images.label[rows]), predicted=predicted)
    model.test_score, model.test_images = measure(scores, answers), len(rows)
