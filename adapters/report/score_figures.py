"""Figures of how well each method did."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from adapters.report.style import line_style, most_lines, panels, side_legend, wrapped
from adapters.study.evidence import MethodEvidence
from adapters.study.results import Results
from adapters.study.tables import METRIC_NAMES

MOST_CLASSES_IN_A_MATRIX = 16
MOST_CLASSES_IN_RECALL = 25
FEWEST_IMAGES_IN_A_BIN = 10


def score_against_shots(results: Results, dataset: str) -> Figure:
    """A panel for each level of label noise."""
    lines: dict[float, dict[str, list]] = defaultdict(lambda: defaultdict(list))
    for cell, estimate in results.summary().items():
        if cell.dataset == dataset:
            point = cell.shots, 100 * estimate.mean, 100 * (estimate.interval or 0)
            lines[cell.label_noise][cell.method].append(point)
    height = max(3.4, 0.2 * len(results.methods))
    figure, cells = panels(len(lines), 5 if len(lines) == 1 else 2.6, height, sharey=True)
    for axes, (noise, methods) in zip(cells, lines.items(), strict=True):
        for at, (method, points) in enumerate(methods.items()):
            shots, means, intervals = np.array(sorted(points)).T
            nudged = shots * 2 ** (0.16 * (at / len(methods) - 0.5) * (len(methods) > 1))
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
        axes.set(
            xlabel="labels per class",
            title=f"{noise:.0%} wrong" if len(lines) > 1 else wrapped([dataset])[0],
        )
    cells[0].set_ylabel(f"{METRIC_NAMES[results.metric]} (%)")
    side_legend(figure)
    return figure


def confusion_shares(method: MethodEvidence) -> Counter[tuple[int, int]]:
    """By true and predicted class: the share of the true class's images."""
    counts, sizes = method.cells("confusion"), Counter[int]()
    for (true, _), count in counts.items():
        sizes[true] += count
    return Counter({pair: count / sizes[pair[0]] for pair, count in counts.items()})


def recalls(method: MethodEvidence, classes: int) -> np.ndarray:
    shares = confusion_shares(method)
    return np.array([shares[label, label] for label in range(classes)], float)


def confusion_matrices(methods: Mapping[str, MethodEvidence], labels: Sequence[str]) -> Figure:
    """With many classes, those in the pairs that are confused most, over all methods."""
    shares = {name: confusion_shares(method) for name, method in methods.items()}
    shown = list(range(len(labels)))
    if len(labels) > MOST_CLASSES_IN_A_MATRIX:
        pairs = [pair for pair, _ in sum(shares.values(), Counter()).most_common()]
        confused = [label for pair in pairs if pair[0] != pair[1] for label in pair]
        shown = list(dict.fromkeys([*confused, *shown]))[:MOST_CLASSES_IN_A_MATRIX]
    names = wrapped([labels[at] for at in shown])
    side = max(2.2, max(0.26, 0.17 * most_lines(names)) * len(shown))
    for_names = 0.04 * max(len(line) for name in names for line in name.split("\n"))
    figure, cells = panels(
        len(methods), side + for_names / 2, side + for_names + 0.5, 2 if len(shown) > 6 else 4
    )
    for axes, (name, own) in zip(cells, shares.items(), strict=True):
        share = 100 * np.array([[own[true, predicted] for predicted in shown] for true in shown])
        axes.imshow(share, cmap="Blues", vmin=0, vmax=100, aspect="auto")
        for (row, column), value in np.ndenumerate(share):
            if value >= 0.5:
                colour = "white" if value > 55 else "black"
                axes.text(
                    column, row, f"{value:.0f}", ha="center", va="center", size=7, color=colour
                )
        spec = axes.get_subplotspec()
        first = spec is None or spec.is_first_col()
        axes.set_xticks(
            range(len(names)), names, rotation=45, ha="right", rotation_mode="anchor", size=7
        )
        axes.set_yticks(range(len(names)), names if first else [""] * len(names), size=7)
        axes.set(title=name, xlabel="predicted", ylabel="true" if first else "")
    return figure


def recall_by_class(
    methods: Mapping[str, MethodEvidence], labels: Sequence[str], order: Sequence[str]
) -> Figure:
    """The classes with the lowest mean recall come first."""
    found = {name: 100 * recalls(method, len(labels)) for name, method in methods.items()}
    shown = np.argsort(np.mean(list(found.values()), 0), kind="stable")[:MOST_CLASSES_IN_RECALL]
    names = wrapped([labels[at] for at in shown])
    per_class = 0.06 + 0.14 * most_lines(names)
    figure, (axes,) = panels(1, 6.5, max(0.8 + per_class * len(shown), 0.2 * len(methods), 1.6))
    for at, (name, recall) in enumerate(found.items()):
        heights = np.arange(len(shown)) + 0.4 * ((at + 0.5) / len(found) - 0.5)
        axes.plot(recall[shown], heights, linestyle="", label=name, **line_style(name, order))
    axes.set_yticks(range(len(shown)), names)
    axes.set(xlabel="recall (%)", xlim=(-2, 102), ylim=(len(shown) - 0.5, -0.5))
    axes.grid(alpha=0.3)
    side_legend(figure)
    return figure


def reliability(methods: Mapping[str, MethodEvidence], order: Sequence[str]) -> Figure:
    figure, (axes,) = panels(1, 4.6, max(3.4, 0.2 * len(methods)))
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
    side_legend(figure)
    return figure
