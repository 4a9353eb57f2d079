"""The `adapt` command."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import numpy as np

from adapters.episodes.dataset import Dataset
from adapters.episodes.draws import Sampler, ValidationMode
from adapters.methods.registry import MethodArgument, Settings, choose
from adapters.report.evidence import Evidence
from adapters.sweep.metrics import Answers, measure
from adapters.sweep.records import Records, describe_cache, draw_digest
from adapters.sweep.results import Metric, Results, Run
from adapters.sweep.runner import Fitted, Job, run_jobs
from adapters.sweep.schedule import draw_episodes, plan_jobs
from adapters.sweep.target import Target, outside_target
from featcache.catalogue.census import take_census
from featcache.console import progress, say
from featcache.devices import pick_device
from featcache.errors import FeatcacheError
from featcache.limits import require_among, require_within
from featcache.store.atomic import refuse_to_replace_input, require_folder
from featcache.store.cache import Cache

DEFAULT_METHODS = ("zero-shot", "tcla", "scan", "layer-ridge")
DEFAULT_SEEDS = 5
MOST_SEEDS = 10_000


@dataclass(frozen=True)
class _Sweep:
    """One cache's part of the work."""

    name: str
    dataset: Dataset
    target: Target
    jobs: list[Job]
    validation: ValidationMode
    evidence: Evidence | None


def adapt(
    caches: str | Path | Sequence[str | Path],
    *,
    method: MethodArgument | Sequence[MethodArgument] | None = None,
    shots: int | Sequence[int] | None = None,
    seeds: int = DEFAULT_SEEDS,
    settings: Settings | None = None,
    validation: ValidationMode = "none",
    test: str | Path | None = None,
    label_noise: float | Sequence[float] = 0.0,
    labels: str | Path | None = None,
    metric: Metric = "balanced_accuracy",
    model: str | None = None,
    device: str | None = None,
    output: str | Path | None = None,
    report: bool = True,
) -> Results:
    """Run methods on the same draws from one or more caches; docs/adapt.md has the options."""
    paths = [Path(path) for path in ([caches] if isinstance(caches, str | Path) else caches)]
    counts = None if shots is None else sorted(set(np.atleast_1d(shots).tolist()))
    noise = sorted({float(share) for share in np.atleast_1d(label_noise)})
    _check_options(paths, counts, seeds, noise, labels)
    require_among(get_args(ValidationMode), validation=validation)
    require_among(get_args(Metric), metric=metric)
    choices = choose(DEFAULT_METHODS if method is None else method, settings or {})
    on = pick_device(device, float64=True)
    if output:
        require_folder(Path(output))
        refuse_to_replace_input(Path(output, "results.csv"), Path(labels or paths[0]))

    with ExitStack() as stack:
        corrections = Path(labels) if labels else None
        datasets = [Dataset(stack.enter_context(Cache(p)), on, corrections, model) for p in paths]
        other = Dataset(stack.enter_context(Cache(test)), on) if test else None
        sweeps = []
        for name, dataset in zip(_names(datasets), datasets, strict=True):
            dataset.require_classes()
            target = outside_target(dataset, other) if other else Target(dataset)
            outside = None if target.rows is None else target.dataset.images.take(target.rows)
            sampler = Sampler(
                dataset.images, dataset.labels, dataset.cache.path, validation, outside
            )
            findings = take_census(
                dataset.images, dataset.classes, dataset.cache.skipped
            ).findings()
            findings += sampler.findings
            for finding in findings:
                say(f"{name}: {finding}")
            label_free = not any(choice.kind.needs.labels for choice in choices)
            if label_free and counts is None and not sampler.allows(1, range(1)):
                episodes = [sampler.without_support()]
            else:
                episodes = draw_episodes(sampler, counts, range(seeds), noise)
            jobs = plan_jobs(choices, episodes, dataset, target, strict=method is not None)
            evidence = (
                Evidence(name, dataset, target, jobs, findings) if output and report else None
            )
            sweeps.append(_Sweep(name, dataset, target, jobs, validation, evidence))

        results, records = Results(metric=metric), None
        if output:
            options = {
                "method": [choice.label for choice in choices],
                "shots": counts,
                "seeds": seeds,
                "settings": settings or {},
                "validation": validation,
                "label_noise": noise,
                "labels": corrections and corrections.name,
                "metric": metric,
                "device": str(on),
            }
            inputs = {
                "caches": [*map(describe_cache, datasets)],
                "test": other and describe_cache(other),
            }
            records = Records(Path(output), {"options": options, **inputs})
        _run(sweeps, results, records)
        if records and report:
            from adapters.report.page import write_report

            evidence_of_all = [sweep.evidence for sweep in sweeps if sweep.evidence]
            results.report = write_report(
                records.folder, results, evidence_of_all, records.experiment
            )
    return results


