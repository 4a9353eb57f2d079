"""SimNL: Enhancing Vision-Language Few-Shot Adaptation with Negative Learning."""

from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from adapters.episodes.task import Task, Validation
from adapters.methods.base import Saves
from adapters.methods.dual import DUAL_STATE, DualClassifier
from adapters.methods.dual_losses import text_losses
from adapters.methods.dual_network import Cosines, Frozen, Queries, Residuals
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
    saves = Saves.of(*DUAL_STATE)

    fusion: Annotated[float, Field(ge=0, le=1)] = 0.75

    def _start(self, task: Task) -> Frozen:
        return self._frozen(task, task.prompts.classifier("negative"), self.fusion)

    def _finish(self, validation: Validation | None) -> None:
        if validation:
            candidates = (
                ((beta, alpha, share), torch.lerp(negative, positive, share))
                for beta, alpha, positive, negative in self._grid(validation)
                for share in (self.fusion, *LAMBDA_GRID)
            )
            self.beta_, self.alpha_, self.lambda_ = best_of(candidates, validation.labels)
        self.notes_ |= {"alpha": self.alpha_, "beta": self.beta_, "lambda": self.lambda_}

    def _predict(self, cosines: Cosines) -> Tensor:
        positive, negative = self.scores(cosines)
        return torch.lerp(negative, positive, self.lambda_)

    def _loss(self, batch: Batch, queries: Queries, network: Residuals) -> Tensor:
        text, cosines = network(queries)
        positive, negative = self._scores_in_training(cosines, network.frozen)
        loss = batch.cross_entropy(torch.lerp(negative, positive, network.frozen.fusion))
        return loss + text_losses(cosines.text, batch.labels, text, network.frozen.texts)
