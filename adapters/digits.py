"""`demo`: the main job on scikit-learn's handwritten digits."""

import logging
from pathlib import Path

import numpy as np
from PIL import Image

import featcache
from adapters.comparison import Study, adapt
from featcache.internal import require_folder, write_text

log = logging.getLogger(__name__)

DEMO_MODEL = "ViT-B-32/openai"
IMAGES_PER_DIGIT = 50
DIGIT_NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
TEMPLATES = ("a handwritten digit {}.", "a blurry photo of the number {}.")


def demo(
    output: str | Path = "featcache-demo", *, model: str = DEMO_MODEL, device: str | None = None
) -> Study:
    """Write the digits as class folders, extract them, and compare the default methods.

    Args:
        output: The folder for the images, the cache and the study.
        model, device: As for `extract`.
    """
    folder = Path(output)
    _write_digits(folder / "digits")
    write_text(folder / "templates.txt", "\n".join(TEMPLATES) + "\n")
    log.info(f"Extracting {10 * IMAGES_PER_DIGIT} digits with {model}; a first run downloads it.")
    cache = folder / "digits.h5"
    on = str(featcache.pick_device(device))  # so few digits need no GPU, if it cannot be used
    featcache.extract(
        folder / "digits", cache, model=model, prompts=folder / "templates.txt", device=on
    )
    adapting_on = "cpu" if on == "mps" else on
    return adapt(
        cache, shots=[1, 4, 16], seeds=3, device=adapting_on, output=folder, overwrite=True
    )


def _write_digits(folder: Path) -> None:
    """The UCI digits of Alpaydin and Kaynak (1998), which scikit-learn ships."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    for digit, name in enumerate(DIGIT_NAMES):
        require_folder(folder / name)
        for at in np.flatnonzero(digits.target == digit)[:IMAGES_PER_DIGIT]:
            ink = np.pad(digits.images[at], 1) * (255 / 16)
            Image.fromarray((255 - ink).astype(np.uint8)).save(folder / name / f"{at:04d}.png")
