"""LDC's layers: multi-level adapter fusion (MAF), inter-class deconfusion (ICD), and their gate."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, batch_norm, layer_norm, relu

from adapters.methods.training import random_weights
from featcache.internal import dot_products

LEVEL_SHARES = (0.1, 0.2, 0.3, 0.4)
VIT_HIDDEN = 2048
NORM_EPS, NORM_MOMENTUM = 1e-5, 0.1  # torch's
TOKENS_AT_ONCE = 3200


class Heads(NamedTuple):
    layered: Tensor  # z_maf: [images, classes]
    deconfused: Tensor  # z_icd: [images, classes]
    gate: Tensor  # the share of z_maf: [images, 1]

    def blended(self, share: float | None = None) -> Tensor:
        """By the gate, unless a share is given."""
        if share is None:
            return torch.lerp(self.deconfused, self.layered, self.gate)
        return torch.lerp(self.deconfused, self.layered, share)


def starting_weights(
    level_widths: Sequence[int],
    text: Tensor,
    convolutional: bool,
    generator: torch.Generator,
    pooled: bool,
    projection: Tensor | None,
) -> dict[str, Tensor]:
    """The network's tensors, under the names that model files store. Parameters are what it learns.

    text: [classes, width]. For `pooled` levels it includes a projection: the encoder's own,
    which stays frozen, if its shape fits.
    """
    (classes, width), device = text.shape, text.device
    weights: dict[str, Tensor] = {}

    def add_block(name: str, inputs: int, hidden: int, outputs: int = 0) -> None:
        weights[f"{name}.in"] = random_weights((inputs, hidden), inputs, generator, device)
        weights[f"{name}.scale"] = nn.Parameter(text.new_ones(hidden))
        weights[f"{name}.shift"] = nn.Parameter(text.new_zeros(hidden))
        weights[f"{name}.mean"] = text.new_zeros(hidden)
        weights[f"{name}.var"] = text.new_ones(hidden)
        if outputs:
            weights[f"{name}.out"] = random_weights((hidden, outputs), hidden, generator, device)

    fused = level_widths[-1]
    for level, level_width in enumerate(level_widths):
        add_block(f"level{level}", level_width, fused)
    if pooled:
        if projection is None or len(projection) != fused:
            projection = random_weights((fused, width), fused, generator, device)
        weights["projection"] = projection
    add_block("layered", width, width if convolutional else VIT_HIDDEN, classes)
    add_block("from_logits", classes, width, width)
    add_block("from_features", width, width, width)
    add_block("deconfused", width, width, classes)
    add_block("gate", width, width, 1)
    return weights


class Block(nn.Module):
    """A linear map, a batch or layer norm, a ReLU, and a second linear map if it has one."""

    def __init__(self, weights: Mapping[str, Tensor], name: str, by_batch: bool = True) -> None:
        super().__init__()
        self.by_batch = by_batch
        self.first, self.second = weights[f"{name}.in"], weights.get(f"{name}.out")
        self.scale, self.shift = weights[f"{name}.scale"], weights[f"{name}.shift"]
        self.mean = nn.Buffer(weights[f"{name}.mean"])
        self.variance = nn.Buffer(weights[f"{name}.var"])

    def forward(self, rows: Tensor) -> Tensor:
        hidden = dot_products(rows.flatten(0, -2), self.first.T).unflatten(0, rows.shape[:-1])
        if self.by_batch:
            statistics = self.mean, self.variance
            hidden = batch_norm(hidden, *statistics, self.scale, self.shift, self.training)
        else:
            hidden = layer_norm(hidden, hidden.shape[-1:], self.scale, self.shift)
        hidden = relu(hidden)
        return hidden if self.second is None else hidden @ self.second

    def over_map(self, maps: Tensor, grid: tuple[int, int]) -> Tensor:
        """`forward` at each position, then average pooling: [images, h, w, in] to [images, *grid, out].

        A ResNet's first level would take 1.6 GB a copy between its steps. So the batch norm is
        folded into the linear map, and a few images go through at a time.
        """
        weights, bias = self._folded(maps.flatten(0, 2))
        pooled = []
        for some in maps.split(max(TOKENS_AT_ONCE // maps[0, ..., 0].numel(), 1)):
            hidden = dot_products(some.flatten(0, 2), weights.T).add_(bias).relu_()
            channels_first = hidden.unflatten(0, some.shape[:3]).movedim(3, 1)
            pooled.append(adaptive_avg_pool2d(channels_first, grid).movedim(1, 3))
        return torch.cat(pooled)

    def _folded(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The matrix and the bias that stand for the linear map and its batch norm on these rows."""
        mean: Tensor = self.mean
        variance: Tensor = self.variance
        if self.training:  # the outputs' statistics follow from the inputs'
            centre = rows.mean(0)
            offsets = rows - centre
            covariance = dot_products(offsets.T, offsets.T) / len(rows)  # [in, in]
            mean = centre @ self.first
            variance = (dot_products(covariance, self.first.T) * self.first).sum(0)
            self.mean.lerp_(mean.detach(), NORM_MOMENTUM)
            self.variance.lerp_(variance.detach() * len(rows) / (len(rows) - 1), NORM_MOMENTUM)
        gain = self.scale * (variance + NORM_EPS).rsqrt()
        return self.first * gain, self.shift - mean * gain


class LdcNetwork(nn.Module):
    """It shares the tensors that it is given, so training changes them in place."""

    def __init__(self, weights: Mapping[str, Tensor], convolutional: bool) -> None:
        super().__init__()
        self.levels = nn.ModuleList(
            Block(weights, f"level{level}", convolutional) for level in range(len(LEVEL_SHARES))
        )
        self.projection = weights.get("projection")
        self.layered = Block(weights, "layered")
        self.from_logits = Block(weights, "from_logits")
        self.from_features = Block(weights, "from_features")
        self.deconfused = Block(weights, "deconfused")
        self.gate = Block(weights, "gate")

    def fused_maps(self, levels: Sequence[Tensor]) -> Tensor:
        """Four maps [images, height, width, channels] to one in the shape of the last."""
        _, height, width, _ = levels[-1].shape
        adapted = []
        for block, maps in zip(self.levels, levels, strict=True):
            assert isinstance(block, Block)
            maps = maps.float()
            adapted.append(block.over_map(maps, (height, width)) if block.by_batch else block(maps))
        return _mixed(adapted)

    def fused_vectors(self, levels: Sequence[Tensor]) -> Tensor:
        """Four pooled layers, each [images, its width], to e: [images, width]."""
        assert self.projection is not None
        adapted = [block(rows) for block, rows in zip(self.levels, levels, strict=True)]
        return _mixed(adapted) @ self.projection

    def heads(self, fused: Tensor, zero_shot: Tensor) -> Heads:
        """fused: e, [images, width]. zero_shot: z0, [images, classes]."""
        confusion = self.deconfused(self.from_logits(zero_shot) + self.from_features(fused))
        return Heads(self.layered(fused), zero_shot + confusion, self.gate(fused).sigmoid())


def _mixed(levels: Sequence[Tensor]) -> Tensor:
    shared = [share * level for share, level in zip(LEVEL_SHARES, levels, strict=True)]
    return torch.stack(shared).sum(0)
