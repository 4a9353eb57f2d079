"""Picks the band weights, the prior's weights and the ridge from the support alone."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from adapters.episodes.task import Task, balanced_weights, rank_in_class
from adapters.methods.held_out import held_out_folds
from adapters.methods.layer_ridge.label_model import NOISE_RATES, TRUSTING_RATES, best_log_evidence
from adapters.methods.layer_ridge.matrices import inverse_of
from adapters.methods.layer_ridge.solvers import equal_sized_groups, left_out_residuals

PILOT_IMAGES = 800
FEWEST_PILOT_SHOTS = 8
RIDGES = (0.1, 0.3, 1.0, 3.0)
# In nats. A larger ridge must earn its place, or it is picked by chance on hard, clean tasks.
EVIDENCE_PER_RIDGE_STEP = 0.7
EVIDENCE_STEPS = 10
# Band weights move half way, in logarithm, from their start at this many images beyond one per class.
HALF_TRUST_IMAGES = 30
# Of the centred cosines and the zero-shot probabilities.
STARTING_PRIOR_WEIGHTS = (0.6, 0.0)
PRIOR_WEIGHT_SPREAD = 0.3


def pilot_images(task: Task) -> Tensor:
    """All of a small support; of a large one, equal numbers from some or all of the classes."""
    count, device = len(task.labels), task.labels.device
    if count <= PILOT_IMAGES:
        return torch.arange(count, device=device)
    shots = max(PILOT_IMAGES // task.classes, FEWEST_PILOT_SHOTS)
    shots = min(shots, int(task.counts.max()))
    class_count = max(PILOT_IMAGES // shots, 2)
    classes = torch.randperm(task.classes, generator=task.generator())[:class_count].to(device)
    drawn = rank_in_class(task.labels, task.generator()) < shots
    return (drawn & torch.isin(task.labels, classes)).nonzero()[:, 0]


def _own_blocks(matrices: Tensor, rows: Tensor) -> Tensor:
    """[groups, size] to those rows' [..., groups, size, size] on the diagonal."""
    return matrices[..., rows[:, :, None], rows[:, None]]


@dataclass
class Pilot:
    """A sample of the support, small enough to invert its kernel many times. All in float64."""

    kernels: Tensor  # [bands, images, images]
    priors: Tensor  # [2, images, classes]
    labels: Tensor  # [images]
    groups: Tensor  # [images]

    def __post_init__(self) -> None:
        classes = self.priors.shape[2]
        self._targets = one_hot(self.labels, classes).double() - 1 / classes
        self._balance = balanced_weights(self.labels).double()
        self._folds, self._known = held_out_folds(self.labels, self.groups)

    def band_weights(self, start: Tensor) -> Tensor:
        """Raise the marginal likelihood by its fixed-point update, then shrink towards the start."""
        images, classes = self._targets.shape
        if images == classes:
            return start
        # The ridge is one more kernel, whose weight is tuned with the bands' and then dropped.
        kernels = torch.cat([self.kernels, torch.diag(1 / self._balance)[None]])
        weights = torch.cat([start, start.new_tensor(RIDGES[:1])])
        flat = kernels.flatten(1)  # [bands + 1, images x images]
        for _ in range(EVIDENCE_STEPS):
            inverse = inverse_of((weights @ flat + 1).view(images, images))
            duals = inverse @ self._targets  # [images, classes]
            explained = flat @ (duals @ duals.T).flatten()  # tr(a^T K_g a)
            expected = flat @ inverse.flatten()  # tr(K^-1 K_g)
            weights = weights * (explained.clamp(min=1e-12) / expected.clamp(min=1e-12)).sqrt()
            weights = (weights / weights[:-1].sum()).clamp(1e-4, 1e4)
        trust = (images - classes) / (images - classes + HALF_TRUST_IMAGES)
        blended = start ** (1 - trust) * weights[:-1] ** trust
        return blended / blended.sum()

    def ridge_and_prior(
        self, band_weights: Tensor, ridges: tuple[float, ...], tune_prior: bool, robust: bool
    ) -> tuple[float, Tensor]:
        """The ridge whose leave-one-out logits make the labels likeliest, and its prior's weights."""
        if not self._known.any():
            ridges = ridges[:1]
        kernel = torch.tensordot(band_weights, self.kernels, 1) + 1
        penalties = kernel.new_tensor(ridges)[:, None] / self._balance  # [ridges, images]
        inverses = inverse_of(kernel + penalties.diag_embed())  # [ridges, images, images]
        start = kernel.new_tensor(STARTING_PRIOR_WEIGHTS).expand(len(ridges), -1)
        weights = self._prior_weights(inverses, start) if tune_prior else start  # [ridges, 2]
        if len(ridges) == 1:
            return ridges[0], weights[0]

        duals = inverses @ (self._targets - torch.tensordot(weights, self.priors, 1))
        members = equal_sized_groups(self._folds, PILOT_IMAGES)
        misses = left_out_residuals(partial(_own_blocks, inverses), duals, members)
        logits = (self._targets - misses)[:, self._known].float()  # [ridges, known, classes]
        rates = NOISE_RATES if robust else TRUSTING_RATES
        evidence = best_log_evidence(logits, self.labels[self._known], rates)  # [ridges]
        steps = torch.arange(len(ridges), device=evidence.device)
        best = int((evidence - EVIDENCE_PER_RIDGE_STEP * steps).argmax())
        return ridges[best], weights[best]

    def _prior_weights(self, inverses: Tensor, start: Tensor) -> Tensor:
        """Generalised least squares, pulled towards the start and kept from going negative.

        inverses: K^-1, [ridges, images, images]. start and the result: [ridges, 2].
        """
        images, classes = self._targets.shape
        columns = torch.cat([self.priors, self._targets[None]]).mT  # [3, classes, images]
        solved = (columns.flatten(0, 1) @ inverses).reshape(len(inverses), 3, -1)
        products = solved @ columns.flatten(1).T  # tr(a^T K^-1 b): [ridges, 3, 3]
        variance = products[:, 2:, 2] / (images * (classes - 1))  # of the targets, under the kernel
        pull = variance / PRIOR_WEIGHT_SPREAD**2  # [ridges, 1]
        curvature = products[:, :2, :2] + pull.expand(-1, 2).diag_embed()
        slope = products[:, :2, 2] + pull * start
        best = torch.linalg.solve(curvature, slope)

        # Where that is negative, the optimum has one weight at zero and the other at its best.
        alone = slope.clamp(min=0) / curvature.diagonal(dim1=1, dim2=2)
        alone *= one_hot((alone * slope).argmax(1), 2)
        return torch.where((best >= 0).all(1, keepdim=True), best, alone)
