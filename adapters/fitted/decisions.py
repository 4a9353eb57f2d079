"""From probabilities to decisions: a threshold, prediction sets, and prevalence (docs/evaluate.md)."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import numpy as np

from adapters.methods.base import Adapter
from adapters.methods.missing_classes import AmongLabelled
from featcache import FeatcacheError
from featcache.internal import name_some, records, same_but_for_case

ROUNDING_OF_SHARES = 0.011  # three times 0.33 will do


class Threshold(records.Record):
    """An image is given `label` if its log odds of it reach `log_odds`."""

    label: str
    sensitivity: float
    log_odds: float

    @property
    def probability(self) -> float:
        return math.exp(-np.logaddexp(0, -self.log_odds))


class HeldOut(NamedTuple):
    """Training images, each as scored by a fit without its unit. `rows` are the cache's."""

    rows: np.ndarray
    labels: np.ndarray
    units: np.ndarray
    log_probabilities: np.ndarray  # [images, classes]


class OwnScores(NamedTuple):
    """For each held-out training image: its class, its log odds of that class, and its unit."""

    labels: np.ndarray
    log_odds: np.ndarray
    units: np.ndarray

    @classmethod
    def of(cls, held_out: HeldOut) -> "OwnScores":
        _, labels, units, scores = held_out
        return cls(labels, log_odds(scores[np.arange(len(labels)), labels]), units)

    def cuts(self, share: float, wanted: Sequence[int], classes: Sequence[str]) -> np.ndarray:
        """For each class `wanted`, the log odds that so large a share of its new images reach."""
        members = {classes[label]: self.labels == label for label in wanted}
        counts = {name: len(np.unique(self.units[own])) for name, own in members.items()}
        needed = math.ceil(round(share / (1 - share), 9))
        if short := [name for name, count in counts.items() if count < needed]:
            having = ", ".join(f"{name!r} has {counts[name]}" for name in short[:8])
            has_groups = len(np.unique(self.units)) < len(self.units)
            what = "patients or other groups" if has_groups else "labels"
            advice = "Label more, or ask for less."
            if not min(counts.values()):
                advice = "Holding any out takes labels of two patients."
            raise FeatcacheError(
                f"To promise {100 * share:g}%, a class needs {needed} {what} that can be held out; "
                f"{having}. {advice}"
            )
        return np.array(
            [_cut(self.log_odds[own], self.units[own], share) for own in members.values()]
        )


def _cut(scores: np.ndarray, units: np.ndarray, share: float) -> float:
    """The score that so large a share of a new unit's images reach, on average.

    Each of the n units weighs 1, which its images share. A new image falls below a score with a
    probability of at most (1 + the weight below that score) / (n + 1): Lee, Barber and Willett,
    https://arxiv.org/abs/2306.06342. Between two scores, the cut is interpolated.
    """
    _, unit_of_image, sizes = np.unique(units, return_inverse=True, return_counts=True)
    ascending = np.argsort(scores)
    weights = 1 / sizes[unit_of_image[ascending]]
    weight_below = np.cumsum(weights) - weights
    chance_of_less = (1 + weight_below) / (len(sizes) + 1)
    return float(np.interp(1 - share, chance_of_less, scores[ascending]))


def require_share(**options: float | None) -> None:
    """Refuse a sensitivity, a coverage or a prevalence that is out of range, or no number."""
    for name, share in options.items():
        if share is not None and not 0 < share < 1:
            raise FeatcacheError(f"`{name}` must be between 0 and 1, such as 0.9, not {share:g}.")


def log_odds(log_probabilities: np.ndarray) -> np.ndarray:
    """log(p / (1 - p)). These keep their digits near certainty, where probabilities round to 1."""
    values = np.minimum(log_probabilities.astype(np.float64), -1e-300)
    return values - np.log(-np.expm1(values))


def class_number(label: str, classes: Sequence[str], option: str) -> int:
    if not (known := same_but_for_case(label, classes)):
        raise FeatcacheError(
            f"`{option}` names {label!r}, but the classes are {name_some(classes, 10)}."
        )
    return classes.index(known)


def class_shares(prevalence: Mapping[str, float], classes: Sequence[str]) -> np.ndarray:
    """[classes]: how common each is. Those that are not named share what is left."""
    shares = np.zeros(len(classes))
    for label, share in prevalence.items():
        require_share(prevalence=share)
        shares[class_number(label, classes, "prevalence")] = share
    unnamed, total = shares == 0, shares.sum()
    shares[unnamed] = (1 - total) / max(unnamed.sum(), 1)
    if not (shares > 0).all() or abs(shares.sum() - 1) > ROUNDING_OF_SHARES:
        raise FeatcacheError(
            f"`prevalence` sums to {total:g}. Each class needs a share above 0, and together they make 1."
        )
    return shares


@dataclass(frozen=True)
class Rule:
    """How a fitted method's probabilities become labels.

    Attributes:
        calibrated: Whether the probabilities were fitted to held-out images.
        never_predicted: The classes that had no training label.
    """

    classes: list[str]
    calibrated: bool
    never_predicted: list[str]
    threshold: Threshold | None

    @classmethod
    def of(cls, adapter: Adapter, classes: list[str], threshold: Threshold | None) -> "Rule":
        never = []
        if isinstance(adapter, AmongLabelled) and not adapter.zero_shot_.numel():
            never = list(compress(classes, (~adapter.labelled_).tolist()))
        return cls(classes, adapter.temperature_ is not None, never, threshold)

    def decide(
        self, scores: np.ndarray, prevalence: Mapping[str, float] | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The log probabilities [images, classes] at a `prevalence`, and each image's class.

        A threshold only ever adds to its class, whatever the prevalence, so it keeps its promise.
        """
        adjusted = self._at(prevalence, scores) if prevalence else scores
        chosen = adjusted.argmax(1)
        if self.threshold:
            label = self.classes.index(self.threshold.label)
            chosen[log_odds(scores[:, label]) >= self.threshold.log_odds] = label
        return adjusted, chosen

    def _at(self, prevalence: Mapping[str, float], scores: np.ndarray) -> np.ndarray:
        """Bayes' rule, from equally common classes. One that is never predicted takes no share."""
        if not self.calibrated:
            raise FeatcacheError("The model is uncalibrated, so `prevalence` would mislead.")
        if named := [n for n in self.never_predicted if same_but_for_case(n, list(prevalence))]:
            raise FeatcacheError(
                f"`prevalence` names {name_some(named)}, which had no label and is never predicted."
            )
        is_predicted = ~np.isin(self.classes, self.never_predicted)
        shares = class_shares(prevalence, list(compress(self.classes, is_predicted)))
        weighted = scores.astype(np.float64)
        weighted[:, is_predicted] += np.log(shares)
        # About the likeliest class, so that probabilities near 1 keep their digits.
        weighted -= weighted.max(1, keepdims=True)
        return weighted - np.logaddexp.reduce(weighted, axis=1, keepdims=True)
