"""CoOp: Learning to Prompt for Vision-Language Models."""

from copy import copy
from dataclasses import dataclass
from typing import Self

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from adapters.episodes.task import Needs, Task
from adapters.methods.optimisers import CoOpSgd
from adapters.methods.prompt_learning.context import ContextPrompts, announce, required, vectors_of
from adapters.methods.training import Schedule, learn_class_vectors, learnt
from adapters.methods.zero_shot import CosineClassifier


@dataclass(kw_only=True, eq=False)
class CoOp(CosineClassifier):
    """Learns the words before the class name. Given `words`, it starts from them.

    Options:
        length: how many context vectors, when they start at random.
        words: the words to start from.
        epochs: passes over the support; by default 50 at one shot, 100 up to four, and then 200.
        rate: the learning rate.
        batch_size: images in a step.
    """

    paper = "Zhou et al., IJCV 2022"
    link = "https://arxiv.org/abs/2109.01134"
    needs = Needs(views=True, text_tower=True)
    saves = CosineClassifier.saves

    length: PositiveInt = 16
    words: str | None = None
    epochs: PositiveInt | None = None
    rate: PositiveFloat = 0.002
    batch_size: PositiveInt = 32

    def fit(self, task: Task) -> Self:
        context = learnt(self._first_context(task))
        prompts, schedule = self._prepare(task, context, passes_per_step=2)
        optimiser = CoOpSgd([context], self.rate)
        class_vectors = learn_class_vectors(task, lambda: prompts(context), optimiser, schedule)
        return self.keep(class_vectors, task)

    def for_classes(self, task: Task) -> Self:
        prompts = ContextPrompts(
            required(task.text_tower), task.prompts.wordings, len(self._context)
        )
        return copy(self).keep(prompts(self._context), task)

    def _first_context(self, task: Task) -> Tensor:
        words = vectors_of(required(task.text_tower), self.words or "a")
        if self.words:
            return words
        noise = torch.randn(self.length, words.shape[1], generator=task.generator())
        return 0.02 * noise.to(words)

    def _prepare(
        self, task: Task, context: Tensor, passes_per_step: int
    ) -> tuple[ContextPrompts, Schedule]:
        self._context: Tensor = context  # training changes it in place
        prompts = ContextPrompts(required(task.text_tower), task.prompts.wordings, len(context))
        epochs = self.epochs or (50 if task.shots < 2 else 100 if task.shots <= 4 else 200)
        schedule = Schedule.of_epochs(task, epochs, self.batch_size, warm_up=True)
        announce(type(self).__name__, lambda: prompts(context), passes_per_step * schedule.steps)
        return prompts, schedule
