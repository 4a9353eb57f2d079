"""The forest plot: each subgroup's leading measures, with their intervals."""

import textwrap
from typing import TYPE_CHECKING

from matplotlib.figure import Figure

from adapters.evaluation.sentences import label_of
from adapters.evaluation.subgroups import Subgroup
from adapters.report.style import COLOURS, panels

if TYPE_CHECKING:
    from adapters.evaluation.result import Evaluation

MOST_ROWS = 20
LONGEST_LINE = 34
INCHES_PER_LINE = 0.17


def drawn_subgroups(subgroups: list[Subgroup]) -> list[Subgroup]:
    """In their order. Of very many, those that are ranked and then the largest."""
    by_worth = sorted((each.too_few, -each.patients, at) for at, each in enumerate(subgroups))
    return [subgroups[at] for at in sorted(at for *_, at in by_worth[:MOST_ROWS])]


def forest_plot(evaluation: "Evaluation") -> Figure:
    shown, keys = drawn_subgroups(evaluation.subgroups), evaluation.leading_measures
    names = [
        textwrap.fill(f"{each.column}: {each.level} ({each.patients:,})", LONGEST_LINE)
        for each in shown
    ]
    lines = max(name.count("\n") + 1 for name in names)
    height = (INCHES_PER_LINE * lines + 0.06) * len(shown) + 0.6
    figure, cells = panels(len(keys), 2.15, height, sharey=True)

    for axes, key in zip(cells, keys, strict=True):
        for row, subgroup in enumerate(shown):
            value, low, high = (100 * number for number in subgroup.metrics[key])
            colour = "grey" if subgroup.too_few else COLOURS[0]
            axes.plot([low, high], [row, row], color=colour, linewidth=1.2)
            face = "white" if subgroup.too_few else colour
            axes.plot(value, row, "o", color=colour, markerfacecolor=face, markersize=5)
            if row and subgroup.column != shown[row - 1].column:
                axes.axhline(row - 0.5, color="lightgrey", linewidth=0.8)
        axes.axvline(
            100 * evaluation.metrics[key].value, color="grey", linewidth=0.8, linestyle=":"
        )
        axes.set(
            xlim=(-4, 104), xticks=[0, 50, 100], xlabel=textwrap.fill(f"{label_of(key)}, %", 18)
        )
    cells[0].set_yticks(range(len(shown)), names)
    cells[0].set_ylim(len(shown) - 0.5, -0.5)
    return figure
