"""TaskRes: Task Residual for Tuning Vision-Language Models."""

from dataclasses import dataclass
from typing import Self

import torch
from pydantic import PositiveFloat, PositiveInt

from adapters.episodes.task import Task
from adapters.methods.base import Needs
from adapters.methods.training import Schedule, learn_class_vectors, learnt
from adapters.methods.zero_shot import CosineClassifier


@dataclass(kw_only=True, eq=False)
class TaskRes(CosineClassifier):
    """A learnt residual on each class's raw text embedding."""

    paper = "Yu et al., CVPR 2023"
    needs = Needs(views=True)

    alpha: PositiveFloat = 0.5
    epochs: PositiveInt | None = None
    rate: PositiveFloat = 2e-3

    def fit(self, task: Task) -> Self:
        text = task.prompts.raw_means()
        residual = learnt(torch.zeros_like(text))
        epochs = self.epochs or (100 if task.shots <= 4 else 200)
        optimiser = torch.optim.Adam([residual], self.rate, weight_decay=5e-4)
        schedule = Schedule.of_epochs(task, epochs, 256, warm_up=True)
        vectors = learn_class_vectors(
            task, lambda: text + self.alpha * residual, optimiser, schedule
        )
        return self.keep(vectors, task)
