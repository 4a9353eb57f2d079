"""The runs of a study, and their statistics over seeds."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

Metric = Literal["accuracy", "balanced_accuracy", "macro_f1", "auroc", "calibration_error"]
Measure = Metric | Literal["new_accuracy", "harmonic_mean"]
DEFAULT_METRIC: Metric = "balanced_accuracy"
ALL_SETS = "mean of all sets"


@dataclass(frozen=True)
class Run:
    """A row of results.csv. `draw` is a digest of the support's images and labels.

    Under base-to-new, the last two are given, and the other measures are of the base classes.
    """

    dataset: str
    method: str
    shots: int
    seed: int
    labels_used: int
    accuracy: float
    balanced_accuracy: float
    macro_f1: float
    auroc: float
    calibration_error: float
    calibrated: bool
    fit_seconds: float
    label_noise: float
    wrong_labels: int
    validation: str
    views: int
    queries: int
    test: str
    modality: str
    draw: str
    notes: str
    pick: str = ""
    new_accuracy: float | None = None
    harmonic_mean: float | None = None


class Estimate(NamedTuple):
    """`interval` is half the width of the 95% t interval. Both spreads need different draws."""

    mean: float
    deviation: float | None
    interval: float | None
    seeds: int

    @classmethod
    def of(cls, values: Sequence[float], draws_differ: bool = True) -> "Estimate":
        from scipy.special import stdtrit

        count = len(values)
        if count < 2 or not draws_differ:
            return cls(float(np.mean(values)), None, None, count)
        deviation = float(np.std(values, ddof=1))
        interval = float(stdtrit(count - 1, 0.975)) * deviation / math.sqrt(count)
        return cls(float(np.mean(values)), deviation, interval, count)


class Cell(NamedTuple):
    """`dataset` may be a mean over several."""

    dataset: str
    label_noise: float
    shots: int
    method: str


class _Score(NamedTuple):
    value: float
    draw: str


Scores = dict[int, _Score]
"""A cell's, by seed."""


@dataclass(repr=False)
class Results:
    """Runs, and their statistics. `subsets` has the `where` of each data set that was given one."""

    runs: list[Run] = field(default_factory=list)
    metric: Metric = DEFAULT_METRIC
    subsets: dict[str, str] = field(default_factory=dict)

    @property
    def methods(self) -> list[str]:
        return list(dict.fromkeys(run.method for run in self.runs))

    @property
    def measures(self) -> list[Measure]:
        """All that the runs have."""
        usual: list[Measure] = list(get_args(Metric))
        return [*usual, "new_accuracy", "harmonic_mean"] if self.is_base_to_new else usual

    @property
    def is_base_to_new(self) -> bool:
        return any(run.harmonic_mean is not None for run in self.runs)

    @property
    def deciding_measure(self) -> Measure:
        """The one by which a method is said to lead."""
        return "harmonic_mean" if self.is_base_to_new else self.metric

    def title(self, dataset: str) -> str:
        """A data set's name in a caption."""
        return f"{dataset}, where {self.subsets[dataset]}" if self.subsets.get(dataset) else dataset

    def records(self) -> list[dict[str, Any]]:
        """A dictionary for each run."""
        return [dict(vars(run)) for run in self.runs]

    def to_frame(self) -> "pd.DataFrame":
        """A row for each run, with the columns of results.csv."""
        import pandas as pd

        return pd.DataFrame(self.records())

    def summary(self, metric: Measure | None = None) -> dict[Cell, Estimate]:
        """For each data set, label noise, shots and method: the mean over seeds, and its interval."""
        found = {cell: _estimate(scores.values()) for cell, scores in self.scores(metric).items()}
        families = self._families()
        for cell, estimate in found.items():
            # Each set's mean counts whole, even where its seeds outnumber those that all share.
            if members := families.get(cell.dataset):
                means = [found[cell._replace(dataset=member)].mean for member in members]
                found[cell] = estimate._replace(mean=float(np.mean(means)))
        return found

    def differences(self, metric: Metric | None = None) -> dict[tuple[Cell, str], Estimate]:
        """For each cell and each other method: the cell's score less the other's, draw by draw."""
        scores, found = self.scores(metric), {}
        settings = defaultdict(list)
        for cell in scores:
            settings[cell[:3]].append(cell)
        for cells in settings.values():
            for pair in combinations(cells, 2):
                for one, other in (pair, pair[::-1]):
                    if difference := paired_difference(scores[one], scores[other]):
                        found[one, other.method] = difference
        return found

    def scores(self, metric: Measure | None = None) -> dict[Cell, Scores]:
        """Each cell's score for each seed. A mean over sets has the seeds that all of them ran."""
        scores: dict[Cell, Scores] = defaultdict(dict)
        for run in self.runs:
            cell = Cell(run.dataset, run.label_noise, run.shots, run.method)
            scores[cell][run.seed] = _Score(getattr(run, metric or self.metric), run.draw)
        conditions = list(dict.fromkeys(cell[1:] for cell in scores))
        for name, members in self._families().items():
            for condition in conditions:
                # Only where every set has the run, so that a mean never changes its membership.
                each = [scores.get(Cell(member, *condition), {}) for member in members]
                for seed in sorted(set.intersection(*map(set, each))):
                    values, draws = zip(*(of_set[seed] for of_set in each), strict=True)
                    mean = _Score(float(np.mean(values)), "".join(draws))
                    scores[Cell(name, *condition)][seed] = mean
        return dict(scores)

    def _families(self) -> dict[str, list[str]]:
        """The means over several data sets, each with its members."""
        modalities = {run.dataset: run.modality for run in self.runs}
        families = {ALL_SETS: list(modalities)} if len(modalities) > 1 else {}
        for modality in dict.fromkeys(filter(None, modalities.values())):
            members = [name for name, own in modalities.items() if own == modality]
            if 1 < len(members) < len(modalities):
                families[f"mean of {modality} sets"] = members
        return families


def paired_difference(one: Scores, other: Scores) -> Estimate | None:
    """`one` less `other`, on the seeds that both ran. None if there are none."""
    paired = [
        _Score(score.value - other[seed].value, score.draw + other[seed].draw)
        for seed, score in one.items()
        if seed in other
    ]
    return _estimate(paired) if paired else None


def _estimate(scores: Iterable[_Score]) -> Estimate:
    values, draws = zip(*scores, strict=True)
    return Estimate.of(values, len(set(draws)) > 1)
