"""GDA: A Hard-to-Beat Baseline for Training-free CLIP-based Adaptation."""

from dataclasses import dataclass
from typing import Self

import torch
from pydantic import NonNegativeFloat
from torch import Tensor
from torch.nn.functional import normalize

from adapters.episodes.features import Features
from adapters.episodes.task import Needs, Task, class_means
from adapters.methods.base import Adapter, Saves
from adapters.methods.key_cache import ZERO_SHOT_SCALE
from adapters.methods.search import best_of

ALPHA_GRID = (1e-4, 1e-3, 1e-2, 0.1, 1.0, 10.0, 100.0)


def discriminant(rows: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """rows: float64 [rows, width]. Returns float32 weights [classes, width] and biases [classes]."""
    means = class_means(rows, labels, classes)
    centred = rows - means[labels]
    scatter = centred.T @ centred  # [width, width]
    scatter.diagonal().add_(scatter.trace() / (len(rows) - 1))
    weights = means @ torch.linalg.pinv(scatter, hermitian=True) * len(scatter)
    # The equal priors add the same constant to every class, so they are left out.
    bias = -(weights * means).sum(1) / 2
    return weights.float(), bias.float()


@dataclass(kw_only=True, eq=False)
class Gda(Adapter):
    """Adds Gaussian discriminant analysis, with one shrunk covariance, to the zero-shot logits.

    Options:
        alpha: the weight of the discriminant. With validation images, it is searched.
    """

    paper = "Wang et al., ICLR 2024"
    link = "https://arxiv.org/abs/2402.04087"
    needs = Needs(views=True)
    saves = Saves.of("weights_", "bias_")

    alpha: NonNegativeFloat = 1.0

    def lacks(self, fewest_shots: int, views: int) -> str:
        if fewest_shots > 1 or views > 1:
            return ""
        return (
            "two labels per class, or a cache extracted with `views=10`, to estimate a covariance"
        )

    def fit(self, task: Task) -> Self:
        views = normalize(task.support.views(), dim=2)  # [support, views, width]
        labels = task.labels.repeat_interleave(views.shape[1])
        weights, bias = discriminant(views.flatten(0, 1).double(), labels, task.classes)
        text, alpha = ZERO_SHOT_SCALE * task.prompts.classifier(), self.alpha
        if task.validation:
            queries = task.validation.features.unit()
            zero_shot, gaussian = queries @ text.T, queries @ weights.T + bias
            candidates = ((each, zero_shot + each * gaussian) for each in ALPHA_GRID)
            alpha = best_of(candidates, task.validation.labels)
        self.weights_, self.bias_ = text + alpha * weights, alpha * bias
        self.notes_ = {"alpha": alpha}
        return self

    def logits(self, features: Features) -> Tensor:
        return features.unit() @ self.weights_.T + self.bias_
