"""Weighted ridge regression with exact leave-one-group-out residuals, in either of its two forms.

The kernel form holds rows x rows numbers, and the feature form width x width however many rows
there are. Both give the same answer. Where either would be slow, the iterative solver takes over.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from adapters.episodes.task import members_by_size
from adapters.methods.held_out import REFITS
from adapters.methods.layer_ridge.design import Design
from adapters.methods.layer_ridge.iterative import SAMPLED_ROWS, IterativeSolver
from adapters.methods.layer_ridge.matrices import (
    FLOAT64_UP_TO,
    ROWS_IN_A_STRIP,
    Whitener,
    add_lower_gram,
    gram_strips,
    with_progress,
)
from featcache.internal import dot_products

# For choosing a solver: its usual passes, and what reading a number costs, in arithmetic operations.
USUAL_PASSES, COST_OF_READING = 10, 600


def equal_sized_groups(groups: Tensor, most_images: int) -> Iterator[Tensor]:
    """The images of each group, as [groups, size] blocks of about `most_images` images at most."""
    for members in members_by_size(groups):
        yield from members.split(max(1, most_images // members.shape[1]))


def left_out_residuals(
    blocks_of_inverse: Callable[[Tensor], Tensor], duals: Tensor, members: Iterable[Tensor]
) -> Tensor:
    """What each group's rows would miss by, had the group not been fitted: (A_gg)^-1 alpha_g.

    duals: alpha, [..., rows, classes]. members: [groups, size] blocks of rows, for each of which
    `blocks_of_inverse` gives A_gg, [..., groups, size, size], where A is the inverse of the kernel.
    """
    residuals = torch.empty_like(duals)
    for rows in members:
        residuals[..., rows, :] = torch.linalg.solve(blocks_of_inverse(rows), duals[..., rows, :])
    return residuals


class KernelSolver:
    """Holds all the rows, and inverts the factor of K + ridge / weights."""

    most_groups: int | None = None

    def __init__(self, design: Design, ridge: float) -> None:
        self._design = design
        images = torch.arange(len(design.groups), device=design.groups.device)
        self._rows = design.weights.new_empty(len(images) * design.per_image, design.width)
        size = design.images_at_once
        blocks = zip(images.split(size), self._rows.split(size * design.per_image), strict=True)
        for some, values in blocks:
            design.fill(some, values)
        self._whitener = Whitener(gram_strips(self._rows, "Fitting"), ridge / design.row_weights)
        self._solved: tuple[Tensor, Tensor] | None = None

    def weights(self, targets: Tensor) -> Tensor:
        """targets: [rows, classes]. Returns [width, classes]."""
        duals = self._duals(targets).float().T.contiguous()  # [classes, rows]
        # Some columns at a time, since oneDNN would make a packed copy of all the rows.
        columns = self._rows.split(ROWS_IN_A_STRIP, 1)
        return torch.cat([dot_products(duals, some.contiguous().T) for some in columns], 1).T

    def left_out(self, targets: Tensor) -> Tensor:
        """[images, classes]: the residual of each image's first row, with its group left out."""
        design = self._design
        members = map(design.rows_of, equal_sized_groups(design.groups, design.images_at_once // 2))
        residuals = left_out_residuals(
            self._whitener.blocks_of_inverse, self._duals(targets), members
        )
        return residuals[:: design.per_image].float()

    def _duals(self, targets: Tensor) -> Tensor:
        if not (self._solved and torch.equal(self._solved[0], targets)):
            self._solved = targets, self._whitener.solve(targets)
        return self._solved[1]


class Band(NamedTuple):
    """Some layers' part of each image's row, [images, widths], and its kernel, [images, images]."""

    rows: Tensor
    kernel: Tensor

    @classmethod
    def of(cls, rows: Tensor) -> "Band":
        return cls(rows, dot_products(rows, rows))


class BandSolver(KernelSolver):
    """For a design whose rows are these bands side by side, each times the root of its weight.

    The pilot has made them for a small support, so nothing is read or multiplied again.
    """

    def __init__(
        self, design: Design, ridge: float, bands: Sequence[Band], weights: Sequence[float]
    ) -> None:
        self._design, self._solved = design, None
        self._bands = list(zip(bands, weights, strict=True))
        kernel = torch.stack([weight * band.kernel for band, weight in self._bands]).sum(0)
        self._whitener = Whitener([kernel], ridge / design.row_weights)

    def weights(self, targets: Tensor) -> Tensor:
        duals = self._duals(targets).float().T  # [classes, images]
        parts = [dot_products(weight**0.5 * duals, band.rows.T) for band, weight in self._bands]
        return torch.cat(parts, 1).T


class FeatureSolver:
    """Factors X^T B X + ridge I, and streams the rows from the cache on each pass."""

    most_groups: int | None = None

    def __init__(self, design: Design, ridge: float) -> None:
        self._design, self._roots = design, design.row_weights.sqrt()[:, None]
        scatter = torch.diag(design.weights.new_full((design.width,), ridge))
        for rows, values in design.blocks(design.order, "Fitting"):
            add_lower_gram(scatter, values.mul_(self._roots[rows]).T)
        self._factor = _factor(scatter)

    def weights(self, targets: Tensor) -> Tensor:
        design = self._design
        weighted = design.row_weights[:, None] * targets
        moments = targets.new_zeros(design.width, targets.shape[1])
        for rows, values in design.blocks(design.order):
            moments.addmm_(values.T, weighted[rows])
        return torch.cholesky_solve(moments.to(self._factor), self._factor).float()

    def left_out(self, targets: Tensor) -> Tensor:
        design, weights = self._design, self.weights(targets)
        residuals = targets.new_empty(len(design.groups), targets.shape[1])
        blocks = list(equal_sized_groups(design.groups, design.images_at_once))
        for members in with_progress("Holding out", blocks):
            if members.numel() > max(design.images_at_once, design.width // 2 // design.per_image):
                residuals[members[0]] = self._without_large_group(members[0], targets, weights)
            else:
                residuals[members] = self._without_small_groups(members, targets, weights)
        return residuals

    def _without_small_groups(self, members: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        """(I - H_gg)^-1 times the fitted residuals. [groups, size] to [groups, size, classes]."""
        rows = self._design.rows_of(members)  # [groups, rows in each]
        weighted = self._design.read(members.flatten()).mul_(self._roots[rows.flatten()])
        predicted = (weighted @ weights).unflatten(0, rows.shape)
        misses = self._roots[rows] * targets[rows] - predicted  # [groups, rows in each, classes]

        columns = weighted.T.to(self._factor)
        whitened = torch.linalg.solve_triangular(self._factor, columns, upper=False)
        whitened = whitened.T.unflatten(0, rows.shape)  # [groups, rows in each, width]
        leverage = whitened @ whitened.mT  # H_gg
        free = torch.eye(rows.shape[1], device=rows.device) - leverage

        residuals = torch.linalg.solve(free, misses.to(free)).float() / self._roots[rows]
        return residuals[:, :: self._design.per_image]

    def _without_large_group(self, images: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        """Refit, since a group such as a whole hospital has more rows than there are features."""
        design = self._design
        scatter, pull = self._factor @ self._factor.T, torch.zeros_like(weights)
        for rows, values in design.blocks(images):
            weighted = values.mul_(self._roots[rows])
            pull.addmm_(weighted.T, self._roots[rows] * targets[rows] - weighted @ weights)
            scatter.addmm_(weighted.T.to(scatter), weighted.to(scatter), alpha=-1)
        refitted = weights - torch.cholesky_solve(pull.to(scatter), _factor(scatter)).float()
        misses = [targets[rows] - values @ refitted for rows, values in design.blocks(images)]
        return torch.cat(misses)[:: design.per_image]


def _factor(lower: Tensor) -> Tensor:
    return torch.linalg.cholesky(lower.double() if len(lower) <= FLOAT64_UP_TO else lower)


Solver = KernelSolver | FeatureSolver | IterativeSolver


def cheapest_solver(rows: int, width: int, classes: int) -> type[Solver]:
    """By their arithmetic, with the held-out scores. Of the exact two, that with the smaller matrix."""
    in_kernel_form = rows**2 * (width + 2 * rows / 3)
    in_feature_form = width**2 * (2 * rows + width / 3)
    of_a_pass = rows * width * (COST_OF_READING + 4 * (1 + REFITS) * classes)
    if USUAL_PASSES * of_a_pass + SAMPLED_ROWS**2 * width < min(in_kernel_form, in_feature_form):
        return IterativeSolver
    return KernelSolver if rows <= width else FeatureSolver
