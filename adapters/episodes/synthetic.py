"""Made-up features in the shape of a small ViT's, for checking methods without a cache."""

from collections.abc import Sequence

import torch
from torch import Tensor

from adapters.episodes.features import Features
from adapters.episodes.task import Head, Prompts, Sentences, Task, Validation
from adapters.methods.base import Needs
from featcache.pixels.rules import PixelRules, Preprocessing
from featcache.store.header import EMBEDDING, EncoderInfo, Identity

BLOCKS, BLOCK_WIDTH, SENTENCES_PER_CLASS = 6, 24, 3


class SyntheticSet:
    """Each class is a cloud at every tap, and its sentences lie loosely around its embedding's."""

    def __init__(
        self, classes: int, width: int = 32, device: torch.device | None = None, seed: int = 0
    ) -> None:
        self.classes, self.device = classes, device or torch.device("cpu")
        self._generator = torch.Generator().manual_seed(seed)
        blocks = [f"block{n:02d}/{kind}" for n in range(1, BLOCKS + 1) for kind in ("cls", "mean")]
        self.taps = {EMBEDDING: width} | dict.fromkeys(blocks, BLOCK_WIDTH)
        self._centres = {
            tap: self._normal(classes, w) + 2 * self._normal(w) for tap, w in self.taps.items()
        }
        labels = torch.arange(classes, device=self.device).repeat_interleave(SENTENCES_PER_CLASS)
        apart = 8 * self._normal(width)  # as in CLIP, texts sit far from images

        def sentences(confusers: Tensor) -> Sentences:
            noise = 2 * self._normal(len(labels), width)
            return Sentences(self._centres[EMBEDDING][labels] + apart + noise, labels, confusers)

        sets = {
            name: sentences(0 * labels - 1) for name in ("templates", "descriptions", "negative")
        }
        sets["contrastive"] = sentences((labels + 1) % classes)
        self.prompts = Prompts([f"class {number}" for number in range(classes)], sets, 100.0)
        norm = 1 + 0.1 * self._normal(BLOCK_WIDTH), 0.1 * self._normal(BLOCK_WIDTH)
        self.head = Head(*norm, self._normal(BLOCK_WIDTH, width) / 5, 0 * self._normal(width), 1e-5)

    @property
    def encoder(self) -> EncoderInfo:
        preprocessing = Preprocessing(
            size=(1, 1), resize="crop", interpolation="bicubic", mean=(0, 0, 0), std=(1, 1, 1)
        )
        identity = Identity(
            weights_sha256="",
            architecture="",
            activation="",
            preprocessing=preprocessing,
            pixels=PixelRules(),
        )
        return EncoderInfo(name="synthetic", identity=identity, taps=self.taps, logit_scale=100.0)

    def images(
        self, counts: Sequence[int], layers: bool = True, views: int = 0
    ) -> tuple[Features, Tensor]:
        """So many new images of each class, in no order, and their labels."""
        labels = torch.repeat_interleave(torch.tensor(counts))
        labels = labels[torch.randperm(len(labels), generator=self._generator)].to(self.device)
        clean = {
            tap: centres[labels] + self._normal(len(labels), centres.shape[1])
            for tap, centres in self._centres.items()
            if layers or tap == EMBEDDING
        }
        crops = {
            t: v[:, None] + self._normal(len(v), views, v.shape[1]) / 2 for t, v in clean.items()
        }
        return Features.of(clean, crops if views else None), labels

    def task(
        self, counts: Sequence[int], needs: Needs, views: int = 0, validation: bool = False
    ) -> Task:
        support, labels = self.images(counts, needs.layers, views * needs.views)
        held = Validation(*self.images([2] * self.classes, needs.layers)) if validation else None
        groups = torch.arange(len(labels), device=self.device)
        return Task(support, labels, groups, self.prompts, head=self.head, validation=held)

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self.device)
