"""What one layer adds to the logits of many fitted draws, for any number of images."""

from collections.abc import Sequence

import torch
from torch import Tensor

from featcache.internal import dot_products


class Readout:
    """W (x - mean) / |gain (x - mean)|, multiplied out so that the draws share their products.

    means, gains: [width] for each draw. weights: W, [classes, width] for each draw.
    """

    def __init__(
        self, means: Sequence[Tensor], gains: Sequence[Tensor], weights: Sequence[Tensor]
    ) -> None:
        # About one draw's mean, so that the expansion does not cancel away float32's digits.
        self._origin = means[0]
        centres = _stack(means) - self._origin  # [draws, width]
        self._squared_gains = _stack(gains).square()
        self._cross_terms = 2 * self._squared_gains * centres
        self._squared_centres = (self._squared_gains * centres.square()).sum(1, keepdim=True)
        self._weights = _stack(weights)  # [draws, classes, width]
        self._of_centres = self._weights @ centres[:, :, None]  # [draws, classes, 1]

    def add_to(self, logits: Tensor, units: Tensor) -> None:
        """logits: [draws, classes, images]. units: x, [images, width]."""
        offsets = units - self._origin
        scores = dot_products(self._weights.flatten(0, 1), offsets).view_as(logits)
        scores -= self._of_centres

        squared_lengths = self._squared_centres - dot_products(self._cross_terms, offsets)
        squared_lengths += dot_products(self._squared_gains, offsets.square_())  # [draws, images]
        logits.addcmul_(scores, squared_lengths.clamp_(min=1e-12).rsqrt_()[:, None])


def _stack(tensors: Sequence[Tensor]) -> Tensor:
    """torch.stack, without the copy when there is one draw."""
    return tensors[0][None] if len(tensors) == 1 else torch.stack([*tensors])
