"""`evaluate`: a fitted model on images that it has never seen."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, get_args

import numpy as np

import featcache
from adapters.evaluation.cases import Selection, by_patient, in_models_classes, select
from adapters.evaluation.measures import OVERALL, Cases, Interval, measures_with_intervals
from adapters.fitted.decisions import class_number, decide
from adapters.fitted.model import Model
from adapters.fitted.predicting import load
from adapters.methods.registry import MethodArgument
from featcache import Cache, FeatcacheError, internal
from featcache.internal import AnyPath, limits

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

log = logging.getLogger(__name__)

Per = Literal["image", "group"]

COLUMNS = ("metric", "class", "value", "low", "high")
OF_THE_POSITIVE_CLASS = ("sensitivity", "specificity", "ppv", "npv", "auroc", "average_precision")
MOST_CASES_TIMES_CLASSES = 10_000_000
MOST_CURVES = 10


@dataclass(repr=False)
class Evaluation:
    """What `evaluate` found.

    Attributes:
        metrics: By measure and class; the class is "" for an overall measure.
        names: Each case's path or, per group, its patient.
        rows: Each case's row in the cache or, per group, its first image's.
        notes: What a reader of the numbers must know.
        page: The path of evaluation.html, if it was written.
    """

    model: Model
    dataset: str
    per: Per
    positive: str | None
    selection: Selection
    cases: Cases
    names: np.ndarray
    rows: np.ndarray
    metrics: dict[tuple[str, str], Interval]
    notes: list[str]
    page: Path | None = None

    @property
    def title(self) -> str:
        count, patients = len(self.cases.labels), self.cases.units.max() + 1
        scored = f"{count:,} {'images' if self.per == 'image' else 'groups'}"
        scored += f" in {patients:,} groups" * bool(self.per == "image" and patients < count)
        return f"{self.model.method} on {self.selection.images} of {self.dataset}: {scored}"

    def to_frame(self) -> "pd.DataFrame":
        """The columns of metrics.csv."""
        import pandas as pd

        return pd.DataFrame(
            [(*key, *found) for key, found in self.metrics.items()], columns=COLUMNS
        )

    def confusion(self) -> "pd.DataFrame":
        """Counts, with a row for each true class and a column for each predicted one."""
        import pandas as pd

        counts = np.zeros((self.cases.classes,) * 2, np.int64)
        np.add.at(counts, (self.cases.labels, self.cases.predicted), 1)
        return pd.DataFrame(counts, self.model.classes, self.model.classes)

    def drawn_classes(self) -> list[int]:
        """The positive class; or else those that have a case, and of very many, the hardest."""
        classes = self.model.classes
        present = np.unique(self.cases.labels).tolist()
        if self.positive and classes.index(self.positive) in present:
            return [classes.index(self.positive)]
        hardest = sorted(present, key=lambda at: self.metrics["auroc", classes[at]].value)
        return sorted(hardest[:MOST_CURVES])

    def figures(self) -> dict[str, "Figure"]:
        """`roc`, `precision-recall` and `reliability`."""
        from adapters.evaluation.curves import curve_figures
        from adapters.report.style import styled

        with styled(self.model.classes):
            return curve_figures(self.cases, self.model.classes, self.drawn_classes())

    def __repr__(self) -> str:
        return f"Evaluation({self.title})"

    def _repr_html_(self) -> str:
        return internal.html_summary(self.title, self.to_frame())


def evaluate(
    fitted: AnyPath | Model,
    cache: AnyPath,
    output: AnyPath | None = None,
    *,
    labels: AnyPath | Sequence[AnyPath] | None = None,
    columns: featcache.Columns = featcache.Columns(),
    positive: str | None = None,
    per: Per = "image",
    separate_patients: bool = False,
    thumbnails: bool = False,
    root: AnyPath | None = None,
    method: MethodArgument | None = None,
) -> Evaluation:
    """Score a model on its cache's test split, or on all of another cache (docs/evaluate.md).

    Whatever shares a picture or a patient with the model's training is left out, and counted.

    Args:
        fitted: A model, or its file.
        cache: A cache or its path.
        output: A folder for evaluation.html, metrics.csv and the counts behind the curves.
        labels: Tables of labels, splits and groups. A later one overrides an earlier.
        columns: The names of those tables' columns.
        positive: The class whose measures lead. By default the one that has a threshold, if any.
        per: "group" scores patients, each by the mean of their images' probabilities.
        separate_patients: The cache's patients are not the model's, even where their ids match.
        thumbnails: Put the images of the worst mistakes in the page.
        root: Where those images are, if they have moved.
        method: As for `load`.
    """
    from adapters.evaluation.page import check_folder, write_folder

    limits.require_among(get_args(Per), per=per)
    tables = list(map(Path, limits.listed(labels)))
    if output:
        check_folder(Path(output), [cache, *tables])
    model = fitted if isinstance(fitted, Model) else load(fitted, method=method, device="cpu")
    with Cache(cache) as opened, internal.exact_float32():
        pictures = internal.Pictures(opened, root) if thumbnails else None
        images = internal.table_for(opened, tables, columns)
        evaluation = _evaluate(model, opened, images, positive, per, separate_patients)
    for note in evaluation.notes:
        log.warning(note)
    if output:
        evaluation.page = write_folder(Path(output), evaluation, pictures)
    return evaluation


def _evaluate(
    model: Model,
    cache: Cache,
    images: "internal.Table",
    positive: str | None,
    per: Per,
    separate_patients: bool,
) -> Evaluation:
    classes, threshold = model.classes, model.description.threshold
    positive = positive or (threshold.label if threshold else None)
    leading = None if positive is None else class_number(positive, classes, "positive")
    selection = select(model, cache, images, separate_patients)
    rows, names = selection.rows, images.path[selection.rows]
    limits.refuse_past(
        MOST_CASES_TIMES_CLASSES, len(rows) * len(classes), "images x classes", cache.path
    )
    true = in_models_classes(images.label[rows], images.classes, model, cache.path)
    scores, unfamiliar = model.score_rows(cache, rows)

    def cases_of(scores: np.ndarray, true: np.ndarray, units: np.ndarray) -> Cases:
        predicted = decide(scores, scores.argmax(1), threshold, classes)
        return Cases(scores, predicted, true, np.unique(units, return_inverse=True)[1])

    has_groups = any(images.patient[rows])
    cases = cases_of(scores.astype(np.float64), true, images.units()[rows])
    if per == "group":
        if not has_groups:
            raise FeatcacheError(f"{cache.path} has no groups. Give them in a table of `labels`.")
        patients = np.where(images.patient[rows] == "", names, images.patient[rows])
        cases = cases_of(*by_patient(cases, patients, leading))
        names, first = np.unique(patients, return_index=True)
        rows = rows[first]

    found = measures_with_intervals(cases)
    if leading is not None:
        found = {(name, OVERALL): found[name, leading] for name in OF_THE_POSITIVE_CLASS} | {
            key: value for key, value in found.items() if key != ("auroc", OVERALL)
        }
    metrics = {(name, "" if at is None else classes[at]): v for (name, at), v in found.items()}
    positive = None if leading is None else classes[leading]
    evaluation = Evaluation(
        model, cache.header.dataset.name, per, positive, selection, cases, names, rows, metrics, []
    )
    evaluation.notes = _notes(evaluation, has_groups, unfamiliar)
    return evaluation


def _notes(evaluation: Evaluation, has_groups: bool, unfamiliar: np.ndarray | None) -> list[str]:
    model, cases = evaluation.model, evaluation.cases
    notes = [
        f"Left out {n:,} images that {why}." for why, n in evaluation.selection.left_out.items()
    ]
    if model.trace is None:
        notes.append(
            "This model is from featcache 0.1: overlap with its training cannot be checked."
        )
    if not has_groups:
        notes.append("There are no groups, so the intervals take each image for another patient.")
    if absent := [name for at, name in enumerate(model.classes) if at not in cases.labels]:
        notes.append(
            f"No case is of {internal.name_some(absent)}. Means are over the other classes."
        )
    if unfamiliar is not None and unfamiliar.any():
        notes.append(f"Scored images that are unlike the training images: {unfamiliar.sum():,}.")
    if model.adapter.temperature_ is None:
        notes.append("The model's probabilities are uncalibrated.")
    if model.description.threshold and evaluation.per == "group":
        notes.append("The threshold was set on single images, and promises nothing of their means.")
    return notes
