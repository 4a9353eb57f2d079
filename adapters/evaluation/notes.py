"""What a reader of an evaluation's numbers must know, in sentences."""

import math
from collections.abc import Iterator

import numpy as np

from adapters.evaluation.result import Evaluation
from adapters.evaluation.tables import holds_probabilities
from adapters.scores.intervals import FEWEST_DEPENDENT_UNITS, FEWEST_UNITS
from featcache.internal import name_some

NOTABLE_CALIBRATION_ERROR = 0.05


def notes_on(evaluation: Evaluation) -> list[str]:
    return [*_on_the_cases(evaluation), *_on_the_model(evaluation), *_on_the_measures(evaluation)]


def _on_the_cases(evaluation: Evaluation) -> Iterator[str]:
    selection = evaluation.selection
    for why, count in selection.left_out.items():
        yield f"Left out {count:,} images that {why}."
    if selection.in_pool:
        yield (
            f"The model saw {selection.in_pool:,} of the scored images without their labels, in its "
            "pool. It may do a little better on those than on new ones."
        )
    if evaluation.per == "group" and (tied := evaluation.cases.patients()) < len(evaluation.rows):
        yield f"Some patients share a picture, so the intervals count them as {tied:,}."
    if not evaluation.has_groups:
        yield "There are no groups, so the intervals take each image for another patient."
        if (trace := evaluation.model and evaluation.model.trace) and trace.patient.any():
            yield "A new image of one of the model's training patients cannot be recognised here."
    elif evaluation.without_group:
        yield (
            f"{evaluation.without_group:,} of the scored images have no group, and each is taken for "
            "another patient. If they are not, training has seen their patients, and the figures are "
            "too high."
        )
    if (unfamiliar := evaluation.by_image.unfamiliar) is not None and unfamiliar.any():
        yield f"Scored images that are unlike the training images: {unfamiliar.sum():,}."


def _on_the_model(evaluation: Evaluation) -> Iterator[str]:
    scored = evaluation.scored
    if evaluation.model and evaluation.model.trace is None:
        yield "This model is from featcache 0.1: overlap with its training cannot be checked."
    missed = {
        name
        for fold, rule in enumerate(scored.rules)
        for name in rule.never_predicted
        if scored.classes.index(name) in scored.labels[scored.fold == fold]
    }
    if missed:
        who = "The model" if evaluation.model else "A fold's fit"
        yield f"{who} had no label of {name_some(sorted(missed))}, and so never predicts it."
    if not scored.calibrated:
        yield "The model's probabilities are uncalibrated."
    if scored.rules[0].threshold and evaluation.per == "group":
        yield "The threshold was set on single images, and promises nothing of their means."


def _on_the_measures(evaluation: Evaluation) -> Iterator[str]:
    present = set(evaluation.cases.labels.tolist())
    if absent := [name for at, name in enumerate(evaluation.classes) if at not in present]:
        yield f"No case is of {name_some(absent)}. Means are over the other classes."
    no_interval = {
        name
        for (name, _), found in evaluation.metrics.items()
        if math.isnan(found.low) and not math.isnan(found.value)
    }
    if "macro_f1" in no_interval and "balanced_accuracy" not in no_interval:
        yield "Macro F1 has no interval, because over many small classes it is biased."
    if no_interval - {"calibration_error", "macro_f1"}:
        fewest = FEWEST_UNITS if evaluation.model else FEWEST_DEPENDENT_UNITS
        yield (
            f"Some measures have no interval, because they rest on fewer than {fewest} patients or "
            "other groups, or on a class that has so few."
        )
    if column := evaluation.fold_column:
        yield (
            f"Pooled measures compare cases from different folds, which biases the AUROC if the classes "
            f"are not equally common in each {column}. Go by each one's own figures."
        )
    if not holds_probabilities(evaluation.cases):
        yield "There are too many probabilities for predictions.csv, so it has only the likeliest."
    if evaluation.scored.calibrated:
        yield from _on_prevalence(evaluation)


def _on_prevalence(evaluation: Evaluation) -> Iterator[str]:
    """Say so if a class's calibration error is mostly due to how common it is among the cases."""
    scored, classes = evaluation.scored, evaluation.classes
    errors = {name: evaluation.metrics["calibration_error", name].value for name in classes}
    name = evaluation.positive or max(errors, key=lambda name: round(errors[name], 4))
    share = float(f"{np.mean(scored.labels == classes.index(name)):.3g}")
    is_predicted = not any(name in rule.never_predicted for rule in scored.rules)
    if errors[name] < NOTABLE_CALIBRATION_ERROR or share in (0, 1) or not is_predicted:
        return
    remaining = scored.cases({name: share}).calibration_error(classes.index(name))
    if remaining <= errors[name] / 2:
        assumed = "the prevalence given" if evaluation.prevalence else "equally common classes"
        yield (
            f"The calibration error of {name!r} is {errors[name]:.1%}, mostly because of its "
            f"prevalence: it is {share:.1%} of these cases, and the probabilities are for {assumed}. "
            f"At their own prevalence (`prevalence={name}={share:g}`), the error is {remaining:.1%}."
        )
