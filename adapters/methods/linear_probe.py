"""Logistic regression on the raw embedding, with the search of CoOp's linear probe."""

import math
import warnings
from dataclasses import dataclass
from functools import cache
from typing import Self

import torch
from pydantic import PositiveFloat
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits
from torch import Tensor

from adapters.episodes.features import Features
from adapters.episodes.task import Needs, Task, Validation
from adapters.methods.base import Adapter, Saves
from adapters.methods.search import validation_score
from featcache.internal import EMBEDDING

COARSE_EXPONENTS = (6, 4, 2, 0, -2, -4, -6)
HALVINGS = 8
REFERENCE_NORM = 10.0


@dataclass(kw_only=True, eq=False)
class LinearProbe(Adapter):
    """Logistic regression on the embedding. Uses no text.

    Options:
        c: the inverse penalty for embeddings of norm 10, as a ViT's are. It is scaled to their
            real norm. With validation images, it is searched.
    """

    paper = "Radford et al., ICML 2021"
    link = "https://arxiv.org/abs/2103.00020"
    needs = Needs(text=False)
    saves = Saves.of("weights_", "bias_")

    c: PositiveFloat = 10.0

    def fit(self, task: Task) -> Self:
        mean_square = float(task.support[EMBEDDING].square().sum(1).mean())
        c = self.c * REFERENCE_NORM**2 / (mean_square or 1.0)
        if task.validation:
            c = 10 ** self._search(task, task.validation)
        self._solve(task, c)
        self.notes_ = {"c": c}
        return self

    def logits(self, features: Features) -> Tensor:
        return features[EMBEDDING] @ self.weights_.T + self.bias_

    def _solve(self, task: Task, c: float) -> None:
        features = task.support[EMBEDDING]
        model = LogisticRegression(C=c, max_iter=1000, class_weight="balanced")
        # NumPy's and SciPy's thread pools fight over the cores on problems this small.
        small = features.numel() * task.classes < 1e9
        with warnings.catch_warnings(), threadpool_limits(1 if small else None, "blas"):
            warnings.simplefilter("ignore", ConvergenceWarning)  # 1,000 iterations is the recipe
            warnings.filterwarnings("ignore", "The number of unique classes")  # one shot
            model.fit(features.double().cpu().numpy(), task.labels.cpu().numpy())
        weights = torch.tensor(model.coef_).to(features)
        bias = torch.tensor(model.intercept_).to(features)
        if task.classes == 2:  # scikit-learn gives the log-odds of the second class alone
            weights = torch.cat([-weights, weights]) / 2
            bias = torch.cat([-bias, bias]) / 2
        self.weights_, self.bias_ = weights, bias

    def _search(self, task: Task, validation: Validation) -> float:
        """log10 of c: a coarse grid, then a bracket whose worse end moves to the middle."""

        @cache
        def score(exponent: float) -> float:
            self._solve(task, math.pow(10, exponent))
            return validation_score(validation, self.logits)

        winner: float = max(COARSE_EXPONENTS, key=score)
        low, high = winner - 1, winner + 1
        for _ in range(HALVINGS):
            winner = max((low, high), key=score)
            middle = (low + high) / 2
            low, high = (low, middle) if winner == low else (middle, high)
        return winner
