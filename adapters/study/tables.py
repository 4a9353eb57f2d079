"""The tables of a study: methods by shots, methods by data sets, and paired differences."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from adapters.study.leads import Setting, Standing, main_settings, setting_of, standings
from adapters.study.results import (
    ALL_SETS,
    Cell,
    Estimate,
    Measure,
    Results,
    Run,
    paired_difference,
)
from adapters.study.score_table import ScoreTable

BASE_TO_NEW: tuple[Measure, ...] = ("accuracy", "new_accuracy", "harmonic_mean")
METRIC_NAMES = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "macro_f1": "macro F1",
    "auroc": "AUROC",
    "calibration_error": "calibration error",
    "new_accuracy": "accuracy on the new classes",
    "harmonic_mean": "harmonic mean of the two accuracies",
}
BOLD = (
    "Bold marks a lead: on the seeds that they share, its paired 95% interval against every other "
    "method excludes zero."
)
NO_BOLD = "Nothing is bold, as no method leads every other by a paired 95% interval."


def all_tables(results: Results) -> list[ScoreTable]:
    return dataset_tables(results) + score_tables(results) + difference_tables(results)


def main_measures(results: Results) -> tuple[Measure, ...]:
    """The study's metric; or under base-to-new, that protocol's three."""
    return BASE_TO_NEW if results.is_base_to_new else (results.metric,)


def score_tables(results: Results, metric: Measure | None = None) -> list[ScoreTable]:
    """Methods by shots, for each data set and level of noise. By default, of the main measures."""
    if metric is None:
        return [table for each in main_measures(results) for table in score_tables(results, each)]
    found, tables = standings(results, metric), []
    for (dataset, noise), cells in _by_dataset_and_noise(results.summary(metric)).items():
        runs = [run for run in results.runs if (run.dataset, run.label_noise) == (dataset, noise)]
        title = f"{results.title(dataset)}{noisy(noise)}{in_fact(runs)}: {measure_name(results, metric)} in %"
        if runs and metric not in BASE_TO_NEW[1:]:  # no run counts the new classes' images
            title += f" on {span(run.queries for run in runs)} test images"
            title += f" of {runs[0].test}" if runs[0].test else ""
        tables.append(_table(dataset, title, cells, _shot_columns(cells), "{:.1f}", found))
    return tables


def dataset_tables(results: Results) -> list[ScoreTable]:
    """Methods by data sets, for each number of shots, as papers print them. One data set has none."""
    headings = {run.dataset: results.title(run.dataset) for run in results.runs}
    if len(headings) < 2:
        return []
    headings[ALL_SETS] = "mean"
    measure = results.deciding_measure
    grouped: dict[tuple[float, int], dict[Cell, Estimate]] = defaultdict(dict)
    for cell, estimate in results.summary(measure).items():
        if cell.dataset in headings:
            grouped[cell.label_noise, cell.shots][cell] = estimate
    found, tables = standings(results, measure), []
    for (noise, shots), cells in sorted(grouped.items()):
        runs = [run for run in results.runs if (run.label_noise, run.shots) == (noise, shots)]
        title = f"At {counted(shots, 'shot')}{noisy(noise)}{in_fact(runs)}: {METRIC_NAMES[measure]} in %"
        columns = {Setting(name, noise, shots): heading for name, heading in headings.items()}
        tables.append(_table(ALL_SETS, title, cells, columns, "{:.1f}", found))
    return tables


def difference_tables(results: Results) -> list[ScoreTable]:
    """Each method less the one that is ahead at its data set's main setting."""
    measure = results.deciding_measure
    found, scores = standings(results, measure), results.scores(measure)
    first = {name: found[setting].first for name, setting in main_settings(found).items()}
    differences = {}
    for cell, own in scores.items():
        reference = cell._replace(method=first[cell.dataset])
        if cell != reference and (difference := paired_difference(own, scores.get(reference, {}))):
            differences[cell] = difference
    # The two ways of a labelling loop share a seed, but not their images.
    pairing = "seed" if any(run.pick for run in results.runs) else "draw"
    tables = []
    for (dataset, noise), cells in _by_dataset_and_noise(differences).items():
        runs = [run for run in results.runs if (run.dataset, run.label_noise) == (dataset, noise)]
        title = (
            f"{results.title(dataset)}{noisy(noise)}{in_fact(runs)}: points of "
            f"{METRIC_NAMES[measure]} against {first[dataset]}, paired by {pairing}"
        )
        tables.append(_table(dataset, title, cells, _shot_columns(cells), "{:+.1f}", found={}))
    return tables


