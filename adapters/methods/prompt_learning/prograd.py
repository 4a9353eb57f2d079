"""ProGrad: Prompt-aligned Gradient for Prompt Tuning."""

from dataclasses import dataclass
from typing import Self

import torch
from pydantic import NonNegativeFloat
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize, pad

from adapters.episodes.task import Task
from adapters.methods.optimisers import CoOpSgd
from adapters.methods.prompt_learning.context import OPENING
from adapters.methods.prompt_learning.coop import CoOp
from adapters.methods.training import Batch, learnt, train


def aligned_gradient(of_labels: Tensor, of_prior: Tensor, strength: float) -> Tensor:
    """Remove from the labels' gradient the part that opposes the zero-shot prior's."""
    opposition = (of_labels * of_prior).sum().clamp(max=0)
    squared_length = of_prior.square().sum().clamp(min=1e-30)
    return of_labels - strength * opposition / squared_length * of_prior


@dataclass(kw_only=True, eq=False)
class ProGrad(CoOp):
    """CoOp, stepping only in ways that do not oppose the zero-shot prediction.

    Options:
        strength: how much of the opposing part of a gradient is removed. The rest are `CoOp`'s.
    """

    paper = "Zhu et al., ICCV 2023"
    link = "https://arxiv.org/abs/2205.14865"
    saves = CoOp.saves

    words: str | None = OPENING
    strength: NonNegativeFloat = 1.0

    def fit(self, task: Task) -> Self:
        words = self._first_context(task)
        leading_zeros = max(self.length - len(words), 0)
        context = learnt(pad(words, (0, 0, leading_zeros, 0)))
        prompts, schedule = self._prepare(task, context, passes_per_step=3)
        pool = task.prompts.logit_scale * normalize(task.support.views(), dim=2)

        def loss(batch: Batch) -> Tensor:
            queries = batch.of(pool)
            logits = queries @ prompts(context).T
            prior = (queries @ task.prompts.classifier().T).softmax(1)
            label_loss = batch.cross_entropy(logits)
            (of_labels,) = torch.autograd.grad(label_loss, context, retain_graph=True)
            (of_prior,) = torch.autograd.grad(cross_entropy(logits, prior), context)
            # A linear function of the context, whose gradient is the aligned one.
            return (context * aligned_gradient(of_labels, of_prior, self.strength)).sum()

        train(task, CoOpSgd([context], self.rate), schedule, loss)
        return self.keep(prompts(context), task)
