"""APE: Not All Features Matter: Enhancing Few-shot CLIP with Adaptive Prior Refinement."""

from dataclasses import dataclass
from typing import Annotated, Self

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import normalize

from adapters.episodes.task import Task, class_sums
from adapters.methods.base import Saves
from adapters.methods.key_cache import tuning_rows
from adapters.methods.optimisers import AdamW
from adapters.methods.search import steps_up_to
from adapters.methods.tip_adapter import CACHE_STATE, KeyCache
from adapters.methods.training import Schedule, learnt, train

Share = Annotated[float, Field(gt=0, le=1)]


def refined_channels(
    text: Tensor, keys: Tensor, task: Task, share: float, variance_weight: float
) -> Tensor:
    """The channels on which classes agree least and texts vary most."""
    classes, width = text.shape
    sums = text + class_sums(keys, task.labels, classes)  # a class's text counts as one more key
    means = sums / (task.counts[:, None] + 1)  # [classes, width]
    # By channel, the mean product over all pairs of different classes.
    agreement = (means.sum(0).square() - means.square().sum(0)) / (classes * (classes - 1))
    merit = variance_weight * text.var(0) - (1 - variance_weight) * agreement
    return merit.topk(max(1, round(share * width))).indices


@dataclass(kw_only=True, eq=False)
class _Refined(KeyCache):
    paper = "Zhu et al., ICCV 2023"
    link = "https://arxiv.org/abs/2304.01195"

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
    """Tip-Adapter on the most telling channels, with keys weighted by how far text misses them.

    Options:
        channels: the share of the channels that is kept.
        variance_weight: how much the texts' variance counts in choosing them.
        gamma: how much more a key counts for being missed by the text.
        most_gamma: the end of its grid, with validation images. The rest are `KeyCache`'s.
    """

    saves = Saves.of(*CACHE_STATE, "channels_")

    gamma: NonNegativeFloat = 0.1
    most_gamma: PositiveFloat = 1.0

    def fit(self, task: Task) -> Self:
        self.channels_ = self._start_refined(task)
        self.keys_ = self._refine(self.keys_)
        zero_shot = (self.keys_ @ self._refine(self.text_).T).softmax(1)  # [support, classes]
        of_own_class = zero_shot.gather(1, task.labels[:, None])[:, 0]
        divergence = ((1 + 1e-6) / (of_own_class + 1e-6)).log2()  # KL from the one-hot label
        gammas = steps_up_to(self.most_gamma, 20, start=0) if task.validation else [self.gamma]
        values = [task.balance * (gamma * divergence).exp() for gamma in gammas]
        self.values_ = values[0]
        self._search(task, tuning_rows(task, or_support=True), values)
        return self

    def _refine(self, vectors: Tensor) -> Tensor:
        return normalize(vectors[:, self.channels_], dim=1)

    def _affinity(self, queries: Tensor) -> Tensor:
        return self.keys_ @ self._refine(queries).T


class ApeResiduals(nn.Module):
    """One residual per class, which moves its text and its keys, and one weight per key."""

    def __init__(self, text: Tensor, keys: Tensor, channels: Tensor, task: Task) -> None:
        super().__init__()
        self.text, self.keys, self.channels = nn.Buffer(text), nn.Buffer(keys), nn.Buffer(channels)
        self.labels, self.balance = nn.Buffer(task.labels), nn.Buffer(task.balance)
        self.residual = learnt(text.new_zeros(task.classes, len(channels)))
        self.weights = learnt(torch.ones_like(task.balance))

    def forward(self) -> tuple[Tensor, Tensor, Tensor]:
        """The text [classes, width], the keys [support, width] and their values [support]."""
        shift = torch.zeros_like(self.text).index_copy(1, self.channels, self.residual)
        text = self.text + shift
        keys = self.keys + shift.index_select(0, self.labels)
        return text, keys, self.balance * self.weights


@dataclass(kw_only=True, eq=False)
class ApeT(_Refined):
    """APE with a learnt residual per class on the refined channels, and a learnt weight per key.

    Options:
        channels: the share of the channels that is kept.
        variance_weight: how much the texts' variance counts in choosing them.
        epochs: passes over the support.
        rate: the learning rate.
        eps: AdamW's epsilon. The rest are `KeyCache`'s.
    """

    saves = Saves.of(*CACHE_STATE)

    channels: Share = 0.8
    variance_weight: Share = 0.8
    epochs: PositiveInt = 30
    rate: PositiveFloat = 1e-3
    eps: PositiveFloat = 1e-3

    def fit(self, task: Task) -> Self:
        channels = self._start_refined(task)
        network = ApeResiduals(self.text_, self.keys_, channels, task)
        pool = normalize(task.support.views(), dim=2)

        def score(queries: Tensor) -> Tensor:
            text, keys, values = network()
            return self._logits_from(queries, text, keys @ queries.T, values)

        train(
            task,
            AdamW(network.parameters(), self.rate, eps=self.eps, decay=0.1),
            Schedule.of_epochs(task, self.epochs, 256),
            lambda batch: batch.cross_entropy(score(batch.of(pool))),
            checkpoint_by=lambda features: score(features.unit()),
        )
        self.text_, self.keys_, self.values_ = network()
        self._search(task, tuning_rows(task, or_support=False))
        return self
