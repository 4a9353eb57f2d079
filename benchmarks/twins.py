"""Both errors of the search for twins, on `--images`; and its time at a million images."""

import io

import numpy as np
from PIL import Image

from benchmarks.measures import Bench
from featcache.pixels.fingerprint import fingerprint
from featcache.sources.layouts.files import find_images
from featcache.sources.layouts.masks import masks_among
from featcache.table.twins import FINGERPRINT_BYTES, first_twins

SAMPLE, MILLION = 300, 1_000_000


def run(bench: Bench) -> None:
    root = bench.given_images or bench.images
    paths = find_images(root)
    paths = sorted(set(paths) - masks_among(paths))
    originals = _fingerprints(Image.open(root / path) for path in paths)
    joined = int((first_twins(originals) != np.arange(len(paths))).sum())
    print(f"{len(paths):,} files, of which {joined:,} are joined to another")
    rows = np.arange(0, len(paths), max(1, len(paths) // SAMPLE))
    for name, change in CHANGES.items():
        changed = _fingerprints(
            change(Image.open(root / paths[row]).convert("RGB")) for row in rows
        )
        first = first_twins(np.vstack([originals, changed]))
        print(f"{name}: {(first[len(paths) :] == first[rows]).mean():.1%} found")

    # Real hashes are not uniform, so the crowd is the real ones, each with a fifth of its bits flipped.
    generator = np.random.default_rng(0)
    crowd = originals[generator.integers(0, len(paths), MILLION)]
    for column in range(FINGERPRINT_BYTES - 4):
        crowd[:, column] ^= np.packbits(generator.random((MILLION, 8)) < 0.2)
    planted = crowd[:1000].copy()
    for row in planted:
        row[:32] ^= np.packbits(generator.permutation(256) < 12)
    found = []
    seconds = bench.seconds(lambda: found.append(first_twins(np.vstack([crowd, planted]))))
    share = (found[0][MILLION:] == found[0][:1000]).mean()
    print(f"among {MILLION:,}: {seconds:.0f} s, and {share:.1%} of twins 12 bits apart are found")


def _fingerprints(pictures) -> np.ndarray:
    return np.array([list(fingerprint(picture.convert("RGB"))) for picture in pictures], np.uint8)


def _jpeg(picture: Image.Image, quality: int) -> Image.Image:
    picture.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file)


def _scaled(picture: Image.Image, factor: float) -> Image.Image:
    return picture.resize([round(side * factor) for side in picture.size], Image.Resampling.LANCZOS)


CHANGES = {
    "the same pixels": lambda picture: picture,
    "JPEG at quality 75": lambda picture: _jpeg(picture, 75),
    "three quarters of the size": lambda picture: _scaled(picture, 0.75),
    "squashed to 256 x 256": lambda picture: picture.resize((256, 256)),
    "half the size, and JPEG at 85": lambda picture: _jpeg(_scaled(picture, 0.5), 85),
}
