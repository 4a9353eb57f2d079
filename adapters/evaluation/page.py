"""Writes an evaluation's folder: its tables, its figures, and one page that holds them all."""

import base64
import io
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from adapters.evaluation.curves import Bins, Counts
from adapters.evaluation.notes import NO_INTERVAL_FOR_CALIBRATION
from adapters.report.figures import Captioned
from adapters.report.page import rendered, saved
from adapters.scores.intervals import Interval
from featcache import FeatcacheError, internal

if TYPE_CHECKING:
    from adapters.evaluation.evaluation import Evaluation

PAGE = "evaluation.html"
TABLES = ("metrics.csv", "confusion.csv", "curves.csv", "reliability.csv")
MISTAKES_SHOWN, THUMBNAIL_SIDE, MOST_CLASSES_IN_A_MATRIX = 24, 256, 30
CAPTIONS = {
    "roc": ("ROC curve", "Each class against the rest. A dot marks the model's own decisions."),
    "precision-recall": (
        "Precision against recall",
        "These depend on how common each class is here.",
    ),
    "reliability": (
        "Reliability",
        "A dot's area grows with its cases. On the diagonal is calibrated.",
    ),
}
NAMES = {
    "ppv": "PPV",
    "npv": "NPV",
    "auroc": "AUROC",
    "f1": "F1",
    "macro_f1": "macro F1",
    "brier": "Brier",
}


class Mistake(NamedTuple):
    name: str
    label: str
    predicted: str
    probability: float
    jpeg: str


def check_folder(folder: Path, inputs: Sequence[Any]) -> None:
    """An earlier evaluation is replaced, and nothing else."""
    files = {name: folder / name for name in TABLES} | {"page": folder / PAGE}
    internal.check_outputs(files, inputs)


def write_folder(
    folder: Path, evaluation: "Evaluation", pictures: "internal.Pictures | None"
) -> Path:
    """The files appear together, so that an interruption leaves none of another model's among them."""
    classes, labels = evaluation.model.classes, evaluation.cases.labels
    shows_matrix = len(classes) <= MOST_CLASSES_IN_A_MATRIX
    figures = [
        Captioned(name, *CAPTIONS[name], figure) for name, figure in evaluation.figures().items()
    ]
    with internal.together():
        for name, rows in _tables(evaluation).items():
            internal.write_text(folder / name, internal.csv_text(rows))
        text = rendered(
            "evaluation.html.jinja",
            evaluation=evaluation,
            classes=classes,
            sizes=np.bincount(labels, minlength=len(classes)).tolist(),
            measures=list(dict.fromkeys(name for name, label in evaluation.metrics if label)),
            confusion=evaluation.confusion().to_numpy().tolist() if shows_matrix else None,
            pictures=[
                saved(figure, folder / "figures" / "evaluation", classes) for figure in figures
            ],
            mistakes=list(_mistakes(evaluation, pictures)),
            on_calibration=NO_INTERVAL_FOR_CALIBRATION,
            name_of=name_of,
            shown=shown,
        )
        internal.write_text(folder / PAGE, text)
    return folder / PAGE


def _tables(evaluation: "Evaluation") -> dict[str, list[tuple]]:
    """The rows of each CSV file, with its header first."""
    cases, classes = evaluation.cases, evaluation.model.classes
    pairs = Counter(zip(cases.labels.tolist(), cases.predicted.tolist(), strict=True))
    tables: dict[str, list[tuple]] = {
        "metrics.csv": [
            ("metric", "class", *Interval._fields),
            *((*key, *map(_cell, found)) for key, found in evaluation.metrics.items()),
        ],
        "confusion.csv": [
            ("true", "predicted", "count"),
            *((classes[a], classes[b], count) for (a, b), count in sorted(pairs.items())),
        ],
    }
    for name, kind in (("curves.csv", Counts), ("reliability.csv", Bins)):
        tables[name] = [("class", *kind._fields)]
        for label in np.unique(cases.labels):
            columns = (column.tolist() for column in kind.of(cases, label))
            tables[name] += [(classes[label], *row) for row in zip(*columns, strict=True)]
    return tables


def name_of(measure: str) -> str:
    return NAMES.get(measure, measure.replace("_", " "))


def shown(found: Interval) -> str:
    """In percent."""
    if math.isnan(found.value):
        return "n/a"
    if math.isnan(found.low):
        return f"{100 * found.value:.1f}"
    return f"{100 * found.value:.1f} ({100 * found.low:.1f} to {100 * found.high:.1f})"


def _cell(value: float) -> float | None:
    return None if math.isnan(value) else round(value, 6)


def _mistakes(evaluation: "Evaluation", pictures: "internal.Pictures | None") -> Iterator[Mistake]:
    """Those whose true class was thought least likely."""
    cases, classes = evaluation.cases, evaluation.model.classes
    wrong = np.flatnonzero(cases.predicted != cases.labels)
    of_true_class = cases.log_probabilities[wrong, cases.labels[wrong]]
    for at in wrong[np.argsort(of_true_class, kind="stable")[:MISTAKES_SHOWN]]:
        jpeg = io.BytesIO()
        if pictures:
            with suppress(FeatcacheError):  # the page still names the file
                pictures.open(int(evaluation.rows[at]), THUMBNAIL_SIDE).save(
                    jpeg, "jpeg", quality=88
                )
        label, predicted = cases.labels[at], cases.predicted[at]
        probability = float(np.exp(cases.log_probabilities[at, predicted]))
        encoded = base64.b64encode(jpeg.getvalue()).decode()
        yield Mistake(
            evaluation.names[at], classes[label], classes[predicted], probability, encoded
        )
