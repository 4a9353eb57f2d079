"""Writes report.html: one page with every figure inside it, and no script."""

import base64
import io
import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, get_args

import jinja2
from PIL import Image, UnidentifiedImageError

from adapters.report.answer import answers
from adapters.report.figures import (
    MAPS_NAME,
    MAPS_TITLE,
    Captioned,
    figures_of,
    names_in,
    shown_runs,
)
from adapters.report.protocol import methods_paragraph, runs_by_command
from adapters.report.style import styled
from adapters.study.evidence import IMAGES_NAMED, MethodEvidence
from adapters.study.log import StudyLog
from adapters.study.results import Metric, Results
from adapters.study.score_table import ScoreTable
from adapters.study.sweep import Sample
from adapters.study.tables import all_tables, counted, main_measures, noisy, score_tables
from featcache.internal import atomic_file, write_text

ROUTES_SHOWN = 12
DOTS_PER_INCH, PIXELS_PER_INCH = 144, 100  # in a PNG, and on the page
KEPT_MAPS = "It is kept from an earlier report, since drawing it takes the cache."
# For a PNG from 0.2.0 or before, which does not hold its caption.
MAPS_CAPTION = "t-SNE of a sample of test images; with many classes, the hardest."


@dataclass(frozen=True)
class Picture:
    """A figure as a page holds it: `png` is in base 64, and `width` in pixels."""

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
    folder: Path,
    results: Results,
    record: StudyLog,
    samples: Mapping[str, Sample],
    sources: Sequence[tuple[Path, StudyLog]],
) -> Path:
    """sources: Other folders that hold some of these runs, and perhaps figures of them."""
    tables = all_tables(results)
    other_metrics = [metric for metric in get_args(Metric) if metric not in main_measures(results)]
    others = [table for metric in other_metrics for table in score_tables(results, metric)]
    sections = []
    for name, figures in figures_of(results, record, samples).items():
        prefix = _figure_prefix(folder, record, name)
        pictures = [saved(figure, prefix, names_in(results, record)) for figure in figures]
        if all(figure.name != MAPS_NAME for figure in figures):
            earlier = [_figure_prefix(*s, name) for s in sources if name in s[1].figure_numbers]
            pictures += _kept_maps([prefix, *earlier], prefix)
        section = Section(
            name,
            record.caches.get(name),
            [table for table in tables if table.dataset == name],
            [table for table in others if table.dataset == name],
            pictures,
            record.evidence(name),
        )
        sections.append(section)
    text = rendered(
        "report.html.jinja",
        results=results,
        sections=sections,
        answers=answers(results, record),
        methods_paragraph=methods_paragraph(results, record),
        commands=runs_by_command(record),
        shown_runs=partial(shown_runs, results),
        as_json=partial(json.dumps, default=str, ensure_ascii=False),
        counted=counted,
        noisy=noisy,
        images_named=IMAGES_NAMED,
        routes_shown=ROUTES_SHOWN,
    )
    write_text(folder / "report.html", text)
    return folder / "report.html"


def _figure_prefix(folder: Path, record: StudyLog, dataset: str) -> Path:
    slug = "".join(c if c.isalnum() and c.isascii() else "-" for c in dataset)[:40]
    return folder / "figures" / f"featcache-{record.figure_numbers[dataset]}-{slug}"


def _kept_maps(earlier: Sequence[Path], prefix: Path) -> list[Picture]:
    """The t-SNE figure at the first of the `earlier` prefixes that has one, copied to `prefix`."""
    for source in earlier:
        files = {kind: Path(f"{source}-{MAPS_NAME}.{kind}") for kind in ("png", "pdf")}
        if not files["png"].is_file():
            continue
        for kind, file in files.items():
            if source != prefix and file.is_file():
                with atomic_file(Path(f"{prefix}-{MAPS_NAME}.{kind}")) as copy:
                    copy.write(file.read_bytes())
        with suppress(UnidentifiedImageError):  # a damaged figure should not cost the whole page
            png = files["png"].read_bytes()
            caption = Image.open(io.BytesIO(png)).info.get("Description", MAPS_CAPTION)
            return [_picture(MAPS_TITLE, f"{caption} {KEPT_MAPS}", png)]
    return []


def _picture(title: str, caption: str, png: bytes) -> Picture:
    inches = Image.open(io.BytesIO(png)).width / DOTS_PER_INCH
    return Picture(title, caption, base64.b64encode(png).decode(), round(PIXELS_PER_INCH * inches))


def rendered(template: str, **values: object) -> str:
    loader = jinja2.PackageLoader(__package__, "")
    pages = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    return pages.get_template(template).render(values)


def saved(captioned: Captioned, prefix: Path, names: Iterable[str]) -> Picture:
    """Save a figure as PDF and as a PNG that holds its caption, and return it as the page holds it."""
    name, title, caption, figure = captioned
    with styled(names):
        png = io.BytesIO()
        figure.savefig(png, format="png", dpi=DOTS_PER_INCH, metadata={"Description": caption})
        figure.set_layout_engine("none")  # laid out once is enough
        with atomic_file(Path(f"{prefix}-{name}.pdf")) as file:
            figure.savefig(file, format="pdf")
    with atomic_file(Path(f"{prefix}-{name}.png")) as file:
        file.write(png.getvalue())
    return _picture(title, caption, png.getvalue())
