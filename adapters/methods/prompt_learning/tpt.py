"""TPT: Test-Time Prompt Tuning for Zero-Shot Generalization in Vision-Language Models."""

import math
from dataclasses import dataclass
from typing import Annotated, Self

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor
from torch.nn.functional import normalize

from adapters.episodes.features import Features
from adapters.episodes.task import Needs, Task
from adapters.methods.base import Adapter, Saves
from adapters.methods.prompt_learning.context import (
    OPENING,
    ContextPrompts,
    announce,
    required,
    vectors_of,
)
from adapters.methods.training import learnt


def entropy(log_probabilities: Tensor) -> Tensor:
    return -(log_probabilities.exp() * log_probabilities).sum(-1)


def confident_entropy(logits: Tensor, share: float) -> Tensor:
    """The entropy of the mean prediction over the surest views. logits: [views, classes]."""
    log_probabilities = logits.log_softmax(1)
    count = max(1, int(share * len(logits)))
    surest = entropy(log_probabilities).topk(count, largest=False).indices
    log_of_mean = log_probabilities[surest].logsumexp(0) - math.log(count)  # [classes]
    return entropy(log_of_mean)


@dataclass(kw_only=True, eq=False)
class Tpt(Adapter):
    """For each test image, one step on the context that makes its views agree. Uses no label.

    Options:
        words: the context that each image starts from.
        rate: the size of the step.
        share: of an image's views, the surest that are used.
    """

    paper = "Shu et al., NeurIPS 2022"
    link = "https://arxiv.org/abs/2209.07511"
    needs = Needs(query_views=True, text_tower=True, labels=False)
    saves = Saves.of("wordings_", "scale_")

    words: str = OPENING
    rate: PositiveFloat = 5e-3
    share: Annotated[float, Field(gt=0, le=1)] = 0.1

    def fit(self, task: Task) -> Self:
        self.text_tower = required(task.text_tower)
        self.wordings_, self.scale_ = task.prompts.wordings, task.prompts.logit_scale
        prompts, start = self._prompts()
        announce("TPT", lambda: prompts(start), 0, per_image=2)
        return self

    def logits(self, features: Features) -> Tensor:
        prompts, start = self._prompts()
        whole_images = features.unit()[:, None]
        views = torch.cat([whole_images, features.views()], 1)  # [images, 1 + views, width]
        views = normalize(views, dim=2)
        with torch.enable_grad():
            first = learnt(start)
            text = prompts(first)  # the same for every image, so its graph is kept
        rows = []
        for own in self.scale_ * views:
            with torch.enable_grad():
                loss = confident_entropy(own @ text.T, self.share)
            context = start.clone()
            (context.grad,) = torch.autograd.grad(loss, first, retain_graph=True)
            torch.optim.AdamW([context], self.rate).step()
            rows.append(prompts(context) @ own[0])
        return torch.stack(rows)

    def _prompts(self) -> tuple[ContextPrompts, Tensor]:
        start = vectors_of(required(self.text_tower), self.words)
        return ContextPrompts(required(self.text_tower), self.wordings_, len(start)), start
