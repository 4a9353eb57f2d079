"""Which method is ahead, judged on the draws that two methods share, and whether it truly leads."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from adapters.study.results import Cell, Estimate, Measure, Results, Scores, paired_difference

# Two equal scores may differ by so much, from the order in which they were summed.
ROUNDING = 1e-9


class Setting(NamedTuple):
    """Where methods meet: a column of a table."""

    dataset: str
    label_noise: float
    shots: int


@dataclass(frozen=True)
class Standing:
    """The method that is ahead at one setting, and by how much.

    Attributes:
        margins: By each other method: how much better `first` is, on the draws that both ran.
            None if they share no draw.
    """

    first: str
    margins: dict[str, Estimate | None]

    @property
    def beaten(self) -> list[str]:
        """The methods against which the whole paired interval is above zero."""
        return [
            method
            for method, margin in self.margins.items()
            if margin and margin.interval is not None and margin.mean - margin.interval > ROUNDING
        ]

    @property
    def leads(self) -> bool:
        """To beat the runner-up alone would flatter `first`, which was chosen for being ahead."""
        return bool(self.margins) and len(self.beaten) == len(self.margins)


def standings(results: Results, measure: Measure | None = None) -> dict[Setting, Standing]:
    measure = measure or results.metric
    by_setting: dict[Setting, dict[str, Scores]] = defaultdict(dict)
    for cell, scores in results.scores(measure).items():
        by_setting[setting_of(cell)][cell.method] = scores
    return {
        setting: _standing(methods, lower_is_better=measure == "calibration_error")
        for setting, methods in by_setting.items()
    }


def setting_of(cell: Cell) -> Setting:
    return Setting(cell.dataset, cell.label_noise, cell.shots)


def main_settings(found: dict[Setting, Standing]) -> dict[str, Setting]:
    """For each data set, the setting that a report leads with. No score has a say in it.

    It has the most methods, then the fewest wrong labels, then the most shots.
    """

    def rank(setting: Setting) -> tuple[int, float, int]:
        return len(found[setting].margins), -setting.label_noise, setting.shots

    names = dict.fromkeys(setting.dataset for setting in found)
    return {name: max((s for s in found if s.dataset == name), key=rank) for name in names}


def _standing(methods: dict[str, Scores], lower_is_better: bool) -> Standing:
    def margin(one: str, other: str) -> Estimate | None:
        if lower_is_better:
            one, other = other, one
        return paired_difference(methods[one], methods[other])

    # A method that is ahead of every other wins each round that it enters.
    first, *challengers = methods
    for challenger in challengers:
        if (ahead := margin(challenger, first)) and ahead.mean > ROUNDING:
            first = challenger
    return Standing(first, {other: margin(first, other) for other in methods if other != first})