def _check_options(
    paths: list[Path], shots: list[int] | None, seeds: int, noise: list[float], labels: object
) -> None:
    require_within(1, MOST_SEEDS, seeds=seeds)
    for count in shots or ():
        require_within(1, None, shots=count)
    for share in noise:
        require_within(0, 1, label_noise=share)
    if not paths or len({path.resolve() for path in paths}) < len(paths):
        raise FeatcacheError("Name at least one cache, and each only once.")
    if labels and len(paths) > 1:
        raise FeatcacheError("--labels corrects one cache. Run the caches one at a time.")


def _names(datasets: list[Dataset]) -> list[str]:
    """Each data set's own name; where two share one, the file's."""
    uses = Counter(dataset.info.name for dataset in datasets)
    names = [d.info.name if uses[d.info.name] == 1 else d.cache.path.stem for d in datasets]
    return [n if names.count(n) == 1 else f"{n} ({at})" for at, n in enumerate(names, 1)]


def _run(sweeps: list[_Sweep], results: Results, records: Records | None) -> None:
    try:
        with progress("Adapting", sum(len(sweep.jobs) for sweep in sweeps), "runs") as advance:
            for sweep in sweeps:
                for batch in run_jobs(sweep.jobs, sweep.dataset, sweep.target, advance):
                    if records and not results.runs:
                        records.clear_derived()
                    while batch:
                        fitted, log_probabilities = batch.pop(0)
                        run = _finish(sweep, fitted, log_probabilities)
                        results.runs.append(run)
                        if records:
                            records.add(run, fitted, sweep.dataset)
                    if records:
                        records.save_runs(results)
    except KeyboardInterrupt:
        if results.runs:
            kept = f"are in {records.folder / 'results.csv'}" if records else f"gave:\n{results}"
            say(f"Stopped. The {len(results.runs)} finished runs {kept}")
            if records:
                records.save_runs(results)
        raise
    finally:
        if records and results.runs:
            records.save_statistics(results)


def _finish(sweep: _Sweep, fitted: Fitted, log_probabilities: np.ndarray) -> Run:
    episode, adapter, scored = fitted.job.episode, fitted.adapter, sweep.target.dataset
    answers = Answers.of(log_probabilities, scored.images.label[sweep.target.query(episode)])
    if sweep.evidence:
        sweep.evidence.add(fitted, answers)
    notes = [
        f"{k}={v:.4g}" if isinstance(v, float) else f"{k}={v}" for k, v in adapter.notes_.items()
    ]
    return Run(
        dataset=sweep.name,
        method=fitted.job.choice.label,
        shots=episode.shots,
        seed=episode.seed,
        labels_used=len(episode.support) + len(episode.validation) if adapter.needs.labels else 0,
        **vars(measure(log_probabilities, answers)),
        calibrated=adapter.temperature_ is not None,
        fit_seconds=round(fitted.seconds, 4),
        label_noise=episode.label_noise,
        wrong_labels=int((episode.labels != sweep.dataset.images.label[episode.support]).sum()),
        validation=sweep.validation,
        views=sweep.dataset.view_count(episode.support) if adapter.needs.views else 0,
        queries=len(answers.labels),
        test="" if scored is sweep.dataset else scored.info.name,
        modality=sweep.dataset.info.modality,
        draw=draw_digest(sweep.dataset, episode),
        notes="; ".join(notes),
    )
