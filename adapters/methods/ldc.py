"""LDC: Logits DeConfusion with CLIP for Few-Shot Learning, on pooled layers.

The original applies its adapters to token maps, before pooling, and sends a ResNet's through the
frozen attention pool. A cache holds neither, so this is a relative of LDC and not a reproduction.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from pydantic import PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn.functional import l1_loss, normalize

from adapters.episodes.features import Features, block_layers
from adapters.episodes.task import Needs, Task
from adapters.methods.base import Adapter, Saves
from adapters.methods.ldc_network import Heads, LdcNetwork, starting_weights
from adapters.methods.search import best_of
from adapters.methods.training import Batch, Schedule, adamw, train
from featcache import EMBEDDING

BLEND_GRID = [step / 50 for step in range(51)]


def four_levels(widths: Mapping[str, int]) -> tuple[list[str], bool]:
    """The end of each stage of a convolutional tower, or blocks 6, 8, 10 and 12 of a ViT's 12.

    Also returns whether the tower is convolutional, which shows in its changes of width.
    """
    blocks = block_layers(widths, "mean")
    last_of_each_width = {widths[layer]: layer for layer in blocks}
    if len(last_of_each_width) >= 4:
        return list(last_of_each_width.values())[-4:], True
    depths = [max(round(len(blocks) * sixths / 6), 1) for sixths in (3, 4, 5, 6)]
    return [blocks[depth - 1] for depth in depths], False


@dataclass(kw_only=True, eq=False)
class LdcPooled(Adapter):
    """LDC's two heads on four pooled layers. The original needs token maps.

    Options:
        epochs: passes over the support.
        rate: the learning rate.
    """

    paper = "Li et al., CVPR 2025"
    link = "https://arxiv.org/abs/2504.12104"
    needs = Needs(layers=True, views=True)
    saves = Saves.of("levels_", "convolutional_", "text_", "weights_", "blend_")

    epochs: PositiveInt = 50
    rate: PositiveFloat = 1e-4

    def fit(self, task: Task) -> Self:
        self.levels_, self.convolutional_ = four_levels(task.support.taps)
        self.text_ = task.prompts.logit_scale * task.prompts.classifier()
        self.weights_ = starting_weights(
            [task.support.taps[layer] for layer in self.levels_],
            self.text_,
            task.head.projection if task.head else None,
            self.convolutional_,
            task.generator(),
        )
        network = LdcNetwork(self.weights_, self.convolutional_)
        embeddings = task.support.views()
        levels = [task.support.views(layer) for layer in self.levels_]

        def loss(batch: Batch) -> Tensor:
            zero_shot = self._zero_shot(batch.of(embeddings))
            heads = network([batch.of(pool) for pool in levels], zero_shot)
            three_logits = heads.layered, heads.deconfused, heads.blended()
            closeness = l1_loss(heads.layered, zero_shot) + l1_loss(heads.deconfused, zero_shot)
            return closeness + sum(map(batch.cross_entropy, three_logits))

        optimiser = adamw(network.parameters(), self.rate, eps=1e-4, decay=1e-4)
        train(task, optimiser, Schedule.of_epochs(task, self.epochs, 64), loss)
        self.blend_: float | None = None
        if task.validation:
            heads = self._heads(task.validation.features)
            blends = ((share, heads.blended(share)) for share in BLEND_GRID)
            self.blend_ = best_of(blends, task.validation.labels)
        self.notes_ = {"blend": "learnt gate" if self.blend_ is None else self.blend_}
        return self

    def logits(self, features: Features) -> Tensor:
        return self._heads(features).blended(self.blend_)

    def _heads(self, features: Features) -> Heads:
        network = LdcNetwork(self.weights_, self.convolutional_).eval()
        levels = [features[layer] for layer in self.levels_]
        return network(levels, self._zero_shot(features[EMBEDDING]))

    def _zero_shot(self, embeddings: Tensor) -> Tensor:
        return normalize(embeddings, dim=1) @ self.text_.T
