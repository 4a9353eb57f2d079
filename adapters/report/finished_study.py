"""A finished study, from `adapt` or from the folders that it wrote."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from adapters.study.folder import StudyFolder, read_study
from adapters.study.log import StudyLog
from adapters.study.results import Metric, Results
from adapters.study.score_table import ScoreTable
from adapters.study.sweep import Sweep
from adapters.study.tables import dataset_tables, score_tables
from featcache import FeatcacheError, internal
from featcache.internal import AnyPath, limits

if TYPE_CHECKING:
    from matplotlib.figure import Figure

log = logging.getLogger(__name__)


class Study(Results):
    """What `adapt` found. Printed, or shown in a notebook, it gives the tables of methods by shots.

    Attributes:
        runs: A `Run` for each method, number of shots and seed; with `output`, the earlier ones too.
        metric: The measure that the tables show.
        report: The path of report.html, if it was written.
    """

    def __init__(self, record: StudyLog, sweeps: Sequence[Sweep] = ()) -> None:
        subsets = {name: described.get("where", "") for name, described in record.caches.items()}
        super().__init__(list(record.runs.values()), record.metric, subsets)
        self.report: Path | None = None
        self._record = record
        self._samples = {sweep.name: sweep.sample() for sweep in sweeps if sweep.jobs}

    def figures(self) -> dict[str, dict[str, "Figure"]]:
        """The report's figures, by data set and then by name: `shots`, `confusion`, `recall`, ..."""
        from adapters.report.figures import figures_of

        found = figures_of(self, self._record, self._samples)
        return {name: {each.name: each.figure for each in own} for name, own in found.items()}

    def __str__(self) -> str:
        return "\n\n".join(table.as_text() for table in self._tables())

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return "\n".join(internal.html_summary(t.caption, t.as_frame()) for t in self._tables())

    def _tables(self) -> list[ScoreTable]:
        return score_tables(self) + dataset_tables(self)

    def _write_report(self, folder: Path, sources: Sequence[tuple[Path, StudyLog]]) -> None:
        from adapters.report.page import write_report

        self.report = write_report(folder, self, self._record, self._samples, sources)


def finish(
    new: StudyLog,
    sweeps: Sequence[Sweep],
    folder: StudyFolder | None,
    report: bool,
    sources: Sequence[tuple[Path, StudyLog]] = (),
) -> Study:
    """Add the `new` runs to the folder, and write its tables and, with `report`, its page.

    sources: The folders that the runs were read from, each with its study.
    """
    if folder is None:
        return Study(new, sweeps)
    with folder.locked():  # or another process's table could stand beside this one's report
        study = Study(folder.add(new, number_figures=report), sweeps)
        folder.write_statistics(study)
        if report:
            study._write_report(folder.path, sources)
        elif folder.has_figures():
            log.warning(
                f"The figures in {folder.path} are those of its last report. `load_study()` draws "
                "them again."
            )
    return study


def load_study(
    folders: AnyPath | Sequence[AnyPath],
    output: AnyPath | None = None,
    *,
    metric: Metric | None = None,
) -> Study:
    """The runs that `adapt` saved in some folders, as one study. It needs no cache.

    Args:
        folders: One or several. Their runs must be such as one folder could hold.
        output: A folder to write the runs, the tables and report.html in. It may be one of `folders`.
        metric: The measure that the tables show. By default that of the last folder. `output`
            remembers it.
    """
    joined, sources = None, []
    for path in map(Path, limits.listed(folders)):
        if not (path / "results.csv").is_file():
            raise FeatcacheError(
                f"{path} is not a folder that `adapt()` wrote: it has no results.csv."
            )
        own = read_study(path)
        sources.append((path, own))
        if joined and (conflict := own.conflict(joined)):
            raise FeatcacheError(f"Unlike the folders before it, {path} holds runs {conflict}.")
        joined = joined.joined_by(own, path) if joined else own
    if joined is None:
        raise FeatcacheError("Name at least one folder.")
    if metric is not None:
        limits.require_among(get_args(Metric), metric=metric)
        joined = joined.with_metric(metric)
    folder = StudyFolder(Path(output), [], overwrite=False) if output else None
    return finish(joined, [], folder, report=True, sources=sources)
