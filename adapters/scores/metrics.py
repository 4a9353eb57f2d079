"""The measures of one run. docs/adapt.md defines them."""

from dataclasses import dataclass

import numpy as np

CONFIDENCE_BINS = 15


@dataclass(frozen=True)
class Metrics:
    """Fractions of 1."""

    accuracy: float
    balanced_accuracy: float
    macro_f1: float
    auroc: float
    calibration_error: float


@dataclass(frozen=True)
class Answers:
    """One entry a query image."""

    labels: np.ndarray
    predicted: np.ndarray
    confidence: np.ndarray

    @classmethod
    def of(cls, log_probabilities: np.ndarray, labels: np.ndarray) -> "Answers":
        """log_probabilities: [images, classes]."""
        predicted = log_probabilities.argmax(1)
        return cls(labels, predicted, np.exp(log_probabilities[np.arange(len(labels)), predicted]))

    def reliability(self) -> np.ndarray:
        """[3, bins]: the images, their summed confidence, and those that are right."""
        bins = np.minimum((self.confidence * CONFIDENCE_BINS).astype(int), CONFIDENCE_BINS - 1)
        weights = None, self.confidence, self.predicted == self.labels
        return np.stack([np.bincount(bins, w, CONFIDENCE_BINS) for w in weights])


def measure(log_probabilities: np.ndarray, answers: Answers) -> Metrics:
    """Means are over the classes that have an image."""
    labels, classes = answers.labels, log_probabilities.shape[1]
    right = answers.predicted == labels
    hits, sizes, claims = (
        np.bincount(rows, minlength=classes) for rows in (labels[right], labels, answers.predicted)
    )
    present = np.flatnonzero(sizes)
    hits, sizes, claims = hits[present], sizes[present], claims[present]
    _, confidence, correct = answers.reliability()
    return Metrics(
        accuracy=float(right.mean()),
        balanced_accuracy=float((hits / sizes).mean()),
        macro_f1=float((2 * hits / (sizes + claims)).mean()),
        auroc=float(np.mean([_auroc(log_probabilities[:, c], labels == c) for c in present])),
        calibration_error=float(np.abs(confidence - correct).sum() / len(labels)),
    )


def _auroc(scores: np.ndarray, positive: np.ndarray) -> float:
    """By ranks, with ties counting half. scikit-learn's would take most of a sweep's time."""
    ordered, own = np.sort(scores), np.sort(scores[positive])
    twice_ranks = np.searchsorted(ordered, own, "left") + np.searchsorted(ordered, own, "right")
    return float((twice_ranks.sum() - len(own) ** 2) / (2 * len(own) * (len(scores) - len(own))))
