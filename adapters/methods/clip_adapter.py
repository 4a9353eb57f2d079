"""CLIP-Adapter: Better Vision-Language Models with Feature Adapters."""

from copy import copy
from dataclasses import dataclass
from typing import Annotated, Self

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import normalize, relu

from adapters.episodes.features import Features
from adapters.episodes.task import Needs, Task
from adapters.methods.base import Adapter, Saves
from adapters.methods.optimisers import CoOpSgd
from adapters.methods.search import best_of
from adapters.methods.training import Batch, Schedule, random_weights, train
from featcache.internal import EMBEDDING

RATIO_GRID = (0.2, 0.4, 0.6, 0.8)


class Bottleneck(nn.Module):
    """down: [width, hidden]. up: [hidden, width]. ratio: their output's share in the blend."""

    def __init__(self, down: Tensor, up: Tensor, ratio: float) -> None:
        super().__init__()
        self.down, self.up, self.ratio = down, up, ratio

    def forward(self, embeddings: Tensor) -> Tensor:
        """Raw [images, width] to unit [images, width]."""
        hidden = relu(embeddings @ self.down)
        adapted = relu(hidden @ self.up)
        return normalize(torch.lerp(embeddings, adapted, self.ratio), dim=1)


@dataclass(kw_only=True, eq=False)
class ClipAdapter(Adapter):
    """A small bottleneck network on the raw embedding, blended with it.

    Options:
        ratio: the network's share in the blend. With validation images, it is searched.
        epochs: passes over the support.
        rate: the learning rate.
    """

    paper = "Gao et al., IJCV 2024"
    link = "https://arxiv.org/abs/2110.04544"
    needs = Needs(views=True)
    saves = Saves.of("text_", "down_", "up_", "ratio_")

    ratio: Annotated[float, Field(gt=0, le=1)] = 0.2
    epochs: PositiveInt = 200
    rate: PositiveFloat = 0.002

    def fit(self, task: Task) -> Self:
        self.text_ = task.prompts.logit_scale * task.prompts.classifier()
        if task.validation:
            embeddings = task.validation.features[EMBEDDING]
            trained = (self._train(task, ratio) for ratio in RATIO_GRID)
            candidates = ((each, each(embeddings) @ self.text_.T) for each in trained)
            network = best_of(candidates, task.validation.labels)
        else:
            network = self._train(task, self.ratio)
        self.down_, self.up_, self.ratio_ = network.down, network.up, network.ratio
        self.notes_ = {"ratio": self.ratio_}
        return self

    def logits(self, features: Features) -> Tensor:
        network = Bottleneck(self.down_, self.up_, self.ratio_)
        return network(features[EMBEDDING]) @ self.text_.T

    def for_classes(self, task: Task) -> Self:
        other = copy(self)
        other.text_ = task.prompts.logit_scale * task.prompts.classifier()
        return other

    def _train(self, task: Task, ratio: float) -> Bottleneck:
        pool, generator = task.support.views(), task.generator()
        width, hidden = pool.shape[2], pool.shape[2] // 4
        down = random_weights((width, hidden), width, generator, pool.device)
        up = random_weights((hidden, width), hidden, generator, pool.device)
        network = Bottleneck(down, up, ratio)

        def loss(batch: Batch) -> Tensor:
            return batch.cross_entropy(network(batch.of(pool)) @ self.text_.T)

        schedule = Schedule.of_epochs(task, self.epochs, 32, warm_up=True)
        train(task, CoOpSgd(network.parameters(), self.rate), schedule, loss)
        return network
