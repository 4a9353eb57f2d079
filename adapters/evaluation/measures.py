"""Each measure as a function of how often each patient counts, so that one formula serves the
estimate and its bootstrap (docs/evaluate.md). Weights are [patients, resamples]."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from adapters.scores.metrics import CONFIDENCE_BINS

RESAMPLES = 2000
WEIGHTS_AT_ONCE = 4_000_000
TAIL = 0.025
OVERALL = None
AVERAGED = {"sensitivity": "balanced_accuracy", "f1": "macro_f1", "auroc": "auroc"}

Key = tuple[str, int | None]
"""A measure's name, and its class or OVERALL."""


class Interval(NamedTuple):
    """As fractions of 1. All are NaN where the images cannot show the measure."""

    value: float
    low: float
    high: float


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

    def sums(self, bins: np.ndarray, count: int, values: np.ndarray) -> csr_array:
        """[bins, patients]: the cases' `values`, added up. Times the weights, it is each bin's total."""
        shape = count, self.units.max() + 1
        return csr_array((values.astype(np.float64), (bins, self.units)), shape)

    def patients(self, mask: np.ndarray) -> int:
        return len(np.unique(self.units[mask]))


class _Share(NamedTuple):
    """A measure's values for each resample; and the fewest patients behind it, if it is a share."""

    values: np.ndarray
    patients: int = 0


def measures_with_intervals(cases: Cases) -> dict[Key, Interval]:
    """95% percentile intervals, from drawing the patients again with replacement."""
    patients, generator = int(cases.units.max()) + 1, np.random.default_rng(0)
    estimates = _measures(cases, np.ones((patients, 1)))
    step = max(WEIGHTS_AT_ONCE // patients, 1)
    resampled: dict[Key, list[np.ndarray]] = {key: [] for key in estimates}
    for start in range(0, RESAMPLES, step):
        draws = generator.integers(patients, size=(min(step, RESAMPLES - start), patients))
        weights = np.stack([np.bincount(draw, minlength=patients) for draw in draws], 1)
        for key, found in _measures(cases, weights.astype(np.float64)).items():
            resampled[key].append(found.values)
    return {
        key: _interval(found, np.concatenate(resampled[key])) for key, found in estimates.items()
    }


def _interval(estimate: _Share, resampled: np.ndarray) -> Interval:
    value = float(estimate.values[0])
    if np.isnan(value):
        return Interval(value, value, value)
    low, high = np.nanquantile(resampled, [TAIL, 1 - TAIL])
    # With no mistake, every resample is perfect too. The exact binomial limit says how little that shows.
    if estimate.patients and np.isclose(value, 1):
        low = TAIL ** (1 / estimate.patients)
    if estimate.patients and np.isclose(value, 0):
        high = 1 - TAIL ** (1 / estimate.patients)
    return Interval(value, float(min(low, value)), float(max(high, value)))


@np.errstate(invalid="ignore", divide="ignore")
def _measures(cases: Cases, weights: np.ndarray) -> dict[Key, _Share]:
    by_class: dict[Key, _Share] = {
        (name, label): found
        for label in range(cases.classes)
        for name, found in _of_one_class(cases, label, weights)
    }
    is_right = cases.predicted == cases.labels
    wrong, right = cases.sums(is_right.astype(int), 2, np.ones(len(is_right))) @ weights
    overall = {"accuracy": _Share(right / (wrong + right), len(weights))}
    present = np.unique(cases.labels).tolist()
    for name, name_of_mean in AVERAGED.items():
        each = [by_class[name, label] for label in present]
        mean = np.mean([found.values for found in each], 0)
        overall[name_of_mean] = _Share(mean, min(found.patients for found in each))
    likeliest = cases.log_probabilities.argmax(1)
    confidence = np.exp(cases.log_probabilities.max(1))
    overall["calibration_error"] = _calibration_error(
        cases, confidence, likeliest == cases.labels, weights
    )
    return {**{(name, OVERALL): found for name, found in overall.items()}, **by_class}


def _of_one_class(cases: Cases, label: int, weights: np.ndarray) -> Iterator[tuple[str, _Share]]:
    """That class against the rest."""
    positive, claimed = cases.labels == label, cases.predicted == label
    # 0: true negatives, 1: false positives, 2: false negatives, 3: true positives
    cells = cases.sums(2 * positive + claimed, 4, np.ones(len(positive))) @ weights
    rejected, false_alarms, missed, found = cells
    yield "sensitivity", _Share(found / (found + missed), cases.patients(positive))
    yield "specificity", _Share(rejected / (rejected + false_alarms), cases.patients(~positive))
    yield "ppv", _Share(found / (found + false_alarms), cases.patients(claimed))
    yield "npv", _Share(rejected / (rejected + missed), cases.patients(~claimed))
    yield "f1", _Share(2 * found / (2 * found + missed + false_alarms), cases.patients(positive))
    yield from _of_ranking(cases, cases.log_probabilities[:, label], positive, weights)
    probability = np.exp(cases.log_probabilities[:, label])
    yield "calibration_error", _calibration_error(cases, probability, positive, weights)
    squared_errors = cases.sums(0 * positive, 1, (probability - positive) ** 2) @ weights
    yield "brier", _Share(squared_errors[0] / cells.sum(0))


def _of_ranking(
    cases: Cases, scores: np.ndarray, positive: np.ndarray, weights: np.ndarray
) -> Iterator[tuple[str, _Share]]:
    """Both measures change only at a positive's score, so the cases are counted at those levels."""
    levels = np.unique(-scores[positive])  # from the highest score down
    first_level_reached = np.searchsorted(levels, -scores)
    is_tied = np.isin(-scores, levels)

    def at_each_level(mask: np.ndarray) -> np.ndarray:
        """[levels + 1, resamples]. The last has those that are below every positive."""
        return cases.sums(first_level_reached, len(levels) + 1, mask) @ weights

    positives, negatives = at_each_level(positive), at_each_level(~positive)
    hits, false_alarms = positives.cumsum(0), negatives.cumsum(0)
    beaten = false_alarms[-1] - false_alarms + at_each_level(~positive & is_tied) / 2
    precision = hits / np.maximum(hits + false_alarms, 1)
    fewer = min(cases.patients(positive), cases.patients(~positive))
    yield "auroc", _Share((positives * beaten).sum(0) / (hits[-1] * false_alarms[-1]), fewer)
    yield "average_precision", _Share((positives * precision).sum(0) / hits[-1], fewer)


def _calibration_error(
    cases: Cases, probability: np.ndarray, happened: np.ndarray, weights: np.ndarray
) -> _Share:
    bins = np.minimum((probability * CONFIDENCE_BINS).astype(int), CONFIDENCE_BINS - 1)
    gaps = cases.sums(bins, CONFIDENCE_BINS, probability - happened) @ weights
    return _Share(np.abs(gaps).sum(0) / (np.bincount(cases.units) @ weights))
