"""Small made-up images. Each class has a colour of its own."""

import zlib

import numpy as np
from PIL import Image

COLOURS = {"red": (200, 60, 60), "green": (60, 200, 60), "blue": (60, 60, 200)}


def picture(key, colour=(128, 128, 128), size=(40, 36)):
    generator = np.random.default_rng(zlib.crc32(str(key).encode()))
    blobs = Image.fromarray(generator.integers(0, 256, (5, 5, 3), np.uint8))
    smooth = np.asarray(blobs.resize(size, Image.Resampling.BICUBIC), float)
    return Image.fromarray((0.4 * smooth + 0.6 * np.array(colour)).astype(np.uint8))


def photograph(seed, size=(160, 120)):
    """With detail at every scale, as a real picture has."""
    generator = np.random.default_rng(seed)
    scales = [
        Image.fromarray(generator.integers(0, 256, (n, n, 3), np.uint8)) for n in (3, 8, 20, 50)
    ]
    return Image.fromarray(np.mean([each.resize(size) for each in scales], 0).astype(np.uint8))


def save(path, key=None, colour=(128, 128, 128), size=(40, 36)):
    path.parent.mkdir(parents=True, exist_ok=True)
    picture(path.name if key is None else key, colour, size).save(path)
    return path


def colour_folders(root, counts):
    """counts: images a class in each split; the split "" is for a folder with none."""
    for split, count in counts.items():
        for label, colour in COLOURS.items():
            for number in range(count):
                save(root / split / label / f"{split}{label}{number}.png", colour=colour)
    return root


def touch_images(root, paths):
    for path in paths:
        save(root / path, key=path, size=(8, 8))
    return root
