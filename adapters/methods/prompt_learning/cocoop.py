"""CoCoOp: Conditional Prompt Learning for Vision-Language Models."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass
from typing import Self

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import normalize, relu

from adapters.episodes.features import Features
from adapters.episodes.task import Needs, Task
from adapters.methods.base import Adapter, Saves
from adapters.methods.optimisers import CoOpSgd
from adapters.methods.prompt_learning.context import (
    OPENING,
    ContextPrompts,
    announce,
    required,
    vectors_of,
)
from adapters.methods.training import Batch, Schedule, learnt, random_weights, train

PROMPTS_AT_ONCE = 256


class MetaNet(nn.Module):
    """Maps an image to the shift of its context. It shares the tensors that it is given."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.first, self.first_bias = weights["in"], weights["in_bias"]
        self.second, self.second_bias = weights["out"], weights["out_bias"]

    def forward(self, images: Tensor) -> Tensor:
        """Unit [images, width] to [images, token width]."""
        hidden = relu(images @ self.first + self.first_bias)
        return hidden @ self.second + self.second_bias


@dataclass(kw_only=True, eq=False)
class CoCoOp(Adapter):
    """CoOp with a context that shifts for each image, so each image runs the text tower.

    Options:
        words: the context to start from.
        epochs: passes over the support.
        rate: the learning rate.
    """

    paper = "Zhou et al., CVPR 2022"
    link = "https://arxiv.org/abs/2203.05557"
    needs = Needs(views=True, text_tower=True)
    saves = Saves.of("wordings_", "scale_", "context_", "shift_")

    words: str = OPENING
    epochs: PositiveInt = 10
    rate: PositiveFloat = 0.002

    def fit(self, task: Task) -> Self:
        self.text_tower = required(task.text_tower)
        self.wordings_, self.scale_ = task.prompts.wordings, task.prompts.logit_scale
        self.context_ = learnt(vectors_of(self.text_tower, self.words))
        pool, generator = normalize(task.support.views(), dim=2), task.generator()
        width, token_width = pool.shape[2], self.context_.shape[1]
        hidden = max(width // 16, 1)
        self.shift_ = {
            "in": random_weights((width, hidden), width, generator, pool.device),
            "in_bias": random_weights((hidden,), width, generator, pool.device),
            "out": random_weights((hidden, token_width), hidden, generator, pool.device),
            "out_bias": random_weights((token_width,), hidden, generator, pool.device),
        }
        meta_net, prompts = MetaNet(self.shift_), self._prompts()

        def loss(batch: Batch) -> Tensor:
            return batch.cross_entropy(self._score(batch.of(pool), meta_net, prompts))

        schedule = Schedule.of_epochs(task, self.epochs, 1, warm_up=True)
        announce("CoCoOp", lambda: prompts(self.context_), 2 * schedule.steps, per_image=1)
        train(task, CoOpSgd([self.context_, *meta_net.parameters()], self.rate), schedule, loss)
        return self

    def logits(self, features: Features) -> Tensor:
        meta_net, prompts = MetaNet(self.shift_), self._prompts()
        images_at_once = max(1, PROMPTS_AT_ONCE // len(self.wordings_))
        blocks = features.unit().split(images_at_once)
        return torch.cat([self._score(queries, meta_net, prompts) for queries in blocks])

    def for_classes(self, task: Task) -> Self:
        other = copy(self)
        other.wordings_ = task.prompts.wordings
        return other

    def _prompts(self) -> ContextPrompts:
        return ContextPrompts(required(self.text_tower), self.wordings_, len(self.context_))

    def _score(self, queries: Tensor, meta_net: MetaNet, prompts: ContextPrompts) -> Tensor:
        contexts = self.context_ + meta_net(queries)[:, None]  # [queries, length, token width]
        texts = prompts(contexts)  # [queries, classes, width]
        cosines = (texts @ queries[:, :, None])[:, :, 0]
        return self.scale_ * cosines
