"""Whether the intervals of a cross-validation hold, and those of a difference between two methods.

The truth is what the folds' own fits score on new patients, on average. For speed, the methods are
ridge regressions: one that nearly interpolates, and one that is close to the class means.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy.special import log_softmax

from adapters.episodes.folds import deal_folds
from adapters.evaluation.measures import Cases, differences, measures_with_intervals
from adapters.evaluation.scored import INFLATION_OF_FOLDS
from adapters.scores.metrics import Answers, measure

WIDTH, FOLDS, NEW_PATIENTS = 60, 5, 1500
RIDGES = (0.05, 5.0)
MEASURES = ("balanced_accuracy", "auroc")


@dataclass(frozen=True)
class Setting:
    """`patients` of each of two classes, with so many `images` each. At a `signal` of 0 they are alike."""

    patients: tuple[int, int]
    images: int
    signal: float

    def sample(self, generator, patients, images):
        """Features, labels and units."""
        class_of = np.repeat([0, 1], patients)
        units = np.repeat(np.arange(len(class_of)), images)
        features = 0.8 * generator.normal(size=(len(class_of), WIDTH))[units]
        features += 0.6 * generator.normal(size=features.shape)
        features[:, 0] += self.signal * class_of[units]
        return features, class_of[units], units


def settings() -> Iterator[Setting]:
    patients = [(5, 5), (10, 10), (40, 40), (10, 100), (200, 200)]
    return (Setting(*each) for each in product(patients, (1, 5), (0.0, 1.5, 4.0)))


def fitted(features, labels, ridge):
    """A function from features to log probabilities. The classes count alike."""
    weights = 0.5 / np.bincount(labels)[labels]
    mean = weights @ features
    weighted = (features - mean).T * weights
    scatter = weighted @ (features - mean) + ridge * np.eye(WIDTH)
    direction = np.linalg.solve(scatter, weighted @ (2 * labels - 1))
    return lambda new: log_softmax(np.outer((new - mean) @ direction, [-1, 1]), 1)


def coverage(setting: Setting, trials: int, inflation=INFLATION_OF_FOLDS) -> dict[str, float]:
    generator, held = np.random.default_rng(0), {}
    for _ in range(trials):
        features, labels, units = setting.sample(generator, setting.patients, setting.images)
        new, new_labels, _ = setting.sample(generator, (NEW_PATIENTS,) * 2, 1)
        folds, cases, truths = deal_folds(labels, units, FOLDS), [], []
        for ridge in RIDGES:
            scores, truth = np.empty((len(labels), 2)), np.zeros(len(MEASURES))
            for fold in range(FOLDS):
                score = fitted(features[folds != fold], labels[folds != fold], ridge)
                scores[folds == fold], on_new = score(features[folds == fold]), score(new)
                found = measure(on_new, Answers.of(on_new, new_labels))
                truth += np.array([getattr(found, name) for name in MEASURES]) / FOLDS
            cases.append(Cases(scores, scores.argmax(1), labels, units, inflation))
            truths.append(truth)
        claims = {
            "": (measures_with_intervals(cases[1]), truths[1]),
            ", difference": (differences(*cases), truths[0] - truths[1]),
        }
        for kind, (found, truth) in claims.items():
            for name, true in zip(MEASURES, truth, strict=True):
                _, low, high = found[name, None]
                held.setdefault(name + kind, []).append(low <= true <= high)
    return {name: np.mean(each) for name, each in held.items()}
