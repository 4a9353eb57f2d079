"""How accurate the model is, from the images that were labelled at random.

Suggested images are the hard ones, so a held-out score on all the labels would say nothing.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.stats import binomtest

from adapters.fitted.model import HeldOut

FEWEST_IMAGES = 10


class Accuracy(NamedTuple):
    """As fractions of 1, with the 95% interval; and the number of `images` that it rests on."""

    value: float
    low: float
    high: float
    images: int


def accuracy_on(
    sample: np.ndarray, units: np.ndarray, held_out: Callable[[], HeldOut | None]
) -> Accuracy | None:
    """sample: random labelled rows. units: their patients. `held_out` is called only if needed."""
    if len(sample) < FEWEST_IMAGES or (scores := held_out()) is None:
        return None
    is_right = scores.log_probabilities.argmax(1) == scores.labels
    # The only label of its class cannot be held out. Without it the model would miss, so it is wrong.
    value = float(np.isin(sample, scores.rows[is_right]).mean())
    independent = len(np.unique(units))
    low, high = binomtest(round(value * independent), independent).proportion_ci(method="wilson")
    return Accuracy(value, min(float(low), value), max(float(high), value), len(sample))
