"""How a study was run, as a paragraph for a paper's methods, and command by command."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from adapters.episodes.draws import FEW_VALIDATION_SHOTS
from adapters.report.answer import joined
from adapters.report.sweep_figures import sweeps_among
from adapters.study.log import StudyLog
from adapters.study.results import Results
from adapters.study.tables import counted, in_fact, percent, span

MOST_CLASSES_NAMED = 7
VALIDATION = {
    "none": "No further labels were used for tuning.",
    "few": f"Methods could tune on up to {FEW_VALIDATION_SHOTS} further labels per class.",
    "full": "Methods could tune on the whole validation split.",
}
STATISTICS = (
    "Scores are means over seeds, with 95% t intervals. A method is said to lead when its paired "
    "interval against every other method, on the seeds that both ran, excludes zero. The intervals "
    "cover the draw of the labelled images, not the sampling of the data set, and are not corrected "
    "for comparing at several settings."
)


def methods_paragraph(results: Results, record: StudyLog) -> str:
    """All of it comes from the runs, since a folder may hold those of many commands."""
    versions = dict.fromkeys(each["versions"]["featcache"] for each in record.commands.values())
    encoders = dict.fromkeys(
        encoder["name"]
        for described in record.caches.values()
        for encoder in (described["encoder"], *described.get("more_encoders", []))
    )
    methods = dict.fromkeys(
        run.method.removesuffix(f", {run.pick} labelling") for run in results.runs
    )
    sentences = [
        f"We ran {joined(methods)} with featcache {joined(versions)}, on frozen "
        f"features from {joined(name.removeprefix('features from ') for name in encoders)}.",
        *(_task(name, described) for name, described in record.caches.items()),
        *_labels_given(results),
        STATISTICS,
    ]
    if sweeps_among(results.methods):
        sentences.append(
            "An option's values were compared on test images, which flatters the best."
        )
    return " ".join(sentences)


def runs_by_command(record: StudyLog) -> list[tuple[dict[str, Any], int]]:
    """Each command that added to the study, and how many runs it made."""
    counts = Counter(record.details[key]["command"] for key in record.runs)
    return [(record.commands[key], count) for key, count in counts.items()]


def _task(name: str, described: dict[str, Any]) -> str:
    """A study of format 1 or 2 recorded less, so less is said of it."""
    title = (
        f"The data set {name}, where {where},"
        if (where := described.get("where"))
        else f"The data set {name}"
    )
    if "labelled_images" in described:
        sentence = f"{title} has {counted(described['labelled_images'], 'labelled image')}"
    else:
        sentence = f"{title} has {counted(described['images'], 'image')}"
    if target := described.get("target"):
        sentence += f"; the column {target} was predicted"
    if classes := described.get("classes"):
        sentence += f"; methods were fitted on {_classes(classes)}"
        if len(described["scored_classes"]) < len(classes):
            sentence += f", and scored among the test set's {_classes(described['scored_classes'])}"
    if new := described.get("new_classes"):
        sentence += f", and then also scored among {_classes(new, 'new classes')}"
    if tables := described.get("label_tables"):
        sentence += f"; {joined(tables)} amended the cache's table"
    return f"{sentence}."


def _classes(labels: list[str], noun: str = "classes") -> str:
    named = f" ({'; '.join(labels)})" if len(labels) <= MOST_CLASSES_NAMED else ""
    return f"{len(labels):,} {noun}{named}"


def _labels_given(results: Results) -> Iterator[str]:
    runs = results.runs
    if drawn := sorted({run.shots for run in runs if run.shots and not run.pick}):
        images = "image" if drawn == [1] else "images"
        yield (
            f"Each seed drew {joined(drawn)} labelled {images} per class (shots) at random, the "
            "same for every method."
        )
    if picked := sorted({run.shots for run in runs if run.pick}):
        yield (
            f"A simulated labelling loop asked for a mean of {joined(picked)} labels per class "
            "(shots), by suggestion or at random, so those two have different images for one seed."
        )
    cells = {(run.dataset, run.method, run.shots) for run in runs if run.shots}
    if len(cells) < math.prod(map(len, map(set, zip(*cells, strict=True)))) and cells:
        yield "Not every method ran on every data set at every number of shots."
    if with_pool := [name for name in results.methods if name.startswith("layer-ridge-pool")]:
        yield f"{joined(with_pool)} also learnt from unlabelled training images."
    yield _seeds(results)
    if views := {run.views for run in runs if run.views}:
        yield f"Methods that use crops had {span(views)} of each labelled image."
    if noise := sorted({run.label_noise for run in runs} - {0}):
        shares = joined(map(percent, noise))
        yield (
            f"To test label noise, {shares} of those labels were made wrong, rounded to a whole "
            f"number but never to none{in_fact(runs)}."
        )
    yield VALIDATION[runs[0].validation]
    if results.is_base_to_new:
        as_zero_shot = [run.method for run in runs if "new_classes=zero-shot" in run.notes]
        if as_zero_shot:
            yield f"On the new classes, zero-shot stood in for {joined(dict.fromkeys(as_zero_shot))}."
        yield "Methods are ranked by the harmonic mean of their accuracies on base and new classes."


def _seeds(results: Results) -> str:
    in_cell = Counter((run.method, run.dataset, run.label_noise, run.shots) for run in results.runs)
    counts = defaultdict(set)
    for (method, *_), count in in_cell.items():
        counts[method].add(count)
    if len(set(in_cell.values())) == 1:
        return f"Each setting had {counted(max(in_cell.values()), 'seed')}."
    each = joined(f"{span(own)} for {method}" for method, own in counts.items())
    return f"The number of seeds differs: {each}."
