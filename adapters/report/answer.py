"""The sentences that open a study's report: which method leads, and what it was tested on."""

from collections import defaultdict
from collections.abc import Iterable

from adapters.study.leads import ROUNDING, Setting, Standing, main_settings, standings
from adapters.study.log import StudyLog
from adapters.study.results import Cell, Estimate, Measure, Results
from adapters.study.tables import METRIC_NAMES, counted, in_fact, percent, span

# By a data set's `tested_on`. Studies of formats 1 and 2 did not record it.
TEST_IMAGES = {
    "test split": "They come from its test split.",
    "val split": "They come from its validation split, since it has no labelled test split.",
    "every image": "It has no test split, so all of its labelled images were scored.",
    "the rest": "It has no splits, so they are all but those that the run drew, and their copies.",
    "half of the groups": (
        "It has no splits, so each seed tests on half of the groups (such as patients), and draws "
        "from the others."
    ),
    "half of the images": (
        "It has no splits, so each seed tests on half of the images, and draws from the others."
    ),
}
WHY_THE_COUNT_VARIES = {
    "the rest": "So the count varies with the shots and the draw.",
    "half of the groups": "The count varies since the groups differ in size.",
    "half of the images": "The count varies since copies of a picture stay together.",
}
WITHOUT_SPLITS = "The count varies since there are no splits, so it depends on the draw."


def answers(results: Results, record: StudyLog) -> list[str]:
    """A paragraph for each data set, with the means over several first."""
    measure = results.deciding_measure
    found, summary = standings(results, measure), results.summary(measure)
    has_noise = any(run.label_noise for run in results.runs)
    paragraphs = {}
    for name, main in main_settings(found).items():
        standing = found[main]
        score = _score(measure, summary[Cell(*main, standing.first)])
        others = {s: found[s] for s in found if s.dataset == name and s != main}
        on = results.title(name) if name in record.caches else f"the {name}"
        runs = (
            run for run in results.runs if Setting(run.dataset, run.label_noise, run.shots) == main
        )
        opening = f"On {on}, at {_at([main.shots], main.label_noise, has_noise)}{in_fact(runs)}"
        sentences = [_verdict(opening, standing, score), *_elsewhere(others, has_noise)]
        if name in record.caches:
            sentences.append(_test_images(results, record, name))
        paragraphs[name] = " ".join(sentences)
    return [paragraphs[name] for name in sorted(paragraphs, key=lambda name: name in record.caches)]


def joined(words: Iterable[object]) -> str:
    """Such as "a, b and c"."""
    *others, last = map(str, words)
    return f"{', '.join(others)} and {last}" if others else last


def _verdict(opening: str, standing: Standing, score: str) -> str:
    first, beaten = standing.first, standing.beaten
    if not standing.margins:
        return f"{opening}, {first} has {score}, and no rival."
    # The rival that matters is the nearest of those that it does not beat, or else of all.
    rivals = [method for method in standing.margins if method not in beaten] or beaten
    margins = {method: margin for method in rivals if (margin := standing.margins[method])}
    if not margins:
        return f"{opening}, {first} has {score}. It shares no seed with {joined(rivals)}."
    rival = min(margins, key=lambda method: margins[method].mean)
    against = _against(rival, margins[rival])
    if standing.leads:
        rest = " So does its interval against every other method." if len(beaten) > 1 else ""
        return f"{opening}, {first} leads, with {score}. {against}{rest}"
    rest = f" Its paired interval against {joined(beaten)} does exclude zero." if beaten else ""
    has = "is ahead, with" if margins[rival].mean > ROUNDING else "has"
    return f"{opening}, no method leads clearly. {first} {has} {score}. {against}{rest}"


def _score(measure: Measure, estimate: Estimate) -> str:
    name = "base-to-new harmonic mean" if measure == "harmonic_mean" else METRIC_NAMES[measure]
    article = "an" if name[0] in "aA" else "a"
    score = f"{article} {name} of {100 * estimate.mean:.1f}%"
    seeds = counted(estimate.seeds, "seed")
    if estimate.interval is None:
        return f"{score} ({seeds})"
    return f"{score} (± {100 * estimate.interval:.1f}, 95% interval over {seeds})"


def _against(rival: str, margin: Estimate) -> str:
    shared = f"the {counted(margin.seeds, 'seed')} that they share"
    if abs(margin.mean) <= ROUNDING:
        gap = f"On {shared}, it is level with {rival}"
    else:
        side = "better" if margin.mean > 0 else "worse"
        gap = f"On {shared}, it is {_points(abs(margin.mean))} points {side} than {rival}"
    if margin.interval is None:
        return f"{gap}; an interval would need draws that differ."
    low, high = margin.mean - margin.interval, margin.mean + margin.interval
    holds = "excludes" if low > ROUNDING or high < -ROUNDING else "includes"
    return f"{gap}, and the paired 95% interval, {_points(low)} to {_points(high)}, {holds} zero."


def _points(fraction: float) -> str:
    """In percentage points. One that is nearly zero gets the digits that show its side."""
    if abs(fraction) <= ROUNDING:
        return "0.0"
    points = 100 * fraction
    return f"{points:.1f}" if abs(points) >= 0.05 else f"{points:.1g}"


def _elsewhere(found: dict[Setting, Standing], has_noise: bool) -> list[str]:
    """A sentence for each level of noise, on who leads at the other numbers of shots."""
    shots: dict[float, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for setting, standing in sorted(found.items()):
        if standing.margins:
            verdict = f"{standing.first} leads" if standing.leads else "no method leads clearly"
            shots[setting.label_noise][verdict].append(setting.shots)
    return [
        "At " + "; at ".join(f"{_at(k, noise, has_noise)}, {v}" for v, k in verdicts.items()) + "."
        for noise, verdicts in shots.items()
    ]


def _at(shots: list[int], noise: float, has_noise: bool) -> str:
    at = "1 shot" if shots == [1] else f"{joined(shots)} shots"
    return f"{at} with {percent(noise)} of the labels wrong" if has_noise else at


def _test_images(results: Results, record: StudyLog, name: str) -> str:
    runs = [run for run in results.runs if run.dataset == name]
    tested_on = record.caches[name].get("tested_on", "")
    counts = {run.queries for run in runs}
    images = "images of the base classes" if results.is_base_to_new else "images"
    source = runs[0].test or name
    subset = f" where {results.subsets[name]}" if results.subsets.get(name) else ""
    sentences = [f"Each run was tested on {span(counts)} {images} from {source}{subset}."]
    if tested_on:
        sentences.append(TEST_IMAGES[tested_on])
    if len(counts) > 1:
        sentences.append(WHY_THE_COUNT_VARIES.get(tested_on, WITHOUT_SPLITS))
    return " ".join(sentences)
