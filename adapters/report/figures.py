"""Which figures a study has, and what each one says."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from adapters.report import layer_figures, score_figures, sweep_figures
from adapters.report.style import COLOURS, styled
from adapters.study.evidence import MethodEvidence
from adapters.study.log import StudyLog
from adapters.study.results import Results
from adapters.study.sweep import Sample
from adapters.study.tables import counted, in_fact, percent, span

SWEEP_CAPTION = "These are test scores. To report the best of them would flatter the method."
MAPS_NAME, MAPS_TITLE = "tsne", "Chosen layers beside the last"
Methods = Mapping[str, MethodEvidence]


class Captioned(NamedTuple):
    """A figure, with the end of its files' `name`, and what the page says of it."""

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
            runs = [run for run in results.runs if run.dataset == name] or results.runs
            noise = min(run.label_noise for run in runs)
            has_noise = any(run.label_noise for run in runs)
            caption = "Means over seeds. Where the draws differ, bars are 95% t intervals."
            if real := in_fact(runs):
                caption += f" The shares of wrong labels are those asked for{real}."
            if any(run.pick for run in runs):
                caption += (
                    " A labelling loop's labels per class are a mean: the classes are unequal."
                )
            found[name] = [Captioned("shots", "Score against shots", caption, figure)]
            if swept := sweep_figures.score_against_option(results, name):
                caption = f"With {_labels(noise)}. {SWEEP_CAPTION}" if has_noise else SWEEP_CAPTION
                found[name].append(Captioned("sweep", "Score against an option", caption, swept))
            if methods := record.evidence(name):
                labels = record.caches[name]["scored_classes"]
                said = partial(shown_runs, results, name)
                found[name] += _class_figures(methods, labels, results.methods, said)
                found[name] += _layer_figures(methods, labels, samples.get(name), said)
    return found


def names_in(results: Results, record: StudyLog) -> list[str]:
    """All of the user's text that a figure may show."""
    classes = [
        label for cache in record.caches.values() for label in cache.get("scored_classes", ())
    ]
    return [*record.caches, *results.methods, *classes]


def shown_runs(results: Results, dataset: str, methods: Methods) -> str:
    """The sentences that say which runs a figure or a list shows of those methods."""
    has_noise = any(run.label_noise for run in results.runs if run.dataset == dataset)
    by_setting = defaultdict(list)
    for name, method in methods.items():
        noise = f" with {_labels(method.label_noise)}" if has_noise else ""
        by_setting[counted(method.shots, "shot") + noise].append(name)
    if len(by_setting) == 1:
        settings = next(iter(by_setting))
    else:
        settings = "; at ".join(f"{at} for {', '.join(names)}" for at, names in by_setting.items())
    seeds = span(len(method.runs) for method in methods.values())
    classes = " Of the base classes alone." if results.is_base_to_new else ""
    return f"At {settings}, over {seeds} {'seed' if seeds == '1' else 'seeds'}.{classes}"


def _labels(noise: float) -> str:
    return f"{percent(noise)} of the labels wrong" if noise else "no label made wrong"


def _class_figures(
    methods: Methods, labels: list[str], order: list[str], said: Callable[[Methods], str]
) -> Iterator[Captioned]:
    count, names = len(labels), list(methods)
    per_figure = score_figures.matrices_in_a_row(count) ** 2
    for number, start in enumerate(range(0, len(names), per_figure), 1):
        some = {name: methods[name] for name in names[start : start + per_figure]}
        caption = f"{said(some)} Percent of each true class; blank is under 0.5."
        if count > score_figures.MOST_CLASSES_IN_A_MATRIX:
            caption += f" The most confused of {count:,} classes, so a row may not add up to 100."
        figure = score_figures.confusion_matrices(some, labels)
        if number == 1:
            yield Captioned("confusion", "Confusion", caption, figure)
        else:
            yield Captioned(f"confusion-{number}", "Confusion, continued", caption, figure)

    caption = said(methods)
    if count > score_figures.MOST_CLASSES_IN_RECALL:
        caption += f" The hardest {score_figures.MOST_CLASSES_IN_RECALL} of {count:,} classes."
    figure = score_figures.recall_by_class(methods, labels, order)
    yield Captioned("recall", "Recall by class", caption, figure)

    caption = "Points below the diagonal are overconfident. Nearly empty bins are left out."
    figure = score_figures.reliability(methods, order)
    yield Captioned("reliability", "Reliability", f"{said(methods)} {caption}", figure)


def _layer_figures(
    methods: Methods, labels: list[str], sample: Sample | None, said: Callable[[Methods], str]
) -> Iterator[Captioned]:
    layered = [name for name, method in methods.items() if method.runs[0].layer_scores]
    if not layered:
        return
    name = "tcla" if "tcla" in layered else layered[-1]
    tcla, runs = methods[name], said({name: methods[name]})
    caption = "Each bar is a block's mean score; above it, the share of seeds that chose it."
    figure = layer_figures.layer_scores(tcla)
    yield Captioned("layers", f"Layers that {name} chose", f"{runs} {caption}", figure)

    hardest = np.argsort(score_figures.recalls(tcla, len(labels)), kind="stable")[: len(COLOURS)]
    if sample and (maps := layer_figures.layer_maps(tcla, sample, labels, sorted(hardest))):
        caption = f"t-SNE of a sample of test images, at the layers that {name} chose most often."
        if len(labels) > len(COLOURS):
            caption += f" The hardest {len(COLOURS)} of {len(labels):,} classes."
        yield Captioned(MAPS_NAME, MAPS_TITLE, f"{caption} {runs}", maps)
