"""How accurate the model is, from the images that were labelled at random.

Suggested images are the hard ones, so a held-out score on all the labels would say nothing.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from adapters.fitted.decisions import HeldOut
from adapters.scores.intervals import Estimate, typical_size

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
    hits = np.isin(sample, scores.rows[is_right])
    _, unit, sizes = np.unique(units, return_inverse=True, return_counts=True)
    found = Estimate.of_ratio(np.bincount(unit, hits), sizes, typical_size(sizes)).interval()
    return None if np.isnan(found.low) else Accuracy(*found, len(sample))
