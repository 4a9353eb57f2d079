"""The text's opinion of an image, m(x), which the ridge regression corrects."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from adapters.episodes.task import Prompts, Task
from featcache.internal import dot_products

COSINE_SCALE = 10.0


class TextPrior(NamedTuple):
    text: Tensor  # [classes, width]: the mean of the templates and the descriptions
    support_mean: Tensor  # [classes]: the support's mean cosine to each
    zero_shot: Tensor  # [classes, width]: the templates, scaled to give logits

    @classmethod
    def of(cls, task: Task, embeddings: Tensor, descriptions: bool) -> "TextPrior":
        """embeddings: the support's, unit [support, width]. With no text, both terms are zero."""
        prompts = task.prompts
        if not prompts.sets:
            zeros = embeddings.new_zeros(task.classes, embeddings.shape[1])
            return cls(zeros, embeddings.new_zeros(task.classes), zeros)
        text, templates = prior_text(prompts, descriptions), prompts.classifier()
        mean_embedding = task.balance @ embeddings / task.balance.sum()
        # At half the model's own scale, the runner-up classes still carry information.
        return cls(text, text @ mean_embedding, prompts.logit_scale / 2 * templates)

    def terms(self, embeddings: Tensor) -> Tensor:
        """The two terms of m(x): the cosines less their support mean, and the zero-shot probabilities.

        embeddings: unit [images, width]. Returns [2, classes, images], centred over classes.
        """
        cosines = dot_products(self.text, embeddings) - self.support_mean[:, None]
        probabilities = dot_products(self.zero_shot, embeddings).softmax(0)
        terms = torch.stack([COSINE_SCALE * cosines, probabilities])
        return terms.sub_(terms.mean(1, keepdim=True))

    def has_text_of(self, other: "TextPrior") -> bool:
        return self.text.equal(other.text) and self.zero_shot.equal(other.zero_shot)


def prior_text(prompts: Prompts, descriptions: bool = True) -> Tensor:
    """[classes, width]: the templates, averaged with the descriptions if there are any."""
    if descriptions and "descriptions" in prompts.sets:
        return (prompts.classifier() + prompts.classifier("descriptions")) / 2
    return prompts.classifier()


def prior_scorer(priors: Sequence[TextPrior], weights: Tensor) -> Callable[[Tensor], Tensor]:
    """m(x) for each draw: unit [images, width] to [draws, classes, images]. weights: [draws, 2]."""
    first, *others = priors
    if not all(prior.has_text_of(first) for prior in others):
        each = [
            prior_scorer([prior], own[None]) for prior, own in zip(priors, weights, strict=True)
        ]
        return lambda embeddings: torch.cat([score(embeddings) for score in each])
    # A study's draws share their text, so their terms differ only by the support's means.
    shifts = first.support_mean - torch.stack([prior.support_mean for prior in priors])
    shifts = COSINE_SCALE * weights[:, :1] * (shifts - shifts.mean(1, keepdim=True))

    def score(embeddings: Tensor) -> Tensor:
        of_first = torch.tensordot(weights, first.terms(embeddings), 1)
        return of_first.add_(shifts[:, :, None])

    return score
