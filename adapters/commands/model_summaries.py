"""How methods, models and their results read on a terminal."""

import os
import sys
import threading
import webbrowser
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Literal, get_args, get_origin, get_type_hints

from adapters.commands.console import aligned
from adapters.fitted.model import Model
from adapters.fitted.predictions import Predictions
from adapters.methods.base import Adapter
from adapters.methods.listing import BUILT_IN
from adapters.methods.registry import name_of
from featcache.internal import name_some

if TYPE_CHECKING:
    from adapters.evaluation.evaluation import Evaluation

SUSPECTS_SHOWN = 10
CLASSES_SHOWN = 30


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


def fit_summary(fit: Model, suspects_file: Path | None) -> str:
    lines = [f"Fitted {fit.method} on {fit.labels_used:,} labels in {len(fit.classes):,} classes."]
    unlabelled = [label for label, count in fit.label_counts.items() if not count]
    if unlabelled and fit.labels_used:
        has_text = fit.description.encoder.has_text
        fate = "Only its text describes it" if has_text else "It is never predicted"
        lines.append(f"No label for {name_some(unlabelled)}. {fate}; `featcache suggest` helps.")
    if estimate := fit.leave_one_out:
        lines.append(
            f"Held-out estimate on {fit.left_out:,} of them: accuracy {estimate.accuracy:.1%}, "
            f"balanced accuracy {estimate.balanced_accuracy:.1%}. Expect less on images from "
            "another source."
        )
    elif fit.left_out:
        unknown = [label for label, recall in fit.recalls.items() if recall is None]
        lines.append(
            f"There is no estimate of accuracy: {name_some(unknown)} cannot be held out. Each "
            "class needs two labels, from two patients if there are groups."
        )
    else:
        lines.append("There is no held-out estimate; measure it with `featcache adapt`.")
    if fit.labels_unused:
        lines.append(
            f"Labels left unused: {fit.labels_unused:,}. Those are validation images, copies, "
            "conflicts, leaks into the test split, and any beyond --shots."
        )
    if score := fit.test_score:
        lines.append(
            f"On the {fit.test_images:,} test images: accuracy {score.accuracy:.1%}, balanced accuracy "
            f"{score.balanced_accuracy:.1%}. `featcache evaluate` gives more, with intervals."
        )
    if threshold := fit.description.threshold:
        from scipy.special import expit

        lines.append(
            f"To find {100 * threshold.sensitivity:g}% of {threshold.label}, an image is given that label "
            f"from a probability of {expit(threshold.log_odds):.3g}, or when it is the likeliest."
        )
    if fit.left_out and len(fit.classes) <= CLASSES_SHOWN:
        recalls = {c: "unknown" if r is None else f"{r:.0%}" for c, r in fit.recalls.items()}
        by_class = [(label, count, recalls[label]) for label, count in fit.label_counts.items()]
        lines.append(aligned([("class", "labels", "held-out recall"), *by_class]))
    lines.append(_calibration(fit.adapter.temperature_ is not None))
    if fit.suspects:
        rows = [
            (s.path, s.label, s.looks_like, f"{s.probability:.0%}")
            for s in fit.suspects[:SUSPECTS_SHOWN]
        ]
        listed = suspects_file or "--suspects FILE.csv"
        lines.append(f"\nLabels worth checking: {len(fit.suspects):,} ({listed} lists all).")
        lines.append(aligned([("path", "label", "looks like", "chance of that"), *rows]))
    return "\n".join(lines)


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
    from adapters.evaluation.page import name_of, shown

    metrics, classes = evaluation.metrics, evaluation.model.classes
    overall = [
        (name_of(name), shown(found)) for (name, label), found in metrics.items() if not label
    ]
    positive = f" Positive is {evaluation.positive}." * bool(evaluation.positive)
    lines = [f"{evaluation.title}.{positive}", aligned([("measure", "% (95% interval)"), *overall])]
    if len(classes) <= CLASSES_SHOWN:
        names = ("sensitivity", "specificity", "auroc")
        rows = [(label, *(shown(metrics[name, label]) for name in names)) for label in classes]
        lines.append(aligned([("class", *map(name_of, names)), *rows]))
    return "\n\n".join(lines)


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
