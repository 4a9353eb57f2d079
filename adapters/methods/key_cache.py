"""Tip-Adapter's cache of support keys, which APE, SimNL and SCAN build on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from adapters.episodes.task import Task, class_means, class_sums
from adapters.methods.search import best_of

ZERO_SHOT_SCALE = 100.0
MOST_HELD_OUT = 512


def support_keys(task: Task) -> Tensor:
    """[support, width]: the normalised mean of each image's raw views."""
    return normalize(task.support.views().mean(1), dim=1)


def cache_scores(
    affinity: Tensor, values: Tensor, labels: Tensor, classes: int, beta: float
) -> Tensor:
    """Sum of value x exp(-beta (1 - affinity)) over each class's keys.

    affinity: [keys, queries]; values, labels: [keys]. Returns [queries, classes]. All may
    have [draws] in front.
    """
    kernel = (beta * (affinity - 1)).exp()
    return class_sums(kernel * values[..., None], labels, classes).mT


def confidence_weights(keys: Tensor, task: Task) -> Tensor:
    """SimNL's reweighting: a softmax, within the class, of each key's mean cosine to its class-mates.

    Returns [support], with a mean of 1 in each class.
    """
    mates = (task.counts[task.labels] - 1).clamp(min=1)
    sum_of_mates = class_sums(keys, task.labels, task.classes)[task.labels] - keys
    mean_cosine = (sum_of_mates * keys).sum(1) / mates  # [support]
    weights = mean_cosine.exp()
    mean_weight = class_means(weights[:, None], task.labels, task.classes)[:, 0]  # [classes]
    return weights / mean_weight[task.labels]


@dataclass(frozen=True)
class TuningRows:
    """Unit embeddings and labels to tune on. `left_out` [keys, rows] marks a row's own keys."""

    queries: Tensor
    labels: Tensor
    left_out: Tensor | None = None


def tuning_rows(task: Task, *, or_support: bool) -> TuningRows | None:
    """The validation rows; else, if allowed and possible, the support with its own keys left out."""
    if task.validation:
        return TuningRows(task.validation.features.unit(), task.validation.labels)
    if not or_support:
        return None
    rows = torch.randperm(len(task.labels), generator=task.generator())[:MOST_HELD_OUT]
    rows = rows.to(task.labels.device)
    left_out = task.groups[:, None] == task.groups[rows]
    if (_keys_remaining(left_out, task) == 0).any():
        return None
    return TuningRows(task.support.unit()[rows], task.labels[rows], left_out)


def _keys_remaining(left_out: Tensor, task: Task) -> Tensor:
    """[rows, classes]: how many keys each class has once a row's own are left out."""
    return class_sums((~left_out).float(), task.labels, task.classes).T


def search_cache(
    task: Task,
    rows: TuningRows,
    zero_shot: Tensor,
    affinity: Tensor,
    values: Sequence[Tensor],
    betas: Sequence[float],
    alphas: Sequence[float],
) -> tuple[float, float, int]:
    """The best (beta, alpha, index into `values`). The affinities are computed once, by the caller."""
    rescale = torch.ones_like(zero_shot)
    if rows.left_out is not None:
        affinity = affinity.masked_fill(rows.left_out, -torch.inf)
        # Without this, a row's own class would be a key short, and always at a disadvantage.
        rescale = task.counts / _keys_remaining(rows.left_out, task)

    def candidates() -> Iterator[tuple[tuple[float, float, int], Tensor]]:
        for beta in betas:
            cached = [cache_scores(affinity, v, task.labels, task.classes, beta) for v in values]
            cached = [(scores * rescale).contiguous() for scores in cached]
            for alpha in alphas:
                for index, scores in enumerate(cached):
                    yield (beta, alpha, index), torch.add(zero_shot, scores, alpha=alpha)

    return best_of(candidates(), rows.labels)
