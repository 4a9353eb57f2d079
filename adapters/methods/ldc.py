"""LDC: Logits DeConfusion with CLIP for Few-Shot Learning, on pooled layers.

The original applies its adapters to token maps, before pooling, and sends a ResNet's through the
frozen attention pool. A cache holds neither, so this is a relative of LDC and not a reproduction.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn.functional import batch_norm, l1_loss, layer_norm, normalize, relu

from adapters.episodes.features import Features, block_taps
from adapters.episodes.task import Task
from adapters.methods.base import Adapter, Needs
from adapters.methods.search import best_of
from adapters.methods.training import Batch, Schedule, adamw, learnt, random_weights, train
from featcache.store.header import EMBEDDING

LEVEL_SHARES = (0.1, 0.2, 0.3, 0.4)
VIT_HIDDEN = 2048


def four_levels(taps: Mapping[str, int]) -> tuple[list[str], bool]:
    """The end of each stage of a convolutional tower, or blocks 6, 8, 10 and 12 of a ViT's 12."""
    blocks = block_taps(taps, "mean")
    stage_ends = list({taps[tap]: tap for tap in blocks}.values())
    if len(stage_ends) >= 4:
        return stage_ends[-4:], True
    return [blocks[max(round(len(blocks) * sixths / 6) - 1, 0)] for sixths in (3, 4, 5, 6)], False


@dataclass(kw_only=True, eq=False)
class LdcPooled(Adapter):
    """LDC's two heads on four pooled layers. The original needs token maps."""

    paper = "Li et al., CVPR 2025"
    needs = Needs(layers=True, views=True)

    epochs: PositiveInt = 50
    rate: PositiveFloat = 1e-4

    def fit(self, task: Task) -> Self:
        self.levels_, self.convolutional_ = four_levels(task.support.taps)
        self.text_ = task.prompts.logit_scale * task.prompts.classifier()
        self._initialise(task)
        pools = {tap: task.support.views(tap) for tap in {EMBEDDING, *self.levels_}}

        def loss(batch: Batch) -> Tensor:
            rows = {tap: batch.of(pool) for tap, pool in pools.items()}
            zero_shot, layered, deconfused, gate = self._heads(rows, training=True)
            heads = layered, deconfused, torch.lerp(deconfused, layered, gate)
            closeness = l1_loss(layered, zero_shot) + l1_loss(deconfused, zero_shot)
            return closeness + sum(map(batch.cross_entropy, heads))

        parameters = [weights for weights in self.weights_.values() if weights.requires_grad]
        optimiser = adamw(parameters, self.rate, eps=1e-4, decay=1e-4)
        train(task, optimiser, Schedule.of_epochs(task, self.epochs, 64), loss)
        self.blend_: float | None = None
        if task.validation:
            _, layered, deconfused, _ = self._heads(task.validation.features, training=False)
            blends = ((n / 50, torch.lerp(deconfused, layered, n / 50)) for n in range(51))
            self.blend_ = best_of(blends, task.validation.labels)
        self.notes_ = {"blend": "learnt gate" if self.blend_ is None else self.blend_}
        return self

    def logits(self, features: Features) -> Tensor:
        _, layered, deconfused, gate = self._heads(features, training=False)
        return deconfused + (gate if self.blend_ is None else self.blend_) * (layered - deconfused)

    def _initialise(self, task: Task) -> None:
        generator, (classes, width) = task.generator(), self.text_.shape
        taps, device = task.support.taps, self.text_.device
        self.weights_: dict[str, Tensor] = {}

        def add(name: str, inputs: int, hidden: int, outputs: int = 0) -> None:
            ones = torch.ones(hidden, device=device)
            parts = {"in": random_weights((inputs, hidden), inputs, generator, device)}
            parts |= {
                "scale": learnt(ones),
                "shift": learnt(0 * ones),
                "mean": 0 * ones,
                "var": ones,
            }
            if outputs:
                parts["out"] = random_weights((hidden, outputs), hidden, generator, device)
            self.weights_ |= {f"{name}.{part}": values for part, values in parts.items()}

        fused = taps[self.levels_[-1]]
        for level, tap in enumerate(self.levels_):
            add(f"level{level}", taps[tap], fused)
        frozen = task.head.projection if task.head and len(task.head.projection) == fused else None
        self.weights_["projection"] = (
            random_weights((fused, width), fused, generator, device) if frozen is None else frozen
        )
        add("layered", width, width if self.convolutional_ else VIT_HIDDEN, classes)
        add("from_logits", classes, width, width)
        add("from_features", width, width, width)
        add("deconfused", width, width, classes)
        add("gate", width, width, 1)

    def _heads(
        self, rows: Features | Mapping[str, Tensor], training: bool
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """z0, z_maf and z_icd, each [images, classes], and the gate [images, 1]."""
        weights = self.weights_

        def hidden(name: str, inputs: Tensor, by_batch: bool = True) -> Tensor:
            values = inputs @ weights[f"{name}.in"]
            mean, var, *affine = (weights[f"{name}.{p}"] for p in ("mean", "var", "scale", "shift"))
            if by_batch:
                return relu(batch_norm(values, mean, var, affine[0], affine[1], training))
            return relu(layer_norm(values, values.shape[1:], affine[0], affine[1]))

        def mlp(name: str, inputs: Tensor) -> Tensor:
            return hidden(name, inputs) @ weights[f"{name}.out"]

        levels = [
            share * hidden(f"level{level}", rows[tap], self.convolutional_)
            for level, (tap, share) in enumerate(zip(self.levels_, LEVEL_SHARES, strict=True))
        ]
        fused = torch.stack(levels).sum(0) @ weights["projection"]
        zero_shot = normalize(rows[EMBEDDING], dim=1) @ self.text_.T
        change = mlp("deconfused", mlp("from_logits", zero_shot) + mlp("from_features", fused))
        return zero_shot, mlp("layered", fused), zero_shot + change, mlp("gate", fused).sigmoid()
