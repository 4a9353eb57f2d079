"""One method on one draw, and the fitting of a list of those."""

import time
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from adapters.episodes.dataset import Dataset
from adapters.episodes.draws import Episode
from adapters.episodes.task import Task
from adapters.methods.base import Adapter
from adapters.methods.registry import Choice
from adapters.unlabelled.by_text import fit_any_counts


@dataclass(frozen=True)
class Job:
    choice: Choice
    episode: Episode

    @property
    def label(self) -> str:
        """The method's name in the results."""
        pick = self.episode.pick
        return f"{self.choice.label}, {pick} labelling" if pick else self.choice.label


@dataclass(frozen=True)
class Fitted:
    job: Job
    adapter: Adapter
    seconds: float


class Fitter:
    """Fits jobs in their order. A method that can will fit some of its later draws along with one."""

    def __init__(self, jobs: Sequence[Job], dataset: Dataset) -> None:
        self._dataset, self._done_early = dataset, dict[int, Fitted]()
        self._waiting = defaultdict[tuple, deque[Job]](deque)
        for job in jobs:
            self._waiting[self._shape(job)].append(job)

    def fit(self, job: Job) -> Fitted:
        if id(job) not in self._done_early:
            together = self._fit_next(self._waiting[self._shape(job)])
            self._done_early |= {id(fitted.job): fitted for fitted in together}
        return self._done_early.pop(id(job))

    def _shape(self, job: Job) -> tuple[str, int, int, bool]:
        """Jobs of one shape differ only in which images were drawn."""
        episode = job.episode
        views = self._dataset.support_views(episode.support)
        return job.label, len(episode.fitted_rows), views, len(episode.validation) > 0

    def _fit_next(self, waiting: deque[Job]) -> list[Fitted]:
        jobs = [waiting.popleft()]
        adapter, task = self._prepared(jobs[0])
        companions = 0 if jobs[0].episode.pick else adapter.draws_at_once(task) - 1
        jobs += [waiting.popleft() for _ in range(min(companions, len(waiting)))]
        prepared = [(adapter, task), *map(self._prepared, jobs[1:])]
        adapters, tasks = zip(*prepared, strict=True)

        started = time.perf_counter()
        if jobs[0].episode.pick:  # a simulated expert's classes are unequal; a draw's never are
            adapters = (fit_any_counts(adapter, task)[0],)
        elif len(jobs) > 1:
            adapter.fit_many(adapters, tasks)
        else:
            adapter.fit(task)
        if task.labels.is_cuda:
            torch.cuda.synchronize(task.labels.device)
        seconds = (time.perf_counter() - started) / len(jobs)
        return [Fitted(*own, seconds) for own in zip(jobs, adapters, strict=True)]

    def _prepared(self, job: Job) -> tuple[Adapter, Task]:
        adapter = job.choice.create(self._dataset.settings(job.choice.name, job.episode))
        task = self._dataset.task(job.episode, adapter.needs, job.choice.encoder)
        adapter.text_tower = task.text_tower
        return adapter, task
