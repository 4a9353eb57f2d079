"""An evaluation in sentences that could go into a paper: its answer, and its methods."""

import math
from collections.abc import Iterator
from importlib.metadata import version
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np

from adapters.evaluation.subgroups import MIXED
from adapters.scores.intervals import Interval
from adapters.scores.levels import EMPTY, Levels
from adapters.scores.shortcuts import auroc_within
from featcache.internal import name_some

if TYPE_CHECKING:
    from adapters.evaluation.result import Evaluation

NAMES = {
    "ppv": "PPV",
    "npv": "NPV",
    "auroc": "AUROC",
    "f1": "F1",
    "macro_f1": "macro F1",
    "brier": "Brier",
}


def name_of(measure: str) -> str:
    return NAMES.get(measure, measure.replace("_", " "))


def label_of(key: tuple[str, str]) -> str:
    measure, label = key
    return f"{name_of(measure)} for {label}" if label else name_of(measure)


def shown(found: Interval, unit: str = "") -> str:
    """In percent, with its interval if it has one."""
    if math.isnan(found.value):
        return "n/a"
    limits = "" if math.isnan(found.low) else f" ({100 * found.low:.1f} to {100 * found.high:.1f})"
    return f"{100 * found.value:.1f}{unit}{limits}"


def answer(evaluation: "Evaluation") -> list[str]:
    """What was found, the most important first."""
    sites = _on_sites(evaluation) if evaluation.fold_column else []
    return [
        *sites,
        _headline(evaluation),
        *_on_the_threshold(evaluation),
        *_on_rivals(evaluation),
        *_on_subgroups(evaluation),
    ]


def _headline(evaluation: "Evaluation") -> str:
    keys = [("balanced_accuracy", ""), ("auroc", "")]
    if evaluation.positive:
        keys += [(name, evaluation.positive) for name in ("sensitivity", "specificity")]
    known = [key for key in keys if not math.isnan(evaluation.metrics[key].value)]
    first, *others = (f"{label_of(key)} {shown(evaluation.metrics[key], '%')}" for key in known)
    found = ", ".join([first, *others])
    scored, dataset = evaluation.scored, evaluation.dataset
    if evaluation.fold_column:
        design = f"Pooled over those folds of {dataset!r}"
    elif scored.fold_names:
        design = f"In {len(scored.fold_names)}-fold cross-validation on {dataset!r}"
    else:
        design = f"On {evaluation.selection.images} of {dataset!r}"
    rows = f", with {evaluation.where}" if evaluation.where else ""
    of_target = f" for {evaluation.target}" if evaluation.target else ""
    return (
        f"{design} ({evaluation.size}{rows}), {scored.method}{of_target} had {found}. "
        "Brackets hold 95% intervals."
    )


def _on_sites(evaluation: "Evaluation") -> list[str]:
    column, cases, scored = evaluation.fold_column, evaluation.cases, evaluation.scored
    said = [f"Each {column} was left out in turn, and scored by a fit on the others."]
    said += _range_of(evaluation, column)
    sites = Levels(scored.fold_names, scored.fold)
    present = np.unique(cases.labels).tolist()
    labels = [scored.classes.index(evaluation.positive)] if evaluation.positive else present
    each = [auroc_within(cases.log_probabilities[:, c], cases.labels == c, sites) for c in labels]
    if known := [value for value in each if not math.isnan(value)]:
        said.append(f"Among cases with the same {column}, the AUROC was {np.mean(known):.1%}.")
    return [" ".join(said)]


def _on_the_threshold(evaluation: "Evaluation") -> Iterator[str]:
    thresholds = [rule.threshold for rule in evaluation.scored.rules if rule.threshold]
    if not thresholds:
        return
    name, asked, cases = thresholds[0].label, thresholds[0].sensitivity, evaluation.cases
    own = cases.labels == evaluation.classes.index(name)
    found, count = int((cases.predicted == cases.labels)[own].sum()), int(own.sum())
    sensitivity = evaluation.metrics["sensitivity", name]
    low, high = (f"{pick(each.probability for each in thresholds):.3g}" for pick in (min, max))
    cut = f"The cut is a probability of {low}" + (f" to {high}, by fold" if high != low else "")
    cut += ", for equally common classes" if evaluation.prevalence else ""
    if not count:
        yield f"Sensitivity for {name}: asked {100 * asked:g}%, and no case has it. {cut}."
        return
    verdict = "met" if found >= asked * count - 1e-9 else "not met"
    if sensitivity.low < asked < sensitivity.high:
        verdict += ", though the interval lies on both sides of it"
    are_images = evaluation.per == "image" and cases.patients(own) < count
    patients = f" ({cases.patients(own):,} patients)" if are_images else ""
    yield (
        f"Sensitivity for {name}: asked {100 * asked:g}%, found {found:,} of {count:,}{patients}: "
        f"{verdict}. {cut}."
    )
    if short := [
        f"{each.column} {each.level}, at {shown(each.metrics['sensitivity', name], '%')}"
        for each in evaluation.subgroups
        if each.metrics["sensitivity", name].high < asked
    ]:
        yield f"It is clearly below that for {'; '.join(short)}."


