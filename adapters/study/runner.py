"""Fits a batch of draws, then streams the query past all of them at once."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from adapters.episodes.dataset import Dataset
from adapters.episodes.draws import Episode
from adapters.episodes.task import Needs, Task
from adapters.methods.base import Adapter
from adapters.methods.registry import Choice
from adapters.scores.logits import checked_logits
from adapters.study.target import Target
from adapters.unlabelled.by_text import fit_any_counts
from featcache import FeatcacheError

BATCH_BYTES = 768 * 1024**2
BATCH_SECONDS = 20.0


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


def _fit_timed(job: Job, adapter: Adapter, task: Task) -> Fitted:
    started = time.perf_counter()
    adapter.text_tower = task.text_tower
    if job.episode.pick:  # a simulated expert's classes are unequal, where a draw's never are
        adapter, _ = fit_any_counts(adapter, task)
    else:
        adapter.fit(task)
    if task.labels.is_cuda:
        torch.cuda.synchronize(task.labels.device)
    return Fitted(job, adapter, time.perf_counter() - started)


def run_jobs(
    jobs: Sequence[Job], dataset: Dataset, target: Target, advance: Callable[[int], None]
) -> Iterator[list[tuple[Fitted, np.ndarray]]]:
    """Yields batches of finished runs, each run with its log probabilities [query, classes].

    A batch closes on memory, and on time, so that an interruption loses little.
    """
    # Once it has freed a block this large, glibc reuses smaller ones instead of mapping them afresh.
    torch.empty(31 * 1024**2, dtype=torch.uint8)
    dataset.share_rows([job.episode for job in jobs])
    batch: list[Fitted] = []
    size, opened = 0, time.monotonic()
    episode, tasks = None, dict[tuple[Needs, int | None], Task]()
    for position, job in enumerate(jobs, 1):
        if job.episode is not episode:
            episode, tasks = job.episode, {}
        adapter = job.choice.create(dataset.settings(job.choice.name, job.episode))
        if (given := (adapter.needs, job.choice.encoder)) not in tasks:
            tasks[given] = dataset.task(job.episode, *given)
        try:
            batch.append(_fit_timed(job, adapter, tasks[given]))
        except (KeyboardInterrupt, FeatcacheError):
            if batch:  # what is fitted is scored and kept; a second Ctrl-C skips even that
                yield _score(batch, len(dataset.labels), target)
            raise
        advance(1)
        size += _bytes(adapter.state) + 4 * len(target.query(job.episode)) * len(dataset.labels)
        due = time.monotonic() - opened > BATCH_SECONDS or adapter.needs.text_tower
        if due or size > BATCH_BYTES or position == len(jobs):
            episode, tasks = None, {}
            yield _score(batch, len(dataset.labels), target)
            batch, size, opened = [], 0, time.monotonic()


def _score(batch: list[Fitted], classes: int, target: Target) -> list[tuple[Fitted, np.ndarray]]:
    queries = [target.query(fitted.job.episode) for fitted in batch]
    rows = np.unique(np.concatenate(list({id(query): query for query in queries}.values())))
    by_method = defaultdict(list)
    for at, fitted in enumerate(batch):
        by_method[fitted.job.choice.label, type(fitted.adapter)].append(at)
    wants_views = any(fitted.adapter.needs.query_views for fitted in batch)
    features = target.dataset.features(rows, views=target.dataset.query_views(rows) * wants_views)
    # Classes before images: reductions over a few classes are several times faster that way.
    scores = torch.empty(len(batch), len(target.dataset.labels), len(rows))
    for block, some in features.blocks():
        for (label, _), members in by_method.items():
            offered = some.of_encoder(batch[members[0]].job.choice.encoder)
            logits = checked_logits(
                [batch[at].adapter for at in members], offered, classes, label
            ).mT
            scores[members, :, block] = logits.cpu()[:, target.columns or slice(None)]
    finished = []
    for fitted, query, logits in zip(batch, queries, scores, strict=True):
        own = logits if len(query) == len(rows) else logits[:, np.searchsorted(rows, query)]
        finished.append((fitted, fitted.adapter.log_probabilities(own.T).numpy()))
    return finished


def _bytes(value: object) -> int:
    if isinstance(value, dict):
        return sum(map(_bytes, value.values()))
    return value.nbytes if isinstance(value, Tensor) else 0