def measure_name(results: Results, measure: Measure) -> str:
    is_of_base_classes = results.is_base_to_new and measure not in BASE_TO_NEW[1:]
    return METRIC_NAMES[measure] + (" on the base classes" if is_of_base_classes else "")


def span(counts: Iterable[int]) -> str:
    """Such as "3", or "725 to 777"."""
    ordered = sorted(counts)
    lowest, highest = ordered[0], ordered[-1]
    return f"{lowest:,}" if lowest == highest else f"{lowest:,} to {highest:,}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def percent(share: float) -> str:
    return f"{100 * share:g}%"


def noisy(share: float) -> str:
    """What follows a name or a number of shots, if some labels were made wrong."""
    return f", {percent(share)} of the labels wrong" if share else ""


def in_fact(runs: Iterable[Run]) -> str:
    """What follows a level of noise, if whole labels could not come within a point of it."""
    shares = [
        (r.wrong_labels / r.labels_used, r.label_noise)
        for r in runs
        if r.label_noise and r.labels_used
    ]
    if all(abs(real - asked) <= 0.01 for real, asked in shares):
        return ""
    lowest, highest = (percent(round(pick(shares)[0], 3)) for pick in (min, max))
    return f" (in fact {lowest})" if lowest == highest else f" (in fact {lowest} to {highest})"


def _by_dataset_and_noise(
    estimates: Mapping[Cell, Estimate],
) -> dict[tuple[str, float], dict[Cell, Estimate]]:
    grouped: dict[tuple[str, float], dict[Cell, Estimate]] = defaultdict(dict)
    for cell, estimate in estimates.items():
        grouped[cell.dataset, cell.label_noise][cell] = estimate
    return grouped


def _shot_columns(cells: Collection[Cell]) -> dict[Setting, str]:
    return {setting: counted(setting.shots, "shot") for setting in sorted(map(setting_of, cells))}


def _table(
    dataset: str,
    title: str,
    cells: Mapping[Cell, Estimate],
    columns: Mapping[Setting, str],
    style: str,
    found: Mapping[Setting, Standing],
) -> ScoreTable:
    """columns: each one's heading. found: the standings that decide what is bold, if anything is."""
    methods = list(dict.fromkeys(cell.method for cell in cells))
    rows = [
        [method, *(_shown(cells.get(Cell(*setting, method)), style) for setting in columns)]
        for method in methods
    ]
    best = frozenset(
        (methods.index(found[setting].first), column)
        for column, setting in enumerate(columns, 1)
        if setting in found and found[setting].leads
    )
    note = ""
    if found and len(methods) > 1:
        note = BOLD if best else NO_BOLD
    seeds = [estimate.seeds for estimate in cells.values()]
    spread = f"mean ± 95% interval over {span(seeds)} seeds" if max(seeds) > 1 else "one seed"
    header = ["method", *columns.values()]
    return ScoreTable(dataset, f"{title}, {spread}", header, rows, best, note)


def _shown(estimate: Estimate | None, style: str) -> str:
    if estimate is None:
        return "n/a"
    mean = style.format(100 * estimate.mean)
    return mean if estimate.interval is None else f"{mean} ± {100 * estimate.interval:.1f}"
