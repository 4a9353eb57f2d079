"""Weighted ridge regression with exact leave-one-group-out residuals, in either of its two forms.

The kernel form holds rows x rows numbers, and the feature form width x width however many rows
there are. Both give the same answer.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from adapters.episodes.task import members_by_size
from featcache import dot_products

FLOAT64_UP_TO = 2048
ROWS_AT_ONCE = 2048


@dataclass(frozen=True)
class Design:
    """`read(images)` gives their `per_image` rows each. weights, groups: one for each image."""

    read: Callable[[Tensor], Tensor]
    width: int
    per_image: int
    weights: Tensor
    groups: Tensor

    def rows_of(self, images: Tensor) -> Tensor:
        """[..., images] to [..., images x per_image]."""
        offsets = torch.arange(self.per_image, device=images.device)
        return (images[..., None] * self.per_image + offsets).flatten(-2)

    def chunks(self) -> Iterator[Tensor]:
        everything = torch.arange(len(self.groups), device=self.groups.device)
        return iter(everything.split(max(1, ROWS_AT_ONCE // self.per_image)))

    @property
    def row_weights(self) -> Tensor:
        """An image's rows share its weight."""
        return self.weights.repeat_interleave(self.per_image) / self.per_image


def equal_sized_groups(groups: Tensor, most_images: int) -> Iterator[Tensor]:
    """The images of each group, as [groups, size] blocks of about `most_images` images at most."""
    for members in members_by_size(groups):
        yield from members.split(max(1, most_images // members.shape[1]))


def left_out_residuals(inverse: Tensor, duals: Tensor, members: Iterable[Tensor]) -> Tensor:
    """What each group's rows would miss by, had the group not been fitted: (A_gg)^-1 alpha_g.

    inverse: A, [rows, rows]. duals: alpha, [rows, classes]. members: [groups, size] blocks of rows.
    """
    residuals = torch.empty_like(duals)
    for rows in members:
        own_blocks = inverse[rows[:, :, None], rows[:, None]]  # [groups, size, size]
        residuals[rows] = torch.linalg.solve(own_blocks, duals[rows])
    return residuals


def add_lower_gram(gram: Tensor, vectors: Tensor) -> None:
    """gram += vectors @ vectors.T, skipping the blocks above the diagonal, which Cholesky ignores."""
    vectors = vectors.contiguous()  # on slices of a transpose, oneDNN is a hundred times slower
    step = max(256, len(vectors) // 8)
    for start in range(0, len(vectors), step):
        end = start + step
        gram[start:end, :end] += dot_products(vectors[start:end], vectors[:end])


def inverse_of(matrix: Tensor) -> Tensor:
    """Of a positive definite matrix."""
    return torch.cholesky_inverse(torch.linalg.cholesky(matrix))


def _factor(lower: Tensor) -> Tensor:
    return torch.linalg.cholesky(lower.double() if len(lower) <= FLOAT64_UP_TO else lower)


class KernelSolver:
    """Holds all the rows, and factors K + ridge / weights."""

    def __init__(self, design: Design, ridge: float) -> None:
        self._design = design
        count = len(design.groups) * design.per_image
        self._rows = design.weights.new_empty(count, design.width)
        for images in design.chunks():
            self._rows[design.rows_of(images)] = design.read(images)
        kernel = torch.diag(ridge / design.row_weights)
        add_lower_gram(kernel, self._rows)
        self._factor = _factor(kernel)

    def weights(self, targets: Tensor) -> Tensor:
        """targets: [rows, classes]. Returns [width, classes]."""
        return dot_products(self._duals(targets).float().T, self._rows.T).T

    def left_out(self, targets: Tensor) -> Tensor:
        """[images, classes]: the residual of each image's first row, with its group left out."""
        design = self._design
        members = map(design.rows_of, equal_sized_groups(design.groups, ROWS_AT_ONCE))
        inverse = torch.cholesky_inverse(self._factor)
        residuals = left_out_residuals(inverse, self._duals(targets), members)
        return residuals[:: design.per_image].float()

    def _duals(self, targets: Tensor) -> Tensor:
        return torch.cholesky_solve(targets.to(self._factor), self._factor)


class FeatureSolver:
    """Factors X^T B X + ridge I, and streams the rows from the cache on each pass."""

    def __init__(self, design: Design, ridge: float) -> None:
        self._design, self._roots = design, design.row_weights.sqrt()[:, None]
        scatter = torch.diag(design.weights.new_full((design.width,), ridge))
        for images in design.chunks():
            add_lower_gram(scatter, self._weighted(images).T)
        self._factor = _factor(scatter)

    def weights(self, targets: Tensor) -> Tensor:
        moments = targets.new_zeros(self._design.width, targets.shape[1])
        for images in self._design.chunks():
            rows = self._design.rows_of(images)
            moments.addmm_(self._weighted(images).T, self._roots[rows] * targets[rows])
        return torch.cholesky_solve(moments.to(self._factor), self._factor).float()

    def left_out(self, targets: Tensor) -> Tensor:
        design, weights = self._design, self.weights(targets)
        residuals = targets.new_empty(len(design.groups), targets.shape[1])
        for members in equal_sized_groups(design.groups, ROWS_AT_ONCE // design.per_image):
            if members.numel() * design.per_image > max(ROWS_AT_ONCE, design.width // 2):
                residuals[members[0]] = self._without_large_group(members[0], targets, weights)
            else:
                residuals[members] = self._without_small_groups(members, targets, weights)
        return residuals

    def _without_small_groups(self, members: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        """(I - H_gg)^-1 times the fitted residuals. [groups, size] to [groups, size, classes]."""
        rows = self._design.rows_of(members)  # [groups, rows in each]
        weighted = self._weighted(members.flatten())  # [rows, width]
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
        chunks = images.split(max(1, ROWS_AT_ONCE // design.per_image))
        scatter, pull = self._factor @ self._factor.T, torch.zeros_like(weights)
        for chunk in chunks:
            rows, weighted = design.rows_of(chunk), self._weighted(chunk)
            pull.addmm_(weighted.T, self._roots[rows] * targets[rows] - weighted @ weights)
            scatter.addmm_(weighted.T.to(scatter), weighted.to(scatter), alpha=-1)
        refitted = weights - torch.cholesky_solve(pull.to(scatter), _factor(scatter)).float()
        misses = [
            targets[design.rows_of(chunk)] - design.read(chunk) @ refitted for chunk in chunks
        ]
        return torch.cat(misses)[:: design.per_image]

    def _weighted(self, images: Tensor) -> Tensor:
        return self._design.read(images).mul_(self._roots[self._design.rows_of(images)])


def solver_for(design: Design, ridge: float) -> KernelSolver | FeatureSolver:
    """Whichever has the smaller matrix."""
    few_rows = len(design.groups) * design.per_image <= design.width
    return KernelSolver(design, ridge) if few_rows else FeatureSolver(design, ridge)
