"""`Evaluation`: what `evaluate` found, as numbers, tables and figures."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from adapters.evaluation.design import Selection
from adapters.evaluation.measures import Cases, Measures
from adapters.evaluation.scored import Scored
from adapters.evaluation.subgroups import Subgroup
from adapters.fitted.model import Model
from adapters.scores.shortcuts import Shortcut
from featcache import internal

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

Per = Literal["image", "group"]

MOST_CURVES = 10


class Compared(NamedTuple):
    """One of several methods on the same folds. `differences` are the first one's measures less its."""

    scored: Scored
    cases: Cases
    metrics: Measures
    differences: Measures


@dataclass(repr=False)
class Evaluation:
    """What `evaluate` found. Of several methods, all but `rivals` is about the first.

    Attributes:
        model: The fitted model; None in a cross-validation.
        target, where: The column of true labels and the choice of rows, if any, in words.
        fold_column: The column whose values were left out in turn, if any.
        shots: The labels per class that each fold was fitted on; None for all of them.
        without_group: How many of the scored images have no patient or other group.
        prevalence: How common the classes were said to be. Empty if equally.
        by_image, scored: The answers for each image, and for each case. Per image, they are one.
        metrics: By measure and class; the class is "" for an overall measure.
        subgroups: For each level of `fold_column`, and then of each column in `by`.
        shortcuts: What each descriptive column says of the true labels, the most telling first.
        notes: What a reader of the numbers must know.
        page: The path of evaluation.html, if it was written.
    """

    model: Model | None
    dataset: str
    encoders: list[str]
    target: str | None
    where: str
    fold_column: str
    shots: int | None
    per: Per
    without_group: int
    positive: str | None
    prevalence: Mapping[str, float]
    selection: Selection
    by_image: Scored
    scored: Scored
    cases: Cases
    metrics: Measures
    subgroups: list[Subgroup] = field(default_factory=list)
    shortcuts: list[Shortcut] = field(default_factory=list)
    rivals: list[Compared] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    page: Path | None = None

    @property
    def classes(self) -> list[str]:
        return self.scored.classes

    @property
    def has_groups(self) -> bool:
        return self.without_group < len(self.selection.rows)

    @property
    def each_method(self) -> list[Compared]:
        return [Compared(self.scored, self.cases, self.metrics, {}), *self.rivals]

    @property
    def names(self) -> np.ndarray:
        """Each case's path or, per group, its patient."""
        return self.scored.names

    @property
    def rows(self) -> np.ndarray:
        """Each case's row in the cache or, per group, its first image's."""
        return self.scored.rows

    @property
    def size(self) -> str:
        """How many cases there are, in words."""
        count = len(self.cases.labels)
        if not self.has_groups:
            return f"{count:,} images"
        at_most = "at most " if self.without_group else ""
        if self.per == "group":
            return f"{at_most}{count:,} patients"
        return f"{count:,} images of {at_most}{self.cases.patients():,} patients"

    @property
    def title(self) -> str:
        return f"{self.scored.method} on {self.selection.images} of {self.dataset}: {self.size}"

    @property
    def leading_measures(self) -> list[tuple[str, str]]:
        """The keys of the three measures that sum up a subgroup. The last one ranks them."""
        if self.positive:
            return [("sensitivity", ""), ("specificity", ""), ("auroc", "")]
        if len(self.classes) == 2:
            return [*(("sensitivity", name) for name in self.classes), ("auroc", "")]
        return [("auroc", ""), ("balanced_accuracy", ""), ("accuracy", "")]

    def to_frame(self, table: str = "metrics") -> "pd.DataFrame":
        """The columns of metrics.csv, or of another of the tables: "predictions", "subgroups", ..."""
        import pandas as pd

        from adapters.evaluation.tables import TABLES

        internal.limits.require_among(list(TABLES), table=table)
        header, *rows = TABLES[table](self)
        return pd.DataFrame(rows, columns=list(header))

    def confusion(self) -> "pd.DataFrame":
        """Counts, with a row for each true class and a column for each predicted one."""
        import pandas as pd

        counts = np.zeros((self.cases.classes,) * 2, np.int64)
        np.add.at(counts, (self.cases.labels, self.cases.predicted), 1)
        return pd.DataFrame(counts, self.classes, self.classes)

    def drawn_classes(self) -> list[int]:
        """The positive class; or else those that have a case, and of very many, the hardest."""
        classes, present = self.classes, np.unique(self.cases.labels).tolist()
        if self.positive and classes.index(self.positive) in present:
            return [classes.index(self.positive)]
        hardest = sorted(present, key=lambda at: self.metrics["auroc", classes[at]].value)
        return sorted(hardest[:MOST_CURVES])

    def figures(self) -> dict[str, "Figure"]:
        """`roc`, `precision-recall` and `reliability`; and with subgroups, `subgroups`."""
        from adapters.evaluation.curves import curve_figures
        from adapters.evaluation.forest import forest_plot
        from adapters.report.style import styled

        with styled(self.names_shown()):
            figures = curve_figures(self.cases, self.classes, self.drawn_classes())
            return figures | ({"subgroups": forest_plot(self)} if self.subgroups else {})

    def names_shown(self) -> list[str]:
        """The user's own words in the figures, which their fonts must have."""
        return [*self.classes, *(each.column + each.level for each in self.subgroups)]

    def __repr__(self) -> str:
        return f"Evaluation({self.title})"

    def _repr_html_(self) -> str:
        return internal.html_summary(self.title, self.to_frame())
