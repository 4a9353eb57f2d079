"""Ridge regression by preconditioned conjugate gradients, at a cost that is linear in the rows.

Each step is one pass over the cache. It reaches the same solution as the exact solvers, to a
tolerance. There is no closed form for leaving a group out, so five refits share those passes.
"""

import math

import torch
from torch import Tensor
from torch.linalg import vecdot

from adapters.methods.held_out import REFITS
from adapters.methods.layer_ridge.design import Design
from adapters.methods.layer_ridge.matrices import Whitener, gram_strips
from featcache import FeatcacheError
from featcache.internal import dot_products, progress

SAMPLED_ROWS = 4096
# It stops when a step lowers the loss by less than this share of the targets' sum of squares.
TOLERANCE = 5e-4
MOST_STEPS = 200


class SampledScatter:
    """The preconditioner: X^T B X as a sample of the images has it, plus a floor for what that misses.

    It decides only how soon the solution is reached.
    """

    def __init__(self, design: Design, ridge: float) -> None:
        # Drawn by weight, so that a rare class, whose rows weigh most, is not missed.
        draws = max(SAMPLED_ROWS // design.per_image, 1)
        generator = torch.Generator().manual_seed(0)
        drawn = torch.multinomial(design.weights.cpu(), draws, True, generator=generator)
        images, times = drawn.to(design.groups.device).unique(return_counts=True)
        self._rows = design.read(images)  # [sample, width]
        kernel = list(gram_strips(self._rows))

        weight_of_a_draw = design.weights.sum() / (draws * design.per_image)
        weights = weight_of_a_draw * times.repeat_interleave(design.per_image)
        # The last pivots of a Cholesky factor say how much of a row the others leave unexplained.
        pivots = 1 / Whitener(kernel, ridge / weights).diagonal().square()
        floor = float(weight_of_a_draw * pivots[-max(len(pivots) // 10, 1) :].mean())
        self._whitener = Whitener(kernel, floor / weights)

    def divide(self, vectors: Tensor) -> Tensor:
        """[vectors, width] times its inverse, up to a factor, by Woodbury's identity."""
        duals = self._whitener.solve(dot_products(self._rows, vectors)).float()
        return vectors - dot_products(duals.T, self._rows.T)


class IterativeSolver:
    """It leaves out only the groups numbered below `REFITS`, and gives NaN for any others."""

    most_groups: int | None = REFITS

    def __init__(self, design: Design, ridge: float) -> None:
        self._design, self._ridge = design, ridge
        self._preconditioner = SampledScatter(design, ridge)
        self._solved: tuple[Tensor, Tensor] | None = None

    def weights(self, targets: Tensor) -> Tensor:
        """targets: [rows, classes]. Returns [width, classes]."""
        if self._solved and torch.equal(self._solved[0], targets):
            return self._solved[1]
        return self._fit(targets, self._design.row_weights[None])[0].T

    def left_out(self, targets: Tensor) -> Tensor:
        """[images, classes]: the residual of each image's first row, with its group left out."""
        design = self._design
        groups = design.groups.repeat_interleave(design.per_image)  # [rows]
        left_out = torch.arange(-1, REFITS, device=groups.device)  # the first fit keeps every row
        fits = self._fit(targets, design.row_weights * (groups != left_out[:, None]))
        self._solved = targets, fits[0].T

        residuals = torch.full_like(targets, torch.nan)
        for rows, values in design.blocks(design.order):
            for group, weights in enumerate(fits[1:]):
                own = groups[rows] == group
                residuals[rows[own]] = targets[rows[own]] - dot_products(values[own], weights)
        return residuals[:: design.per_image]

    def _fit(self, targets: Tensor, row_weights: Tensor) -> Tensor:
        """One fit for each line of `row_weights`, [fits, rows]. Returns [fits, classes, width]."""
        design, shape = self._design, (len(row_weights), targets.shape[1])

        def moments(rows: Tensor, values: Tensor, outputs: Tensor) -> Tensor:
            """X^T B outputs, for one block. outputs: [fits or 1, classes, rows]."""
            weighted = outputs * row_weights[:, None, rows]
            return dot_products(weighted.flatten(0, 1), values.T)  # [fits x classes, width]

        def curvature(vectors: Tensor) -> Tensor:
            """(X^T B X + ridge I) vectors, in one pass."""
            product = self._ridge * vectors
            for rows, values in design.blocks(design.order):
                product += moments(rows, values, dot_products(vectors, values).unflatten(0, shape))
            return product

        residual = targets.new_zeros(math.prod(shape), design.width)
        for rows, values in design.blocks(design.order):
            residual += moments(rows, values, targets[rows].T[None])
        sum_of_squares = float((row_weights @ targets.square()).sum())
        solution, direction = torch.zeros_like(residual), torch.zeros_like(residual)
        last_slope, shown = torch.ones_like(residual[:, 0]), 0
        with progress("Fitting", 100, "%") as advance:
            for _ in range(MOST_STEPS):
                preconditioned = self._preconditioner.divide(residual)
                slope = vecdot(residual, preconditioned)  # [fits x classes]
                direction = preconditioned + _ratio(slope, last_slope)[:, None] * direction
                curved = curvature(direction)
                length = _ratio(slope, vecdot(direction, curved))
                solution += length[:, None] * direction
                residual -= length[:, None] * curved
                last_slope = slope

                gain = float(length @ slope) / sum_of_squares
                if gain < TOLERANCE:
                    return solution.unflatten(0, shape)
                percent = max(round(100 * math.log(gain) / math.log(TOLERANCE)), shown)
                advance(percent - shown)
                shown = percent
        raise FeatcacheError(
            f"layer-ridge has not settled in {MOST_STEPS} passes. Raise its `ridge`."
        )


def _ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    """Zero for a column that is solved exactly, where both are zero."""
    return numerator / denominator.clamp(min=1e-30)
