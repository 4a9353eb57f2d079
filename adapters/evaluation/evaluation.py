"""`evaluate`: a fitted model on images that it has never seen."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, get_args

import numpy as np

import featcache
from adapters.evaluation.cases import Selection, by_patient, in_models_classes, select
from adapters.evaluation.measures import OVERALL, Cases, measures_with_intervals
from adapters.evaluation.notes import notes_on
from adapters.fitted.decisions import class_number
from adapters.fitted.model import Model
from adapters.fitted.predicting import load
from adapters.methods.registry import MethodArgument
from adapters.scores.intervals import Interval
from featcache import Cache, FeatcacheError, internal
from featcache.internal import AnyPath, limits

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

log = logging.getLogger(__name__)

Per = Literal["image", "group"]

COLUMNS = ("metric", "class", "value", "low", "high")
OF_THE_POSITIVE_CLASS = (
    "sensitivity",
    "specificity",
    "ppv",
    "npv",
    "auroc",
    "average_precision",
    "calibration_error",
)
MOST_CASES_TIMES_CLASSES = 200_000_000
MOST_CURVES = 10


@dataclass(repr=False)
class Evaluation:
    """What `evaluate` found.

    Attributes:
        metrics: By measure and class; the class is "" for an overall measure.
        prevalence: How common the classes were said to be. Empty if equally.
        names: Each case's path or, per group, its patient.
        rows: Each case's row in the cache or, per group, its first image's.
        notes: What a reader of the numbers must know.
        page: The path of evaluation.html, if it was written.
    """

    model: Model
    dataset: str
    per: Per
    positive: str | None
    prevalence: Mapping[str, float]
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
    target: str | None = None,
    where: "internal.Where" = None,
    positive: str | None = None,
    prevalence: Mapping[str, float] | None = None,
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
        target: The column that holds the true labels. By default the one that the model predicts.
        where: The rows to score, such as `{"view": ["PA", "AP"]}` or "view=PA,AP".
        positive: The class whose measures lead. By default the one that has a threshold, if any.
        prevalence: How common classes are among these images, as for `predict`.
        per: "group" scores patients, each by the mean of their images' probabilities.
        separate_patients: The cache's patients are not the model's, even where their ids match.
        thumbnails: Put the images of the worst mistakes in the page.
        root: Where those images are, if they have moved.
        method: As for `load`.
    """
    from adapters.evaluation.page import check_folder, write_folder

    limits.require_among(get_args(Per), per=per)
    tables = list(map(Path, limits.listed(labels)))
    if root and not thumbnails:
        raise FeatcacheError("`root` says where the pictures are, so it needs `thumbnails`.")
    if output:
        check_folder(Path(output), [cache, *tables])
    model = fitted if isinstance(fitted, Model) else load(fitted, method=method, device="cpu")
    with Cache(cache) as opened, internal.exact_float32():
        pictures = internal.Pictures(opened, root) if thumbnails else None
        if target is None and columns.label is None:
            target = model.description.target
        images = internal.table_for(opened, tables, columns, target, where)
        evaluation = _evaluate(
            model, opened, images, positive, prevalence or {}, per, separate_patients
        )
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
    prevalence: Mapping[str, float],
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

    units = images.units()[rows]
    has_groups = any(images.patient[rows])
    if per == "group":
        if not has_groups:
            raise FeatcacheError(f"{cache.path} has no groups. Give them in a table of `labels`.")
        patients = np.where(images.patient[rows] == "", names, images.patient[rows])
        first, scores, true = by_patient(scores, true, patients, leading)
        names, rows, units = patients[first], rows[first], units[first]
    adjusted, predicted = model.decide(scores, prevalence)
    cases = Cases(adjusted, predicted, true, np.unique(units, return_inverse=True)[1])

    evaluation = Evaluation(
        model=model,
        dataset=cache.header.dataset.name,
        per=per,
        positive=None if leading is None else classes[leading],
        prevalence=prevalence,
        selection=selection,
        cases=cases,
        names=names,
        rows=rows,
        metrics=_named_measures(cases, classes, leading),
        notes=[],
    )
    evaluation.notes = notes_on(evaluation, scores, has_groups, unfamiliar)
    return evaluation


def _named_measures(
    cases: Cases, classes: list[str], positive: int | None
) -> dict[tuple[str, str], Interval]:
    """A `positive` class's own measures come first, and are the overall ones of those names."""
    found = measures_with_intervals(cases)
    if positive is not None:
        leading = {(name, OVERALL): found[name, positive] for name in OF_THE_POSITIVE_CLASS}
        found = leading | {key: value for key, value in found.items() if key not in leading}
    return {(name, "" if at is None else classes[at]): value for (name, at), value in found.items()}
