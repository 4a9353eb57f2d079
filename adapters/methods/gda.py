"""GDA: A Hard-to-Beat Baseline for Training-free CLIP-based Adaptation."""

from dataclasses import dataclass
from typing import Self

import torch
from pydantic import NonNegativeFloat
from torch import Tensor
from torch.nn.functional import normalize

from adapters.episodes.features import Features
from adapters.episodes.task import Task, class_means
from adapters.methods.base import Adapter, Needs
from adapters.methods.key_cache import ZERO_SHOT_SCALE
from adapters.methods.search import best_of

ALPHA_GRID = (1e-4, 1e-3, 1e-2, 0.1, 1.0, 10.0, 100.0)


@dataclass(kw_only=True, eq=False)
class Gda(Adapter):
    """Adds Gaussian discriminant analysis, with one shrunk covariance, to the zero-shot logits."""

    paper = "Wang et al., ICLR 2024"
    needs = Needs(views=True)

    alpha: NonNegativeFloat = 1.0

    def lacks(self, fewest_shots: int, views: int) -> str:
        enough = fewest_shots > 1 or views > 1
        return (
            "" if enough else "two shots, or views (extract --views 10), to estimate a covariance"
        )

    def fit(self, task: Task) -> Self:
        views = normalize(task.support.views(), dim=2)
        rows, labels = views.flatten(0, 1).double(), task.labels.repeat_interleave(views.shape[1])
        means = class_means(rows, labels, task.classes)
        centred = rows - means[labels]
        scatter = centred.T @ centred
        scatter.diagonal().add_(scatter.trace() / (len(rows) - 1))
        weights = means @ torch.linalg.pinv(scatter, hermitian=True) * len(scatter)
        # The equal priors add the same constant to every class, so they are left out.
        weights, bias = weights.float(), -(weights * means).sum(1).float() / 2
        text, alpha = ZERO_SHOT_SCALE * task.prompts.classifier(), self.alpha
        if task.validation:
            queries = task.validation.features.unit()
            zero_shot, gaussian = queries @ text.T, queries @ weights.T + bias
            alpha = best_of(
                ((a, zero_shot + a * gaussian) for a in ALPHA_GRID), task.validation.labels
            )
        self.weights_, self.bias_ = text + alpha * weights, alpha * bias
        self.notes_ = {"alpha": alpha}
        return self

    def logits(self, features: Features) -> Tensor:
        return features.unit() @ self.weights_.T + self.bias_
