"""How `methods`, `fit` and `predict` read on a terminal. Only the command line imports this."""

from collections import Counter
from pathlib import Path
from typing import Literal, get_args, get_origin, get_type_hints

from adapters.fitted.model import Model
from adapters.fitted.predictions import Predictions
from adapters.methods.base import Adapter
from adapters.methods.registry import name_of
from featcache import aligned, name_some

SUSPECTS_SHOWN = 10
CLASSES_SHOWN = 30


def method_list(methods: dict[str, type[Adapter]]) -> str:
    return aligned(
        [("name", "uses", "what it does"), *((n, _uses(k), _idea(k)) for n, k in methods.items())]
    )


def method_details(kind: type[Adapter]) -> str:
    lines = [_idea(kind), kind.paper and f"Paper: {kind.paper}", kind.link, f"Uses: {_uses(kind)}"]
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
    if estimate := fit.leave_one_out:
        lines.append(
            f"Held-out estimate on {fit.left_out:,} of them: accuracy {estimate.accuracy:.1%}, "
            f"balanced accuracy {estimate.balanced_accuracy:.1%}. Expect less on images from "
            "another source."
        )
    elif fit.left_out:
        unknown = [label for label, recall in fit.recalls.items() if recall is None]
        lines.append(
            f"There is no estimate of accuracy: {name_some(unknown)} cannot be held out, with just "
            "one label or one patient each. Label a second."
        )
    else:
        lines.append("There is no held-out estimate; measure it with `featcache adapt`.")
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
        lines.append(f"\nLabels that look wrong: {len(fit.suspects):,} ({listed} lists all).")
        lines.append(aligned([("path", "label", "looks like", "probability"), *rows]))
    return "\n".join(lines)


def prediction_summary(predictions: Predictions) -> str:
    counts = Counter(predictions.labels).most_common(CLASSES_SHOWN)
    lines = [aligned([("label", "images"), *counts]), _calibration(predictions.calibrated)]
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


def _calibration(calibrated: bool) -> str:
    if calibrated:
        return "Probabilities are calibrated, for familiar images and equally common classes."
    return "Probabilities are uncalibrated: they rank images, but are not frequencies."


def _uses(kind: type[Adapter]) -> str:
    needs = [name.replace("_", " ") for name, needed in vars(kind.needs).items() if needed]
    return ", ".join(name for name in needs if name not in ("labels", "text")) or "embedding"


def _choices(option: object) -> str:
    return f"one of {', '.join(get_args(option))}" if get_origin(option) is Literal else ""


def _idea(kind: type[Adapter]) -> str:
    return (kind.__doc__ or "").strip().partition("\n")[0]
