"""Which figures a study has, and what each one says."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from adapters.report import layer_figures, score_figures, sweep_figures
from adapters.report.style import COLOURS, styled
from adapters.study.evidence import MethodEvidence
from adapters.study.log import StudyLog
from adapters.study.results import Results
from adapters.study.sweep import Sample

SWEEP_CAPTION = "These are test scores. To report the best of them would flatter the method."


class Captioned(NamedTuple):
    name: str
    title: str
    caption: str
    figure: Figure


def figures_of(
    results: Results, record: StudyLog, samples: Mapping[str, Sample]
) -> dict[str, list[Captioned]]:
    """By data set, with the means over several first. Only the maps of layers need the cache."""
    names = dict.fromkeys(cell.dataset for cell in results.summary())
    found = {}
    with styled(names_in(results, record)):
        for name in sorted(names, key=lambda name: name in record.caches):
            figure = score_figures.score_against_shots(results, name)
            caption = "Bars are 95% t intervals over seeds."
            if any(run.pick for run in results.runs):
                caption += (
                    " A labelling loop's labels per class are a mean: the classes are unequal."
                )
            found[name] = [Captioned("shots", "Score against shots", caption, figure)]
            if swept := sweep_figures.score_against_option(results, name):
                found[name].append(
                    Captioned("sweep", "Score against an option", SWEEP_CAPTION, swept)
                )
            if methods := record.evidence(name):
                labels = record.caches[name]["scored_classes"]
                found[name] += _class_figures(methods, labels, results.methods)
                found[name] += _layer_figures(methods, labels, samples.get(name))
    return found


def names_in(results: Results, record: StudyLog) -> list[str]:
    """All of the user's text that a figure may show."""
    classes = [
        label for cache in record.caches.values() for label in cache.get("scored_classes", ())
    ]
    return [*record.caches, *results.methods, *classes]


def _setting(methods: Mapping[str, MethodEvidence]) -> str:
    shots = sorted({method.shots for method in methods.values()})
    if len(shots) == 1:
        return f"At {shots[0]} shots, over all seeds."
    each = ", ".join(f"{name} at {method.shots}" for name, method in methods.items())
    return f"Over all seeds, with {each} shots."


def _class_figures(
    methods: Mapping[str, MethodEvidence], labels: list[str], order: list[str]
) -> Iterator[Captioned]:
    setting, count = _setting(methods), len(labels)
    caption = f"{setting} Percent of each true class."
    if count > score_figures.MOST_CLASSES_IN_A_MATRIX:
        caption += f" The most confused of {count:,} classes."
    yield Captioned(
        "confusion", "Confusion", caption, score_figures.confusion_matrices(methods, labels)
    )

    caption = setting
    if count > score_figures.MOST_CLASSES_IN_RECALL:
        caption += f" The hardest of {count:,} classes."
    figure = score_figures.recall_by_class(methods, labels, order)
    yield Captioned("recall", "Recall by class", caption, figure)

    caption = (
        f"{setting} Points below the diagonal are overconfident. Nearly empty bins are left out."
    )
    yield Captioned(
        "reliability", "Reliability", caption, score_figures.reliability(methods, order)
    )


def _layer_figures(
    methods: Mapping[str, MethodEvidence], labels: list[str], sample: Sample | None
) -> Iterator[Captioned]:
    layered = [name for name, method in methods.items() if method.runs[0].layer_scores]
    if not layered:
        return
    name = "tcla" if "tcla" in layered else layered[-1]
    tcla = methods[name]
    caption = "Each bar is a block's mean score; above it, the share of seeds that chose it."
    figure = layer_figures.layer_scores(tcla)
    yield Captioned(
        "layers", f"Layers that {name} chose", f"{_setting({name: tcla})} {caption}", figure
    )

    hardest = np.argsort(score_figures.recalls(tcla, len(labels)), kind="stable")[: len(COLOURS)]
    if sample and (maps := layer_figures.layer_maps(tcla, sample, labels, sorted(hardest))):
        caption = "t-SNE of a sample of test images."
        if len(labels) > len(COLOURS):
            caption += " The hardest classes."
        yield Captioned("tsne", "Those layers beside the last", caption, maps)