def _on_rivals(evaluation: "Evaluation") -> Iterator[str]:
    key = ("auroc", "") if evaluation.positive else ("balanced_accuracy", "")
    for rival in evaluation.rivals:
        gap = rival.differences[key]
        verdict = "excludes zero" if gap.low > 0 or gap.high < 0 else "includes zero"
        verdict = (
            "there is no interval" if math.isnan(gap.low) else f"the paired interval {verdict}"
        )
        yield (
            f"In {label_of(key)}, {evaluation.scored.method} less {rival.scored.method} is "
            f"{shown(gap, ' points')}: {verdict}."
        )


def _on_subgroups(evaluation: "Evaluation") -> Iterator[str]:
    for column, _ in groupby(each.column for each in evaluation.subgroups):
        if column != evaluation.fold_column:
            yield " ".join(_range_of(evaluation, column))


def _range_of(evaluation: "Evaluation", column: str) -> list[str]:
    """The lowest and the highest of a column's levels, among those that are large enough."""
    key = evaluation.leading_measures[-1]
    levels = [each for each in evaluation.subgroups if each.column == column]
    ranked = [
        each
        for each in levels
        if not (each.too_few or each.level in (EMPTY, MIXED) or math.isnan(each.metrics[key].value))
    ]
    ranked.sort(key=lambda each: each.metrics[key].value)
    at = [f"{each.level}, at {shown(each.metrics[key], '%')}" for each in ranked]
    said = []
    if len(at) > 1:
        said.append(
            f"By {column}, the {label_of(key)} was lowest for {at[0]}, and highest for {at[-1]}."
        )
    elif at:
        said.append(f"By {column}, the {label_of(key)} is known only for {at[0]}.")
    if small := [each.level for each in levels if each.too_few]:
        of_what = " of some class" if evaluation.leading_measures[-1][0] == "auroc" else ""
        said.append(f"Too few cases{of_what} to rank {column} {name_some(small, 3)}.")
    return said


def methods_paragraph(evaluation: "Evaluation") -> str:
    scored, model = evaluation.scored, evaluation.model
    said = [f"Images were encoded by {' and '.join(evaluation.encoders)}, with frozen weights."]
    apart = "Copies of a picture"
    if evaluation.has_groups:
        known = ", where the patient was known" if evaluation.without_group else ""
        apart = f"A patient's images{known}, and copies of a picture,"
    if model:
        said.append(f"The classifier was {scored.method}, fitted on {model.labels_used:,} labels.")
        if model.trace is not None:
            said.append(f"{apart} were left out of the test if any had been trained on.")
    else:
        folds = f"{len(scored.fold_names)} folds, stratified by class"
        if evaluation.fold_column:
            folds = f"one fold for each {evaluation.fold_column} ({len(scored.fold_names)} in all)"
        labels = f", on {evaluation.shots} labels per class" if evaluation.shots else ""
        said.append(
            f"{scored.method} was cross-validated with {folds}{labels}. {apart} were never on both "
            "sides of a fold, and all tuning and calibration used only a fold's training images."
        )
    if threshold := scored.rules[0].threshold:
        said.append(
            f"The threshold for {threshold.label} was set on held-out training images, for a "
            f"sensitivity of {100 * threshold.sensitivity:g}%."
        )
    if evaluation.prevalence:
        shares = ", ".join(
            f"{100 * share:g}% for {name}" for name, share in evaluation.prevalence.items()
        )
        said.append(f"Probabilities were adjusted to a prevalence of {shares}.")
    if evaluation.per == "group":
        said.append("Each patient was scored by the mean of their images' probabilities.")
    units = "patients" if evaluation.has_groups else "images"
    doubled = "" if model else ", with that variance doubled since the folds share training images"
    if evaluation.fold_column:
        doubled += f", except within one {evaluation.fold_column}"
    said.append(
        "The 95% intervals are Clopper-Pearson limits at an effective sample size that comes from "
        f"the variance between {units} (Korn and Graubard, 1998){doubled}."
    )
    said.append(f"The software was featcache {version('featcache')}.")
    return " ".join(said)


def limits_of_intervals(evaluation: "Evaluation") -> str:
    if evaluation.model:
        covered = "the choice of test cases, and not of training images or of a hospital"
    elif evaluation.fold_column:
        covered = f"the choice of cases, and not how a new {evaluation.fold_column} may differ"
    else:
        covered = "the choice of cases from these sources, and not another hospital or a choice among methods"
    return (
        f"The intervals cover {covered}. Calibration error has none: chance alone makes it too high "
        "on few cases, which an interval would hide."
    )
