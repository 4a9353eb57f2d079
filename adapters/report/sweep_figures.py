"""A method's score against the values of one of its options."""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from adapters.report.score_figures import score_label
from adapters.report.style import legend_below, line_style, panels, wrapped
from adapters.study.results import Cell, Results
from adapters.study.tables import counted, noisy

ASSIGNMENT = re.compile(r"\+(\w+)=([^+, ]+)")
LOGARITHMIC_FROM = 20  # the ratio of the largest value to the smallest


def sweeps_among(methods: Sequence[str]) -> dict[tuple[str, str], dict[str, str]]:
    """Methods whose names differ in one option's value: by their rest and that option, then by value."""
    found: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for method in methods:
        for match in ASSIGNMENT.finditer(method):
            rest = method[: match.start()] + method[match.end() :]
            found[rest, match[1]][match[2]] = method
    return {key: variants for key, variants in found.items() if len(variants) > 1}


def score_against_option(results: Results, dataset: str) -> Figure | None:
    """A panel for each sweep and a line for each number of shots, at the lowest label noise."""
    summary = {cell: found for cell, found in results.summary().items() if cell.dataset == dataset}
    sweeps = sweeps_among(list(dict.fromkeys(cell.method for cell in summary)))
    if not sweeps:
        return None
    noise, shots = min(cell.label_noise for cell in summary), sorted({c.shots for c in summary})
    names = [counted(k, "shot") for k in shots]
    figure, cells = panels(len(sweeps), 3.3, 2.8, per_row=2, sharey=True)
    for axes, ((method, option), variants) in zip(cells, sweeps.items(), strict=True):
        is_numeric = all(re.fullmatch(r"-?[\d.]+(e-?\d+)?", value) for value in variants)
        values = sorted(variants, key=float) if is_numeric else list(variants)
        places = np.array(values, float) if is_numeric else np.arange(len(values))
        for k, name in zip(shots, names, strict=True):
            found = [summary.get(Cell(dataset, noise, k, variants[value])) for value in values]
            means = [100 * each.mean if each else np.nan for each in found]
            intervals = [100 * (each.interval or 0) if each else 0 for each in found]
            axes.errorbar(
                places, means, intervals, label=name, elinewidth=0.8, **line_style(name, names)
            )
        if places[0] > 0 and places[-1] >= LOGARITHMIC_FROM * places[0]:
            axes.set_xscale("log")
        axes.set_xticks(places, values)
        axes.minorticks_off()
        axes.grid(axis="y", alpha=0.3)
        axes.set(xlabel=option, title=wrapped([method + noisy(noise)])[0])
    cells[0].set_ylabel(score_label(results))
    legend_below(figure)
    return figure
