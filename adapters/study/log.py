"""Everything that a study has recorded: its runs, and what is needed to check and repeat them."""

from dataclasses import dataclass, field, replace
from typing import Any

from adapters.study.conditions import difference, digest
from adapters.study.evidence import Evidence, MethodEvidence
from adapters.study.results import DEFAULT_METRIC, Metric, Results, Run
from featcache import FeatcacheError

DrawKey = tuple[str, int, int, float, str]
"""The data set, the shots, the seed, the label noise and the pick."""
RunKey = tuple[DrawKey, str]


def key_of(run: Run) -> RunKey:
    return (run.dataset, run.shots, run.seed, run.label_noise, run.pick), run.method


@dataclass
class StudyLog:
    """What a study's folder holds.

    Attributes:
        experiment: The latest command's options and versions, and the test cache.
        caches: A description of each data set.
        recipes: What a method ran with on a data set: its `options`, those that the user `asked`
            for, and its `code`.
        details: Each run's `chosen` values, its `evidence`, and the key of its `command`.
        commands: The options and versions of each command that made a run.
        figure_numbers: The number in the names of each data set's figures. It never changes.
    """

    experiment: dict[str, Any]
    caches: dict[str, dict[str, Any]] = field(default_factory=dict)
    recipes: dict[tuple[str, str], dict[str, Any]] = field(default_factory=dict)
    draws: dict[DrawKey, dict[str, Any]] = field(default_factory=dict)
    runs: dict[RunKey, Run] = field(default_factory=dict)
    details: dict[RunKey, dict[str, Any]] = field(default_factory=dict)
    commands: dict[str, dict[str, Any]] = field(default_factory=dict)
    figure_numbers: dict[str, int] = field(default_factory=dict)

    @property
    def metric(self) -> Metric:
        return self.experiment["options"]["metric"] or DEFAULT_METRIC

    def with_metric(self, metric: Metric) -> "StudyLog":
        options = self.experiment["options"] | {"metric": metric}
        return replace(self, experiment=self.experiment | {"options": options})

    def remember_command(self, **more: object) -> str:
        """Keep the latest command among `commands`, and return its key."""
        options = self.experiment["options"].copy()
        del options["metric"]  # it changes no run
        command = {"options": options, "versions": self.experiment["versions"], **more}
        key = digest(command)[:8]
        self.commands[key] = command
        return key

    def number_figures(self) -> None:
        """Give the next numbers to the data sets that have none, the means over several first."""
        names = dict.fromkeys(cell.dataset for cell in Results(list(self.runs.values())).scores())
        for name in sorted(names, key=lambda name: name in self.caches):
            self.figure_numbers.setdefault(name, len(self.figure_numbers) + 1)

    def joined_by(self, later: "StudyLog", where: object) -> "StudyLog":
        """The runs of both. Refuses if a table would then mix runs under different conditions.

        The figures keep this one's numbers, and so does the metric, unless `later` names one.
        """
        if self.runs and (conflict := self.conflict(later)):
            raise FeatcacheError(
                f"{where} holds runs {conflict}. Choose another output or, to start that study "
                "afresh, pass `overwrite`."
            )
        runs = self.runs | {key: run for key, run in later.runs.items() if key not in self.runs}
        pairs = {(draw[0], method) for draw, method in runs}
        names, draws = {name for name, _ in pairs}, {draw for draw, _ in runs}
        details = later.details | self.details
        in_use = {found["command"] for found in details.values()}
        commands = self.commands | later.commands
        joined = StudyLog(
            later.experiment,
            {name: found for name, found in (self.caches | later.caches).items() if name in names},
            {
                pair: found
                for pair, found in (self.recipes | later.recipes).items()
                if pair in pairs
            },
            {draw: found for draw, found in (self.draws | later.draws).items() if draw in draws},
            runs,
            details,
            {key: command for key, command in commands.items() if key in in_use},
            self.figure_numbers.copy(),
        )
        return joined.with_metric(later.experiment["options"]["metric"] or self.metric)

    def evidence(self, dataset: str) -> dict[str, MethodEvidence]:
        """Each method's, at its largest number of shots and then its lowest label noise."""
        found: dict[str, dict[tuple[int, float], list[tuple[Run, Evidence]]]] = {}
        for key, run in sorted(self.runs.items(), key=lambda item: item[1].seed):
            if run.dataset == dataset and (stored := self.details[key].get("evidence")):
                cell = found.setdefault(run.method, {}).setdefault(
                    (run.shots, -run.label_noise), []
                )
                cell.append((run, Evidence.model_validate(stored)))
        evidence = {}
        for method, cells in found.items():
            runs, of_runs = zip(*cells[max(cells)], strict=True)
            first = runs[0]
            evidence[method] = MethodEvidence(
                first.shots, first.calibrated, of_runs, first.label_noise, first.seed
            )
        return evidence

    def conflict(self, later: "StudyLog") -> str:
        """How this one's runs differ from any that could join them; empty if in nothing."""
        for option in ("validation", "separate_patients", "base_to_new"):
            ours, theirs = (log.experiment["options"].get(option, False) for log in (self, later))
            if ours != theirs:
                is_flag = isinstance(ours, bool)
                return (
                    f"with{'out' * (not ours)} `{option}`" if is_flag else f"with `{option}={ours}`"
                )
        if meaning := difference(self.experiment["test"], later.experiment["test"]):
            return f"that were scored with other {meaning}"
        for name, described in later.caches.items():
            if name in self.caches and (meaning := difference(self.caches[name], described)):
                return f"on a data set {name!r} with other {meaning}"
            for other_name, other in self.caches.items():
                # Under two names it would count twice in the mean of all sets.
                if other_name not in later.caches and not difference(other, described):
                    return f"on the same data under the name {other_name!r}"
        for key, draw in later.draws.items():
            if self.draws.get(key, draw)["draw"] != draw["draw"]:
                return f"on {key[0]!r} with other draws"
        for (dataset, method), recipe in later.recipes.items():
            for (other_dataset, other_method), other in self.recipes.items():
                if other_method != method:
                    continue
                if other["code"] != recipe["code"]:
                    return f"of {method} from before its code changed"
                # Manifests may set a method differently on each data set, but the user may not.
                compared = "options" if other_dataset == dataset else "asked"
                if other.get(compared, recipe[compared]) != recipe[compared]:
                    return (
                        f"of {method} with other settings (name a variant as {method}+OPTION=VALUE)"
                    )
        return ""
