"""What a reader of an evaluation's numbers must know, in sentences."""

import math
from typing import TYPE_CHECKING

import numpy as np

from adapters.scores.metrics import calibration_error
from featcache.internal import name_some

if TYPE_CHECKING:
    from adapters.evaluation.evaluation import Evaluation

NOTABLE_CALIBRATION_ERROR = 0.05
NO_INTERVAL_FOR_CALIBRATION = (
    "Calibration error has no interval: chance alone makes it too high on few cases, which an "
    "interval would hide."
)


def notes_on(
    evaluation: "Evaluation", scores: np.ndarray, has_groups: bool, unfamiliar: np.ndarray | None
) -> list[str]:
    """scores: the cases' log probabilities, for classes that are equally common."""
    model, selection = evaluation.model, evaluation.selection
    notes = [f"Left out {count:,} images that {why}." for why, count in selection.left_out.items()]
    if selection.in_pool:
        notes.append(
            f"The model saw {selection.in_pool:,} of the scored images without their labels, in its "
            "pool. It may do a little better on those than on new ones."
        )
    if model.trace is None:
        notes.append(
            "This model is from featcache 0.1: overlap with its training cannot be checked."
        )
    if not has_groups:
        notes.append("There are no groups, so the intervals take each image for another patient.")
    present = {model.classes[label] for label in np.unique(evaluation.cases.labels)}
    if absent := [name for name in model.classes if name not in present]:
        notes.append(f"No case is of {name_some(absent)}. Means are over the other classes.")
    if missed := present.intersection(model.never_predicted):
        notes.append(
            f"The model had no label of {name_some(sorted(missed))}, and never predicts it."
        )
    if any(
        math.isnan(found.low) and not math.isnan(found.value) and name != "calibration_error"
        for (name, _), found in evaluation.metrics.items()
    ):
        notes.append(
            "Some measures have no interval, because they rest on a single patient or group, or on "
            "a class that has only one."
        )
    if unfamiliar is not None and unfamiliar.any():
        notes.append(f"Scored images that are unlike the training images: {unfamiliar.sum():,}.")
    if not model.calibrated:
        notes.append("The model's probabilities are uncalibrated.")
    elif note := _on_prevalence(evaluation, scores):
        notes.append(note)
    if model.description.threshold and evaluation.per == "group":
        notes.append("The threshold was set on single images, and promises nothing of their means.")
    return notes


def _on_prevalence(evaluation: "Evaluation", scores: np.ndarray) -> str:
    """Say so if a class's calibration error is mostly due to how common it is among the cases."""
    model, labels = evaluation.model, evaluation.cases.labels
    errors = {name: evaluation.metrics["calibration_error", name].value for name in model.classes}
    name = evaluation.positive or max(errors, key=errors.__getitem__)
    label = model.classes.index(name)
    share = float(f"{np.mean(labels == label):.3g}")
    if errors[name] < NOTABLE_CALIBRATION_ERROR or share in (0, 1) or name in model.never_predicted:
        return ""
    adjusted, _ = model.decide(scores, {name: share})
    remaining = calibration_error(np.exp(adjusted[:, label]), labels == label)
    if remaining > errors[name] / 2:
        return ""
    assumed = "the prevalence given" if evaluation.prevalence else "equally common classes"
    return (
        f"The calibration error of {name!r} is {errors[name]:.1%}, mostly because of its prevalence: "
        f"it is {share:.1%} of these cases, and the probabilities are for {assumed}. With "
        f"`prevalence={name}={share:g}` the error is {remaining:.1%}."
    )
