"""The measures of a classifier, each defined once, for studies and evaluations alike."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

CONFIDENCE_BINS = 15


class Confusion(NamedTuple):
    """The four counts of a class against the rest: one entry for each class, or for each patient."""

    tp: np.ndarray
    fp: np.ndarray
    fn: np.ndarray
    tn: np.ndarray


# The measures that are one count over another: their numerator and their denominator.
RATIOS: dict[str, Callable[[Confusion], tuple[np.ndarray, np.ndarray]]] = {
    "sensitivity": lambda n: (n.tp, n.tp + n.fn),
    "specificity": lambda n: (n.tn, n.tn + n.fp),
    "ppv": lambda n: (n.tp, n.tp + n.fp),
    "npv": lambda n: (n.tn, n.tn + n.fn),
    "f1": lambda n: (2 * n.tp, 2 * n.tp + n.fp + n.fn),
}


@dataclass(frozen=True)
class Metrics:
    """The overall measures of one run, as fractions of 1."""

    accuracy: float
    balanced_accuracy: float
    macro_f1: float
    auroc: float
    calibration_error: float


@dataclass(frozen=True)
class Answers:
    """For each scored image: its true class, the predicted class, and that one's probability."""

    labels: np.ndarray
    predicted: np.ndarray
    confidence: np.ndarray

    @classmethod
    def of(
        cls, log_probabilities: np.ndarray, labels: np.ndarray, predicted: np.ndarray | None = None
    ) -> "Answers":
        """log_probabilities: [images, classes]. By default the likeliest class is predicted."""
        predicted = log_probabilities.argmax(1) if predicted is None else predicted
        return cls(labels, predicted, np.exp(log_probabilities[np.arange(len(labels)), predicted]))

    @property
    def is_right(self) -> np.ndarray:
        return np.asarray(self.predicted == self.labels)

    def confusion(self, classes: int) -> Confusion:
        """[classes] each."""
        hits = np.bincount(self.labels[self.is_right], minlength=classes)
        sizes = np.bincount(self.labels, minlength=classes)
        claims = np.bincount(self.predicted, minlength=classes)
        rejected = len(self.labels) - sizes - claims + hits
        return Confusion(hits, claims - hits, sizes - hits, rejected)

    def reliability(self) -> np.ndarray:
        return reliability(self.confidence, self.is_right)


def measure(log_probabilities: np.ndarray, answers: Answers) -> Metrics:
    """Means are over the classes that have an image."""
    labels = answers.labels
    confusion = answers.confusion(log_probabilities.shape[1])
    present = np.flatnonzero(confusion.tp + confusion.fn)

    def mean_of(ratio: str) -> float:
        numerator, denominator = RATIOS[ratio](confusion)
        return float((numerator[present] / denominator[present]).mean())

    return Metrics(
        accuracy=float(answers.is_right.mean()),
        balanced_accuracy=mean_of("sensitivity"),
        macro_f1=mean_of("f1"),
        auroc=float(np.mean([auroc(log_probabilities[:, c], labels == c) for c in present])),
        calibration_error=calibration_error(answers.confidence, answers.is_right),
    )


def count_below(scores: np.ndarray, others: np.ndarray) -> np.ndarray:
    """[scores]: how many of the `others` each score is above. A tie counts half."""
    ordered = np.sort(others)
    return (
        np.searchsorted(ordered, scores, "left") + np.searchsorted(ordered, scores, "right")
    ) / 2


def auroc(scores: np.ndarray, positive: np.ndarray) -> float:
    """The share of pairs of a positive and a negative in which the positive scores higher.

    scikit-learn's would take most of a study's time.
    """
    own = np.sort(scores[positive])
    # Counting among all the scores saves a copy. The pairs of two positives are then taken off.
    pairs_won = count_below(own, scores).sum() - len(own) ** 2 / 2
    return float(pairs_won / (len(own) * (len(scores) - len(own))))


def reliability(probability: np.ndarray, happened: np.ndarray) -> np.ndarray:
    """[3, bins]: the cases in each bin, their summed probability, and those where it happened."""
    bins = np.minimum((probability * CONFIDENCE_BINS).astype(int), CONFIDENCE_BINS - 1)
    summed = None, probability, happened
    return np.stack([np.bincount(bins, values, CONFIDENCE_BINS) for values in summed])


def calibration_error(probability: np.ndarray, happened: np.ndarray) -> float:
    """The gap between how likely something was said to be and how often it happened, bin by bin."""
    _, expected, observed = reliability(probability, happened)
    return float(np.abs(expected - observed).sum() / len(probability))
