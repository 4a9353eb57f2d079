"""An evaluation's measures, with each patient's influence on them (docs/evaluate.md).

The work is one pass over the cases for each class, so it grows with cases x classes.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from adapters.scores import metrics
from adapters.scores.intervals import Estimate, Interval, typical_size

OVERALL = None
OF_THE_POSITIVE_CLASS = (
    "sensitivity",
    "specificity",
    "ppv",
    "npv",
    "auroc",
    "average_precision",
    "calibration_error",
)
# The measures that are averaged over the classes.
AVERAGED = ("sensitivity", "f1", "auroc")
# A small class's F1 is biased. A mean over many such classes narrows the interval, but keeps the bias.
MOST_CLASSES_PER_UNIT = 15

Key = tuple[str, int | None]
"""A measure's name, and its class or OVERALL."""
Measures = dict[tuple[str, str], Interval]
"""By a measure's name and its class's, which is "" for an overall measure."""


@dataclass(frozen=True)
class Cases:
    """What is scored: images, or patients. `units` numbers the patients, from 0 with no gaps.

    `inflation` multiplies the variance behind an interval.
    """

    log_probabilities: np.ndarray  # [cases, classes]
    predicted: np.ndarray
    labels: np.ndarray
    units: np.ndarray
    inflation: float = 1.0

    def take(self, mask: np.ndarray) -> "Cases":
        units = np.unique(self.units[mask], return_inverse=True)[1]
        arrays = self.log_probabilities[mask], self.predicted[mask], self.labels[mask]
        return Cases(*arrays, units, self.inflation)

    def patients(self, mask: np.ndarray | slice = slice(None)) -> int:
        return len(np.unique(self.units[mask]))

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
    return {key: estimate.interval(cases.inflation) for key, estimate in _estimates(cases)}


def differences(cases: Cases, rival: Cases) -> dict[Key, Interval]:
    """Each measure less that of another method's answers for the same cases."""
    pairs = zip(_estimates(cases), _estimates(rival), strict=True)
    return {key: ours.minus(theirs, cases.inflation) for (key, ours), (_, theirs) in pairs}


def named(found: dict[Key, Interval], classes: Sequence[str], positive: str | None) -> Measures:
    """The overall measures first. A `positive` class's own lead, and replace those of their names."""
    leading = {}
    if positive is not None:
        label = classes.index(positive)
        leading = {(name, ""): found[name, label] for name in OF_THE_POSITIVE_CLASS}
    overall = {(name, ""): value for (name, at), value in found.items() if at is None}
    by_class = {(name, classes[at]): value for (name, at), value in found.items() if at is not None}
    return leading | {key: value for key, value in overall.items() if key not in leading} | by_class


def _estimates(cases: Cases) -> Iterator[tuple[Key, Estimate]]:
    """Each class's measures against the rest, and then the overall ones."""
    sizes = cases.unit_sizes

    def without_interval(value: float) -> Estimate:
        return Estimate(value, np.zeros(len(sizes)), 1.0, units=0)

    means = {name: _MeanOverClasses(len(sizes)) for name in AVERAGED}
    for label in range(cases.classes):
        units_in_class = np.unique(cases.units[cases.labels == label])
        for name, estimate in _OneClass(cases, label).estimates():
            yield (name, label), estimate
            if name == "auroc":
                last_auroc = estimate
            if name in means and len(units_in_class):
                means[name].add(estimate, units_in_class)
        yield ("calibration_error", label), without_interval(cases.calibration_error(label))

    right = cases.by_unit(cases.predicted == cases.labels)
    yield ("accuracy", OVERALL), Estimate.of_ratio(right, sizes, typical_size(sizes))
    yield ("balanced_accuracy", OVERALL), means["sensitivity"].estimate(classes_hurt=1)
    macro_f1 = means["f1"].estimate(classes_hurt=2)
    if cases.classes > MOST_CLASSES_PER_UNIT * macro_f1.units:
        macro_f1 = without_interval(macro_f1.value)
    yield ("macro_f1", OVERALL), macro_f1
    # Two classes have one AUROC.
    auroc = last_auroc if cases.classes == 2 else means["auroc"].estimate(classes_hurt=2)
    yield ("auroc", OVERALL), auroc
    yield ("calibration_error", OVERALL), without_interval(_overall_calibration_error(cases))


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
