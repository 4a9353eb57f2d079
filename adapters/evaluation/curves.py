"""The counts behind the curves, and the figures of them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from adapters.evaluation.measures import Cases
from adapters.report.style import COLOURS, legend_below, panels, wrapped

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_THRESHOLDS = 1000
RELIABILITY_BINS = 10


class Counts(NamedTuple):
    """Of one class against the rest, at each threshold of its probability, from the highest."""

    threshold: np.ndarray
    true_positives: np.ndarray
    false_positives: np.ndarray
    false_negatives: np.ndarray
    true_negatives: np.ndarray

    @classmethod
    def of(cls, cases: Cases, label: int) -> "Counts":
        scores, positive = cases.log_probabilities[:, label], cases.labels == label
        levels, level_of_case = np.unique(-scores, return_inverse=True)
        hits = np.bincount(level_of_case[positive], minlength=len(levels)).cumsum()
        false_alarms = np.bincount(level_of_case[~positive], minlength=len(levels)).cumsum()
        columns = (
            np.exp(-levels, dtype=np.float64),
            hits,
            false_alarms,
            hits[-1] - hits,
            false_alarms[-1] - false_alarms,
        )
        # Evenly along the ROC curve, so that thinning it leaves its shape.
        walked = hits / max(hits[-1], 1) + false_alarms / max(false_alarms[-1], 1)
        kept = np.unique(np.searchsorted(walked, np.linspace(0, walked[-1], MOST_THRESHOLDS)))
        return cls(*(column[kept] for column in columns))


class Bins(NamedTuple):
    """Of one class's probability, for the tenths that hold a case."""

    start: np.ndarray
    cases: np.ndarray
    mean_probability: np.ndarray
    of_the_class: np.ndarray

    @classmethod
    def of(cls, cases: Cases, label: int) -> "Bins":
        probability = cases.probability_of(label)
        bins = np.minimum((probability * RELIABILITY_BINS).astype(int), RELIABILITY_BINS - 1)
        used, bins, sizes = np.unique(bins, return_inverse=True, return_counts=True)
        positives = np.bincount(bins[cases.labels == label], minlength=len(used))
        return cls(
            used / RELIABILITY_BINS, sizes, np.bincount(bins, probability) / sizes, positives
        )


def curve_figures(cases: Cases, classes: Sequence[str], shown: Sequence[int]) -> dict[str, Figure]:
    """`shown` are the classes to draw. A dot marks where the model's own decisions fall."""
    figures, axes = {}, {}
    for name, across, up in (
        ("roc", "1 - specificity", "sensitivity"),
        ("precision-recall", "sensitivity (recall)", "positive predictive value (precision)"),
        ("reliability", "predicted probability", "share that are of the class"),
    ):
        figures[name], (axes[name],) = panels(1, 3.7, 3.2)
        axes[name].set(xlabel=across, ylabel=up, xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    for name in ("roc", "reliability"):
        axes[name].plot([0, 1], [0, 1], color="grey", linewidth=0.8, linestyle=":")
    for label, colour, name in zip(
        shown, COLOURS, wrapped([classes[at] for at in shown]), strict=False
    ):
        _draw_class(axes, cases, label, {"color": colour, "label": name, "linewidth": 1.3})
    for figure in figures.values():
        legend_below(figure)
    return figures


def _draw_class(axes: dict[str, "Axes"], cases: Cases, label: int, style: dict) -> None:
    _, hits, false_alarms, *_ = Counts.of(cases, label)
    positives, negatives = hits[-1], max(false_alarms[-1], 1)
    axes["roc"].plot([0, *false_alarms / negatives], [0, *hits / positives], **style)
    precision = hits / (hits + false_alarms)
    axes["precision-recall"].step([0, *hits / positives], [precision[0], *precision], **style)

    claimed = cases.labels[cases.predicted == label]
    found, dot = (claimed == label).sum(), {"marker": "o", "color": style["color"], "markersize": 5}
    axes["roc"].plot((len(claimed) - found) / negatives, found / positives, **dot)
    if len(claimed):
        axes["precision-recall"].plot(found / positives, found / len(claimed), **dot)

    bins = Bins.of(cases, label)
    points = bins.mean_probability, bins.of_the_class / bins.cases
    axes["reliability"].plot(*points, **style)
    axes["reliability"].scatter(
        *points, s=4 + 90 * bins.cases / bins.cases.max(), color=style["color"]
    )
