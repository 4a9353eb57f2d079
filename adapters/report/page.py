"""Writes report.html: one page with every figure inside it, and no script."""

import base64
import io
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import jinja2

from adapters.report.figures import Captioned, figures_of, names_in
from adapters.report.style import styled
from adapters.study.evidence import MethodEvidence
from adapters.study.log import StudyLog
from adapters.study.results import Metric, Results
from adapters.study.sweep import Sample
from adapters.study.tables import ScoreTable, dataset_tables, difference_tables, score_tables
from featcache.internal import atomic_file, write_text

ROUTES_SHOWN = 12
DOTS_PER_INCH = 144


@dataclass(frozen=True)
class Picture:
    title: str
    caption: str
    png: str
    width: int


@dataclass(frozen=True)
class Section:
    """A data set; or a mean over several, which has no `cache`."""

    name: str
    cache: dict[str, Any] | None
    tables: list[ScoreTable]
    other_metrics: list[ScoreTable]
    pictures: list[Picture]
    methods: dict[str, MethodEvidence]

    def routes(self, method: MethodEvidence) -> list[tuple[str, str, float]]:
        labels = self.cache["classes"] if self.cache else []
        busiest = method.cells("routes").most_common(ROUTES_SHOWN)
        return [(labels[a], labels[b], total / len(method.runs)) for (a, b), total in busiest]


def write_report(
    folder: Path, results: Results, record: StudyLog, samples: Mapping[str, Sample]
) -> Path:
    tables = dataset_tables(results) + score_tables(results) + difference_tables(results)
    others = [t for m in get_args(Metric) if m != results.metric for t in score_tables(results, m)]
    sections = []
    for number, (name, figures) in enumerate(figures_of(results, record, samples).items(), 1):
        slug = "".join(c if c.isalnum() and c.isascii() else "-" for c in name)[:40]
        prefix = folder / "figures" / f"featcache-{number}-{slug}"
        section = Section(
            name,
            record.caches.get(name),
            [table for table in tables if table.dataset == name],
            [table for table in others if table.dataset == name],
            [saved(figure, prefix, names_in(results, record)) for figure in figures],
            record.evidence(name),
        )
        sections.append(section)
    experiment = record.experiment | {"caches": record.caches}
    settings = json.dumps(experiment, indent=1, default=str, ensure_ascii=False)
    text = rendered(
        "report.html.jinja", sections=sections, experiment=experiment, settings=settings
    )
    write_text(folder / "report.html", text)
    return folder / "report.html"


def rendered(template: str, **values: object) -> str:
    loader = jinja2.PackageLoader(__package__, "")
    pages = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    return pages.get_template(template).render(values)


def saved(captioned: Captioned, prefix: Path, names: Iterable[str]) -> Picture:
    """Save a figure as PNG and PDF, and return it as the page holds it."""
    name, title, caption, figure = captioned
    with styled(names):
        figure.savefig(png := io.BytesIO(), format="png", dpi=DOTS_PER_INCH)
        figure.set_layout_engine("none")  # laid out once is enough
        with atomic_file(Path(f"{prefix}-{name}.pdf")) as file:
            figure.savefig(file, format="pdf")
    with atomic_file(Path(f"{prefix}-{name}.png")) as file:
        file.write(png.getvalue())
    encoded = base64.b64encode(png.getvalue()).decode()
    return Picture(title, caption, encoded, round(100 * figure.get_figwidth()))
