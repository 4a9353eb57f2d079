"""An evaluation's measures, with each patient's influence on them (docs/evaluate.md).

The work is one pass over the cases for each class, so it grows with cases x classes.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from adapters.scores import metrics
from adapters.scores.intervals import Estimate, Interval, typical_size

OVERALL = None
# The measures that are averaged over the classes, and the name of each mean.
AVERAGED = {"sensitivity": "balanced_accuracy", "f1": "macro_f1", "auroc": "auroc"}

Key = tuple[str, int | None]
"""A measure's name, and its class or OVERALL."""


@dataclass(frozen=True)
class Cases:
    """What is scored: images, or patients. `units` numbers the patients, from 0 with no gaps."""

    log_probabilities: np.ndarray  # [cases, classes]
    predicted: np.ndarray
    labels: np.ndarray
    units: np.ndarray

    @property
    def classes(self) -> int:
        return self.log_probabilities.shape[1]

    @cached_property
    def unit_sizes(self) -> np.ndarray:
        return np.bincount(self.units)

    def by_unit(self, values: np.ndarray, among: np.ndarray | slice = slice(None)) -> np.ndarray:
        """[units]: the sums of `values`, which has an entry for each case, or each `among` them."""
        return np.bincount(self.units[among], values, len(self.unit_sizes))

    def probability_of(self, label: int) -> np.ndarray:
        return np.exp(self.log_probabilities[:, label], dtype=np.float64)

    def calibration_error(self, label: int) -> float:
        return metrics.calibration_error(self.probability_of(label), self.labels == label)


def measures_with_intervals(cases: Cases) -> dict[Key, Interval]:
    """The overall measures, and then each class's against the rest."""
    by_class: dict[Key, Interval] = {}
    means = {name: _MeanOverClasses(len(cases.unit_sizes)) for name in AVERAGED}
    for label in range(cases.classes):
        units_in_class = np.unique(cases.units[cases.labels == label])
        for name, estimate in _OneClass(cases, label).estimates():
            by_class[name, label] = estimate.interval()
            if name in means and len(units_in_class):
                means[name].add(estimate, units_in_class)
        by_class["calibration_error", label] = Interval(cases.calibration_error(label))

    right, sizes = cases.by_unit(cases.predicted == cases.labels), cases.unit_sizes
    overall = {
        "accuracy": Estimate.of_ratio(right, sizes, typical_size(sizes)).interval(),
        "balanced_accuracy": means["sensitivity"].estimate(classes_hurt=1).interval(),
        "macro_f1": means["f1"].estimate(classes_hurt=2).interval(),
        "auroc": means["auroc"].estimate(classes_hurt=2).interval(),
        "calibration_error": Interval(_overall_calibration_error(cases)),
    }
    return {(name, OVERALL): found for name, found in overall.items()} | by_class


def _overall_calibration_error(cases: Cases) -> float:
    """Of two classes, either one's: the likeliest class's would let their errors cancel."""
    if cases.classes == 2:
        return cases.calibration_error(1)
    likeliest = metrics.Answers.of(cases.log_probabilities, cases.labels)
    return metrics.calibration_error(likeliest.confidence, likeliest.is_right)


