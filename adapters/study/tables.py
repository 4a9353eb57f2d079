"""Methods by shots, and by data sets, as text, Markdown and LaTeX."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from adapters.study.results import ALL_SETS, Cell, Estimate, Measure, Results, Run

if TYPE_CHECKING:
    import pandas as pd

Column = TypeVar("Column")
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
LATEX_TEXT = str.maketrans(
    {mark: "\\" + mark for mark in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}"}
    | {"*": "{*}", "±": r"$\pm$", "\n": " ", "\r": " "}
)


@dataclass(frozen=True)
class ScoreTable:
    """`best` holds the (row, column) of the cells to set in bold."""

    dataset: str
    caption: str
    header: list[str]
    rows: list[list[str]]
    best: frozenset[tuple[int, int]] = frozenset()

    def as_frame(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(self.rows, columns=self.header).set_index("method")

    def as_text(self) -> str:
        lines = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        body = [
            "  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])])
            for line in lines
        ]
        return "\n".join([self.caption, *body])

    def as_markdown(self) -> str:
        rule = ["---"] + ["---:"] * (len(self.header) - 1)
        rows = self._escaped(_markdown, "**", "**")
        lines = [f"| {' | '.join(cells)} |" for cells in (map(_markdown, self.header), rule, *rows)]
        return "\n".join([_markdown(self.caption), "", *lines])

    def as_latex(self) -> str:
        """Needs the booktabs package."""
        rows = self._escaped(_latex, r"\textbf{", "}")
        return "\n".join(
            [
                rf"\begin{{table}}\centering\caption{{{_latex(self.caption)}}}",
                rf"\begin{{tabular}}{{l{'r' * (len(self.header) - 1)}}}\toprule",
                " & ".join(map(_latex, self.header)) + r" \\ \midrule",
                *(" & ".join(cells) + r" \\" for cells in rows),
                r"\bottomrule\end{tabular}\end{table}",
            ]
        )

    def _escaped(self, escape: Callable[[str], str], bold: str, end_bold: str) -> list[list[str]]:
        cells = [[escape(text) for text in row] for row in self.rows]
        for row, column in self.best:
            cells[row][column] = bold + cells[row][column] + end_bold
        return cells


def score_tables(results: Results, metric: Measure | None = None) -> list[ScoreTable]:
    """With no `metric`, the study's own; or under base-to-new, that protocol's three."""
    if metric is None and results.is_base_to_new:
        return [table for each in BASE_TO_NEW for table in score_tables(results, each)]
    metric = metric or results.metric
    of_base = results.is_base_to_new and metric not in BASE_TO_NEW[1:]
    what = f"{METRIC_NAMES[metric]}{' on the base classes' * of_base} in %"
    sized = results.runs if metric not in BASE_TO_NEW[1:] else []
    return _by_shots(results.summary(metric), what, "{:.1f}", _sign(metric), sized)


def dataset_tables(results: Results) -> list[ScoreTable]:
    """Methods by data sets, for each number of shots, as papers print them. One data set has none."""
    names = list(dict.fromkeys(run.dataset for run in results.runs))
    metric: Measure = "harmonic_mean" if results.is_base_to_new else results.metric
    grouped: dict[tuple[float, int], dict[tuple[str, str], Estimate]] = defaultdict(dict)
    for cell, estimate in results.summary(metric).items() if len(names) > 1 else ():
        grouped[cell.label_noise, cell.shots][cell.method, cell.dataset] = estimate
    tables = []
    for (noise, shots), cells in sorted(grouped.items()):
        title = f"At {_shots(shots)}{_noisy(noise)}: {METRIC_NAMES[metric]} in %"
        columns = dict(zip([*names, ALL_SETS], [*names, "mean"], strict=True))
        tables.append(_table(ALL_SETS, title, cells, columns, "{:.1f}", _sign(metric)))
    return tables


def difference_tables(results: Results) -> list[ScoreTable]:
    """Each method against its data set's leader, the one with the best mean over the cells it ran."""
    summary, differences = results.summary(), results.differences()
    sign = _sign(results.metric)
    tables = []
    for dataset in dict.fromkeys(cell.dataset for cell in summary):
        means = defaultdict(list)
        for cell, estimate in summary.items():
            if cell.dataset == dataset:
                means[cell.method].append(sign * estimate.mean)
        leader = max(means, key=lambda method: (len(means[method]), sum(means[method])))
        against = {
            cell: estimate
            for (cell, other), estimate in differences.items()
            if other == leader and cell.dataset == dataset
        }
        what = f"points of {METRIC_NAMES[results.metric]} against {leader}, paired by draw"
        tables += _by_shots(against, what, "{:+.1f}", best_sign=0, runs=[])
    return tables


def _by_shots(
    estimates: Mapping[Cell, Estimate], what: str, style: str, best_sign: int, runs: Sequence[Run]
) -> list[ScoreTable]:
    """`runs` give the captions their test sets."""
    grouped: dict[tuple[str, float], dict[tuple[str, int], Estimate]] = defaultdict(dict)
    for cell, estimate in estimates.items():
        grouped[cell.dataset, cell.label_noise][cell.method, cell.shots] = estimate
    tables = []
    for (dataset, noise), cells in grouped.items():
        title = f"{dataset}{_noisy(noise)}: {what}"
        if own := [run for run in runs if run.dataset == dataset]:
            target = f" of {own[0].test}" if own[0].test else ""
            title += f" on {_span([run.queries for run in own])} test images{target}"
        columns = {k: _shots(k) for k in sorted({k for _, k in cells})}
        tables.append(_table(dataset, title, cells, columns, style, best_sign))
    return tables


def _table(
    dataset: str,
    title: str,
    cells: Mapping[tuple[str, Column], Estimate],
    columns: Mapping[Column, str],
    style: str,
    best_sign: int,
) -> ScoreTable:
    """cells: by method and column. columns: each one's heading."""
    methods = list(dict.fromkeys(method for method, _ in cells))
    rows = [[m, *(_shown(cells.get((m, key)), style) for key in columns)] for m in methods]
    best = set()
    for column, key in enumerate(columns if best_sign and len(methods) > 1 else [], 1):
        ranked = {
            r: best_sign * cells[m, key].mean for r, m in enumerate(methods) if (m, key) in cells
        }
        best |= {(r, column) for r, mean in ranked.items() if mean == max(ranked.values())}
    seeds = [estimate.seeds for estimate in cells.values()]
    spread = f"mean ± 95% interval over {_span(seeds)} seeds" if max(seeds) > 1 else "one seed"
    header = ["method", *columns.values()]
    return ScoreTable(dataset, f"{title}, {spread}", header, rows, frozenset(best))


def _sign(metric: Measure) -> int:
    return -1 if metric == "calibration_error" else 1


def _span(counts: Sequence[int]) -> str:
    return " to ".join(f"{count:,}" for count in dict.fromkeys((min(counts), max(counts))))


def _shots(count: int) -> str:
    return f"{count} shot{'s' * (count != 1)}"


def _noisy(share: float) -> str:
    return f", {share:.0%} of the labels wrong" if share else ""


def _shown(estimate: Estimate | None, style: str) -> str:
    if estimate is None:
        return "n/a"
    mean = style.format(100 * estimate.mean)
    return mean if estimate.interval is None else f"{mean} ± {100 * estimate.interval:.1f}"


def _markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|#&$~])", r"\\\1", " ".join(text.split()))


def _latex(text: str) -> str:
    return text.translate(LATEX_TEXT)
