"""The rows of a ridge regression, which are read from the cache as a solver needs them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from adapters.methods.layer_ridge.matrices import with_progress

ROWS_AT_ONCE = 2048


@dataclass(frozen=True)
class Design:
    """`fill(images, out)` writes their `per_image` rows each into `out`, [rows, width].

    weights, groups: one for each image. `order` lists the images in the order that is fastest to read.
    """

    fill: Callable[[Tensor, Tensor], object]
    width: int
    per_image: int
    weights: Tensor
    groups: Tensor
    order: Tensor

    def read(self, images: Tensor) -> Tensor:
        rows = self.weights.new_empty(len(images) * self.per_image, self.width)
        self.fill(images, rows)
        return rows

    def rows_of(self, images: Tensor) -> Tensor:
        """[..., images] to [..., images x per_image]."""
        offsets = torch.arange(self.per_image, device=images.device)
        return (images[..., None] * self.per_image + offsets).flatten(-2)

    def blocks(self, images: Tensor, title: str = "") -> Iterator[tuple[Tensor, Tensor]]:
        """Row numbers and their values [rows, width], some at a time. The next block overwrites them."""
        chunks = images.split(self.images_at_once)
        room = self.weights.new_empty(len(chunks[0]) * self.per_image, self.width)
        for chunk in with_progress(title, chunks):
            values = room[: len(chunk) * self.per_image]
            self.fill(chunk, values)
            yield self.rows_of(chunk), values

    @property
    def images_at_once(self) -> int:
        return max(1, ROWS_AT_ONCE // self.per_image)

    @property
    def row_weights(self) -> Tensor:
        """An image's rows share its weight."""
        return self.weights.repeat_interleave(self.per_image) / self.per_image
