"""A table of scores, and how it is written as text, Markdown and LaTeX."""

import math
import re
import textwrap
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

LATEX_TEXT = str.maketrans(
    {mark: "\\" + mark for mark in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}"}
    | {"*": "{*}", "±": r"$\pm$", "\n": " ", "\r": " "}
    | {"≥": r"$\geq$", "≤": r"$\leq$"}
)
# What fits the text of LaTeX's `article`: columns of scores, and characters in a line of a name.
LATEX_COLUMNS, METHOD_CHARACTERS, HEADING_CHARACTERS = 5, 17, 10


@dataclass(frozen=True)
class ScoreTable:
    """A row for each method. `best` holds the (row, column) of the cells to set in bold.

    `note` says what bold means, and follows the caption wherever bold can be shown.
    """

    dataset: str
    caption: str
    header: list[str]
    rows: list[list[str]]
    best: frozenset[tuple[int, int]] = frozenset()
    note: str = ""

    @property
    def full_caption(self) -> str:
        return f"{self.caption}. {self.note}".strip()

    def parts(self, most_columns: int) -> list["ScoreTable"]:
        """The table, cut into the fewest equal parts that have at most so many columns of scores."""
        scores = range(1, len(self.header))
        size = math.ceil(len(scores) / math.ceil(len(scores) / most_columns))
        first, *rest = (
            self._with_columns([0, *scores[at : at + size]]) for at in range(0, len(scores), size)
        )
        return [first, *(replace(part, caption=f"{self.caption} (continued)") for part in rest)]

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
        rows = [list(map(_markdown, row)) for row in self.rows]
        for row, column in self.best:
            rows[row][column] = f"**{rows[row][column]}**"
        lines = [f"| {' | '.join(cells)} |" for cells in (map(_markdown, self.header), rule, *rows)]
        return "\n".join([_markdown(self.full_caption), "", *lines])

    def as_latex(self) -> str:
        """Needs the booktabs package. A table that is too wide for `article` becomes several."""
        return "\n\n".join(part._one_latex_table() for part in self.parts(LATEX_COLUMNS))

    def _one_latex_table(self) -> str:
        header = [_latex_lines(heading, HEADING_CHARACTERS, "r", "b") for heading in self.header]
        rows = [
            [_latex_lines(method, METHOD_CHARACTERS, "l", "t"), *map(_latex_score, scores)]
            for method, *scores in self.rows
        ]
        for row, column in self.best:
            rows[row][column] = rf"\textbf{{{rows[row][column]}}}"
        return "\n".join(
            [
                rf"\begin{{table}}\centering\caption{{{_latex(self.full_caption)}}}",
                r"\smallskip\small\setlength{\tabcolsep}{3pt}",
                rf"\begin{{tabular}}{{@{{}}l{'r' * (len(header) - 1)}@{{}}}}\toprule",
                " & ".join(header) + r" \\ \midrule",
                *(" & ".join(cells) + r" \\" for cells in rows),
                r"\bottomrule\end{tabular}\end{table}",
            ]
        )

    def _with_columns(self, columns: list[int]) -> "ScoreTable":
        return replace(
            self,
            header=[self.header[at] for at in columns],
            rows=[[row[at] for at in columns] for row in self.rows],
            best=frozenset((row, columns.index(at)) for row, at in self.best if at in columns),
        )


def lines_of(name: str, characters: int) -> list[str]:
    """A name cut into lines: at spaces, at hyphens, and before a method's `+option=`."""
    may_break = "\v"  # white space to textwrap, which no name has a use for
    marked = re.sub(r"(?=\+\w+=)", may_break, name)
    lines = textwrap.wrap(marked, characters, replace_whitespace=False)
    return [line.replace(may_break, "") for line in lines]


def _markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|#&$~])", r"\\\1", " ".join(text.split()))


def _latex(text: str) -> str:
    return text.translate(LATEX_TEXT)


def _latex_lines(name: str, characters: int, side: str, level: str) -> str:
    """A long name on several lines. `side` is l or r, and `level` the line, t or b, that aligns."""
    if len(name) <= characters:
        return _latex(name)
    lines = r"\\".join(map(_latex, lines_of(name, characters)))
    return rf"\begin{{tabular}}[{level}]{{@{{}}{side}@{{}}}}{lines}\end{{tabular}}"


def _latex_score(cell: str) -> str:
    mean, _, interval = cell.replace("-", "$-$").partition(" ± ")
    return rf"{mean}\,{{\scriptsize$\pm${interval}}}" if interval else mean
