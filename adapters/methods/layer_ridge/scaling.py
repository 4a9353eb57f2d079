"""Puts every tap on a common footing, and groups the taps into bands of depth."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from adapters.episodes.features import Features
from featcache.store.header import EMBEDDING, block_number

# The first to the last quarter of the blocks, then the embedding.
STARTING_BAND_WEIGHTS = (0.05, 0.28, 0.28, 0.29, 0.10)
SHRINKAGE = 0.25


def depth_bands(taps: Mapping[str, int]) -> tuple[list[list[str]], list[float]]:
    """The bands that have a tap, and their starting weights, which sum to 1."""
    bands: list[list[str]] = [[], [], [], [], [EMBEDDING]]
    blocks = {tap: block_number(tap) for tap in taps if tap != EMBEDDING}
    for tap, number in blocks.items():
        bands[max(math.ceil(4 * number / max(blocks.values())), 1) - 1].append(tap)
    weights = [weight for band, weight in zip(bands, STARTING_BAND_WEIGHTS, strict=True) if band]
    return [band for band in bands if band], [weight / sum(weights) for weight in weights]


@dataclass(frozen=True)
class Scaling:
    """For each tap's unit vectors, the support's mean and inverse spread: [width] each."""

    mean: dict[str, Tensor]
    gain: dict[str, Tensor]

    @classmethod
    def of(cls, support: Features, balance: Tensor) -> "Scaling":
        mean, gain, shares = {}, {}, balance / balance.sum()
        _, first_block = next(support.blocks())
        for tap in support.taps:
            # About the first image, since early layers vary too little for float32 about zero.
            origin = first_block.unit(tap)[0].clone()
            first, second = torch.zeros_like(origin), torch.zeros_like(origin)
            for rows, block in support.blocks():
                offsets = block.unit(tap) - origin
                first += shares[rows] @ offsets
                second += shares[rows] @ offsets.square()
            variance = (second - first.square()).clamp(min=0)
            # Shrinking towards the mean variance keeps a ResNet's dead channels from blowing up.
            shrunk = torch.lerp(variance, variance.mean(), SHRINKAGE)
            mean[tap], gain[tap] = origin + first, shrunk.clamp(min=1e-14).rsqrt()
        return cls(mean, gain)

    def rows(self, images: Features, lengths: Mapping[str, float]) -> Tensor:
        """Standardised taps, each of its given length, side by side: [rows, their widths].

        Each image gives its own row, and then a row for each of its views.
        """
        parts = [
            normalize((unit_rows(images, tap) - self.mean[tap]).mul_(self.gain[tap]), dim=1).mul_(
                length
            )
            for tap, length in lengths.items()
        ]
        return torch.cat(parts, 1)


def unit_rows(images: Features, tap: str) -> Tensor:
    if not images.view_count:
        return images.unit(tap)
    views = normalize(images.views(tap), dim=2)
    return torch.cat([images.unit(tap)[:, None], views], 1).flatten(0, 1)
