"""Puts every layer on a common footing, and groups the layers into bands of depth."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from adapters.episodes.features import Features
from featcache.internal import Layer

# The first to the last quarter of the blocks, then the embedding.
STARTING_BAND_WEIGHTS = (0.05, 0.28, 0.28, 0.29, 0.10)
SHRINKAGE = 0.25


def depth_bands(layers: Iterable[str]) -> tuple[list[list[str]], list[float]]:
    """Each encoder's bands that have a layer, and their starting weights.

    The weights sum to 1, and every encoder has the same total.
    """
    encoders: dict[int, list[Layer]] = {}
    for layer in map(Layer.named, layers):
        encoders.setdefault(layer.encoder, []).append(layer)

    bands, weights = [], []
    for own_layers in encoders.values():
        by_band: dict[int, list[str]] = {}
        depth = max(layer.block for layer in own_layers)
        for layer in own_layers:
            by_band.setdefault(_band_number(layer, depth), []).append(str(layer))
        numbers = sorted(by_band)
        total = sum(STARTING_BAND_WEIGHTS[number] for number in numbers)
        bands += [by_band[number] for number in numbers]
        weights += [STARTING_BAND_WEIGHTS[number] / total / len(encoders) for number in numbers]
    return bands, weights


def layer_lengths(bands: list[list[str]], weights: list[float]) -> dict[str, float]:
    """The length of each layer's part of a row, so that a band's layers share its weight."""
    return {
        layer: math.sqrt(weight / len(band))
        for band, weight in zip(bands, weights, strict=True)
        for layer in band
    }


def _band_number(layer: Layer, depth: int) -> int:
    """0 to 3 for the quarters of `depth` blocks, and 4 for the embedding."""
    if layer.is_embedding:
        return 4
    quarter = math.ceil(4 * layer.block / max(depth, 1))
    return max(quarter, 1) - 1


@dataclass(frozen=True)
class Scaling:
    """For each layer's unit vectors, the support's mean and inverse spread: [width] each."""

    mean: dict[str, Tensor]
    gain: dict[str, Tensor]

    @classmethod
    def of(cls, support: Features, balance: Tensor) -> "Scaling":
        """balance: [support], each image's weight."""
        shares = balance / balance.sum()
        _, first_block = next(support.blocks())
        if len(first_block) < len(support):
            order = support.stored_order()
            support, shares = support.take(order), shares[order]
        # About the first image, since early layers vary too little for float32 about zero.
        origins = [first_block.unit(layer)[0] for layer in support.taps]
        widths = list(support.taps.values())
        mean_offset, mean_square = shares.new_zeros(2, sum(widths))  # the layers side by side
        sums_of_offsets, sums_of_squares = mean_offset.split(widths), mean_square.split(widths)
        for rows, block in support.blocks():
            own_shares = shares[rows]
            for at, layer in enumerate(support.taps):
                offsets = (block.unit(layer) - origins[at]).T  # [width, images]
                sums_of_offsets[at].addmv_(offsets, own_shares)
                sums_of_squares[at].addmv_(offsets.square_(), own_shares)
        variance = (mean_square - mean_offset.square()).clamp_(min=0)

        # Shrinking towards a layer's mean variance keeps a ResNet's dead channels from blowing up.
        for of_layer in variance.split(widths):
            of_layer.lerp_(of_layer.mean(), SHRINKAGE)
        means = (torch.cat(origins) + mean_offset).split(widths)
        gains = variance.clamp_(min=1e-14).rsqrt_().split(widths)
        return cls(*(dict(zip(support.taps, each, strict=True)) for each in (means, gains)))

    def rows(
        self, images: Features, lengths: Mapping[str, float], out: Tensor | None = None
    ) -> Tensor:
        """Standardised layers, each of its given length, side by side: [rows, their widths].

        Each image gives its own row, and then a row for each of its views.
        """
        widths = [images.taps[layer] for layer in lengths]
        if out is None:
            out = torch.empty(
                len(images) * (1 + images.view_count), sum(widths), device=images.device
            )
        for (layer, length), part in zip(lengths.items(), out.split(widths, 1), strict=True):
            torch.sub(unit_rows(images, layer), self.mean[layer], out=part).mul_(self.gain[layer])
            norms = torch.linalg.vector_norm(part, dim=1, keepdim=True)
            part.div_(norms.clamp_(min=1e-12).div_(length))
        return out


def unit_rows(images: Features, layer: str) -> Tensor:
    """[images x (1 + views), width]: each image, followed by its views."""
    if not images.view_count:
        return images.unit(layer)
    views = normalize(images.views(layer), dim=2)
    return torch.cat([images.unit(layer)[:, None], views], 1).flatten(0, 1)
