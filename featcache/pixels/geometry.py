"""Fits a picture to the encoder's input size: as its library does, or as a seeded random view."""

import hashlib
import math
import struct

import numpy as np
from PIL import Image, ImageOps

from featcache.pixels.resample import resized
from featcache.rules import CLEAN, Preprocessing, ViewRecipe

WIDEST_ASPECT = 4 / 3
CROP_ATTEMPTS = 10


def clean_view(image: Image.Image, preprocessing: Preprocessing) -> Image.Image:
    height, width = preprocessing.size
    kernel = preprocessing.interpolation
    if preprocessing.resize == "pad":
        shrink = max(image.width / width, image.height / height)
        wide, high = (max(1, round(side / shrink)) for side in image.size)
        canvas = Image.new("RGB", (width, height), (preprocessing.fill,) * 3)
        corner = ((width - wide) // 2, (height - high) // 2)
        canvas.paste(resized(image, (wide, high), None, kernel), corner)
        return canvas
    wide, high = _size_before_crop(image, preprocessing)
    half = math.floor if preprocessing.margin == "down" else round
    left, top = half((wide - width) / 2), half((high - height) / 2)
    # Resampling just the centre gives the same pixels, and a thin strip cannot exhaust memory.
    across, down = image.width / wide, image.height / high
    right, bottom = (left + width) * across, (top + height) * down
    box = (left * across, top * down, min(right, image.width), min(bottom, image.height))
    return resized(image, (width, height), box, kernel)


def _size_before_crop(image: Image.Image, preprocessing: Preprocessing) -> tuple[int, int]:
    height, width = preprocessing.before_crop or preprocessing.size
    if preprocessing.resize == "squash":
        return width, height
    # torchvision's Resize rounds down; open_clip's own, for oblongs, to nearest.
    shorter = min(image.size)
    if width == height:
        return int(width * image.width / shorter), int(width * image.height / shorter)
    shrink = min(image.width / width, image.height / height)
    return round(image.width / shrink), round(image.height / shrink)


def random_view(
    image: Image.Image, preprocessing: Preprocessing, recipe: ViewRecipe, sha256: str, number: int
) -> Image.Image:
    """The same crop for the same image, seed and number, on every machine and in any order."""
    height, width = preprocessing.size
    kernel = preprocessing.interpolation
    for attempt in range(CROP_ATTEMPTS):
        area, aspect, across, down, flip = _uniforms(f"{recipe.seed}:{sha256}:{number}:{attempt}")
        pixels = image.width * image.height * (recipe.area[0] * (1 - area) + recipe.area[1] * area)
        ratio = WIDEST_ASPECT ** (2 * aspect - 1)
        wide, high = round(math.sqrt(pixels * ratio)), round(math.sqrt(pixels / ratio))
        if 0 < wide <= image.width and 0 < high <= image.height:
            break
    else:
        wide = min(image.width, round(image.height * WIDEST_ASPECT))
        high = min(image.height, round(image.width * WIDEST_ASPECT))
    left, top = int(across * (image.width - wide + 1)), int(down * (image.height - high + 1))
    view = resized(image.crop((left, top, left + wide, top + high)), (width, height), None, kernel)
    return ImageOps.mirror(view) if recipe.flip and flip < 0.5 else view


def _uniforms(key: str) -> list[float]:
    return [
        word / 2**32 for word in struct.unpack_from("<5I", hashlib.sha256(key.encode()).digest())
    ]


def encoder_input(
    picture: Image.Image, preprocessing: Preprocessing, recipe: ViewRecipe, sha256: str, view: int
) -> np.ndarray:
    """uint8 [height, width, 3]: a numbered view of the picture with that hash, or the clean one."""
    if view == CLEAN:
        fitted = clean_view(picture, preprocessing)
    else:
        fitted = random_view(picture, preprocessing, recipe, sha256, view)
    return np.asarray(fitted if fitted.mode == "RGB" else fitted.convert("RGB"))
