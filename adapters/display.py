"""How `methods`, `fit` and `predict` read on a terminal."""

from collections import Counter
from pathlib import Path
from typing import Literal, get_args, get_origin, get_type_hints

from adapters.fitted.fit import Fit
from adapters.fitted.predict import Predictions
from adapters.methods.base import Adapter
from adapters.methods.registry import name_of
from featcache.sharing.display import CLASSES_SHOWN, aligned

SUSPECTS_SHOWN = 10


def method_list(methods: dict[str, type[Adapter]]) -> str:
    return aligned(
        [("name", "uses", "what it does"), *((n, _uses(k), _idea(k)) for n, k in methods.items())]
    )


def method_details(kind: type[Adapter]) -> str:
    lines = [_idea(kind), f"Paper: {kind.paper}" * bool(kind.paper), f"Uses: {_uses(kind)}"]
    types = get_type_hints(kind)
    options = [
        (f"--set {name_of(kind)}.{name}={value}", _choices(types[name]))
        for name, value in kind().options.items()
    ]
    if options:
        lines += ["Options, at their defaults:", aligned(options)]
    return "\n".join(filter(None, lines))


def fit_summary(fit: Fit, suspects_file: Path | None) -> str:
    lines = [f"Fitted {fit.method} on {fit.labels_used:,} labels in {len(fit.classes):,} classes."]
    if estimate := fit.leave_one_out:
        lines.append(
            f"Leave-one-out estimate on {fit.left_out:,} of them: accuracy {estimate.accuracy:.1%}, "
            f"balanced accuracy {estimate.balanced_accuracy:.1%}. Expect less on images from "
            "another source."
        )
    else:
        lines.append("There is no leave-one-out estimate; measure it with `featcache adapt`.")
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
    return f"{aligned([('label', 'images'), *counts])}\n{_calibration(predictions.calibrated)}"


def _calibration(calibrated: bool) -> str:
    if calibrated:
        return "Probabilities are calibrated, for classes that are equally common."
    return "Probabilities are uncalibrated: they rank images, but are not frequencies."


def _uses(kind: type[Adapter]) -> str:
    needs = [name.replace("_", " ") for name, needed in vars(kind.needs).items() if needed]
    return ", ".join(name for name in needs if name != "labels") or "embedding"


def _choices(option: object) -> str:
    return f"one of {', '.join(get_args(option))}" if get_origin(option) is Literal else ""


def _idea(kind: type[Adapter]) -> str:
    return (kind.__doc__ or "").strip().partition("\n")[0]
