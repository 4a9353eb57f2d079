"""From probabilities to decisions: a threshold, prediction sets, and prevalence (docs/evaluate.md)."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from featcache import FeatcacheError
from featcache.internal import name_some, records, same_but_for_case


class Threshold(records.Record):
    """An image is given `label` if its log odds of it reach `log_odds`."""

    label: str
    sensitivity: float
    log_odds: float


class OwnScores(NamedTuple):
    """For each held-out training image: its class, and its log odds of that class."""

    labels: np.ndarray
    log_odds: np.ndarray

    @classmethod
    def of(cls, log_probabilities: np.ndarray, labels: np.ndarray) -> "OwnScores":
        return cls(labels, log_odds(log_probabilities[np.arange(len(labels)), labels]))

    def cuts(self, share: float, wanted: Sequence[int], classes: Sequence[str]) -> np.ndarray:
        """For each class `wanted`, the log odds that so large a share of its new images reach.

        A new image falls below the k-th lowest of n with probability k / (n + 1). Between whole
        values of k the scores are interpolated, which is Weibull's quantile.
        """
        if not 0 < share < 1:
            raise FeatcacheError(
                f"A promised share lies between 0 and 1, such as 0.9, not {share:g}."
            )
        needed = math.ceil(round(share / (1 - share), 9))
        by_class = [self.log_odds[self.labels == label] for label in wanted]
        counts = {classes[label]: len(own) for label, own in zip(wanted, by_class, strict=True)}
        if short := [label for label, count in counts.items() if count < needed]:
            having = ", ".join(f"{label!r} has {counts[label]}" for label in short[:8])
            raise FeatcacheError(
                f"To promise {100 * share:g}%, a class needs {needed} labels that can be held out; "
                f"{having}. Label more, or ask for less."
            )
        return np.array([np.quantile(own, 1 - share, method="weibull") for own in by_class])


def log_odds(log_probabilities: np.ndarray) -> np.ndarray:
    """They keep their digits near certainty, where probabilities round to 1."""
    values = np.minimum(log_probabilities.astype(np.float64), -1e-300)
    return values - np.log(-np.expm1(values))


def class_number(label: str, classes: Sequence[str], option: str) -> int:
    if not (known := same_but_for_case(label, classes)):
        raise FeatcacheError(
            f"`{option}` names {label!r}, but the classes are {name_some(classes, 10)}."
        )
    return classes.index(known)


def with_prevalence(
    log_probabilities: np.ndarray, prevalence: Mapping[str, float], classes: Sequence[str]
) -> np.ndarray:
    """Bayes' rule, from equally common classes. Those that are not named share what is left."""
    shares = np.full(len(classes), np.nan)
    for label, share in prevalence.items():
        shares[class_number(label, classes, "prevalence")] = share
    unnamed, total = np.isnan(shares), np.nansum(shares)
    shares[unnamed] = (1 - total) / max(unnamed.sum(), 1)
    if not (shares > 0).all() or abs(shares.sum() - 1) > 0.011:
        raise FeatcacheError(
            f"`prevalence` sums to {total:g}. Each class needs a share above 0, and together they make 1."
        )
    from scipy.special import log_softmax

    return log_softmax(log_probabilities + np.log(shares), axis=1)


def decide(
    log_probabilities: np.ndarray,
    likeliest: np.ndarray,
    threshold: Threshold | None,
    classes: Sequence[str],
) -> np.ndarray:
    """Each image's class. A threshold only ever adds to its class, so it cannot cost sensitivity."""
    if threshold is None:
        return likeliest
    label = classes.index(threshold.label)
    return np.where(log_odds(log_probabilities[:, label]) >= threshold.log_odds, label, likeliest)
