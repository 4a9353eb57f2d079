"""What a cache is too small to hold: its blocks' outputs before pooling, from the images themselves."""

import os
from collections.abc import Sequence
from itertools import product

import numpy as np
import torch
from torch import Tensor

from featcache.encoder.loading import load_recorded
from featcache.encoder.runner import TowerRunner
from featcache.errors import FeatcacheError, UnreadableImageError
from featcache.pixels.geometry import encoder_input
from featcache.rules import CLEAN, ViewRecipe
from featcache.store.cache import Cache
from featcache.store.pictures import Pictures


class TokenMaps:
    """Runs a cache's first encoder on its images, in float32.

    Args:
        cache: An open cache.
        root: Where its images are, as for `Pictures`.
        copy: Where the encoder is, if not where the cache says.
        device: Where to run it.
    """

    def __init__(
        self,
        cache: Cache,
        root: str | os.PathLike[str] | None,
        copy: str | None,
        device: torch.device,
    ) -> None:
        self._pictures, self._images = Pictures(cache, root), cache.images
        encoder = load_recorded(cache.header.encoder, cache.path, copy)
        if not encoder.tower.embeds_maps:
            raise FeatcacheError(
                f"{encoder.info.name} ends in neither a projection nor a ResNet's attention pool, "
                "so its token maps cannot be used."
            )
        self._tower, self._preprocessing = encoder.tower, encoder.info.identity.preprocessing
        self._runner = TowerRunner(self._tower, self._preprocessing, device, "float32")

    def read(
        self, rows: np.ndarray, blocks: Sequence[int], crops: int, area: tuple[float, float]
    ) -> list[Tensor]:
        """The embeddings [rows, views, width], then each block's [rows, views, height, width, channels].

        The views are so many random `crops` of that `area`, or with none the image itself. A
        transformer's tokens lie in one line. All are float16.
        """
        views, recipe = range(crops) or [CLEAN], ViewRecipe(area=area)
        wanted, size = list(product(rows.tolist(), views)), self._runner.batch_size
        found: list[Tensor] = []
        for start in range(0, len(wanted), size):
            pictures = np.stack(
                [self._input(row, view, recipe) for row, view in wanted[start : start + size]]
            )
            maps = self._runner.maps(torch.from_numpy(pictures), blocks)
            found = found or [each.new_empty(len(wanted), *each.shape[1:]) for each in maps]
            for whole, part in zip(found, maps, strict=True):
                whole[start : start + size] = part
        return [whole.unflatten(0, (len(rows), len(views))) for whole in found]

    def embed(self, maps: Tensor) -> Tensor:
        """The encoder's frozen end, with gradients: the last block's shape to [images, width]."""
        return self._tower.embed_maps(maps)

    def _input(self, row: int, view: int, recipe: ViewRecipe) -> np.ndarray:
        try:
            picture = self._pictures.whole(row)
        except UnreadableImageError as error:
            raise FeatcacheError(f"Cannot read image {self._images.path[row]}: {error}") from None
        return encoder_input(picture, self._preprocessing, recipe, self._images.sha256[row], view)
