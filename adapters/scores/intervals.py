"""95% intervals for a measure between 0 and 1, from patients whose images are correlated.

They are Clopper and Pearson's limits at an effective number of cases, which comes from how much the
patients differ (Korn and Graubard, Survey Methodology 1998). A few patients who all do well say
little of how much patients differ. So each limit is found as if one more patient had been seen, and
had been wholly wrong or wholly right, as in the bound of Gaffke (2005). With one image a patient,
that gives Clopper and Pearson's limits exactly.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv

TAIL = 0.025
FEWEST_UNITS = 2
FEWEST_DEPENDENT_UNITS = 5


class Interval(NamedTuple):
    """A measure and its 95% limits, as fractions of 1. What the cases cannot show is NaN."""

    value: float
    low: float = math.nan
    high: float = math.nan


@dataclass(frozen=True)
class Estimate:
    """A measure, with what its interval is made from. A unit is a patient, or a lone image.

    Attributes:
        value: NaN if the cases cannot show it.
        influence: [units]: how far each unit pulls the value. The squares sum to its variance.
        next_weight: The weight that one more unit would have, against 1 for all the others.
        units: How many units it rests on.
    """

    value: float
    influence: np.ndarray
    next_weight: float
    units: int

    @classmethod
    def of_ratio(
        cls, numerator: np.ndarray, denominator: np.ndarray, next_size: float
    ) -> "Estimate":
        """numerator, denominator: [units]. next_size: what one more unit could add to the second."""
        total, units = float(denominator.sum()), int(np.count_nonzero(denominator))
        value = float(numerator.sum()) / total if total else math.nan
        if units < FEWEST_UNITS:
            return cls(value, np.zeros(len(numerator)), 1.0, units)
        # The jackknife's: a heavy unit draws the value to itself, so its residual alone is too small.
        influence = (numerator - value * denominator) / (total - denominator) * (1 - 1 / units)
        return cls(value, influence, next_size / total, units)

    def interval(self, inflation: float = 1.0) -> Interval:
        """inflation: of the variance, where the units are not independent."""
        fewest = FEWEST_UNITS if inflation == 1 else FEWEST_DEPENDENT_UNITS
        if self.units < fewest or math.isnan(self.value):
            return Interval(self.value)
        variance = inflation * float(self.influence @ self.influence)
        low = _lower_limit(self.value, variance, self.next_weight)
        high = 1 - _lower_limit(1 - self.value, variance, self.next_weight)
        return Interval(self.value, low, high)

    def minus(self, other: "Estimate", inflation: float = 1.0) -> Interval:
        """The difference from another method's measure on the same cases, paired by unit."""
        # Half of one more than the difference lies between 0 and 1, as a measure does.
        shifted = Estimate(
            value=(1 + self.value - other.value) / 2,
            influence=(self.influence - other.influence) / 2,
            # Two methods seldom disagree on all of a unit, so half of one is enough.
            next_weight=max(self.next_weight, other.next_weight) / 2,
            units=min(self.units, other.units),
        )
        _, low, high = shifted.interval(inflation)
        return Interval(self.value - other.value, 2 * low - 1, 2 * high - 1)


def typical_size(sizes: np.ndarray) -> float:
    """sizes: [units]. The size of the unit that a case lies in, on average over the cases."""
    return float(sizes @ sizes / max(sizes.sum(), 1))


def _lower_limit(value: float, variance: float, weight: float) -> float:
    """A quantile of the beta distribution that the measure has once a unit that scores 0 is added."""
    if value < 1e-12:
        return 0.0
    mean = value / (1 + weight)
    variance = (variance + (value * weight) ** 2 / (1 + weight)) / (1 + weight) ** 2
    effective_cases = mean * (1 - mean) / variance
    return float(betaincinv(mean * effective_cases, (1 - mean) * effective_cases, TAIL))
