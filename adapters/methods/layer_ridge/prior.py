"""The text's opinion of an image, m(x), which the ridge regression corrects."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from adapters.episodes.task import Prompts, Task
from featcache import dot_products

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


def prior_text(prompts: Prompts, descriptions: bool = True) -> Tensor:
    """[classes, width]: the templates, averaged with the descriptions if there are any."""
    if descriptions and "descriptions" in prompts.sets:
        return (prompts.classifier() + prompts.classifier("descriptions")) / 2
    return prompts.classifier()


def prior_terms(priors: Sequence[TextPrior], embeddings: Tensor) -> Tensor:
    """The two terms of m(x): the cosines less their support mean, and the zero-shot probabilities.

    embeddings: unit [images, width]. Returns [2, draws, classes, images], centred over classes.
    """
    vectors = torch.stack([torch.cat([prior.text, prior.zero_shot]) for prior in priors])
    distinct = vectors[:1] if (vectors == vectors[0]).all() else vectors  # a study's draws share it
    products = dot_products(distinct.flatten(0, 1), embeddings)
    cosines, zero_shot = products.view(len(distinct), 2, -1, len(embeddings)).unbind(1)
    support_means = torch.stack([prior.support_mean for prior in priors])[:, :, None]
    centred = COSINE_SCALE * (cosines - support_means)
    terms = torch.stack([centred, zero_shot.softmax(1).expand_as(centred)])
    return terms.sub_(terms.mean(2, keepdim=True))
