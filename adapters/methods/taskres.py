"""TaskRes: Task Residual for Tuning Vision-Language Models."""

from dataclasses import dataclass
from typing import Self

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from adapters.episodes.task import Needs, Task
from adapters.methods.optimisers import Adam
from adapters.methods.training import Schedule, learn_class_vectors, learnt
from adapters.methods.zero_shot import CosineClassifier


class TaskResidual(nn.Module):
    """The class vectors t + alpha x: [classes, width], where x is learnt from zero."""

    def __init__(self, text: Tensor, alpha: float) -> None:
        super().__init__()
        self.text, self.alpha = nn.Buffer(text), alpha
        self.residual = learnt(torch.zeros_like(text))

    def forward(self) -> Tensor:
        return self.text + self.alpha * self.residual


@dataclass(kw_only=True, eq=False)
class TaskRes(CosineClassifier):
    """A learnt residual on each class's raw text embedding.

    Options:
        alpha: the residual's scale.
        epochs: passes over the support; by default 100 up to four shots, and then 200.
        rate: the learning rate.
    """

    paper = "Yu et al., CVPR 2023"
    link = "https://arxiv.org/abs/2211.10277"
    needs = Needs(views=True)
    saves = CosineClassifier.saves

    alpha: PositiveFloat = 0.5
    epochs: PositiveInt | None = None
    rate: PositiveFloat = 2e-3

    def fit(self, task: Task) -> Self:
        network = TaskResidual(task.prompts.raw_means(), self.alpha)
        epochs = self.epochs or (100 if task.shots <= 4 else 200)
        optimiser = Adam(network.parameters(), self.rate, decay=5e-4)
        schedule = Schedule.of_epochs(task, epochs, 256, warm_up=True)
        return self.keep(learn_class_vectors(task, network, optimiser, schedule), task)
