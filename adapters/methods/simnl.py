"""SimNL: Enhancing Vision-Language Few-Shot Adaptation with Negative Learning."""

from dataclasses import dataclass
from typing import Annotated, Self

import torch
from pydantic import Field
from torch import Tensor

from adapters.episodes.task import Task
from adapters.methods.base import Saves
from adapters.methods.dual import DUAL_STATE, DualClassifier
from adapters.methods.dual_losses import text_losses
from adapters.methods.dual_network import Cosines, Residuals
from adapters.methods.search import best_of, steps_up_to
from adapters.methods.training import Batch

LAMBDA_GRID = steps_up_to(0.9, 12, start=0.3)


@dataclass(kw_only=True, eq=False)
class SimNL(DualClassifier):
    """Learns what a class is and what it is not, and fuses the two scores.

    Options:
        fusion: lambda, the share of the positive score. The rest are `DualClassifier`'s.
    """

    paper = "Zhang et al., WACV 2025"
    link = "https://arxiv.org/abs/2403.12964"
    saves = Saves.of(*DUAL_STATE, "lambda_")

    fusion: Annotated[float, Field(ge=0, le=1)] = 0.75

    def fit(self, task: Task) -> Self:
        self.lambda_ = self.fusion
        frozen = self._start(task, negative_text=task.prompts.classifier("negative"))
        self._train(task, Residuals(frozen))
        if task.validation:
            candidates = (
                ((beta, alpha, share), torch.lerp(negative, positive, share))
                for beta, alpha, positive, negative in self._grid(task.validation)
                for share in (self.fusion, *LAMBDA_GRID)
            )
            self.beta_, self.alpha_, self.lambda_ = best_of(candidates, task.validation.labels)
        self.notes_ |= {"alpha": self.alpha_, "beta": self.beta_, "lambda": self.lambda_}
        return self

    def _predict(self, cosines: Cosines) -> Tensor:
        positive, negative = self.scores(cosines)
        return torch.lerp(negative, positive, self.lambda_)

    def _loss(self, batch: Batch, queries: Tensor, network: Residuals) -> Tensor:
        text, cosines = network(queries)
        loss = batch.cross_entropy(self._predict(cosines))
        return loss + text_losses(queries, batch.labels, text, network.texts)
