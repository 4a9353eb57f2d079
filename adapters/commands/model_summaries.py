"""How methods, models and their results read on a terminal."""

import os
import sys
import threading
import webbrowser
from collections import Counter
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Literal, get_args, get_origin, get_type_hints

from adapters.commands.console import aligned
from adapters.fitted.fit_report import FitReport, Score
from adapters.fitted.model import Model
from adapters.fitted.predictions import Predictions
from adapters.methods.base import Adapter
from adapters.methods.listing import BUILT_IN
from adapters.methods.registry import name_of
from featcache.internal import name_some

if TYPE_CHECKING:
    from adapters.evaluation.result import Evaluation
    from adapters.evaluation.subgroups import Subgroup

SUSPECTS_SHOWN = 10
CLASSES_SHOWN = 30
LEVELS_SHOWN = 12


def method_details(kind: type[Adapter]) -> str:
    listed = BUILT_IN[name_of(kind)]
    lines = [listed.idea, kind.paper and f"Paper: {kind.paper}", kind.link, f"Uses: {listed.uses}"]
    types = get_type_hints(kind)
    options = [
        (f"--set {name_of(kind)}.{name}={value}", _choices(types[name]))
        for name, value in kind().options.items()
    ]
    if options:
        lines += ["Options, at their defaults:", aligned(options)]
    return "\n".join(filter(None, lines))


def fit_summary(model: Model, suspects_file: Path | None) -> str:
    report = model.report
    assert report  # only an older file has none
    lines = [
        f"Fitted {model.method} on {model.labels_used:,} labels in {len(model.classes):,} classes."
    ]
    if model.rule.never_predicted:
        lines.append(
            f"No training label for {name_some(model.rule.never_predicted)}: such a class is never "
            "predicted. `featcache suggest` looks for images of it to label."
        )
    if threshold := model.description.threshold:
        lines.append(
            f"To find {100 * threshold.sensitivity:g}% of {threshold.label}, an image is given that label "
            f"from a probability of {threshold.probability:.3g}, or when it is the likeliest. "
            "The figures below include that threshold."
        )
    lines.append(_held_out_estimate(report))
    if report.labels_unused and model.labels_used:
        lines.append(
            f"Labels left unused: {report.labels_unused:,}. Those are validation images, copies, "
            "conflicts, leaks into the test split, and any beyond --shots."
        )
    if report.test:
        lines.append(
            f"On the {report.test.images:,} test images: {_accuracies(report.test)}. "
            "`featcache evaluate` gives more, with intervals."
        )
    recalls = {name: f"{r:.0%}" for name, r in report.recalls.items() if r is not None}
    if recalls and len(model.classes) <= CLASSES_SHOWN:
        by_class = [(c, n, recalls.get(c, "unknown")) for c, n in report.label_counts.items()]
        lines.append(aligned([("class", "labels", "held-out recall"), *by_class]))
    lines.append(_calibration(model.rule.calibrated))
    if report.suspects:
        rows = [
            (s.path, s.label, s.looks_like, f"{s.probability:.0%}")
            for s in report.suspects[:SUSPECTS_SHOWN]
        ]
        listed = suspects_file or "--suspects FILE.csv"
        lines.append(f"\nLabels worth checking: {len(report.suspects):,} ({listed} lists all).")
        lines.append(aligned([("path", "label", "looks like", "chance of that"), *rows]))
    return "\n".join(lines)


def _held_out_estimate(report: FitReport) -> str:
    if report.held_out:
        return (
            f"Held-out estimate on {report.held_out.images:,} labels: {_accuracies(report.held_out)}. "
            "Expect less on images from another source."
        )
    labelled = [name for name, count in report.label_counts.items() if count]
    unknown = [name for name in labelled if report.recalls[name] is None]
    if 0 < len(unknown) < len(labelled):
        return (
            f"There is no estimate of accuracy: {name_some(unknown)} cannot be held out. Each "
            "class needs two labels, from two patients if there are groups."
        )
    return "There is no held-out estimate; measure it with `featcache adapt`."


def _accuracies(score: Score) -> str:
    found = score.metrics
    return f"accuracy {found.accuracy:.1%}, balanced accuracy {found.balanced_accuracy:.1%}"


