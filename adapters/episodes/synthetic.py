"""Made-up features in the shape of a small ViT's, for checking methods without a cache."""

from collections.abc import Sequence

import torch
from torch import Tensor

from adapters.episodes.features import Features
from adapters.episodes.task import Needs, ProjectionHead, Prompts, Sentences, Task, Validation
from featcache.internal import EMBEDDING

BLOCKS, BLOCK_WIDTH, SENTENCES_PER_CLASS = 6, 24, 3


class SyntheticSet:
    """Each class is a cloud at every layer, and its sentences lie loosely around its embedding's."""

    def __init__(
        self, classes: int, width: int = 32, device: torch.device | None = None, seed: int = 0
    ) -> None:
        self.classes, self.device = classes, device or torch.device("cpu")
        self._generator = torch.Generator().manual_seed(seed)
        blocks = [f"block{n:02d}/{kind}" for n in range(1, BLOCKS + 1) for kind in ("cls", "mean")]
        self.layers = {EMBEDDING: width} | dict.fromkeys(blocks, BLOCK_WIDTH)
        self._centres = {
            layer: self._normal(classes, size) + 2 * self._normal(size)
            for layer, size in self.layers.items()
        }
        self.prompts = self._prompts(width)
        self.head = ProjectionHead(
            norm_weight=1 + 0.1 * self._normal(BLOCK_WIDTH),
            norm_bias=0.1 * self._normal(BLOCK_WIDTH),
            projection=self._normal(BLOCK_WIDTH, width) / 5,
            projection_bias=0 * self._normal(width),
            eps=1e-5,
        )

    def images(
        self, counts: Sequence[int], layers: bool = True, views: int = 0, spread: float = 1.0
    ) -> tuple[Features, Tensor]:
        """So many new images of each class, in no order, and their labels.

        A larger `spread` widens the clouds, until the classes overlap.
        """
        labels = torch.repeat_interleave(torch.tensor(counts))
        labels = labels[torch.randperm(len(labels), generator=self._generator)].to(self.device)
        clean = {
            layer: centres[labels] + spread * self._normal(len(labels), centres.shape[1])
            for layer, centres in self._centres.items()
            if layers or layer == EMBEDDING
        }
        crops = {
            layer: rows[:, None] + self._normal(len(rows), views, rows.shape[1]) / 2
            for layer, rows in clean.items()
        }
        return Features.of(clean, crops if views else None), labels

    def task(
        self,
        counts: Sequence[int],
        needs: Needs,
        views: int = 0,
        validation: bool = False,
        spread: float = 1.0,
    ) -> Task:
        """A support of new images, each a group of its own."""
        support, labels = self.images(counts, needs.layers, views * needs.views, spread)
        held = None
        if validation:
            held = Validation(*self.images([2] * self.classes, needs.layers, spread=spread))
        groups = torch.arange(len(labels), device=self.device)
        return Task(support, labels, groups, self.prompts, head=self.head, validation=held)

    def _prompts(self, width: int) -> Prompts:
        labels = torch.arange(self.classes, device=self.device)
        labels = labels.repeat_interleave(SENTENCES_PER_CLASS)
        apart = 8 * self._normal(width)  # as in CLIP, texts sit far from images

        def sentences(confusers: Tensor) -> Sentences:
            noise = 2 * self._normal(len(labels), width)
            return Sentences(self._centres[EMBEDDING][labels] + apart + noise, labels, confusers)

        no_confusers = torch.full_like(labels, -1)
        sets = {name: sentences(no_confusers) for name in ("templates", "descriptions", "negative")}
        sets["contrastive"] = sentences((labels + 1) % self.classes)
        return Prompts([f"class {number}" for number in range(self.classes)], sets, 100.0)

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self.device)
