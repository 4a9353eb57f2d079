"""layer-ridge that also learns from unlabelled training images (docs/labelling.md)."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from adapters.episodes.task import Needs, Task, balanced_weights
from adapters.methods.held_out import REFITS, held_out_folds
from adapters.methods.layer_ridge.matrices import add_lower_gram, inverse_of
from adapters.methods.layer_ridge.method import INTERCEPT, LayerRidge
from adapters.methods.layer_ridge.scaling import Scaling

ROUNDS = 3
LAST_ROUNDS_SHARE, MOST_GUESSED, SPARE_PER_CLASS = 0.5, 450, 5
GUESS_WEIGHT, MOST_EVENING = 0.05, 3.0
# With more labels than this, a few hundred guesses add nothing.
MOST_LABELS = 2000


@dataclass(frozen=True)
class SelfTraining:
    """Kernel ridge regression over the support's images, followed by the pool's.

    kernel: [images, images], with the intercept. prior: m(x), [images, classes].
    """

    kernel: Tensor
    prior: Tensor
    ridge: float

    def run(self, labelled: Tensor, beliefs: Tensor, pool: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """beliefs: [labelled, classes]. Returns the images fitted on, their duals, and all scores."""
        balance = balanced_weights(beliefs.argmax(1))
        fitted = labelled
        duals, scores = self._solve(fitted, beliefs, balance)
        for done in range(1, ROUNDS + 1):
            chosen, guesses = _most_confident(scores[pool], done / ROUNDS)
            weights = GUESS_WEIGHT * balanced_weights(guesses).clamp(max=MOST_EVENING)
            fitted = torch.cat([labelled, pool[chosen]])
            targets = torch.cat([beliefs, one_hot(guesses, beliefs.shape[1])])
            duals, scores = self._solve(fitted, targets, torch.cat([balance, weights]))
        return fitted, duals, scores

    def _solve(self, fitted: Tensor, targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """A fitted image is scored by leave-one-out, or a wrong guess would confirm itself."""
        to_fitted = self.kernel[:, fitted]  # [images, fitted]
        system = (to_fitted[fitted] + torch.diag(self.ridge / weights)).double()
        inverse = inverse_of(system).float()
        centred = targets - 1 / targets.shape[1]
        duals = inverse @ (centred - self.prior[fitted])  # [fitted, classes]
        scores = to_fitted @ duals + self.prior
        scores[fitted] = centred - duals / inverse.diagonal()[:, None]
        return duals, scores


def _most_confident(scores: Tensor, progress: float) -> tuple[Tensor, Tensor]:
    """Of each predicted class, the share with the widest margins. Returns positions and classes."""
    (first, second), predicted = scores.topk(2).values.T, scores.argmax(1)
    by_margin = (second - first).argsort(stable=True)
    most = int(progress * MOST_GUESSED / scores.shape[1]) + SPARE_PER_CLASS
    chosen = []
    for label in predicted.unique():
        members = by_margin[predicted[by_margin] == label]
        chosen.append(members[: min(math.ceil(progress * LAST_ROUNDS_SHARE * len(members)), most)])
    return torch.cat(chosen), predicted[torch.cat(chosen)]


@dataclass(kw_only=True, eq=False)
class LayerRidgePool(LayerRidge):
    """layer-ridge, self-trained on training images whose labels it never sees.

    It has layer-ridge's options, and reads no views. With no pool, it is layer-ridge.
    """

    needs = Needs(layers=True, text=False, all_encoders=True, pool=True)
    revision = 2
    saves = LayerRidge.saves

    def fit(self, task: Task) -> Self:
        if task.pool is None or len(task.labels) > MOST_LABELS:
            return super().fit(task)
        support = task.support.take(slice(None), views=0)
        pool, device = task.pool, task.labels.device
        images = support.followed_by(pool)
        scaling = Scaling.of(images, torch.ones(len(images), device=device))
        lengths, ridge, _ = self._prepare(task, support, scaling)
        self.notes_ = {"ridge": ridge, "pool": len(pool)}

        rows = pad(scaling.rows(images, lengths), (0, 1), value=INTERCEPT)  # [images, widths + 1]
        lower = rows.new_zeros(len(rows), len(rows))
        add_lower_gram(lower, rows)
        prior = self._prior_scorer([self])(images.unit())[0].T
        training = SelfTraining(lower.tril() + lower.tril(-1).T, prior, ridge)
        positions = torch.arange(len(images), device=device)
        labelled, unlabelled = positions.split([len(support), len(pool)])

        beliefs = task.one_hot()
        self.temperature_, self._left_out, self._suspects = None, None, []
        folds, known = held_out_folds(task.labels, task.groups, REFITS)
        if known.any():
            # The guesses carry what a label taught, so the whole of the training is run without it.
            left_out = torch.full_like(beliefs, torch.nan)
            for fold in folds[known].unique():
                kept, scored = folds != fold, (folds == fold) & known
                *_, scores = training.run(labelled[kept], beliefs[kept], unlabelled)
                left_out[scored] = scores[labelled[scored]]
            beliefs = self._learn_from(left_out, task, known)
        fitted, duals, _ = training.run(labelled, beliefs, unlabelled)
        self._keep(rows[fitted].T @ duals, lengths, INTERCEPT)
        return self
