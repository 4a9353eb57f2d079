"""CLIP-Adapter: Better Vision-Language Models with Feature Adapters."""

from dataclasses import dataclass
from typing import Annotated, Self

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn.functional import normalize, relu

from adapters.episodes.features import Features
from adapters.episodes.task import Task
from adapters.methods.base import Adapter, Needs
from adapters.methods.search import best_of
from adapters.methods.training import Schedule, coop_sgd, random_weights, train
from featcache.store.header import EMBEDDING

RATIO_GRID = (0.2, 0.4, 0.6, 0.8)


@dataclass(kw_only=True, eq=False)
class ClipAdapter(Adapter):
    """A small bottleneck network on the raw embedding, blended with it."""

    paper = "Gao et al., IJCV 2024"
    needs = Needs(views=True)

    ratio: Annotated[float, Field(gt=0, le=1)] = 0.2
    epochs: PositiveInt = 200
    rate: PositiveFloat = 0.002

    def fit(self, task: Task) -> Self:
        self.text_ = task.prompts.logit_scale * task.prompts.classifier()
        if validation := task.validation:
            candidates = (
                (self._train(task, ratio), self.logits(validation.features)) for ratio in RATIO_GRID
            )
            self.ratio_, self.down_, self.up_ = best_of(candidates, validation.labels)
        else:
            self._train(task, self.ratio)
        self.notes_ = {"ratio": self.ratio_}
        return self

    def logits(self, features: Features) -> Tensor:
        return self._score(features[EMBEDDING])

    def _score(self, raw: Tensor) -> Tensor:
        adapted = relu(relu(raw @ self.down_) @ self.up_)
        return normalize(torch.lerp(raw, adapted, self.ratio_), dim=1) @ self.text_.T

    def _train(self, task: Task, ratio: float) -> tuple[float, Tensor, Tensor]:
        pool, generator = task.support.views(), task.generator()
        width, hidden = pool.shape[2], pool.shape[2] // 4
        self.ratio_ = ratio
        self.down_ = random_weights((width, hidden), width, generator, pool.device)
        self.up_ = random_weights((hidden, width), hidden, generator, pool.device)
        train(
            task,
            coop_sgd([self.down_, self.up_], self.rate),
            Schedule.of_epochs(task, self.epochs, 32, warm_up=True),
            lambda batch: batch.cross_entropy(self._score(batch.of(pool))),
        )
        return ratio, self.down_, self.up_
