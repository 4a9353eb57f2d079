"""Positive definite matrices, from ten rows to twenty thousand. Large ones go by strips of rows."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from featcache.internal import dot_products, progress

FLOAT64_UP_TO = 2048
ROWS_IN_A_STRIP = 384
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


def gram_strips(vectors: Tensor, title: str = "") -> Iterator[Tensor]:
    """The lower half of vectors @ vectors.T, as strips of rows that each end at the diagonal."""
    vectors = vectors.contiguous()  # on slices of a transpose, oneDNN is a hundred times slower
    for start in with_progress(title, range(0, len(vectors), ROWS_IN_A_STRIP)):
        stop = start + ROWS_IN_A_STRIP
        yield dot_products(vectors[:stop], vectors[start:stop]).T


def add_lower_gram(gram: Tensor, vectors: Tensor) -> None:
    """gram += vectors @ vectors.T, skipping the blocks above the diagonal, which Cholesky ignores."""
    for strip in gram_strips(vectors):
        height, stop = strip.shape
        gram[stop - height : stop, :stop] += strip


def inverse_of(matrix: Tensor) -> Tensor:
    """It is symmetric, so its transpose is the same, and lies in rows."""
    return torch.cholesky_inverse(torch.linalg.cholesky(matrix)).mT


class Whitener:
    """W, the inverse of the Cholesky factor L of A = K + diag(ridges), so that A^-1 = W^T W.

    `kernel` is K's lower half, as strips. Each strip of W follows from that of K and from W's
    earlier ones by products alone, so K is never held whole. That takes half of the time that
    torch needs to factor and invert.
    """

    def __init__(self, kernel: Iterable[Tensor], ridges: Tensor) -> None:
        size = len(ridges)
        if size <= FLOAT64_UP_TO:
            kernel = [torch.cat([pad(each, (0, size - each.shape[1])) for each in kernel])]
            room = ridges.new_empty(size**2, dtype=torch.float64)
        else:  # in one piece, or ever longer strips would leave twice as much in gaps between them
            room = ridges.new_empty(size * (size + ROWS_IN_A_STRIP) // 2)
        self._strips: list[Tensor] = []
        for of_k in kernel:
            height, stop = of_k.shape
            of_w, room = room[: height * stop].view(height, stop), room[height * stop :]
            self._fill_strip(of_w, of_k.to(room), ridges[stop - height : stop])
            self._strips.append(of_w)

    def diagonal(self) -> Tensor:
        return torch.cat([of_w[:, -len(of_w) :].diagonal() for of_w in self._strips])

    def solve(self, columns: Tensor) -> Tensor:
        """A^-1 columns: [size, any] to the same."""
        columns = columns.to(self._strips[0]).contiguous()
        solution = columns.new_zeros(columns.T.shape)
        for of_w in self._strips:
            stop = of_w.shape[1]
            whitened = dot_products(of_w, columns[:stop].T).T  # [any, the strip's rows]
            solution[:, :stop] += dot_products(whitened, of_w.T)
        return solution.T

    def blocks_of_inverse(self, rows: Tensor) -> Tensor:
        """Ascending rows [groups, size] to their blocks of A^-1, [groups, size, size]."""
        blocks = self._strips[0].new_zeros(*rows.shape, rows.shape[1])
        for of_w in self._strips:
            reached = rows < of_w.shape[1]  # W is zero in the later columns
            if most := int(reached.sum(1).max()):
                wanted = torch.where(reached, rows, 0)[:, :most]
                columns = of_w.index_select(1, wanted.flatten()).T.unflatten(0, wanted.shape)
                columns *= reached[:, :most, None]  # [groups, most, the strip's rows]
                blocks[:, :most, :most] += dot_products(columns, columns)
        return blocks

    def _fill_strip(self, out: Tensor, of_k: Tensor, ridges: Tensor) -> None:
        """out, of_k: the same rows of W and of K, [height, start + height]."""
        height, start = len(of_k), of_k.shape[1] - len(of_k)
        remainder = of_k[:, start:] + torch.diag(ridges)  # A's corner, less L L^T so far
        l_times_w = of_k.new_zeros(height, start)
        for of_w in self._strips:
            stop = of_w.shape[1]
            of_l = dot_products(of_w, of_k[:, :stop]).T  # L is A W^T: [height, that strip's rows]
            remainder -= dot_products(of_l, of_l)
            l_times_w[:, :stop] += dot_products(of_l, of_w.T)
        identity = torch.eye(height).to(remainder)
        corner = torch.linalg.solve_triangular(
            torch.linalg.cholesky(remainder), identity, upper=False
        )
        out[:, :start] = dot_products(-corner, l_times_w.T)
        out[:, start:] = corner
