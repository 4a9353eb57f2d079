"""How often `evaluate`'s 95% intervals hold the true value, with made-up patients."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np
import pandas as pd
from scipy.special import log_softmax
from scipy.stats import norm

from adapters.evaluation.measures import OVERALL, Cases, measures_with_intervals

POPULATION_PATIENTS = 30_000


@dataclass(frozen=True)
class Setting:
    """A test set.

    Attributes:
        patients: Of each class. The first class is the one whose own measures are checked.
        images: Of each patient; "uneven" is 1 to 30, with a long tail; "by class" is 2 for the first
            class and 20 for the others.
        correlation: Between the scores of one patient's images.
        accuracy: How often an image is put above one other class, at the most.
        failures: "gradual" scores are normal. Under "outright", a patient is clear or else wholly
            mistaken, which is the worst case for a small sample.
        mixed: Each patient has images of every class.
    """

    patients: tuple[int, ...]
    images: int | str
    correlation: float
    accuracy: float
    failures: str = "gradual"
    mixed: bool = False

    def cases(self, generator, scale=1) -> Cases:
        classes = len(self.patients)
        class_of = np.repeat(np.arange(classes), np.array(self.patients) * scale)
        if self.images == "uneven":
            sizes = np.minimum(generator.zipf(1.8, len(class_of)), 30)
        elif self.images == "by class":
            sizes = np.where(class_of == 0, 2, 20)
        else:
            sizes = np.full(len(class_of), self.images)
        units = np.repeat(np.arange(len(class_of)), sizes)
        labels = np.arange(len(units)) % classes if self.mixed else class_of[units]

        of_patient = generator.normal(size=(len(class_of), classes))[units]
        of_image = generator.normal(size=(len(units), classes))
        logits = self.correlation**0.5 * of_patient + (1 - self.correlation) ** 0.5 * of_image
        lead = 2**0.5 * norm.ppf(self.accuracy)
        if self.failures == "outright":
            lead = np.where(generator.random(len(class_of)) < self.accuracy, 6, -6)[units]
        logits[np.arange(len(units)), labels] += lead
        return Cases(log_softmax(logits, 1), logits.argmax(1), labels, units)


def settings() -> Iterator[Setting]:
    patients = [(2, 2), (5, 5), (20, 20), (2, 40), (40, 2), (10, 200), (150, 150), (4, 4, 12)]
    images = [(1, 0.0), (20, 0.1), (20, 0.9), ("uneven", 0.7), ("by class", 0.7)]
    kinds = product(patients, images, (0.6, 0.9, 0.99), ("gradual", "outright"))
    for counts, (size, correlation), accuracy, failures in kinds:
        yield Setting(counts, size, correlation, accuracy, failures)
    for count, accuracy, failures in product((2, 10), (0.6, 0.9, 0.99), ("gradual", "outright")):
        yield Setting((count, count), 10, 0.7, accuracy, failures, mixed=True)
        yield Setting((count,) * 25, 1, 0.0, accuracy, failures)
        yield Setting((count,) * 25, "uneven", 0.7, accuracy, failures)
    yield from (Setting((count,) * 120, 1, 0.0, 0.95) for count in (2, 5))


def coverage(setting: Setting, trials: int, seed: int = 0) -> pd.DataFrame:
    """For each measure: how often an interval was given, how often it held, and its width."""
    generator = np.random.default_rng(seed)
    scale = POPULATION_PATIENTS // sum(setting.patients)
    truth = measures_with_intervals(setting.cases(generator, scale))
    keys = [key for key in truth if key[1] in (OVERALL, 0)]
    true = np.array([truth[key].value for key in keys])
    found = (measures_with_intervals(setting.cases(generator)) for _ in range(trials))
    _, low, high = np.array([[each[key] for key in keys] for each in found]).transpose(2, 0, 1)
    given = ~np.isnan(low)
    missed = given & ((true < low) | (true > high))
    table = {
        "measure": [name if label is OVERALL else f"{name} of a class" for name, label in keys],
        "given": given.mean(0),
        "covered": 1 - missed.sum(0) / np.maximum(given.sum(0), 1),
        "width": np.nansum(high - low, 0) / np.maximum(given.sum(0), 1),
    }
    return pd.DataFrame(table).query("given > 0").assign(setting=str(setting))
