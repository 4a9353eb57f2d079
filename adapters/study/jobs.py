"""One method on one draw, and the fitting of a list of those."""

import time
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import NamedTuple

import torch

from adapters.episodes.dataset import Dataset
from adapters.episodes.draws import Episode
from adapters.episodes.task import Task
from adapters.methods.base import Adapter, fits_singly
from adapters.methods.missing_classes import fit_any_counts
from adapters.methods.registry import Choice
from adapters.methods.threads import is_small
from adapters.unlabelled import simulation
from featcache.internal import side_by_side


@dataclass(frozen=True)
class Job:
    choice: Choice
    episode: Episode

    @property
    def label(self) -> str:
        """The method's name in the results."""
        pick = self.episode.pick
        return f"{self.choice.label}, {pick} labelling" if pick else self.choice.label

    def code(self) -> str:
        """Changes when the scores of such a job may have."""
        of_method = self.choice.code()
        return f"{of_method}, labelling {simulation.REVISION}" if self.episode.pick else of_method


@dataclass(frozen=True)
class Fitted:
    job: Job
    adapter: Adapter
    seconds: float


class Group(NamedTuple):
    """Draws that their method fits in one call. If `light`, another group may be fitted meanwhile."""

    jobs: list[Job]
    light: bool


def fit_jobs(jobs: Sequence[Job], dataset: Dataset) -> Generator[Fitted, None, None]:
    """In the order of the jobs. A method that can will fit some of its later draws along with one."""
    place = {id(job): at for at, job in enumerate(jobs)}
    groups = sorted(_groups(jobs, dataset), key=lambda group: place[id(group.jobs[0])])
    done_early, due = dict[int, Fitted](), 0
    for light, alike in groupby(groups, key=lambda group: group.light):
        apply = side_by_side if light else map
        for together in apply(
            partial(_fit_together, dataset=dataset), (group.jobs for group in alike)
        ):
            done_early |= {place[id(fitted.job)]: fitted for fitted in together}
            while due in done_early:
                yield done_early.pop(due)
                due += 1


def is_safe_in_threads(adapter: Adapter, device: torch.device) -> bool:
    """A user's method may seed torch or keep global state, and an encoder is shared by all draws."""
    is_ours = type(adapter).__module__.startswith("adapters.methods.")
    return is_ours and device.type == "cpu" and not adapter.needs.live_encoder


def _groups(jobs: Sequence[Job], dataset: Dataset) -> Iterator[Group]:
    # Jobs of one shape differ only in which images were drawn.
    by_shape = defaultdict[tuple, list[Job]](list)
    for job in jobs:
        episode = job.episode
        views = dataset.support_views(episode.support)
        shape = job.label, len(episode.support), views, len(episode.validation) > 0
        by_shape[shape].append(job)
    for alike in by_shape.values():
        adapter, task = _prepared(alike[0], dataset)
        singly = alike[0].episode.pick or fits_singly(type(adapter))
        size = 1 if singly else max(adapter.draws_at_once(task), 1)
        light = is_safe_in_threads(adapter, dataset.device) and is_small(task) and not task.pool
        yield from (Group(alike[at : at + size], light) for at in range(0, len(alike), size))


def _fit_together(jobs: list[Job], dataset: Dataset) -> list[Fitted]:
    adapters, tasks = zip(*(_prepared(job, dataset) for job in jobs), strict=True)
    adapter, task = adapters[0], tasks[0]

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


def _prepared(job: Job, dataset: Dataset) -> tuple[Adapter, Task]:
    adapter = job.choice.create(dataset.settings(job.choice.name, job.episode))
    task = dataset.task(job.episode, adapter.needs, job.choice.encoder)
    adapter.text_tower = task.text_tower
    return adapter, task
