"""Picks the band weights, the prior's weights and the ridge from the support alone."""

from dataclasses import dataclass

import torch
from torch import Tensor

from adapters.episodes.task import Task
from adapters.methods.calibration import held_out_folds
from adapters.methods.layer_ridge.label_model import NOISE_RATES, TRUSTING_RATES, LabelModel
from adapters.methods.layer_ridge.solvers import equal_sized_groups, left_out_residuals

PILOT_IMAGES = 800
FEWEST_PILOT_SHOTS = 8
RIDGES = (0.1, 0.3, 1.0, 3.0)
# In nats. A larger ridge must earn its place, or it is picked by chance on hard, clean tasks.
EVIDENCE_PER_RIDGE_STEP = 0.7
EVIDENCE_STEPS = 10
# Band weights move half way, in logarithm, from their start at this many images beyond one a class.
HALF_TRUST_IMAGES = 30
# Of the centred cosines and the zero-shot probabilities.
STARTING_PRIOR_WEIGHTS = (0.6, 0.0)
PRIOR_WEIGHT_SPREAD = 0.3


def pilot_images(task: Task) -> Tensor:
    """All of a small support; of a large one, equal numbers from some or all of the classes."""
    count, device = len(task.labels), task.labels.device
    if count <= PILOT_IMAGES:
        return torch.arange(count, device=device)
    order = torch.randperm(count, generator=task.generator()).to(device)
    order = order[task.labels[order].argsort(stable=True)]
    labels, starts = task.labels[order], task.counts.cumsum(0) - task.counts
    shots = min(max(PILOT_IMAGES // task.classes, FEWEST_PILOT_SHOTS), int(task.counts.max()))
    classes = torch.randperm(task.classes, generator=task.generator())[
        : max(PILOT_IMAGES // shots, 2)
    ]
    early = torch.arange(count, device=device) - starts[labels] < shots
    return order[early & torch.isin(labels, classes.to(device))].sort().values


@dataclass
class Pilot:
    """kernels: [bands, images, images]. priors: [2, images, classes]. balance: [images]."""

    kernels: Tensor
    priors: Tensor
    labels: Tensor
    groups: Tensor
    balance: Tensor

    def __post_init__(self) -> None:
        classes = self.priors.shape[2]
        self._targets = torch.nn.functional.one_hot(self.labels, classes).double() - 1 / classes
        self._folds, self._known = held_out_folds(self.labels, self.groups)

    def band_weights(self, start: Tensor) -> Tensor:
        """Raise the marginal likelihood by its fixed-point update, then shrink towards the start."""
        images, classes = self._targets.shape
        if images == classes:
            return start
        kernels = torch.cat([self.kernels, torch.diag(1 / self.balance)[None]])
        weights = torch.cat([start, start.new_tensor(RIDGES[:1])])
        for _ in range(EVIDENCE_STEPS):
            inverse = _inverse(torch.tensordot(weights, kernels, 1) + 1)
            duals = inverse @ self._targets
            explained, expected = (
                kernels.flatten(1) @ m.flatten() for m in (duals @ duals.T, inverse)
            )
            weights = weights * (explained.clamp(min=1e-12) / expected.clamp(min=1e-12)).sqrt()
            weights = (weights / weights[:-1].sum()).clamp(1e-4, 1e4)
        trust = (images - classes) / (images - classes + HALF_TRUST_IMAGES)
        blended = start ** (1 - trust) * weights[:-1] ** trust
        return blended / blended.sum()

    def ridge_and_prior(
        self, band_weights: Tensor, ridges: tuple[float, ...], tune_prior: bool, robust: bool
    ) -> tuple[float, Tensor]:
        """The ridge whose leave-one-out logits make the labels likeliest, and its prior's weights."""
        kernel = torch.tensordot(band_weights, self.kernels, 1) + 1
        members = list(equal_sized_groups(self._folds, PILOT_IMAGES))
        candidates: list[tuple[float, float, Tensor]] = []
        for ridge in ridges:
            inverse = _inverse(kernel + torch.diag(ridge / self.balance))
            start = kernel.new_tensor(STARTING_PRIOR_WEIGHTS)
            weights = self._prior_weights(inverse, start) if tune_prior else start
            if len(ridges) == 1 or not self._known.any():
                return ridge, weights
            duals = inverse @ (self._targets - torch.tensordot(weights, self.priors, 1))
            logits = self._targets - left_out_residuals(inverse, duals, iter(members))
            rates = NOISE_RATES if robust else TRUSTING_RATES
            fitted = LabelModel.of(logits[self._known].float(), self.labels[self._known], rates)
            evidence = fitted.log_likelihood - EVIDENCE_PER_RIDGE_STEP * len(candidates)
            candidates.append((evidence, ridge, weights))
        return max(candidates, key=lambda candidate: candidate[0])[1:]

    def _prior_weights(self, inverse: Tensor, start: Tensor) -> Tensor:
        """Generalised least squares, pulled towards the start and kept from going negative."""
        images, classes = self._targets.shape
        columns = torch.cat([self.priors, self._targets[None]])
        products = columns.flatten(1) @ (inverse @ columns).flatten(1).T
        pull = products[-1, -1] / (images * (classes - 1)) / PRIOR_WEIGHT_SPREAD**2
        curvature = products[:-1, :-1] + pull * torch.eye(2).to(products)
        slope = products[:-1, -1] + pull * start
        best = torch.linalg.solve(curvature, slope)
        if (best >= 0).all():
            return best
        alone = torch.diag(slope.clamp(min=0) / curvature.diagonal())
        return alone[(alone @ slope).argmax()]


def _inverse(matrix: Tensor) -> Tensor:
    return torch.cholesky_inverse(torch.linalg.cholesky(matrix))
