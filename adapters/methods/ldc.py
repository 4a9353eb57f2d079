"""LDC: Logits DeConfusion with CLIP for Few-Shot Learning.

Its adapters act on token maps, before pooling. A cache holds none, so `Ldc` reads the images.
`LdcPooled` is its relative for a cache alone.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn.functional import l1_loss, normalize

from adapters.episodes.features import Features, block_layers
from adapters.episodes.task import Needs, Task
from adapters.methods.base import Adapter, Saves
from adapters.methods.ldc_network import Heads, LdcNetwork, starting_weights
from adapters.methods.optimisers import AdamW, HalfAdamW
from adapters.methods.search import best_of
from adapters.methods.training import Batch, Schedule, train
from featcache.internal import EMBEDDING, Layer, limits, progress

BLEND_GRID = [step / 50 for step in range(51)]
CROP_AREA, MOST_CROPS = (0.8, 1.0), 10
USUAL_MAP_BYTES, MOST_MAP_MEGABYTES = 2 * 1024**3, 16_000
IMAGES_AT_ONCE = 16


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
class _Deconfusion(Adapter):
    paper = "Li et al., CVPR 2025"
    link = "https://arxiv.org/abs/2504.12104"

    epochs: PositiveInt = 50
    rate: PositiveFloat = 1e-4
    half_moments: bool = False

    def logits(self, features: Features) -> Tensor:
        return self._heads(features).blended(self.blend_)

    def _heads(self, features: Features) -> Heads:
        raise NotImplementedError

    def _start(self, task: Task, pooled: bool) -> LdcNetwork:
        self.levels_, self.convolutional_ = four_levels(task.support.taps)
        self.text_ = task.prompts.logit_scale * task.prompts.classifier()
        widths = [task.support.taps[layer] for layer in self.levels_]
        projection = task.head.projection if task.head else None
        self.weights_ = starting_weights(
            widths, self.text_, self.convolutional_, task.generator(), pooled, projection
        )
        return LdcNetwork(self.weights_, self.convolutional_)

    def _train(
        self, task: Task, network: LdcNetwork, embeddings: Tensor, fused: Callable[[Batch], Tensor]
    ) -> None:
        """embeddings: [support, views, width]. `fused` gives e, [batch, width]."""

        def loss(batch: Batch) -> Tensor:
            zero_shot = self._zero_shot(batch.of(embeddings))
            heads = network.heads(fused(batch), zero_shot)
            three_logits = heads.layered, heads.deconfused, heads.blended()
            closeness = l1_loss(heads.layered, zero_shot) + l1_loss(heads.deconfused, zero_shot)
            return closeness + sum(map(batch.cross_entropy, three_logits))

        kind = HalfAdamW if self.half_moments else AdamW
        optimiser = kind(network.parameters(), self.rate, eps=1e-4, decay=1e-4)
        train(task, optimiser, Schedule.of_epochs(task, self.epochs, 64), loss)
        self.blend_: float | None = None
        if task.validation:
            heads = self._heads(task.validation.features)
            blends = ((share, heads.blended(share)) for share in BLEND_GRID)
            self.blend_ = best_of(blends, task.validation.labels)
        self.notes_ = {"blend": "learnt gate" if self.blend_ is None else self.blend_}

    def _network(self) -> LdcNetwork:
        return LdcNetwork(self.weights_, self.convolutional_).eval()

    def _zero_shot(self, embeddings: Tensor) -> Tensor:
        return normalize(embeddings.float(), dim=1) @ self.text_.T


@dataclass(kw_only=True, eq=False)
class Ldc(_Deconfusion):
    """Adapts four layers' token maps, and learns what zero-shot confuses. It reads the images.

    Options:
        epochs: passes over the support.
        rate: the learning rate.
        half_moments: whether AdamW rounds as it does in the authors' float16, and so steps further.
        crops: how many of each support image to keep the maps of; by default ten, or as many as
            2 GB hold. With 0, the image itself.
    """

    needs = Needs(layers=True, images=True)
    saves = Saves.of("levels_", "convolutional_", "text_", "weights_", "blend_")

    half_moments: bool = True
    crops: NonNegativeInt | None = None

    def fit(self, task: Task) -> Self:
        support, network = task.support, self._start(task, pooled=False)
        crops = self._crops_that_fit(support)
        embeddings, *levels = support.maps(self._blocks(), crops, CROP_AREA)

        def fused(batch: Batch) -> Tensor:
            maps = [level[batch.images, batch.views] for level in levels]
            return support.embed_maps(network.fused_maps(maps))

        self._train(task, network, embeddings, fused)
        self.notes_["crops"] = crops
        return self

    @classmethod
    def logits_of_many(cls, fitted: Sequence[Self], features: Features) -> Tensor:
        by_draw = zip(fitted, cls._heads_of_many(fitted, features), strict=True)
        return torch.stack([heads.blended(ldc.blend_) for ldc, heads in by_draw])

    def _heads(self, features: Features) -> Heads:
        return self._heads_of_many([self], features)[0]

    @classmethod
    def _heads_of_many(cls, fitted: Sequence[Self], features: Features) -> list[Heads]:
        """Each image is encoded once, for all of the draws."""
        networks = [ldc._network() for ldc in fitted]
        parts: list[list[Heads]] = [[] for _ in fitted]
        starts = range(0, len(features), IMAGES_AT_ONCE)
        with progress("Encoding", len(features), "images") as advance:
            for images in (features.take(slice(at, at + IMAGES_AT_ONCE)) for at in starts):
                embeddings, *levels = (views[:, 0] for views in images.maps(fitted[0]._blocks()))
                for ldc, network, own in zip(fitted, networks, parts, strict=True):
                    fused = images.embed_maps(network.fused_maps(levels))
                    own.append(network.heads(fused, ldc._zero_shot(embeddings)))
                advance(len(images))
        return [Heads(*map(torch.cat, zip(*own, strict=True))) for own in parts]

    def _blocks(self) -> list[int]:
        return [Layer.named(layer).block for layer in self.levels_]

    def _crops_that_fit(self, support: Features) -> int:
        of_one_image = sum(maps.nbytes for maps in support.take(slice(1)).maps(self._blocks()))
        of_one_view = len(support) * of_one_image
        crops = self.crops
        if crops is None:
            crops = min(max(USUAL_MAP_BYTES // of_one_view, 1), MOST_CROPS)
        megabytes = max(crops, 1) * of_one_view // 10**6
        limits.refuse_past(MOST_MAP_MEGABYTES, megabytes, "MB of the support's token maps", "ldc")
        return crops


@dataclass(kw_only=True, eq=False)
class LdcPooled(_Deconfusion):
    """LDC's two heads on four pooled layers. It needs no images, and is not LDC itself.

    Options:
        epochs: passes over the support.
        rate: the learning rate.
        half_moments: whether AdamW rounds as it does in the authors' float16, and so steps further.
    """

    needs = Needs(layers=True, views=True)
    saves = Ldc.saves

    def fit(self, task: Task) -> Self:
        network = self._start(task, pooled=True)
        levels = [task.support.views(layer) for layer in self.levels_]

        def fused(batch: Batch) -> Tensor:
            return network.fused_vectors([batch.of(pool) for pool in levels])

        self._train(task, network, task.support.views(), fused)
        return self

    def _heads(self, features: Features) -> Heads:
        network = self._network()
        fused = network.fused_vectors([features[layer] for layer in self.levels_])
        return network.heads(fused, self._zero_shot(features[EMBEDDING]))
