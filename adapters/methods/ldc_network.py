"""LDC's layers: multi-level adapter fusion (MAF), inter-class deconfusion (ICD), and their gate."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import batch_norm, layer_norm, relu

from adapters.methods.training import random_weights

LEVEL_SHARES = (0.1, 0.2, 0.3, 0.4)
VIT_HIDDEN = 2048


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
    projection: Tensor | None,
    convolutional: bool,
    generator: torch.Generator,
) -> dict[str, Tensor]:
    """The network's tensors, under the names that model files store. Parameters are what it learns.

    text: [classes, width]. projection: the encoder's own, which stays frozen if its shape fits.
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
        hidden = rows @ self.first
        if self.by_batch:
            statistics = self.mean, self.variance
            hidden = batch_norm(hidden, *statistics, self.scale, self.shift, self.training)
        else:
            hidden = layer_norm(hidden, hidden.shape[1:], self.scale, self.shift)
        hidden = relu(hidden)
        return hidden if self.second is None else hidden @ self.second


class LdcNetwork(nn.Module):
    """It shares the tensors that it is given, so training changes them in place."""

    def __init__(self, weights: Mapping[str, Tensor], convolutional: bool) -> None:
        super().__init__()
        self.levels = nn.ModuleList(
            Block(weights, f"level{level}", convolutional) for level in range(len(LEVEL_SHARES))
        )
        self.projection = weights["projection"]
        self.layered = Block(weights, "layered")
        self.from_logits = Block(weights, "from_logits")
        self.from_features = Block(weights, "from_features")
        self.deconfused = Block(weights, "deconfused")
        self.gate = Block(weights, "gate")

    def forward(self, levels: Sequence[Tensor], zero_shot: Tensor) -> Heads:
        """levels: four raw layers, each [images, its width]. zero_shot: z0, [images, classes]."""
        adapted = [
            share * block(rows)
            for share, block, rows in zip(LEVEL_SHARES, self.levels, levels, strict=True)
        ]
        fused = torch.stack(adapted).sum(0) @ self.projection  # [images, width]
        confusion = self.deconfused(self.from_logits(zero_shot) + self.from_features(fused))
        return Heads(self.layered(fused), zero_shot + confusion, self.gate(fused).sigmoid())
