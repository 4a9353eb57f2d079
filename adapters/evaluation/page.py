"""Writes an evaluation's folder: its tables, its figures, and one page that holds them all."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from adapters.evaluation import sentences
from adapters.evaluation.forest import drawn_subgroups
from adapters.evaluation.mistakes import worst_mistakes
from adapters.evaluation.result import Evaluation
from adapters.evaluation.tables import TABLES
from adapters.report.figures import Captioned
from adapters.report.page import rendered, saved
from featcache import internal

PAGE = "evaluation.html"
MOST_CLASSES_IN_A_MATRIX = 30
OPTION_IN_BRACKETS = re.compile(r" \(`[^`]+`\)")  # advice for the terminal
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
    "subgroups": (
        "Forest plot",
        "Bars are 95% intervals, and the dotted line is all cases. Each level's patients are in "
        "brackets; a grey one has too few to be ranked.",
    ),
}


def check_folder(folder: Path, inputs: Sequence[Any]) -> None:
    """An earlier evaluation is replaced, and nothing else."""
    files = {f"{name}.csv": folder / f"{name}.csv" for name in TABLES}
    internal.check_outputs(files | {"page": folder / PAGE}, inputs)


def write_folder(
    folder: Path, evaluation: Evaluation, pictures: "internal.Pictures | None"
) -> Path:
    """The files appear together, so that an interruption leaves none of another model's among them."""
    tables = {f"{name}.csv": list(rows_of(evaluation)) for name, rows_of in TABLES.items()}
    written = [name for name, (_, *rows) in tables.items() if rows]
    prefix = folder / "figures" / "evaluation"
    with internal.together():
        for name, rows in tables.items():
            if name in written:
                internal.write_text(folder / name, internal.csv_text(rows))
            else:
                internal.remove_with_the_rest(folder / name)
        for suffix in ("png", "pdf"):
            internal.remove_with_the_rest(Path(f"{prefix}-subgroups.{suffix}"))
        figures = {
            name: saved(Captioned(name, *CAPTIONS[name], figure), prefix, evaluation.names_shown())
            for name, figure in evaluation.figures().items()
        }
        internal.write_text(folder / PAGE, _page(evaluation, figures, written, pictures))
    return folder / PAGE


def _page(
    evaluation: Evaluation,
    figures: dict[str, Any],
    files: list[str],
    pictures: "internal.Pictures | None",
) -> str:
    cases, classes = evaluation.cases, evaluation.classes
    shows_matrix = len(classes) <= MOST_CLASSES_IN_A_MATRIX
    class_and_unit = np.unique(np.stack([cases.labels, cases.units]), axis=1)
    return rendered(
        "evaluation.html.jinja",
        evaluation=evaluation,
        classes=classes,
        sizes=np.bincount(cases.labels, minlength=len(classes)).tolist(),
        patients=np.bincount(class_and_unit[0], minlength=len(classes)).tolist(),
        measures=list(dict.fromkeys(name for name, label in evaluation.metrics if label)),
        confusion=evaluation.confusion().to_numpy().tolist() if shows_matrix else None,
        figures=figures,
        subgroups_drawn=len(drawn_subgroups(evaluation.subgroups)),
        mistakes=worst_mistakes(evaluation, pictures),
        all_mistakes=int((cases.predicted != cases.labels).sum()),
        thumbnails=pictures is not None,
        files=files,
        notes=[OPTION_IN_BRACKETS.sub("", note) for note in evaluation.notes],
        say=sentences,
    )
