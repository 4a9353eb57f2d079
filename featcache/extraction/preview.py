"""A contact sheet of what the encoder will see."""

from itertools import islice, zip_longest
from pathlib import Path

import numpy as np

from featcache.atomic import atomic_file
from featcache.outputs import FIGURE_MARK
from featcache.pixels.reader import Reader, Request
from featcache.rules import CLEAN
from featcache.table.table import Table

COLUMNS, ROWS = 6, 4


def draw_preview(
    path: Path, images: Table, classes: list[str], reader: Reader, with_views: bool
) -> None:
    """Images from each class in turn; with views, each beside its first two."""
    from matplotlib.figure import Figure

    views = [CLEAN, 0, 1] if with_views else [CLEAN]
    by_class = [
        np.flatnonzero(images.label == label)[:24] for label in np.unique(images.label)[:24]
    ]
    in_turn = (row for rows in zip_longest(*by_class) for row in rows if row is not None)
    figure = Figure(figsize=(2 * COLUMNS, 2.3 * ROWS), layout="constrained")
    cells = iter(figure.subplots(ROWS, COLUMNS).flat)
    for axes in figure.axes:
        axes.set_axis_off()
    for row in islice(in_turn, COLUMNS * ROWS // len(views)):
        label = classes[images.label[row]] if images.labelled[row] else "no label"
        inputs = reader.read(Request(images.path[row], views)).inputs
        for number, (pixels, *_) in inputs.items():
            caption = Path(images.path[row]).name[-26:] if number == CLEAN else f"view {number}"
            axes = next(cells)
            axes.imshow(pixels)
            axes.set_title(f"{label[:26]}\n{caption}", fontsize=8, parse_math=False)
    with atomic_file(path) as file:
        figure.savefig(file, format="png", dpi=100, metadata={"Software": FIGURE_MARK})
