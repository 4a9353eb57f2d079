"""Methods by shots, as text, Markdown and LaTeX."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from adapters.study.results import Cell, Estimate, Metric, Results

if TYPE_CHECKING:
    import pandas as pd

METRIC_NAMES = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "macro_f1": "macro F1",
    "auroc": "AUROC",
    "calibration_error": "calibration error",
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
        lines = [f"| {' | '.join(cells)} |" for cells in (self.header, rule, *rows)]
        return "\n".join([_markdown(self.caption), "", *lines])

    def as_latex(self) -> str:
        """Needs the booktabs package."""
        rows = self._escaped(_latex, r"\textbf{", "}")
        return "\n".join(
            [
                rf"\begin{{table}}\centering\caption{{{_latex(self.caption)}}}",
                rf"\begin{{tabular}}{{l{'r' * (len(self.header) - 1)}}}\toprule",
                " & ".join(self.header) + r" \\ \midrule",
                *(" & ".join(cells) + r" \\" for cells in rows),
                r"\bottomrule\end{tabular}\end{table}",
            ]
        )

    def _escaped(self, escape: Callable[[str], str], bold: str, end_bold: str) -> list[list[str]]:
        cells = [[escape(text) for text in row] for row in self.rows]
        for row, column in self.best:
            cells[row][column] = bold + cells[row][column] + end_bold
        return cells


def score_tables(results: Results, metric: Metric | None = None) -> list[ScoreTable]:
    metric = metric or results.metric
    what = f"{METRIC_NAMES[metric]} in %"
    sign = -1 if metric == "calibration_error" else 1
    return _tables(results.summary(metric), what, "{:.1f}", best_sign=sign)


def difference_tables(results: Results) -> list[ScoreTable]:
    """Each method against its data set's leader, the one with the best mean over the cells it ran."""
    summary, differences = results.summary(), results.differences()
    sign = -1 if results.metric == "calibration_error" else 1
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
        tables += _tables(against, what, "{:+.1f}", best_sign=0)
    return tables


def _tables(
    estimates: Mapping[Cell, Estimate], what: str, style: str, best_sign: int
) -> list[ScoreTable]:
    grouped: dict[tuple[str, float], dict[tuple[str, int], Estimate]] = defaultdict(dict)
    for cell, estimate in estimates.items():
        grouped[cell.dataset, cell.label_noise][cell.method, cell.shots] = estimate
    tables = []
    for (dataset, noise), cells in grouped.items():
        shots = sorted({k for _, k in cells})
        methods = list(dict.fromkeys(method for method, _ in cells))
        rows = [[m, *(_shown(cells.get((m, k)), style) for k in shots)] for m in methods]
        best = set()
        for column, k in enumerate(shots if best_sign and len(methods) > 1 else [], 1):
            ranked = {
                r: best_sign * cells[m, k].mean for r, m in enumerate(methods) if (m, k) in cells
            }
            best |= {(r, column) for r, mean in ranked.items() if mean == max(ranked.values())}
        counts = sorted({estimate.seeds for estimate in cells.values()})
        seeds = " to ".join(map(str, dict.fromkeys((counts[0], counts[-1]))))
        spread = f"mean ± 95% interval over {seeds} seeds" if counts[-1] > 1 else "one seed"
        noisy = f", {noise:.0%} of the labels wrong" if noise else ""
        header = ["method", *(f"{k} shot{'s' * (k != 1)}" for k in shots)]
        tables.append(
            ScoreTable(
                dataset, f"{dataset}{noisy}: {what}, {spread}", header, rows, frozenset(best)
            )
        )
    return tables


def _shown(estimate: Estimate | None, style: str) -> str:
    if estimate is None:
        return "n/a"
    mean = style.format(100 * estimate.mean)
    return mean if estimate.interval is None else f"{mean} ± {100 * estimate.interval:.1f}"


def _markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|#&$~])", r"\\\1", " ".join(text.split()))


def _latex(text: str) -> str:
    return text.translate(LATEX_TEXT)
