"""Positive definite matrices, from ten rows to twenty thousand. Large ones go by strips of rows."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from featcache import dot_products, progress

FLOAT64_UP_TO = 2048
ROWS_IN_A_STRIP = 512
FEWEST_STEPS_SHOWN = 10

Step = TypeVar("Step")


def with_progress(title: str, steps: Sequence[Step]) -> Iterator[Step]:
    """The steps. With no title, or only a few, showing them would just hide the progress of a study."""
    if not title or len(steps) < FEWEST_STEPS_SHOWN:
        yield from steps
        return
    with progress(title, len(steps), "blocks") as advance:
        for step in steps:
            yield step
            advance(1)


def strips(rows: int) -> list[slice]:
    starts = range(0, rows, ROWS_IN_A_STRIP)
    return [slice(start, min(start + ROWS_IN_A_STRIP, rows)) for start in starts]


def add_lower_gram(gram: Tensor, vectors: Tensor, title: str = "") -> None:
    """gram += vectors @ vectors.T, skipping the blocks above the diagonal, which Cholesky ignores."""
    vectors = vectors.contiguous()  # on slices of a transpose, oneDNN is a hundred times slower
    for strip in with_progress(title, strips(len(vectors))):
        gram[strip, : strip.stop] += dot_products(vectors[strip], vectors[: strip.stop])


def inverse_of(matrix: Tensor) -> Tensor:
    """[..., size, size]. It is symmetric, so its transpose is the same, and lies in rows."""
    return torch.cholesky_inverse(torch.linalg.cholesky(matrix)).mT


def whitener_of(lower: Tensor) -> Tensor:
    """W, the inverse of A's Cholesky factor L, so that A^-1 = W^T W. It overwrites A's lower half.

    Each strip of W follows from those above it by products alone, which takes half of the time
    that torch needs to factor and invert.
    """
    if len(lower) <= FLOAT64_UP_TO:
        return _small_whitener(lower.double())
    whitener, above = lower.tril_(), list[slice]()
    for strip in with_progress("Solving", strips(len(lower))):
        of_a = whitener[strip, : strip.start]
        of_l, l_times_w = torch.empty_like(of_a), torch.zeros_like(of_a)  # L's strip is A's x W^T
        for earlier in above:
            of_w = whitener[earlier, : earlier.stop]
            of_l[:, earlier] = dot_products(of_a[:, : earlier.stop], of_w)
            l_times_w[:, : earlier.stop] += dot_products(of_l[:, earlier], of_w.T)
        corner = _small_whitener(whitener[strip, strip] - dot_products(of_l, of_l))
        whitener[strip, : strip.start] = dot_products(-corner, l_times_w.T)
        whitener[strip, strip] = corner
        above.append(strip)
    return whitener


def solve(whitener: Tensor, columns: Tensor) -> Tensor:
    """A^-1 columns, as W^T W columns, skipping W's zeros."""
    rows = columns.T.to(whitener)  # [columns, size]
    solution = torch.zeros_like(rows)
    for strip in strips(len(whitener)):
        of_w = whitener[strip, : strip.stop]
        whitened = dot_products(rows[:, : strip.stop], of_w)
        solution[:, : strip.stop] += dot_products(whitened, of_w.T)
    return solution.T


def _small_whitener(lower: Tensor) -> Tensor:
    identity = torch.eye(len(lower), dtype=lower.dtype, device=lower.device)
    return torch.linalg.solve_triangular(torch.linalg.cholesky(lower), identity, upper=False)
