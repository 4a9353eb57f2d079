"""The look that the figures share."""

import io
import logging
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from adapters.study.score_table import lines_of

log = logging.getLogger(__name__)

USUAL_FONT = "DejaVu Sans"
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
LONGEST_LINE, MOST_LINES = 30, 4
FOR_AXIS_LABELS, BETWEEN_COLUMNS = 0.6, 0.15  # inches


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


@contextmanager
def styled(names: Iterable[str]) -> Iterator[None]:
    """For drawing and for saving, with fonts that have the characters of those `names`."""
    fonts = _fonts_for(frozenset("".join(names)))
    with matplotlib.rc_context(STYLE | {"font.family": fonts}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # said once, below
        yield


@cache
def _fonts_for(characters: frozenset[str]) -> list[str]:
    def lacked_by(path: str, wanted: set[str]) -> set[str]:
        return {
            each for each in wanted if not font_manager.get_font(path).get_char_index(ord(each))
        }

    families = [USUAL_FONT]
    missing = lacked_by(font_manager.findfont(USUAL_FONT), set(filter(str.isprintable, characters)))
    # The system is asked afresh, since matplotlib's list lacks a font that was installed after it.
    for path in sorted(font_manager.findSystemFonts()) if missing else ():
        with suppress(
            RuntimeError, OSError, NotImplementedError
        ):  # a font that it cannot draw with
            if missing and (rest := lacked_by(path, missing)) != missing:
                font_manager.fontManager.addfont(path)
                families, missing = [*families, font_manager.get_font(path).family_name], rest
    if missing:
        log.warning(
            f"No font on this computer has {min(missing)!r}, so the figures show boxes for it. Install "
            "one, such as Noto Sans CJK, and draw them again."
        )
    return families


def wrapped(names: Sequence[str], characters: int = LONGEST_LINE) -> list[str]:
    """Each name whole, on several lines. Only an absurdly long one is cut, and then numbered."""
    shown = []
    for number, name in enumerate(names, 1):
        lines = [line for given in name.split("\n") for line in lines_of(given, characters)]
        cut = [*lines[: MOST_LINES - 1], f"… (no. {number})"]
        shown.append("\n".join(lines if len(lines) <= MOST_LINES else cut))
    return shown


def most_lines(shown: Sequence[str]) -> int:
    return max(name.count("\n") + 1 for name in shown)


def panels(
    count: int, width: float, height: float, per_row: int = 4, **sharing: Any
) -> tuple[Figure, list[Axes]]:
    """A figure of `count` panels, each of about that `width` and `height` in inches."""
    columns = min(count, per_row)
    rows = math.ceil(count / columns)
    size = width * columns + FOR_AXIS_LABELS, height * rows + FOR_AXIS_LABELS / 2
    figure = ShownFigure(figsize=size, layout="constrained")
    cells = list(figure.subplots(rows, columns, squeeze=False, **sharing).flat)
    for spare in cells[count:]:
        spare.set_axis_off()
    return figure, cells[:count]


def legend_below(figure: Figure) -> None:
    """Add one legend for all panels, along the lower side. The figure grows, so no panel shrinks."""
    entries: dict[str, Any] = {}
    for axes in figure.axes:
        # matplotlib's own search would skip a name that starts with an underscore.
        drawn: list[Any] = axes.containers or [*axes.lines, *axes.collections]
        entries |= {
            name: each for each in drawn if not (name := str(each.get_label())).startswith("_child")
        }
    if not entries:
        return
    handles, names = list(entries.values()), wrapped(list(entries))

    in_one_column = figure.legend(handles, names)
    column_width = in_one_column.get_window_extent().width / figure.dpi + BETWEEN_COLUMNS
    in_one_column.remove()
    width, height = figure.get_size_inches()
    columns = max(int(width / column_width), 1)

    legend = figure.legend(handles, names, loc="outside lower center", ncols=columns)
    legend_height = legend.get_window_extent().height / figure.dpi
    figure.set_size_inches(max(width, column_width), height + legend_height)
