"""One cache's part of a study: its planned runs, and the record of each as it finishes."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from adapters.episodes.dataset import Dataset
from adapters.episodes.draws import Pick, Sampler, ValidationMode
from adapters.episodes.partition import Partition
from adapters.methods.listing import BUILT_IN
from adapters.methods.registry import Choice, on_each_encoder
from adapters.study.conditions import describe_cache, draw_digest
from adapters.study.evidence import evidence_of
from adapters.study.jobs import Job
from adapters.study.log import RunKey, StudyLog
from adapters.study.new_classes import NewClasses, harmonic_mean
from adapters.study.results import Run
from adapters.study.runner import Scored
from adapters.study.schedule import draw_episodes, plan_jobs
from adapters.study.scored import ScoredSet
from featcache import FeatcacheError
from featcache.internal import csv_text, where_as_typed

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Design:
    """With no `shots`, the usual ones that the data allows. `strict` refuses a method that cannot run."""

    choices: Sequence[Choice]
    shots: Sequence[int] | None
    seeds: int
    label_noise: Sequence[float]
    validation: ValidationMode
    strict: bool
    compare_encoders: bool
    pick: Pick


class Sample(NamedTuple):
    """The test images of the first draw, for a figure that shows their features."""

    cache: Path
    rows: np.ndarray
    labels: np.ndarray


class Sweep:
    def __init__(
        self,
        name: str,
        dataset: Dataset,
        scored_set: ScoredSet,
        design: Design,
        new: NewClasses | None,
    ) -> None:
        self._new_classes = new
        self.name, self.dataset, self.scored_set, self._design = name, dataset, scored_set, design
        dataset.check_settings(list(BUILT_IN))
        simulates = design.pick == "suggested"
        with_pool = simulates or any(choice.kind.needs.pool for choice in design.choices)
        partition = Partition(dataset.images, scored_set.rows is None, scored_set.barred, with_pool)
        self._halved_for_pool = partition.halved_for_pool
        self._tested_on = _tested_on(partition, scored_set)
        self._whole = new.whole if new else dataset
        self._findings = self._whole.findings() + partition.findings
        for finding in self._findings:
            log.warning(f"{name}: {finding}")
        sampler = Sampler(partition, dataset.labels, dataset.cache.path, design.validation)
        label_free = not any(choice.kind.needs.labels for choice in design.choices)
        if label_free and design.shots is None and not sampler.allows(1, range(1)):
            episodes = [sampler.without_support()]
        else:
            seeds, on = range(design.seeds), dataset if simulates else None
            episodes = draw_episodes(sampler, design.shots, seeds, design.label_noise, on)
        choices, encoders = design.choices, dataset.cache.header.encoders
        if design.compare_encoders:
            if len(encoders) == 1:
                raise FeatcacheError(
                    f"{dataset.cache.path} has one encoder. Add another with `extract()` or `merge()`."
                )
            choices = on_each_encoder(choices, [encoder.name for encoder in encoders])
        self.jobs = plan_jobs(choices, episodes, dataset, scored_set, design.strict)
        # The report shows details at each method's largest shots and lowest label noise.
        by_detail = sorted(self.jobs, key=lambda job: (job.episode.shots, -job.episode.label_noise))
        self._detailed = {job.label: _setting(job) for job in by_detail}

    def key(self, job: Job) -> RunKey:
        episode = job.episode
        return (
            self.name,
            episode.shots,
            episode.seed,
            episode.label_noise,
            episode.pick,
        ), job.label

    def sample(self) -> Sample:
        scored, rows = self.scored_set.dataset, self.scored_set.query(self.jobs[0].episode)
        return Sample(Path(scored.cache), rows, scored.images.label[rows])

    def announce(self, study: StudyLog) -> None:
        """Record the conditions of every planned run, so that a conflict shows before any starts."""
        dataset = self.dataset
        self._command = study.remember_command()
        study.caches[self.name] = describe_cache(dataset) | {
            "classes": dataset.labels,
            "scored_classes": self.scored_set.dataset.labels,
            "new_classes": self._new_classes.dataset.labels if self._new_classes else [],
            "labelled_images": int(self._whole.images.labelled.sum()),
            "target": dataset.target,
            "prompts": {
                name: info.model_dump(mode="json") for name, info in dataset.texts.infos.items()
            },
            "label_tables": study.experiment["options"]["labels"],
            "where": " and ".join(where_as_typed(study.experiment["options"]["where"])),
            "tested_on": self._tested_on,
            "findings": self._findings,
            "halved_for_pool": self._halved_for_pool,
        }
        for job in self.jobs:
            (draw, method), episode = self.key(job), job.episode
            if (self.name, method) not in study.recipes:
                options = job.choice.create(dataset.settings(job.choice.name, episode)).options
                defaults, asked = job.choice.kind().options, job.choice.create({}).options
                changed = {name: value for name, value in asked.items() if value != defaults[name]}
                recipe = {"options": options, "asked": changed, "code": job.code()}
                study.recipes[self.name, method] = _as_saved(recipe)
            if draw not in study.draws:
                study.draws[draw] = {
                    "draw": draw_digest(dataset, episode),
                    "paths": list(dataset.images.path[episode.support]),
                    "sha256": list(dataset.images.sha256[episode.support]),
                    "labels": [dataset.labels[label] for label in episode.labels],
                    "validation_images": len(episode.validation),
                }

    def record(self, study: StudyLog, run: Scored) -> None:
        fitted, _, answers, metrics = run
        job, adapter = fitted.job, fitted.adapter
        dataset, scored = self.dataset, self.scored_set.dataset
        key, episode = self.key(job), job.episode
        details: dict[str, Any] = {"command": self._command, "chosen": adapter.notes_}
        if self._detailed[job.label] == _setting(job):
            details["evidence"] = evidence_of(
                fitted, answers, dataset, self.scored_set
            ).model_dump()
        notes = [
            f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}"
            for name, value in adapter.notes_.items()
        ]
        new_accuracy, harmonic = None, None
        if self._new_classes:
            new_accuracy, carried_over = self._new_classes.accuracy(fitted)
            harmonic = harmonic_mean(metrics.accuracy, new_accuracy)
            notes += ["new_classes=zero-shot"] * (not carried_over)
        study.details[key] = details
        study.runs[key] = Run(
            dataset=self.name,
            method=job.label,
            shots=episode.shots,
            seed=episode.seed,
            labels_used=len(episode.support) + len(episode.validation)
            if adapter.needs.labels
            else 0,
            **vars(metrics),
            calibrated=adapter.temperature_ is not None,
            fit_seconds=round(fitted.seconds, 4),
            label_noise=episode.label_noise,
            wrong_labels=int((episode.labels != dataset.images.label[episode.support]).sum()),
            validation=self._design.validation,
            views=dataset.support_views(episode.support) if adapter.needs.views else 0,
            queries=len(answers.labels),
            test="" if scored is dataset else scored.info.name,
            modality=dataset.info.modality,
            draw=study.draws[key[0]]["draw"],
            notes="; ".join(notes),
            pick=episode.pick,
            new_accuracy=new_accuracy,
            harmonic_mean=harmonic,
        )

    def predictions(self, job: Job, log_probabilities: np.ndarray) -> str:
        """A run's CSV, with a row for each test image."""
        scored, rows = self.scored_set.dataset, self.scored_set.query(job.episode)
        labels, images = np.array(scored.labels, object), scored.images
        named = images.path[rows], labels[images.label[rows]], labels[log_probabilities.argmax(1)]
        shares = (
            [f"{share:.7g}" for share in row] for row in np.exp(log_probabilities.astype(float))
        )
        lines = ([*names, *own] for *names, own in zip(*named, shares, strict=True))
        return csv_text(
            [["path", "true", "predicted", *(f"p_{label}" for label in labels)], *lines]
        )


def _tested_on(partition: Partition, scored_set: ScoredSet) -> str:
    """Which images are scored, by the rules of docs/adapt.md."""
    if partition.halved_for_pool:
        return "half of the images"
    if partition.holds_out_groups:
        return "half of the groups"
    if partition.scores_the_rest:
        return "the rest"
    split = scored_set.dataset.images.test_split
    return f"{split} split" if split else "every image"


def _setting(job: Job) -> tuple[int, float]:
    return job.episode.shots, job.episode.label_noise


def _as_saved(recipe: dict[str, Any]) -> dict[str, Any]:
    """As it will read back, so that it equals its own saved copy."""
    return json.loads(json.dumps(recipe, default=str))
