"""`adapt`: several methods on the same draws."""

import logging
import platform
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import get_args

import featcache
from adapters.episodes.dataset import Dataset
from adapters.episodes.draws import Pick, ValidationMode
from adapters.methods.registry import MethodArgument, Settings, choose
from adapters.report.finished_study import Study, finish
from adapters.study.conditions import describe_cache
from adapters.study.folder import StudyFolder
from adapters.study.log import StudyLog
from adapters.study.new_classes import NewClasses, halves
from adapters.study.results import Metric
from adapters.study.runner import run_jobs
from adapters.study.scored import ScoredSet, outside_set
from adapters.study.sweep import Design, Sweep
from featcache import Cache, FeatcacheError, internal
from featcache.internal import AnyPath, limits

log = logging.getLogger(__name__)

DEFAULT_METHODS = ("zero-shot", "tcla", "scan", "layer-ridge")
# For a cache with no text, this stands in for those that cannot run.
WITHOUT_TEXT = "linear-probe"
FOR_LABELLING = ("layer-ridge",)
DEFAULT_SEEDS = 5
MOST_SEEDS = 10_000
LIBRARIES = ("featcache", "torch", "numpy", "scipy", "scikit-learn", "h5py")


def adapt(
    caches: AnyPath | Sequence[AnyPath],
    *,
    method: MethodArgument | Sequence[MethodArgument] | None = None,
    shots: int | Sequence[int] | None = None,
    seeds: int = DEFAULT_SEEDS,
    settings: Settings | None = None,
    compare_encoders: bool = False,
    pick: Pick = "random",
    validation: ValidationMode = "none",
    test: AnyPath | None = None,
    separate_patients: bool = False,
    base_to_new: bool = False,
    label_noise: float | Sequence[float] = 0.0,
    labels: AnyPath | Sequence[AnyPath] | None = None,
    columns: featcache.Columns = featcache.Columns(),
    target: str | None = None,
    where: "internal.Where" = None,
    metric: Metric | None = None,
    model: str | None = None,
    root: AnyPath | None = None,
    device: str | None = None,
    output: AnyPath | None = None,
    report: bool = True,
    save_predictions: bool = False,
    overwrite: bool = False,
) -> Study:
    """Compare few-shot methods on the same draws (docs/adapt.md).

    Args:
        caches: One or several caches, or their paths.
        method: Names from `list_methods()`, `name+option=value`, "all", classes or instances.
        shots: Labels per class. By default those of 1, 2, 4, 8 and 16 that the data allows.
        seeds: How many draws.
        settings: Options by method, such as `{"tcla": {"beta": 5}}`. A list runs each value.
        compare_encoders: Run each method on each of the cache's encoders, on the same draws.
        pick: "random" draws so many images from each class. "suggested" plays the loop of
            `suggest()`, beside an expert who labels at random; neither knows the classes beforehand.
        validation: Extra labels to tune on: "none", "few" (up to 4 per class) or "full".
        test: Another cache to score on.
        separate_patients: The test cache's patients are other people, even where their ids match.
        base_to_new: Fit on the first half of the classes, and also score the second half.
        label_noise: Shares of the support set's labels to make wrong.
        labels: Tables of corrected labels, splits and groups. A later one overrides an earlier.
        columns: The names of those tables' columns.
        target: The column to predict, in place of the cache's labels.
        where: The rows to use, such as `{"view": ["PA", "AP"]}` or "view=PA,AP". It and
            `target` apply to `test` too.
        metric: The measure that the tables show. By default that of the study in `output`, or else
            "balanced_accuracy".
        model: Where the encoder is, for the methods that need it.
        root: Where the cache's images are, for `ldc`. By default where they were when it was made.
        device: "cpu", "cuda" or "cuda:N".
        output: A folder to keep the study in. Runs that it holds already are kept, and not repeated.
        report: Whether to write report.html there.
        save_predictions: Also keep each run's probabilities for every test image there.
        overwrite: Start that folder's study afresh.
    """
    paths, corrections = (list(map(Path, limits.listed(given))) for given in (caches, labels))
    counts = None if shots is None else _shot_counts(shots)
    noise = sorted(set(map(float, limits.listed(label_noise))))
    _check_options(paths, seeds, noise, corrections)
    limits.require_among(get_args(ValidationMode), validation=validation)
    if metric is not None:
        limits.require_among(get_args(Metric), metric=metric)
    limits.require_among(get_args(Pick), pick=pick)
    if pick == "suggested" and (validation != "none" or any(noise)):
        raise FeatcacheError("`pick=suggested` takes neither `validation` nor `label_noise`.")
    if base_to_new and (test or compare_encoders or pick == "suggested"):
        raise FeatcacheError("`base_to_new` takes none of `test`, `compare_encoders` and `pick`.")
    if separate_patients and not test:
        raise FeatcacheError(
            "`separate_patients` is about the patients of another cache, in `test`."
        )
    if save_predictions and not output:
        raise FeatcacheError("`save_predictions` needs a folder to put them in, with `output`.")
    on = featcache.pick_device(device, float64=True)

    with ExitStack() as stack:
        stack.enter_context(internal.exact_float32())
        opened = [stack.enter_context(Cache(path)) for path in paths]
        has_text = all(cache.header.encoder.has_text for cache in opened)
        defaults: Sequence[str] = DEFAULT_METHODS if has_text else (WITHOUT_TEXT, *DEFAULT_METHODS)
        defaults = FOR_LABELLING if pick == "suggested" else defaults
        choices = choose(defaults if method is None else method, settings or {})
        design = Design(
            choices, counts, seeds, noise, validation, method is not None, compare_encoders, pick
        )
        folder = StudyFolder(Path(output), [*paths, *corrections], overwrite) if output else None

        dataset_of = partial(
            Dataset,
            device=on,
            corrections=corrections,
            encoder_copy=model,
            columns=columns,
            target=target,
            where=where,
            root=Path(root) if root else None,
        )
        datasets = list(map(dataset_of, opened))
        other = None
        if test:
            reading = featcache.Columns(finding=columns.finding, several=columns.several)
            other = dataset_of(
                stack.enter_context(Cache(test)),
                corrections=(),
                columns=reading if target else featcache.Columns(),
                root=None,
            )
        sweeps = []
        for name, dataset in zip(_names(datasets), datasets, strict=True):
            dataset.require_classes()
            new_classes = None
            if base_to_new:
                base, rest = (dataset_of(dataset.cache, classes=half) for half in halves(dataset))
                dataset, new_classes = base, NewClasses(rest, whole=dataset)
            scored = outside_set(dataset, other, separate_patients) if other else ScoredSet(dataset)
            sweeps.append(Sweep(name, dataset, scored, design, new_classes))

        options = {
            "method": [choice.label for choice in choices],
            "shots": counts,
            "seeds": seeds,
            "settings": settings or {},
            "compare_encoders": compare_encoders,
            "pick": pick,
            "validation": validation,
            "separate_patients": separate_patients,
            "base_to_new": base_to_new,
            "label_noise": noise,
            "labels": [path.name for path in corrections],
            "columns": {role: name for role, name in vars(columns).items() if name},
            "target": target,
            "where": where,
            "metric": metric,
            "device": str(on),
        }
        versions = {"python": platform.python_version()} | {n: version(n) for n in LIBRARIES}
        described = other and describe_cache(other)
        new = StudyLog({"options": options, "test": described, "versions": versions})
        for sweep in sweeps:
            sweep.announce(new)
        try:
            _run(sweeps, new, folder, save_predictions)
        except BaseException:
            if new.runs:
                study = finish(new, sweeps, folder, report=False)
                kept = f"are in {folder.path / 'results.csv'}" if folder else f"gave:\n{study}"
                log.warning(f"Stopped. The {len(new.runs)} finished runs {kept}")
            raise
        return finish(new, sweeps, folder, report)


