"""Everything that a study has recorded: its runs, and what is needed to check and repeat them."""

from dataclasses import dataclass, field
from typing import Any

from adapters.study.conditions import difference
from adapters.study.evidence import Evidence, MethodEvidence
from adapters.study.results import Run
from featcache import FeatcacheError

DrawKey = tuple[str, int, int, float, str]
"""The data set, the shots, the seed, the label noise and the pick."""
RunKey = tuple[DrawKey, str]


def key_of(run: Run) -> RunKey:
    return (run.dataset, run.shots, run.seed, run.label_noise, run.pick), run.method


@dataclass
class StudyLog:
    """`experiment` has the options, the versions and the test cache; `caches` is by data set.

    A `recipe` is what a method ran with on a data set: its `options`, those that the user `asked`
    for, and its `code`. `details` are each run's `chosen` values and its evidence.
    """

    experiment: dict[str, Any]
    caches: dict[str, dict[str, Any]] = field(default_factory=dict)
    recipes: dict[tuple[str, str], dict[str, Any]] = field(default_factory=dict)
    draws: dict[DrawKey, dict[str, Any]] = field(default_factory=dict)
    runs: dict[RunKey, Run] = field(default_factory=dict)
    details: dict[RunKey, dict[str, Any]] = field(default_factory=dict)

    def joined_by(self, later: "StudyLog", where: object) -> "StudyLog":
        """The runs of both. Refuses if a table would then mix runs under different conditions."""
        if self.runs and (conflict := self.conflict(later)):
            raise FeatcacheError(
                f"{where} holds runs {conflict}. Choose another output or, to start that study "
                "afresh, pass `overwrite`."
            )
        runs = self.runs | {key: run for key, run in later.runs.items() if key not in self.runs}
        pairs = {(draw[0], method) for draw, method in runs}
        names, draws = {name for name, _ in pairs}, {draw for draw, _ in runs}
        return StudyLog(
            later.experiment,
            {name: found for name, found in (self.caches | later.caches).items() if name in names},
            {
                pair: found
                for pair, found in (self.recipes | later.recipes).items()
                if pair in pairs
            },
            {draw: found for draw, found in (self.draws | later.draws).items() if draw in draws},
            runs,
            later.details | self.details,
        )

    def evidence(self, dataset: str) -> dict[str, MethodEvidence]:
        """Each method's, at its largest number of shots and then its lowest label noise."""
        found: dict[str, dict[tuple[int, float], list[tuple[Run, Evidence]]]] = {}
        for key, run in sorted(self.runs.items(), key=lambda item: item[1].seed):
            if run.dataset == dataset and (stored := self.details[key].get("evidence")):
                cell = found.setdefault(run.method, {}).setdefault(
                    (run.shots, -run.label_noise), []
                )
                cell.append((run, Evidence.model_validate(stored)))
        detailed = {method: cells[max(cells)] for method, cells in found.items()}
        return {
            method: MethodEvidence(runs[0][0].shots, runs[0][0].calibrated, [e for _, e in runs])
            for method, runs in detailed.items()
        }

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
