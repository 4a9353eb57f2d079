"""The folder that keeps a study (docs/adapt.md). Runs are only ever added to it."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, fields
from pathlib import Path
from typing import Any

from filelock import FileLock
from pydantic import TypeAdapter

from adapters.study.conditions import digest
from adapters.study.log import DrawKey, RunKey, StudyLog, key_of
from adapters.study.results import Cell, Estimate, Results, Run
from adapters.study.tables import all_tables
from featcache import FeatcacheError, internal
from featcache.internal import csv_text, write_text

RECORDS = ("experiment.json", "draws.jsonl", "runs.jsonl", "results.csv")
DERIVED = ("summary.csv", "differences.csv", "tables.md", "tables.tex", "report.html")
DRAW_FIELDS = ("dataset", "shots", "seed", "label_noise", "pick")
OPTIONAL = ("new_accuracy", "harmonic_mean")
RECIPE_FIELDS = ("options", "asked", "code")
FIGURES = "figures/featcache-*.p[nd][gf]"
PREDICTIONS = "predictions/*-seed*-????????.csv"


class StudyFolder:
    """Several processes may add to it at once. With `overwrite`, the first save drops what it held."""

    def __init__(self, path: Path, inputs: Sequence[Path], overwrite: bool) -> None:
        self.path, self._overwrite = path, overwrite
        internal.require_folder(path)
        self._lock = FileLock(path / ".featcache.lock")
        files = [file for name in (*RECORDS, *DERIVED) if (file := path / name).exists()]
        if clash := [file for file in files for other in inputs if internal.same_file(file, other)]:
            raise FeatcacheError(f"{clash[0]} is also an input. Choose another output.")
        with self.locked():
            if files and not self._holds_a_study():
                raise FeatcacheError(
                    f"{files[0]} is no part of a featcache study. Choose another output, or move it."
                )

    @contextmanager
    def locked(self) -> Iterator[None]:
        with self._lock:
            yield

    def joined_by(self, new: StudyLog) -> StudyLog:
        """What the folder holds now, and `new`."""
        with self.locked():
            is_empty = self._overwrite or not (self.path / "results.csv").exists()
            held = StudyLog(new.experiment) if is_empty else read_study(self.path)
        return held.joined_by(new, self.path)

    def add(self, new: StudyLog, number_figures: bool = False) -> StudyLog:
        """Each file is replaced whole. results.csv says which runs count, so it comes last.

        Figures are numbered only once they are to be drawn, when all the data sets are known.
        """
        with self.locked():
            log = self.joined_by(new)
            if number_figures:
                log.number_figures()
            self._remove_outdated()
            experiment = log.experiment | {
                "caches": [{"name": name} | described for name, described in log.caches.items()],
                "commands": log.commands,
                "figure_numbers": log.figure_numbers,
            }
            write_text(self.path / "experiment.json", json.dumps(experiment, indent=1, default=str))
            draws = (_named(key) | draw for key, draw in log.draws.items())
            write_text(self.path / "draws.jsonl", _json_lines(draws))
            runs = (
                _named(draw)
                | {"draw": run.draw, "method": method}
                | log.recipes[run.dataset, method]
                | log.details[draw, method]
                for (draw, method), run in log.runs.items()
            )
            write_text(self.path / "runs.jsonl", _json_lines(runs))
            header = [field.name for field in fields(Run)]
            write_text(
                self.path / "results.csv", csv_text([header, *map(astuple, log.runs.values())])
            )
            self._overwrite = False
        return log

    def predictions_file(self, key: RunKey) -> Path:
        """The digest keeps names apart that lose their difference in a file's name."""
        (dataset, shots, seed, noise, _), method = key
        words = [dataset[:40], method[:60], f"{shots}shots", *[f"noise{noise:g}"] * bool(noise)]
        name = re.sub(
            r"[^\w.=+-]+", "_", "-".join([*words, f"seed{seed}", digest(key)[:8]]), flags=re.A
        )
        return self.path / "predictions" / f"{name.lstrip('.')}.csv"

    def write_statistics(self, results: Results) -> None:
        summary: list[tuple[object, ...]] = [(*Cell._fields, "metric", *Estimate._fields)]
        for metric in results.measures:
            summary += [(*cell, metric, *found) for cell, found in results.summary(metric).items()]
        write_text(self.path / "summary.csv", csv_text(summary))
        differences = [
            (*cell, other, results.metric, *found)
            for (cell, other), found in results.differences().items()
        ]
        header = (*Cell._fields, "minus", "metric", *Estimate._fields)
        write_text(self.path / "differences.csv", csv_text([header, *differences]))
        tables = all_tables(results)
        write_text(self.path / "tables.md", "\n\n".join(t.as_markdown() for t in tables) + "\n")
        write_text(self.path / "tables.tex", "\n\n".join(t.as_latex() for t in tables) + "\n")

    def has_figures(self) -> bool:
        return any(self.path.glob(FIGURES))

    def _remove_outdated(self) -> None:
        """What describes fewer runs, or another study's. Figures stay, since a paper includes them."""
        outdated = [self.path / name for name in DERIVED]
        if self._overwrite:
            outdated.append(self.path / "results.csv")
            outdated += [*self.path.glob(FIGURES), *self.path.glob(PREDICTIONS)]
        for file in outdated:
            file.unlink(missing_ok=True)

    def _holds_a_study(self) -> bool:
        try:
            return "featcache" in json.loads(self._text("experiment.json"))["versions"]
        except (OSError, ValueError, KeyError, TypeError):
            return False

    def _text(self, name: str) -> str:
        return (self.path / name).read_text(encoding="utf-8")


