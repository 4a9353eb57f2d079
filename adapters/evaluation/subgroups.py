"""The measures for each level of a column, such as each sex or each site."""

import math
from dataclasses import dataclass

import numpy as np

from adapters.evaluation.measures import Cases, Measures, measures_with_intervals, named
from adapters.evaluation.scored import Scored
from adapters.scores.intervals import Interval
from adapters.scores.levels import MOST_LEVELS, Levels
from featcache import FeatcacheError
from featcache.internal import Table

FEWEST_PATIENTS = 10
FEWEST_ON_EACH_SIDE = 5  # of a positive class, where the AUROC ranks the levels
MIXED = "(mixed)"
MEANS_OVER_CLASSES = ("balanced_accuracy", "macro_f1", "auroc")


@dataclass(frozen=True)
class Subgroup:
    """The cases with one value, or one range of values, in a column.

    Attributes:
        class_patients: How many of the `patients` have each class.
        too_few: It has too few patients to be ranked against the others.
    """

    column: str
    level: str
    cases: int
    patients: int
    class_patients: list[int]
    metrics: Measures
    too_few: bool


def levels_of_cases(column: str, images: Table, by_image: Scored, scored: Scored) -> Levels:
    """A patient whose images lie in several levels has one of their own."""
    levels = Levels.of(images.column(column)[by_image.rows])
    if len(levels.names) > MOST_LEVELS:
        raise FeatcacheError(
            f"`by={column}` has {len(levels.names):,} values, which is past the limit of {MOST_LEVELS}."
        )
    if (case := scored.case_of_image) is None:
        return levels
    of_case = np.empty(len(scored.rows), np.int64)
    of_case[case] = levels.of_row
    of_case[case[of_case[case] != levels.of_row]] = len(levels.names)
    return Levels([*levels.names, MIXED], of_case, levels.are_ranges)


def subgroups_of(
    column: str, levels: Levels, cases: Cases, classes: list[str], positive: str | None
) -> list[Subgroup]:
    found, present = [], np.unique(cases.labels)
    for level in np.unique(levels.of_row):
        own = cases.take(levels.of_row == level)
        measures = measures_with_intervals(own)
        class_patients = [own.patients(own.labels == label) for label in range(len(classes))]
        if len(np.unique(own.labels)) < len(present):  # a mean over other classes is not comparable
            measures |= {(name, None): Interval(math.nan) for name in MEANS_OVER_CLASSES}
        subgroup = Subgroup(
            column=column,
            level=levels.names[level],
            cases=len(own.labels),
            patients=own.patients(),
            class_patients=class_patients,
            metrics=named(measures, classes, positive),
            too_few=_has_too_few(own, classes, positive),
        )
        found.append(subgroup)
    return found


def _has_too_few(cases: Cases, classes: list[str], positive: str | None) -> bool:
    if positive is None and len(classes) > 2:
        return cases.patients() < FEWEST_PATIENTS
    is_positive = cases.labels == classes.index(positive or classes[0])
    return min(cases.patients(is_positive), cases.patients(~is_positive)) < FEWEST_ON_EACH_SIDE
