"""Loads the model's inputs for one catalogued image."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from featcache.errors import FeatcacheError, UnreadableImageError
from featcache.pixels.decode import decode, read_image_bytes
from featcache.pixels.geometry import clean_view, random_view
from featcache.pixels.levels import RulesNeededError
from featcache.pixels.rules import PixelRules, Preprocessing, ViewRecipe


@dataclass(frozen=True)
class PixelLoader:
    root: Path
    rules: PixelRules
    preprocessing: Preprocessing
    recipe: ViewRecipe

    def picture(self, path: str, sha256: str) -> Image.Image:
        data = read_image_bytes(self.root / path)
        if hashlib.sha256(data).hexdigest() != sha256:
            raise FeatcacheError(f"{self.root / path} changed during the run. Run it again.")
        try:
            return decode(data, self.rules)
        except RulesNeededError as error:
            raise FeatcacheError(f"{self.root / path}: {error}.") from None

    def usable(self, path: str, sha256: str) -> bool:
        try:
            self.picture(path, sha256)
        except UnreadableImageError:
            return False
        return True

    def inputs(self, path: str, sha256: str, views: Sequence[int]) -> list[np.ndarray]:
        """uint8 [height, width, 3] for each view number; a negative one is the clean view."""
        picture = self.picture(path, sha256)
        return [
            np.asarray(
                clean_view(picture, self.preprocessing)
                if number < 0
                else random_view(picture, self.preprocessing, self.recipe, sha256, number)
            )
            for number in views
        ]
