"""A picture's fingerprint, which outlasts saving it again or resizing it (docs/format.md)."""

import hashlib

import numpy as np
from PIL import Image

from featcache.pixels.resample import resized

SIDE, FREQUENCIES = 64, 16
# Rounding to 8 bits alone leaves a median coefficient of 0.2.
LEAST_DETAIL = 0.6
LUMA = np.array([0.299, 0.587, 0.114])
# The lowest rows of the orthonormal DCT-II: [FREQUENCIES, SIDE].
COSINES = np.sqrt(2 / SIDE) * np.cos(
    np.pi / SIDE * np.arange(1, FREQUENCIES + 1)[:, None] * (np.arange(SIDE) + 0.5)
)


def fingerprint(picture: Image.Image) -> bytes:
    """A bit for each of 256 low frequencies, then the mean red, green and blue, and the contrast."""
    small = np.asarray(resized(picture, (SIDE, SIDE), None, "bilinear").convert("RGB"), float)
    grey = small @ LUMA
    coefficients = (COSINES @ grey @ COSINES.T).ravel()
    if np.median(np.abs(coefficients)) >= LEAST_DETAIL:
        bits = np.packbits(coefficients > np.median(coefficients)).tobytes()
    else:  # calm sea, or a plain shape: the bits would be alike by chance, so only equality counts
        bits = hashlib.sha256(picture.convert("RGB").tobytes()).digest()
    mean_colour = np.full(SIDE * SIDE, SIDE**-2) @ small.reshape(-1, 3)
    return bits + bytes(round(level) for level in (*mean_colour, grey.std()))