def read_study(folder: Path) -> StudyLog:
    try:
        return _read_study(folder)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise FeatcacheError(
            f"The study in {folder} cannot be read back ({type(error).__name__}: "
            f"{str(error).splitlines()[0][:80]}). Was a file edited? To start it afresh, run "
            "`adapt()` with `overwrite`."
        ) from None


def _read_study(folder: Path) -> StudyLog:
    rows = internal.csv_records(folder / "results.csv")
    stated = [{n: cell for n, cell in row.items() if cell or n not in OPTIONAL} for row in rows]
    runs = TypeAdapter(list[Run]).validate_python(stated)
    experiment = json.loads((folder / "experiment.json").read_text(encoding="utf-8"))
    caches = experiment.pop("caches")
    commands, numbers = experiment.pop("commands", {}), experiment.pop("figure_numbers", None)
    log = StudyLog(experiment, runs={key_of(run): run for run in runs}, commands=commands)
    if caches and "name" not in caches[0]:
        caches = _from_format_1(experiment, caches, runs)
    log.caches = {described.pop("name"): described for described in caches}
    for draw, line in _read_json_lines(folder / "draws.jsonl"):
        log.draws[draw] = line
    for draw, line in _read_json_lines(folder / "runs.jsonl"):
        method, _ = line.pop("method"), line.pop("draw")
        if (draw, method) in log.runs:
            recipe = {name: line.pop(name) for name in RECIPE_FIELDS if name in line}
            log.recipes[draw[0], method] = {"code": "revision 1"} | recipe
            log.details[draw, method] = line
    if missing := log.runs.keys() - log.details.keys():
        raise ValueError(f"runs.jsonl lacks {len(missing)} runs of results.csv")
    if numbers is None:
        _from_format_2(log)
    else:
        log.figure_numbers = numbers
    return log


def _from_format_2(log: StudyLog) -> None:
    """It kept its last command alone, and numbered its figures afresh in each report."""
    last_command = log.remember_command(may_include_earlier_commands=True)
    for details in log.details.values():
        details["command"] = last_command
    log.number_figures()
    if log.experiment["options"].get("base_to_new"):
        # It counted the new classes' images among those with no label.
        for described in log.caches.values():
            findings = described["findings"]
            described["findings"] = [
                f for f in findings if not f.startswith("Images with no label")
            ]


def _from_format_1(
    experiment: dict[str, Any], caches: list[dict[str, Any]], runs: list[Run]
) -> list[dict[str, Any]]:
    """Its caches are in the order of their runs, and its one digest is of the images and labels."""
    for described in filter(None, [*caches, experiment["test"]]):
        described["images_sha256"] = described.pop("catalogue_sha256")
    names = dict.fromkeys(run.dataset for run in runs)
    return [{"name": name} | described for name, described in zip(names, caches, strict=False)]


def _named(key: DrawKey) -> dict[str, Any]:
    return dict(zip(DRAW_FIELDS, key, strict=True))


def _json_lines(lines: Iterable[dict[str, Any]]) -> str:
    return "".join(json.dumps(line, default=str) + "\n" for line in lines)


def _read_json_lines(path: Path) -> Iterator[tuple[Any, dict[str, Any]]]:
    for line in map(json.loads, path.read_text(encoding="utf-8").splitlines()):
        yield tuple(line.pop(name, "") for name in DRAW_FIELDS), line