class _OneClass:
    """One class against the rest."""

    def __init__(self, cases: Cases, label: int) -> None:
        self._cases, self._label = cases, label
        self._scores = np.ascontiguousarray(cases.log_probabilities[:, label])
        self._positive = cases.labels == label
        self._positives = cases.by_unit(self._positive)  # [units]
        self._negatives = cases.unit_sizes - self._positives  # [units]
        self._next_positives = typical_size(self._positives)
        self._next_negatives = typical_size(self._negatives)
        self._next_either = max(
            self._next_positives, self._next_negatives, typical_size(cases.unit_sizes)
        )

    def estimates(self) -> Iterator[tuple[str, Estimate]]:
        cases, claimed = self._cases, self._cases.predicted == self._label
        hits, false_alarms = (
            cases.by_unit(claimed & side) for side in (self._positive, ~self._positive)
        )
        confusion = metrics.Confusion(
            tp=hits, fp=false_alarms, fn=self._positives - hits, tn=self._negatives - false_alarms
        )
        next_sizes = {"sensitivity": self._next_positives, "specificity": self._next_negatives}
        for name, ratio in metrics.RATIOS.items():
            next_size = next_sizes.get(name, self._next_either) * (2 if name == "f1" else 1)
            yield name, Estimate.of_ratio(*ratio(confusion), next_size)

        yield "auroc", self._auroc()
        yield "average_precision", self._average_precision()
        squared_errors = cases.by_unit((cases.probability_of(self._label) - self._positive) ** 2)
        yield "brier", Estimate.of_ratio(squared_errors, cases.unit_sizes, self._next_either)

    def _auroc(self) -> Estimate:
        """DeLong's components, summed for each unit as in Obuchowski (Biometrics 1997).

        A positive's is the share of the negatives below it, and a negative's the share of the
        positives above it. The mean of either is the AUROC.
        """
        cases, positive = self._cases, self._positive
        own, others = self._scores[positive], self._scores[~positive]
        if not (len(own) and len(others)):
            return Estimate(math.nan, np.zeros(len(cases.unit_sizes)), 1.0, 0)
        below = cases.by_unit(metrics.count_below(own, others) / len(others), positive)
        above = cases.by_unit(1 - metrics.count_below(others, own) / len(own), ~positive)
        of_positives = Estimate.of_ratio(below, self._positives, self._next_positives)
        of_negatives = Estimate.of_ratio(above, self._negatives, self._next_negatives)
        return Estimate(
            value=of_positives.value,
            influence=of_positives.influence + of_negatives.influence,
            next_weight=max(of_positives.next_weight, of_negatives.next_weight),
            units=min(of_positives.units, of_negatives.units),
        )

    def _average_precision(self) -> Estimate:
        """The mean, over the positives, of the precision among the cases that score as high."""
        cases, positive, scores = self._cases, self._positive, self._scores
        own = scores[positive]
        ascending = np.argsort(own)
        hits = len(own) - np.searchsorted(own[ascending], own)
        claims = len(scores) - np.searchsorted(np.sort(scores), own)
        precision = hits / claims  # [positives]
        mean = Estimate.of_ratio(
            cases.by_unit(precision, positive), self._positives, self._next_either
        )

        # A case also counts in the precision of each positive that it reaches.
        reached = np.searchsorted(own[ascending], scores, "right")  # [cases]
        as_a_hit = np.append(0, np.cumsum((1 / claims)[ascending]))[reached]
        as_a_claim = np.append(0, np.cumsum((precision / claims)[ascending]))[reached]
        on_others = cases.by_unit(positive * as_a_hit - as_a_claim) / max(len(own), 1)
        units = min(mean.units, int(np.count_nonzero(self._negatives)))
        return replace(mean, influence=mean.influence + on_others, units=units)


class _MeanOverClasses:
    """Gathers one measure of each class in turn, so that no [classes, units] array is held."""

    def __init__(self, units: int) -> None:
        self._values: list[float] = []
        self._influence, self._weights = np.zeros((2, units))
        self._heaviest, self._fewest_units = 0.0, units

    def add(self, estimate: Estimate, units_in_class: np.ndarray) -> None:
        self._values.append(estimate.value)
        # Each class spends a degree of freedom on its own value, which adds up over small classes.
        self._influence += estimate.influence * math.sqrt(
            estimate.units / max(estimate.units - 1, 1)
        )
        self._weights[units_in_class] += estimate.next_weight
        self._heaviest = max(self._heaviest, estimate.next_weight)
        self._fewest_units = min(self._fewest_units, estimate.units, len(units_in_class))

    def estimate(self, classes_hurt: int) -> Estimate:
        """classes_hurt: by one mistake. A sensitivity feels only the misses of its own class."""
        classes = len(self._values)
        next_weight = min(classes_hurt * self._weights.max() / classes, self._heaviest)
        value = float(np.mean(self._values))
        return Estimate(value, self._influence / classes, next_weight, self._fewest_units)
