"""CoCoOp: Conditional Prompt Learning for Vision-Language Models."""

from dataclasses import dataclass
from typing import Self

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn.functional import normalize, relu

from adapters.episodes.features import Features
from adapters.episodes.task import Task
from adapters.methods.base import Adapter, Needs
from adapters.methods.prompt_learning.context import (
    OPENING,
    ContextPrompts,
    announce,
    required,
    vectors_of,
)
from adapters.methods.training import Schedule, coop_sgd, learnt, random_weights, train

PROMPTS_AT_ONCE = 256


@dataclass(kw_only=True, eq=False)
class CoCoOp(Adapter):
    """CoOp with a context that shifts for each image, so each image runs the text tower."""

    paper = "Zhou et al., CVPR 2022"
    needs = Needs(views=True, text_tower=True)

    words: str = OPENING
    epochs: PositiveInt = 10
    rate: PositiveFloat = 0.002

    def fit(self, task: Task) -> Self:
        self.text_tower = required(task.text_tower)
        self.wordings_, self.scale_ = task.prompts.wordings, task.prompts.logit_scale
        self.context_ = learnt(vectors_of(self.text_tower, self.words))
        pool, generator = normalize(task.support.views(), dim=2), task.generator()
        width, hidden, out = pool.shape[2], max(pool.shape[2] // 16, 1), self.context_.shape[1]
        shapes = {
            "in": (width, hidden),
            "in_bias": (hidden,),
            "out": (hidden, out),
            "out_bias": (out,),
        }
        self.shift_ = {
            name: random_weights(
                shape, width if name.startswith("in") else hidden, generator, pool.device
            )
            for name, shape in shapes.items()
        }
        prompts, schedule = self._prompts(), Schedule.of_epochs(task, self.epochs, 1, warm_up=True)
        announce("CoCoOp", lambda: prompts(self.context_), 2 * schedule.steps, per_image=1)
        optimiser = coop_sgd([self.context_, *self.shift_.values()], self.rate)
        train(
            task,
            optimiser,
            schedule,
            lambda batch: batch.cross_entropy(self._score(batch.of(pool), prompts)),
        )
        return self

    def logits(self, features: Features) -> Tensor:
        prompts, size = self._prompts(), max(1, PROMPTS_AT_ONCE // len(self.wordings_))
        return torch.cat([self._score(queries, prompts) for queries in features.unit().split(size)])

    def _prompts(self) -> ContextPrompts:
        return ContextPrompts(required(self.text_tower), self.wordings_, len(self.context_))

    def _score(self, queries: Tensor, prompts: ContextPrompts) -> Tensor:
        hidden = relu(queries @ self.shift_["in"] + self.shift_["in_bias"])
        shifts = hidden @ self.shift_["out"] + self.shift_["out_bias"]
        return (
            self.scale_ * (prompts(self.context_ + shifts[:, None]) @ queries[:, :, None])[:, :, 0]
        )
