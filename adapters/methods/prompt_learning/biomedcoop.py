"""BiomedCoOp: Learning to Prompt for Biomedical Vision-Language Models."""

from dataclasses import dataclass
from typing import Self

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn.functional import kl_div, mse_loss, normalize

from adapters.episodes.task import Task
from adapters.methods.optimisers import CoOpSgd
from adapters.methods.prompt_learning.context import OPENING
from adapters.methods.prompt_learning.coop import CoOp
from adapters.methods.training import Batch, learnt, train


def teacher_text(queries: Tensor, sentences: Tensor, tau: float) -> Tensor:
    """Average the sentence slots whose score on this batch is within tau deviations of the rest.

    queries: [batch, width]. sentences: [slots, classes, width]. Returns [classes, width].
    """
    best_class_scores = (sentences @ queries.T).amax(1)  # [slots, batch]
    scores = best_class_scores.mean(1)
    deviations = (scores - scores.mean()).abs()
    limit = tau * scores.std() if len(scores) > 1 else scores.new_zeros(())
    usual = deviations <= limit.clamp(min=deviations.min())  # at least one slot stays
    return normalize(sentences[usual].mean(0), dim=1)


@dataclass(kw_only=True, eq=False)
class BiomedCoOp(CoOp):
    """CoOp, held near the class descriptions and taught by those that are not outliers.

    Options:
        consistency: the weight of the distance from the descriptions' mean.
        distillation: the weight of the divergence from the teacher.
        tau: past how many deviations a sentence is an outlier. The rest are `CoOp`'s.
    """

    paper = "Koleilat et al., CVPR 2025"
    link = "https://arxiv.org/abs/2411.15232"
    saves = CoOp.saves

    words: str | None = OPENING
    epochs: PositiveInt | None = 100
    rate: PositiveFloat = 0.0025
    batch_size: PositiveInt = 4
    consistency: NonNegativeFloat = 0.75
    distillation: NonNegativeFloat = 0.75
    tau: PositiveFloat = 1.5

    def fit(self, task: Task) -> Self:
        source = "descriptions" if "descriptions" in task.prompts.sets else "templates"
        unit, labels = task.prompts.pooled(source)
        # A class with fewer sentences than another repeats its own to fill the slots.
        slots = torch.arange(int(labels.bincount().max()), device=labels.device)
        by_class = [unit[labels == label] for label in range(task.classes)]
        sentences = torch.stack([own[slots % len(own)] for own in by_class], 1)
        context = learnt(self._first_context(task))
        prompts, schedule = self._prepare(task, context, passes_per_step=2)
        pool = task.prompts.logit_scale * normalize(task.support.views(), dim=2)

        def loss(batch: Batch) -> Tensor:
            queries, text = batch.of(pool), prompts(context)
            logits = queries @ text.T
            teacher = queries @ teacher_text(queries, sentences, self.tau).T
            divergence = kl_div(logits.log_softmax(1), teacher.softmax(1), reduction="batchmean")
            return (
                batch.cross_entropy(logits)
                + self.consistency * mse_loss(text, task.prompts.classifier(source))
                + self.distillation * divergence / task.classes
            )

        train(task, CoOpSgd([context], self.rate), schedule, loss)
        self.notes_ = {"teacher": source}
        return self.keep(prompts(context), task)