def prediction_summary(predictions: Predictions, with_prevalence: bool) -> str:
    counts = Counter(predictions.labels).most_common(CLASSES_SHOWN)
    lines = [aligned([("label", "images"), *counts]), _calibration(predictions.calibrated)]
    if with_prevalence:
        lines[-1] = "Probabilities are calibrated, for familiar images and the prevalence given."
    if predictions.sets is not None:
        sizes = predictions.sets.sum(1)
        lines.append(
            f"Sets hold {sizes.mean():.2f} labels on average; {(sizes == 1).mean():.0%} hold one."
        )
    if predictions.unfamiliar is None:
        lines.append(
            "Unfamiliar images cannot be told: the model has too few images or is from featcache 0.1, "
            "or the cache lacks layers."
        )
    else:
        count = int(predictions.unfamiliar.sum())
        caution = (
            " They are unlike the training images: do not trust their labels or probabilities."
        )
        lines.append(
            f"Unfamiliar images: {count:,} of {len(predictions.paths):,}.{caution * (count > 0)}"
        )
    if predictions.skipped:
        lines.append(f"No prediction: {len(predictions.skipped):,}; the column error says why.")
    return "\n".join(lines)


def evaluation_summary(evaluation: "Evaluation") -> str:
    from adapters.evaluation.sentences import answer, label_of, limits_of_intervals, shown

    parts = ["\n".join(answer(evaluation))]
    for _, levels in groupby(evaluation.subgroups, lambda each: each.column):
        parts.append(_subgroup_table(list(levels), evaluation.leading_measures))

    methods = evaluation.each_method
    header = [each.scored.method for each in methods] if evaluation.rivals else ["% (95% interval)"]
    overall = [
        (label_of(key), *(shown(each.metrics[key]) for each in methods))
        for key in evaluation.metrics
        if not key[1]
    ]
    measure = f"measure, with {evaluation.positive} positive" if evaluation.positive else "measure"
    parts.append(aligned([(measure, *header), *overall]))

    cases, names = evaluation.cases, ("sensitivity", "specificity", "auroc")
    if len(evaluation.classes) <= CLASSES_SHOWN:
        by_class = [
            (
                label,
                cases.patients(cases.labels == at),
                *(shown(evaluation.metrics[name, label]) for name in names),
            )
            for at, label in enumerate(evaluation.classes)
        ]
        titles = (label_of((name, "")) for name in names)
        parts.append(
            aligned(
                [("class", "patients" if evaluation.has_groups else "images", *titles), *by_class]
            )
        )
    return "\n\n".join([*parts, limits_of_intervals(evaluation)])


def _subgroup_table(levels: list["Subgroup"], keys: list[tuple[str, str]]) -> str:
    from adapters.evaluation.sentences import label_of, shown

    largest = sorted(levels, key=lambda each: -each.patients)[:LEVELS_SHOWN]
    rows: list[tuple[object, ...]] = [
        (levels[0].column, "cases", "patients", *map(label_of, keys), "")
    ]
    for each in largest if len(largest) < len(levels) else levels:
        figures = (shown(each.metrics[key]) for key in keys)
        remark = "too few to rank" if each.too_few else ""
        rows.append((each.level, each.cases, each.patients, *figures, remark))
    smaller = len(levels) - len(largest)
    return aligned(rows) + (f"\nThe page has {smaller} smaller ones too." if smaller else "")


def serving_summary(address: str, port: int, file: Path) -> str:
    return (
        f"Open {address}\n"
        f"From another computer, first run: ssh -L {port}:127.0.0.1:{port} THIS-COMPUTER\n"
        f"Each label is saved in {file} as you give it. Ctrl-C stops."
    )


def open_in_browser(address: str) -> None:
    """Not over SSH, where Python would start a text browser in this terminal."""
    has_screen = sys.platform != "linux" or {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"} & set(
        os.environ
    )
    if has_screen:  # some browsers return only when they close
        threading.Thread(target=webbrowser.open, args=[address], daemon=True).start()


def _calibration(calibrated: bool) -> str:
    if calibrated:
        return "Probabilities are calibrated, for familiar images and equally common classes."
    return "Probabilities are uncalibrated: they rank images, but are not frequencies."


def _choices(option: object) -> str:
    return f"one of {', '.join(get_args(option))}" if get_origin(option) is Literal else ""
