"""ProKeR: A Kernel Perspective on Few-Shot Adaptation of Large Vision-Language Models."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn.functional import normalize

from adapters.episodes.features import Features
from adapters.episodes.task import Needs, Task, Validation, balanced_weights
from adapters.methods.base import Adapter, Saves
from adapters.methods.key_cache import support_keys
from adapters.methods.search import best_of
from featcache.internal import limits

# (beta, lambda) by shots, as the authors carry them over from ImageNet.
CARRIED_OVER = {1: (3.0, 0.05), 2: (2.6, 0.05), 4: (1.5, 0.05), 8: (1.66, 0.07), 16: (1.7, 0.1)}
MOST_VIEW_ROWS = 4096
MOST_ROWS = 20_000


@dataclass(kw_only=True, eq=False)
class ProKeR(Adapter):
    """Kernel ridge regression on what the zero-shot cosines get wrong.

    Options:
        beta, ridge: the kernel's sharpness and lambda; by default the authors' for the nearest
            number of shots. With validation images, both are searched.
        least_beta, most_beta, betas: the ends of beta's grid, and its number of points.
        least_ridge, most_ridge, ridges: the same for lambda.
    """

    paper = "Bendou et al., CVPR 2025"
    link = "https://arxiv.org/abs/2501.11175"
    needs = Needs(views=True)
    revision = 2
    saves = Saves.of("text_", "keys_", "gains_", "beta_")

    beta: PositiveFloat | None = None
    ridge: PositiveFloat | None = None
    least_beta: PositiveFloat = 0.5
    most_beta: PositiveFloat = 3.0
    betas: PositiveInt = 20
    least_ridge: PositiveFloat = 0.001
    most_ridge: PositiveFloat = 1.0
    ridges: PositiveInt = 100

    def fit(self, task: Task) -> Self:
        limits.refuse_past(MOST_ROWS, len(task.labels), "support images", "proker")
        views = task.support.views()  # [support, views, width]
        separate = views.shape[0] * views.shape[1] <= MOST_VIEW_ROWS
        self.keys_ = normalize(views, dim=2).flatten(0, 1) if separate else support_keys(task)
        self.text_ = task.prompts.classifier()
        keys_per_image = len(self.keys_) // len(views)
        targets = task.one_hot().repeat_interleave(keys_per_image, 0)
        residual = (targets - self.keys_ @ self.text_.T).double()  # [keys, classes]
        weights = balanced_weights(task.labels, torch.float64).repeat_interleave(keys_per_image)
        cosines = (self.keys_ @ self.keys_.T).double()  # [keys, keys]

        nearest_shots = min(CARRIED_OVER, key=lambda shots: abs(math.log(shots / task.shots)))
        beta, ridge = CARRIED_OVER[nearest_shots]
        self.beta_, ridge = self.beta or beta, self.ridge or ridge
        if task.validation:
            grid = self._grid(cosines, residual, weights, task.validation)
            self.beta_, ridge = best_of(grid, task.validation.labels)
        # (I + K / lambda)^-1, as in the paper: lambda times the textbook solution. For unequal
        # classes, the inverse of the keys' weights takes the place of I.
        kernel = cosines.sub_(1).mul_(self.beta_).exp_()  # in place, as it may take gigabytes
        system = kernel.div_(ridge)
        system.diagonal().add_(1 / weights)
        self.gains_ = torch.cholesky_solve(residual, torch.linalg.cholesky(system)).float()
        self.notes_ = {
            "beta": self.beta_,
            "ridge": ridge,
            "views": "separate" if separate else "averaged",
        }
        return self

    def logits(self, features: Features) -> Tensor:
        queries = features.unit()
        kernel = (self.beta_ * (queries @ self.keys_.T - 1)).exp()  # [queries, keys]
        return queries @ self.text_.T + kernel @ self.gains_

    def _grid(
        self, cosines: Tensor, residual: Tensor, weights: Tensor, validation: Validation
    ) -> Iterator[tuple[tuple[float, float], Tensor]]:
        """One eigendecomposition for each beta serves every lambda."""
        queries = validation.features.unit()
        zero_shot, affinity = queries @ self.text_.T, (queries @ self.keys_.T).double()
        roots = weights.sqrt()[:, None]
        for beta in torch.linspace(self.least_beta, self.most_beta, self.betas).tolist():
            kernel = (beta * (cosines - 1)).exp()
            # (1/B + K / lambda)^-1 = R (I + R K R / lambda)^-1 R, where B = R^2 is the weights.
            spectrum, axes = torch.linalg.eigh(roots * kernel * roots.T)
            axes = roots * axes
            kernel_on_axes = (beta * (affinity - 1)).exp() @ axes  # [queries, keys]
            residual_on_axes = axes.T @ residual  # [keys, classes]
            for ridge in torch.linspace(self.least_ridge, self.most_ridge, self.ridges).tolist():
                gains = residual_on_axes / (1 + spectrum / ridge)[:, None]
                yield (beta, ridge), zero_shot + kernel_on_axes @ gains