def _shot_counts(shots: int | Sequence[int]) -> list[int]:
    """In order, each once. `np.linspace` and pandas give whole numbers as floats, so 4.0 is 4."""
    counts = {
        int(k) if isinstance(k, float) and k.is_integer() else k for k in limits.listed(shots)
    }
    for count in counts:
        limits.require_whole(1, None, shots=count)
    return sorted(map(int, counts))


def _check_options(paths: list[Path], seeds: int, noise: list[float], labels: list[Path]) -> None:
    limits.require_whole(1, MOST_SEEDS, seeds=seeds)
    for share in noise:
        limits.require_within(0, 1, label_noise=share)
    if not paths or len({path.resolve() for path in paths}) < len(paths):
        raise FeatcacheError("Name at least one cache, and each only once.")
    if labels and len(paths) > 1:
        raise FeatcacheError("`labels` corrects one cache. Run the caches one at a time.")


def _names(datasets: list[Dataset]) -> list[str]:
    """Each data set's own name; where two share one, the file's. Any target follows it."""
    uses = Counter(dataset.info.name for dataset in datasets)
    names = [d.info.name if uses[d.info.name] == 1 else d.cache.path.stem for d in datasets]
    names = [f"{n}, {d.target}" if d.target else n for n, d in zip(names, datasets, strict=True)]
    return [n if names.count(n) == 1 else f"{n} ({at})" for at, n in enumerate(names, 1)]


def _run(sweeps: list[Sweep], new: StudyLog, folder: StudyFolder | None, save: bool) -> None:
    done = set(folder.joined_by(new).runs) if folder else set()
    if folder and save:
        done = {key for key in done if folder.predictions_file(key).exists()}
    to_do = [[job for job in sweep.jobs if sweep.key(job) not in done] for sweep in sweeps]
    if done and folder:
        log.info(f"{folder.path} holds {len(done):,} runs; adding {sum(map(len, to_do)):,}.")
    with internal.progress("Adapting", sum(map(len, to_do)), "runs") as advance:
        for sweep, jobs in zip(sweeps, to_do, strict=True):
            for batch in run_jobs(jobs, sweep.dataset, sweep.scored_set, advance):
                for run in batch:
                    sweep.record(new, run)
                if folder:
                    folder.add(new)
                    for fitted, scores, *_ in batch if save else ():
                        path = folder.predictions_file(sweep.key(fitted.job))
                        internal.write_text(path, sweep.predictions(fitted.job, scores))
                batch.clear()  # or its scores would stay through the next batch's fits
