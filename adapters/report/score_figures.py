"""Figures of how well each method did."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from adapters.report.style import legend_below, line_style, most_lines, panels, wrapped
from adapters.study.evidence import MethodEvidence
from adapters.study.results import Results
from adapters.study.tables import measure_name, noisy, percent

MOST_CLASSES_IN_A_MATRIX = 16
MOST_CLASSES_IN_RECALL = 25
FEWEST_IMAGES_IN_A_BIN = 10
LONGEST_SLANTED_NAME = 12


def score_against_shots(results: Results, dataset: str) -> Figure:
    """A panel for each level of label noise."""
    lines: dict[float, dict[str, list]] = defaultdict(lambda: defaultdict(list))
    for cell, estimate in results.summary().items():
        if cell.dataset == dataset:
            point = cell.shots, 100 * estimate.mean, 100 * (estimate.interval or 0)
            lines[cell.label_noise][cell.method].append(point)
    width = 4.4 if len(lines) == 1 else 2.2
    figure, cells = panels(len(lines), width, 3, per_row=3, sharey=True)
    for axes, (noise, methods) in zip(cells, sorted(lines.items()), strict=True):
        for at, (method, points) in enumerate(methods.items()):
            shots, means, intervals = np.array(sorted(points)).T
            # Side by side, so that their bars do not hide each other.
            nudged = shots * 2 ** (0.16 * ((at + 0.5) / len(methods) - 0.5))
            style = line_style(method, results.methods)
            axes.errorbar(
                nudged, means, intervals, label=method, linewidth=1.3, elinewidth=0.8, **style
            )
        ticks = sorted({point[0] for points in methods.values() for point in points})
        if ticks[0]:
            axes.set_xscale("log", base=2)
        axes.set_xticks(ticks, map(str, ticks))
        axes.minorticks_off()
        axes.grid(axis="y", alpha=0.3)
        if len(lines) > 1:
            title = f"{percent(noise)} of the labels wrong"
        else:
            title = wrapped([results.title(dataset) + noisy(noise)], 50)[0]
        axes.set(xlabel="labels per class", title=title)
    cells[0].set_ylabel(score_label(results))
    legend_below(figure)
    return figure


def score_label(results: Results) -> str:
    return wrapped([f"{measure_name(results, results.metric)} (%)"])[0]


def confusion_shares(method: MethodEvidence) -> Counter[tuple[int, int]]:
    """By true and predicted class: the share of the true class's images."""
    counts, sizes = method.cells("confusion"), Counter[int]()
    for (true, _), count in counts.items():
        sizes[true] += count
    return Counter({pair: count / sizes[pair[0]] for pair, count in counts.items()})


def recalls(method: MethodEvidence, classes: int) -> np.ndarray:
    shares = confusion_shares(method)
    return np.array([shares[label, label] for label in range(classes)], float)


def matrices_in_a_row(classes: int) -> int:
    """As many as can be read across a sheet of A4. So many rows of them fit down it, too."""
    return 3 if classes <= 6 else 2


def confusion_matrices(methods: Mapping[str, MethodEvidence], labels: Sequence[str]) -> Figure:
    """With many classes, those in the pairs that are confused most, over all methods."""
    shares = {name: confusion_shares(method) for name, method in methods.items()}
    shown = list(range(len(labels)))
    if len(labels) > MOST_CLASSES_IN_A_MATRIX:
        pairs = [pair for pair, _ in sum(shares.values(), Counter()).most_common()]
        confused = [label for pair in pairs if pair[0] != pair[1] for label in pair]
        shown = list(dict.fromkeys([*confused, *shown]))[:MOST_CLASSES_IN_A_MATRIX]

    down = across = wrapped([labels[at] for at in shown])
    slant: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    if max(map(len, down)) > LONGEST_SLANTED_NAME:
        # Long names would run into each other, so the rows number them for the columns.
        across, slant = [str(number) for number in range(1, len(shown) + 1)], {}
        down = [f"{name} ({number})" for name, number in zip(down, across, strict=True)]

    # In inches. A row's name stands only beside the first matrix of each row of them.
    per_row = min(matrices_in_a_row(len(labels)), math.ceil(math.sqrt(len(methods))))
    width = max(1.7, 0.19 * len(shown)) + _inches_for(down) / per_row
    height = max(1.3, (0.06 + 0.13 * most_lines(down)) * len(shown)) + (1.1 if slant else 0.7)
    figure, cells = panels(len(methods), width, height, per_row)
    titles = wrapped(list(shares), 20)
    for at, (axes, own) in enumerate(zip(cells, shares.values(), strict=True)):
        _draw_matrix(axes, 100 * np.array([[own[true, said] for said in shown] for true in shown]))
        axes.set_xticks(range(len(shown)), across, size=8, **slant)
        axes.set(title=titles[at], xlabel="predicted", yticks=[])
        if at % per_row == 0:
            axes.set_yticks(range(len(shown)), down, size=8)
            axes.set_ylabel("true")
    return figure


def _inches_for(names: Sequence[str]) -> float:
    """About how wide the names are, beside an axis."""
    return 0.065 * max(len(line) for name in names for line in name.split("\n"))


def _draw_matrix(axes: Axes, percents: np.ndarray) -> None:
    axes.imshow(percents, cmap="Blues", vmin=0, vmax=100, aspect="auto")
    size = 9 if len(percents) <= 6 else 7
    for (row, column), value in np.ndenumerate(percents):
        if value >= 0.5:
            colour = "white" if value > 55 else "black"
            text = axes.text(column, row, f"{value:.0f}", ha="center", va="center")
            text.set(size=size, color=colour, in_layout=False)


def recall_by_class(
    methods: Mapping[str, MethodEvidence], labels: Sequence[str], order: Sequence[str]
) -> Figure:
    """The classes with the lowest mean recall come first."""
    found = {name: 100 * recalls(method, len(labels)) for name, method in methods.items()}
    shown = np.argsort(np.mean(list(found.values()), 0), kind="stable")[:MOST_CLASSES_IN_RECALL]
    names = wrapped([labels[at] for at in shown])
    per_class = 0.08 + 0.15 * most_lines(names)
    figure, (axes,) = panels(1, 3.7 + _inches_for(names), max(0.5 + per_class * len(shown), 1.4))
    for at, (name, recall) in enumerate(found.items()):
        heights = np.arange(len(shown)) + 0.4 * ((at + 0.5) / len(found) - 0.5)
        axes.plot(recall[shown], heights, linestyle="", label=name, **line_style(name, order))
    axes.set_yticks(range(len(shown)), names)
    axes.set(xlabel="recall (%)", xlim=(-2, 102), ylim=(len(shown) - 0.5, -0.5))
    axes.grid(alpha=0.3)
    legend_below(figure)
    return figure


def reliability(methods: Mapping[str, MethodEvidence], order: Sequence[str]) -> Figure:
    figure, (axes,) = panels(1, 4.2, 3.2)
    axes.plot([0, 100], [0, 100], color="grey", linewidth=0.8, linestyle=":")
    for name, method in methods.items():
        images, confidence, right = method.total("reliability")
        kept = images >= min(FEWEST_IMAGES_IN_A_BIN * len(method.runs), images.max())
        axes.plot(
            100 * confidence[kept] / images[kept],
            100 * right[kept] / images[kept],
            label=name if method.calibrated else f"{name} (uncalibrated)",
            linestyle="-" if method.calibrated else "--",
            linewidth=1.2,
            **line_style(name, order),
        )
    axes.set(xlabel="confidence (%)", ylabel="accuracy (%)", xlim=(0, 102), ylim=(0, 102))
    legend_below(figure)
    return figure
