"""Figures of the layers that TCLA scores and chooses."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from matplotlib.figure import Figure

from adapters.report.style import COLOURS, legend_below, panels, wrapped
from adapters.study.evidence import MethodEvidence
from adapters.study.sweep import Sample
from featcache import Cache
from featcache.internal import EMBEDDING, Layer

POINTS = 400
MOST_LAYERS = 4


def layer_scores(tcla: MethodEvidence) -> Figure:
    scores, chosen = (
        tcla.total(name) / len(tcla.runs) for name in ("layer_scores", "layers_chosen")
    )
    figure, (axes,) = panels(1, max(4.2, 0.3 * len(scores)), 2.6)
    names = [str(Layer.named(layer).block) for layer in tcla.runs[0].layers]
    bars = axes.bar(
        names, scores, color=[COLOURS[0] if share >= 0.5 else "#bbbbbb" for share in chosen]
    )
    axes.bar_label(bars, [f"{share:.0%}" if share else "" for share in chosen], size=7)
    axes.set(xlabel="block", ylabel="1 - mean cosine of prototypes")
    return figure


def layer_maps(
    tcla: MethodEvidence, sample: Sample, labels: list[str], classes: list[int]
) -> Figure | None:
    """t-SNE of test images at the chosen layers, beside the final embedding (TCLA's Figure 5)."""
    each = [np.flatnonzero(sample.labels == c)[: POINTS // len(classes)] for c in classes]
    shown = np.sort(np.concatenate(each))
    if len(shown) < 10:
        return None
    times_chosen = tcla.total("layers_chosen")
    often = sorted(np.argsort(-times_chosen, kind="stable")[:MOST_LAYERS])
    layers = [tcla.runs[0].layers[at] for at in often if times_chosen[at]] + [EMBEDDING]
    with Cache(sample.cache) as cache:
        maps = _tsne([cache.features(layer, sample.rows[shown]) for layer in layers])
    figure, cells = panels(len(layers), 2, 2, per_row=3)
    names = wrapped([labels[label] for label in classes])
    for axes, layer, points in zip(cells, layers, maps, strict=True):
        for colour, label, name in zip(COLOURS, classes, names, strict=False):
            across, down = points[sample.labels[shown] == label].T
            axes.scatter(across, down, s=9, color=colour, label=name, linewidths=0)
        axes.set(title="final embedding" if layer == EMBEDDING else layer, xticks=[], yticks=[])
    legend_below(figure)
    return figure


def _tsne(layers: list[np.ndarray]) -> list[np.ndarray]:
    """[images, width] to [images, 2], for each layer."""
    from sklearn.decomposition import PCA
    from sklearn.manifold import TSNE
    from sklearn.preprocessing import normalize
    from threadpoolctl import threadpool_limits

    def mapped(features: np.ndarray) -> np.ndarray:
        unit = normalize(features.astype(np.float32))
        reduced = PCA(min(50, *unit.shape), random_state=0).fit_transform(unit)
        perplexity = min(20, (len(unit) - 1) / 3)
        tsne = TSNE(perplexity=perplexity, max_iter=400, angle=0.8, random_state=0)
        return tsne.fit_transform(reduced / (reduced.std() or 1))

    # So few points gain nothing from more threads, so the layers have one each.
    one_each = {"initializer": threadpool_limits, "initargs": (1, "openmp")}
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(**one_each) as threads:
        return list(threads.map(mapped, layers))
