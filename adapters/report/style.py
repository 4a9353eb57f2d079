"""The look that the figures share."""

import io
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a class named $x$ stays text
    "text.usetex": False,
    "pdf.fonttype": 42,  # journals refuse the default, type 3
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
# Okabe and Ito's colours, which colour-blind readers tell apart, and three of Tol's.
COLOURS = (
    "#0072B2",
    "#E69F00",
    "#009E73",
    "#D55E00",
    "#CC79A7",
    "#56B4E9",
    "#000000",
    "#882255",
    "#999933",
    "#332288",
)
MARKERS = "os^Dv<>PXh*"
LONGEST_NAME = 28


class ShownFigure(Figure):
    """A notebook shows it without pyplot, which would keep it in a global list."""

    def _repr_png_(self) -> bytes:
        self.savefig(png := io.BytesIO(), format="png")
        return png.getvalue()


def line_style(method: str, methods: Sequence[str]) -> dict[str, Any]:
    at = methods.index(method)
    return {
        "color": COLOURS[at % len(COLOURS)],
        "marker": MARKERS[at % len(MARKERS)],
        "markersize": 4,
    }


def short(name: str) -> str:
    return name if len(name) <= LONGEST_NAME else name[: LONGEST_NAME - 1] + "…"


def panels(
    count: int, width: float, height: float, per_row: int = 4, **sharing: Any
) -> tuple[Figure, list[Axes]]:
    columns = min(count, per_row)
    rows = -(-count // columns)
    figure = ShownFigure(figsize=(width * columns + 1.6, height * rows + 0.3), layout="constrained")
    cells = list(figure.subplots(rows, columns, squeeze=False, **sharing).flat)
    for spare in cells[count:]:
        spare.set_axis_off()
    return figure, cells[:count]


def side_legend(figure: Figure) -> None:
    entries: dict[str, Any] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        entries.update(zip(labels, handles, strict=True))
    figure.legend(list(entries.values()), list(entries), loc="outside right upper")
