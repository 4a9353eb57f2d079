"""Images with a method's answers for them: from one fitted model, or from one for each fold."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from adapters.evaluation.measures import Cases
from adapters.fitted.decisions import Rule, class_shares
from featcache import FeatcacheError
from featcache.internal import Table, name_some

# In cross-validation each patient counts twice: once as a test case, and once in training the other
# folds' models. That can double the variance (benchmarks/promises/folds.py).
INFLATION_OF_FOLDS = 2.0


@dataclass(frozen=True)
class Scored:
    """One entry for each case, which is an image or a patient.

    Attributes:
        method: Its name.
        rows: In the cache. A patient's is that of their first image.
        names: Each image's path, or each patient's id.
        scores: Log probabilities [cases, classes], for classes that are equally common.
        fold: Whose rule among the `rules` decides the case.
        fold_names: Empty for a fitted model, which has one rule.
        case_of_image: Under `by_patient`, the case that each of the images went into.
    """

    method: str
    rows: np.ndarray
    names: np.ndarray
    labels: np.ndarray
    units: np.ndarray
    scores: np.ndarray
    fold: np.ndarray
    rules: list[Rule]
    fold_names: list[str]
    unfamiliar: np.ndarray | None = None
    case_of_image: np.ndarray | None = None

    @property
    def classes(self) -> list[str]:
        return self.rules[0].classes

    @property
    def calibrated(self) -> bool:
        return all(rule.calibrated for rule in self.rules)

    def cases(self, prevalence: Mapping[str, float]) -> Cases:
        """The cases with their decisions, at that prevalence."""
        if prevalence and not self.calibrated:
            raise FeatcacheError(
                f"{self.method} is uncalibrated here, so `prevalence` would mislead."
            )
        units = np.unique(self.units, return_inverse=True)[1]
        if not self.fold_names:
            return Cases(*self.rules[0].decide(self.scores, prevalence), self.labels, units)
        adjusted, predicted = np.empty(self.scores.shape), np.empty_like(self.labels)
        for fold, rule in enumerate(self.rules):
            own = self.fold == fold
            adjusted[own], predicted[own] = rule.decide(
                self.scores[own], _among_predicted(prevalence, rule)
            )
        return Cases(adjusted, predicted, self.labels, units, INFLATION_OF_FOLDS)

    def by_patient(self, images: Table, positive: str | None) -> "Scored":
        """Each patient with the mean of their images' probabilities. One `positive` image makes them so."""
        alone = images.patient[self.rows] == ""
        if alone.all():
            raise FeatcacheError("`per=group` needs groups. Give them in a table of `labels`.")
        patients = np.where(alone, self.names, images.patient[self.rows])
        _, first, patient, sizes = np.unique(
            patients, return_index=True, return_inverse=True, return_counts=True
        )
        names = np.where(alone, self.names, images.group[self.rows])[first]
        summed = np.full((len(names), len(self.classes)), -np.inf)
        np.logaddexp.at(summed, patient, self.scores.astype(np.float64))

        labels = self.labels[first]
        disagrees = self.labels != labels[patient]
        if positive is not None:
            label = self.classes.index(positive)
            labels[patient[self.labels == label]] = label
            disagrees &= labels[patient] != label
        if disagrees.any():
            advice = "If a patient is of one class once any image is, name it with `positive`."
            if positive is not None:
                advice = (
                    f"None is {positive!r}; `columns.finding={positive}` joins the other classes."
                )
            raise FeatcacheError(
                f"The images of {name_some(names[np.unique(patient[disagrees])])} have different "
                f"labels, so `per=group` has no one answer for them. {advice}"
            )
        if (parted := self.fold != self.fold[first][patient]).any():
            raise FeatcacheError(
                f"The images of {name_some(names[np.unique(patient[parted])])} lie in several of the "
                "`folds`, so `per=group` has no one fold for them. Leave it out, or use `where`."
            )
        return replace(
            self,
            rows=self.rows[first],
            names=names,
            labels=labels,
            units=self.units[first],
            scores=summed - np.log(sizes)[:, None],
            fold=self.fold[first],
            unfamiliar=None
            if self.unfamiliar is None
            else np.bincount(patient, self.unfamiliar) > 0,
            case_of_image=patient,
        )


def _among_predicted(prevalence: Mapping[str, float], rule: Rule) -> Mapping[str, float]:
    """A fold's fit may lack a class that the other folds have."""
    if not (prevalence and rule.never_predicted):
        return prevalence
    shares = zip(rule.classes, class_shares(prevalence, rule.classes), strict=True)
    kept = {name: share for name, share in shares if name not in rule.never_predicted}
    return {name: share / sum(kept.values()) for name, share in kept.items()}
