"""APE: Not All Features Matter: Enhancing Few-shot CLIP with Adaptive Prior Refinement."""

from dataclasses import dataclass
from typing import Annotated, Self

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn.functional import normalize

from adapters.episodes.features import Features
from adapters.episodes.task import Task, class_sums
from adapters.methods.key_cache import tuning_rows
from adapters.methods.search import steps_up_to
from adapters.methods.tip_adapter import KeyCache
from adapters.methods.training import Schedule, adamw, learnt, train

Share = Annotated[float, Field(gt=0, le=1)]


def refined_channels(
    text: Tensor, keys: Tensor, task: Task, share: float, variance_weight: float
) -> Tensor:
    """The channels on which classes agree least and texts vary most."""
    classes, width = text.shape
    means = (text + class_sums(keys, task.labels, classes)) / (task.counts[:, None] + 1)
    agreement = (means.sum(0).square() - means.square().sum(0)) / (classes * (classes - 1))
    merit = variance_weight * text.var(0) - (1 - variance_weight) * agreement
    return merit.topk(max(1, round(share * width))).indices


@dataclass(kw_only=True, eq=False)
class _Refined(KeyCache):
    paper = "Zhu et al., ICCV 2023"

    alpha: NonNegativeFloat = 2.0
    most_alpha: PositiveFloat = 7.0
    most_beta: PositiveFloat = 10.0
    channels: Share = 0.7
    variance_weight: Share = 0.3

    def _start_refined(self, task: Task) -> Tensor:
        self._start(task, task.prompts.classifier("templates", "descriptions"))
        return refined_channels(self.text_, self.keys_, task, self.channels, self.variance_weight)


@dataclass(kw_only=True, eq=False)
class Ape(_Refined):
    """Tip-Adapter on the most telling channels, with keys weighted by how far text misses them."""

    gamma: NonNegativeFloat = 0.1
    most_gamma: PositiveFloat = 1.0

    def fit(self, task: Task) -> Self:
        self.channels_ = self._start_refined(task)
        self.keys_ = self._refine(self.keys_)
        right = (self.keys_ @ self._refine(self.text_).T).softmax(1).gather(1, task.labels[:, None])
        divergence = ((1 + 1e-6) / (right[:, 0] + 1e-6)).log2()
        gammas = steps_up_to(self.most_gamma, 20, start=0) if task.validation else [self.gamma]
        values = [task.balance * (gamma * divergence).exp() for gamma in gammas]
        self.values_ = values[0]
        self._search(task, tuning_rows(task, or_support=True), values)
        return self

    def _refine(self, vectors: Tensor) -> Tensor:
        return normalize(vectors[:, self.channels_], dim=1)

    def _affinity(self, queries: Tensor) -> Tensor:
        return self.keys_ @ self._refine(queries).T


@dataclass(kw_only=True, eq=False)
class ApeT(_Refined):
    """APE with a learnt residual a class on the refined channels, and a learnt weight a key."""

    channels: Share = 0.8
    variance_weight: Share = 0.8
    epochs: PositiveInt = 30
    rate: PositiveFloat = 1e-3
    eps: PositiveFloat = 1e-3

    def fit(self, task: Task) -> Self:
        channels = self._start_refined(task)
        text, keys = self.text_, self.keys_
        residual = learnt(text.new_zeros(task.classes, len(channels)))
        weights = learnt(torch.ones_like(task.balance))

        def score(queries: Tensor) -> Tensor:
            apply()
            return self._score(queries)

        def apply() -> None:
            shift = torch.zeros_like(text).index_copy(1, channels, residual)
            self.text_, self.keys_ = text + shift, keys + shift.index_select(0, task.labels)
            self.values_ = task.balance * weights

        def checkpoint(rows: Features) -> Tensor:
            return score(rows.unit())

        pool = normalize(task.support.views(), dim=2)
        train(
            task,
            adamw([residual, weights], self.rate, self.eps, decay=0.1),
            Schedule.of_epochs(task, self.epochs, 256),
            lambda batch: batch.cross_entropy(score(batch.of(pool))),
            checkpoint_by=checkpoint,
        )
        apply()
        self._search(task, tuning_rows(task, or_support=False))
        return self
