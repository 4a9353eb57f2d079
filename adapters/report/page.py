"""Writes report.html: one page with every figure inside it, and no script."""

import base64
import io
import json
import warnings
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Any, get_args

import jinja2
import matplotlib
import numpy as np
from matplotlib.figure import Figure

from adapters.report import layer_figures, score_figures
from adapters.report.evidence import Evidence
from adapters.report.style import COLOURS, STYLE
from adapters.sweep.results import Metric, Results
from adapters.sweep.tables import Table, difference_tables, score_tables
from featcache.store.atomic import atomic_file, write_text

ROUTES_SHOWN = 12
DOTS_PER_INCH = 144


@dataclass(frozen=True)
class Picture:
    title: str
    caption: str
    png: str
    width: int


@dataclass
class Section:
    """A data set, or a mean over several, which has no evidence."""

    name: str
    file_prefix: Path
    evidence: Evidence | None
    scores: list[Table]
    differences: list[Table]
    other_metrics: list[Table]
    pictures: list[Picture] = field(default_factory=list)
    routes: dict[str, list[tuple[str, str, float]]] = field(default_factory=dict)

    def add(self, figure: Figure | None, slug: str, title: str, caption: str) -> None:
        """Put the figure in the page, and save it as PNG and PDF."""
        if figure is None:
            return
        png = io.BytesIO()
        figure.savefig(png, format="png", dpi=DOTS_PER_INCH)
        figure.set_layout_engine("none")  # laid out once is enough
        with atomic_file(Path(f"{self.file_prefix}-{slug}.png")) as file:
            file.write(png.getvalue())
        with atomic_file(Path(f"{self.file_prefix}-{slug}.pdf")) as file:
            figure.savefig(file, format="pdf")
        encoded = base64.b64encode(png.getvalue()).decode()
        self.pictures.append(Picture(title, caption, encoded, round(100 * figure.get_figwidth())))


def write_report(
    folder: Path, results: Results, evidence: list[Evidence], experiment: dict[str, Any]
) -> Path:
    by_name = {found.name: found for found in evidence}
    scores, differences = score_tables(results), difference_tables(results)
    others = [t for m in get_args(Metric) if m != results.metric for t in score_tables(results, m)]
    names = sorted(
        dict.fromkeys(table.dataset for table in scores), key=lambda name: name in by_name
    )
    sections = []
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", "Glyph .* missing"
        )  # the page's tables still show the name
        for number, name in enumerate(names, 1):
            slug = "".join(c if c.isalnum() and c.isascii() else "-" for c in name)[:40]
            section = Section(
                name,
                folder / "figures" / f"featcache-{number}-{slug}",
                by_name.get(name),
                scores=[table for table in scores if table.dataset == name],
                differences=[table for table in differences if table.dataset == name],
                other_metrics=[table for table in others if table.dataset == name],
            )
            figure = score_figures.score_against_shots(results, name)
            section.add(
                figure, "shots", "Score against shots", "Bars are 95% t intervals over seeds."
            )
            if section.evidence:
                _add_details(section, section.evidence, results.methods)
            sections.append(section)
    template = files(__package__).joinpath("report.html.jinja").read_text(encoding="utf-8")
    page = jinja2.Environment(autoescape=True, trim_blocks=True).from_string(template)
    settings = json.dumps(experiment, indent=1, default=str, ensure_ascii=False)
    write_text(
        folder / "report.html",
        page.render(sections=sections, experiment=experiment, settings=settings),
    )
    return folder / "report.html"


def _add_details(section: Section, evidence: Evidence, order: list[str]) -> None:
    methods, scored = evidence.methods, evidence.target.dataset
    labels = scored.labels
    at = f"At {max(method.shots for method in methods.values())} shots, over all seeds."
    cut = len(labels) > score_figures.MOST_CLASSES_IN_A_MATRIX
    section.add(
        score_figures.confusion_matrices(methods, labels),
        "confusion",
        "Confusion",
        f"{at} Percent of each true class."
        + cut * f" The most confused of {len(labels):,} classes.",
    )
    cut = len(labels) > score_figures.MOST_CLASSES_IN_RECALL
    section.add(
        score_figures.recall_by_class(methods, labels, order),
        "recall",
        "Recall by class",
        at + cut * f" The hardest of {len(labels):,} classes.",
    )
    section.add(
        score_figures.reliability(methods, order),
        "reliability",
        "Reliability",
        f"{at} Points below the diagonal are overconfident. Nearly empty bins are left out.",
    )
    if layered := [name for name, method in methods.items() if "layer_scores" in method.sums]:
        name = "tcla" if "tcla" in layered else layered[-1]
        section.add(
            layer_figures.layer_scores(methods[name]),
            "layers",
            f"Layers that {name} chose",
            f"{at} Each bar is a block's mean score; above it, the share of seeds that chose it.",
        )
        hardest = np.argsort(score_figures.recalls(methods[name]), kind="stable")[: len(COLOURS)]
        section.add(
            layer_figures.layer_maps(methods[name], scored, evidence.query, sorted(hardest)),
            "tsne",
            "Those layers beside the last",
            "t-SNE of a sample of test images."
            + (len(labels) > len(COLOURS)) * " The hardest classes.",
        )
    for name, method in methods.items():
        if "routes" in method.sums:
            section.routes[name] = _busiest_routes(method.sums["routes"], evidence.dataset.labels)


def _busiest_routes(routes: np.ndarray, labels: list[str]) -> list[tuple[str, str, float]]:
    """Pairs of classes, with their share of the weight that went to a runner-up."""
    between = np.triu(routes + routes.T, 1)
    busiest = np.argsort(-between, axis=None, kind="stable")[:ROUTES_SHOWN]
    pairs = zip(*np.unravel_index(busiest, between.shape), strict=True)
    return [
        (labels[a], labels[b], between[a, b] / between.sum()) for a, b in pairs if between[a, b]
    ]
