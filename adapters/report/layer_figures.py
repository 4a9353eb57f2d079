"""Figures of the layers that TCLA scores and chooses."""

import numpy as np
from matplotlib.figure import Figure
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE

from adapters.episodes.dataset import Dataset
from adapters.report.evidence import MethodEvidence
from adapters.report.style import COLOURS, panels, short, side_legend
from featcache.store.header import EMBEDDING, block_number

POINTS = 400
MOST_LAYERS = 4


def layer_scores(tcla: MethodEvidence) -> Figure:
    scores, chosen = (tcla.sums[name] / tcla.runs for name in ("layer_scores", "layers_chosen"))
    figure, (axes,) = panels(1, max(4.5, 0.3 * len(scores)), 2.6)
    names = [str(block_number(tap)) for tap in tcla.layers]
    bars = axes.bar(
        names, scores, color=[COLOURS[0] if share >= 0.5 else "#bbbbbb" for share in chosen]
    )
    axes.bar_label(bars, [f"{share:.0%}" if share else "" for share in chosen], size=7)
    axes.set(xlabel="block", ylabel="1 - mean cosine of prototypes")
    return figure


def layer_maps(
    tcla: MethodEvidence, dataset: Dataset, query: np.ndarray, classes: list[int]
) -> Figure | None:
    """t-SNE of query images at the chosen layers, beside the final embedding (TCLA's Figure 5)."""
    labels = dataset.images.label
    rows = np.sort(
        np.concatenate([query[labels[query] == c][: POINTS // len(classes)] for c in classes])
    )
    if len(rows) < 10:
        return None
    often = np.argsort(-tcla.sums["layers_chosen"], kind="stable")[:MOST_LAYERS]
    taps = [tcla.layers[at] for at in sorted(often) if tcla.sums["layers_chosen"][at]] + [EMBEDDING]
    features = dataset.features(rows)
    figure, cells = panels(len(taps), 2.7, 2.5, per_row=3)
    for axes, tap in zip(cells, taps, strict=True):
        unit = features.unit(tap).cpu().numpy()
        reduced = PCA(min(50, *unit.shape), random_state=0).fit_transform(unit)
        tsne = TSNE(perplexity=min(30, (len(rows) - 1) / 3), max_iter=500, random_state=0)
        points = tsne.fit_transform(reduced / (reduced.std() or 1))
        for colour, c in zip(COLOURS, classes, strict=False):
            # matplotlib leaves a name that starts with an underscore out of the legend.
            name = " " + short(dataset.labels[c])
            across, down = points[labels[rows] == c].T
            axes.scatter(across, down, s=9, color=colour, label=name, linewidths=0)
        axes.set(title="final embedding" if tap == EMBEDDING else tap, xticks=[], yticks=[])
    side_legend(figure)
    return figure
