"""Fits a batch of draws, then streams the query past all of them at once."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from adapters.episodes.dataset import Dataset
from adapters.episodes.features import Features
from adapters.episodes.task import row_blocks
from adapters.scores.logits import checked_scorer
from adapters.scores.metrics import Answers, Metrics, measure
from adapters.study.jobs import Fitted, Job, fit_jobs, is_safe_in_threads
from adapters.study.scored import ScoredSet
from featcache import FeatcacheError
from featcache.internal import reuse_freed_memory, side_by_side

BATCH_BYTES = 768 * 1024**2
BATCH_SECONDS = 20.0


class Scored(NamedTuple):
    fitted: Fitted
    log_probabilities: np.ndarray  # [query, classes]
    answers: Answers
    metrics: Metrics


def run_jobs(
    jobs: Sequence[Job], dataset: Dataset, scored_set: ScoredSet, advance: Callable[[int], None]
) -> Iterator[list[Scored]]:
    """Yields batches of finished runs.

    A batch closes on memory, and on time, so that an interruption loses little. For a method that
    reads the images, each batch encodes the whole query, so only memory closes it.
    """
    reuse_freed_memory()
    if len(jobs) > 1:
        dataset.share_rows(
            [rows for job in jobs for rows in (job.episode.support, job.episode.pool)]
        )
    classes = len(dataset.labels)
    batch: list[Fitted] = []
    size, opened = 0, time.monotonic()
    with closing(fit_jobs(jobs, dataset)) as fits:
        for position, job in enumerate(jobs, 1):
            try:
                batch.append(next(fits))
            except (KeyboardInterrupt, FeatcacheError):
                if batch:  # what is fitted is scored and kept; a second Ctrl-C skips even that
                    yield _score(batch, classes, scored_set)
                raise
            advance(1)
            adapter = batch[-1].adapter
            size += _bytes(adapter.state) + 4 * len(scored_set.query(job.episode)) * classes
            due = time.monotonic() - opened > BATCH_SECONDS or adapter.needs.text_tower
            due = due and not any(fitted.adapter.needs.images for fitted in batch)
            if due or size > BATCH_BYTES or position == len(jobs):
                yield _score(batch, classes, scored_set)
                batch, size, opened = [], 0, time.monotonic()


def _score(batch: list[Fitted], classes: int, scored_set: ScoredSet) -> list[Scored]:
    queries = [scored_set.query(fitted.job.episode) for fitted in batch]
    rows = np.unique(np.concatenate(list({id(query): query for query in queries}.values())))
    by_method = defaultdict(list)
    for at, fitted in enumerate(batch):
        by_method[fitted.job.choice.label, type(fitted.adapter)].append(at)
    wants_views = any(fitted.adapter.needs.query_views for fitted in batch)
    features = scored_set.dataset.features(
        rows, views=scored_set.dataset.query_views(rows) * wants_views
    )
    # Classes before images: reductions over a few classes are several times faster that way.
    scores = torch.empty(len(batch), len(scored_set.dataset.labels), len(rows))
    scorers = [
        (members, checked_scorer([batch[at].adapter for at in members], classes, label))
        for (label, _), members in by_method.items()
    ]

    def score_block(block: tuple[slice, Features]) -> None:
        images, some = block
        for members, score in scorers:
            logits = score(some.of_encoder(batch[members[0]].job.choice.encoder)).mT
            scores[members, :, images] = logits.cpu()[:, scored_set.columns or slice(None)]

    def finish(at: int) -> Scored:
        fitted, query, logits = batch[at], queries[at], scores[at]
        own = (logits if len(query) == len(rows) else logits[:, np.searchsorted(rows, query)]).T
        for some in row_blocks(own):
            own[some] = fitted.adapter.log_probabilities(own[some])
        answers = Answers.of(own.numpy(), scored_set.dataset.images.label[query])
        return Scored(fitted, own.numpy(), answers, measure(own.numpy(), answers))

    safe = all(is_safe_in_threads(fitted.adapter, features.device) for fitted in batch)
    apply = side_by_side if safe else map
    list(apply(score_block, features.blocks()))
    return list(apply(finish, range(len(batch))))


def _bytes(value: object) -> int:
    if isinstance(value, dict):
        return sum(map(_bytes, value.values()))
    return value.nbytes if isinstance(value, Tensor) else 0
