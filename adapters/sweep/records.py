"""What a sweep saves so that it can be checked and repeated (docs/adapt.md)."""

import hashlib
import json
import platform
from dataclasses import astuple, fields
from importlib.metadata import version
from pathlib import Path
from typing import Any, get_args

from adapters.episodes.dataset import Dataset
from adapters.episodes.draws import Episode
from adapters.sweep.results import Cell, Estimate, Metric, Results, Run
from adapters.sweep.runner import Fitted
from adapters.sweep.tables import difference_tables, score_tables
from featcache.sources.tables import csv_text
from featcache.store.atomic import write_text

LIBRARIES = ("featcache", "torch", "numpy", "scipy", "scikit-learn", "h5py")


def draw_digest(dataset: Dataset, episode: Episode) -> str:
    labels = (dataset.labels[label] for label in episode.labels)
    pairs = sorted(zip(dataset.images.sha256[episode.support], labels, strict=True))
    return hashlib.sha256(json.dumps(pairs).encode()).hexdigest()[:16]


def describe_cache(dataset: Dataset) -> dict[str, Any]:
    cache = dataset.cache
    rows = sorted(
        zip(dataset.images.sha256, dataset.images.label.tolist(), dataset.images.split, strict=True)
    )
    return {
        "file": cache.path.name,
        "images": len(rows),
        "catalogue_sha256": hashlib.sha256(json.dumps(rows).encode()).hexdigest(),
        "skipped": len(cache.skipped),
        **cache.header.model_dump(
            mode="json", exclude={"dataset": {"classes"}, "encoder": {"taps"}}
        ),
    }


class Records:
    """Every file is replaced whole, so an interruption leaves each one readable."""

    def __init__(self, folder: Path, experiment: dict[str, Any]) -> None:
        self.folder = folder
        versions = {"python": platform.python_version()} | {n: version(n) for n in LIBRARIES}
        self.experiment = {**experiment, "versions": versions}
        self._runs: list[str] = []
        self._draws: dict[tuple[object, ...], str] = {}

    def add(self, run: Run, fitted: Fitted, dataset: Dataset) -> None:
        episode, adapter = fitted.job.episode, fitted.adapter
        draw = {
            key: getattr(run, key) for key in ("dataset", "shots", "seed", "label_noise", "draw")
        }
        details = {"method": run.method, "options": adapter.options, "chosen": adapter.notes_}
        self._runs.append(_json(draw | details))
        if (key := tuple(draw.values())) not in self._draws:
            support = dataset.images.take(episode.support)
            self._draws[key] = _json(
                draw
                | {"paths": list(support.path), "sha256": list(support.sha256)}
                | {"labels": [dataset.labels[label] for label in episode.labels]}
                | {"validation_images": len(episode.validation)}
            )

    def save_runs(self, results: Results) -> None:
        header = [field.name for field in fields(Run)]
        write_text(self.folder / "results.csv", csv_text([header, *map(astuple, results.runs)]))
        write_text(self.folder / "runs.jsonl", "".join(self._runs))
        write_text(self.folder / "draws.jsonl", "".join(self._draws.values()))
        write_text(
            self.folder / "experiment.json", json.dumps(self.experiment, indent=1, default=str)
        )

    def save_statistics(self, results: Results) -> None:
        summary: list[tuple[object, ...]] = [(*Cell._fields, "metric", *Estimate._fields)]
        for metric in get_args(Metric):
            summary += [(*cell, metric, *found) for cell, found in results.summary(metric).items()]
        write_text(self.folder / "summary.csv", csv_text(summary))
        differences = [
            (*cell, other, results.metric, *found)
            for (cell, other), found in results.differences().items()
        ]
        header = (*Cell._fields, "minus", "metric", *Estimate._fields)
        write_text(self.folder / "differences.csv", csv_text([header, *differences]))
        tables = score_tables(results) + difference_tables(results)
        write_text(self.folder / "tables.md", "\n\n".join(t.as_markdown() for t in tables) + "\n")
        write_text(self.folder / "tables.tex", "\n\n".join(t.as_latex() for t in tables) + "\n")

    def clear_derived(self) -> None:
        """An earlier sweep's tables and report must not stand beside this one's results."""
        for name in ("summary.csv", "differences.csv", "tables.md", "tables.tex", "report.html"):
            (self.folder / name).unlink(missing_ok=True)
        for figure in self.folder.glob("figures/featcache-*.p[nd][gf]"):
            figure.unlink()


def _json(content: dict[str, Any]) -> str:
    return json.dumps(content, default=str) + "\n"
