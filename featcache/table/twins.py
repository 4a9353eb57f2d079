"""Finds twins: one picture in several files, because it was saved again, compressed or resized.

A fingerprint is 256 bits and four levels (docs/format.md). Comparing all pairs is out of reach at a
million images, so they are sorted by many samples of their bits, and neighbours are compared.
"""

from collections.abc import Iterator

import numpy as np

HASH_BYTES, LEVELS = 32, 4
FINGERPRINT_BYTES = HASH_BYTES + LEVELS
MOST_BITS_APART = 14
MOST_LEVELS_APART = 4
SORTS, NEIGHBOURS = 24, 4


def first_twins(fingerprints: np.ndarray) -> np.ndarray:
    """For each row, the first row that shows the same picture.

    fingerprints: uint8 [images, FINGERPRINT_BYTES]; all zeros where there is none.
    """
    known = np.flatnonzero(fingerprints.any(1))
    picture = np.arange(len(fingerprints))
    # Joined after each sort, since a picture with many copies, such as a blank tile, pairs up in all.
    for pairs in _close_pairs(fingerprints[known]):
        picture = components(len(picture), *picture[known[pairs]])[picture]
    _, first_row, picture = np.unique(picture, return_index=True, return_inverse=True)
    return first_row[picture]


def components(count: int, one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """A number for each of `count` nodes, shared by those that the links `one`-`other` connect."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    links = coo_array((np.ones(len(one), bool), (one, other)), shape=(count, count))
    return np.asarray(connected_components(links, directed=False)[1], np.int64)


def _close_pairs(fingerprints: np.ndarray) -> Iterator[np.ndarray]:
    """[2, pairs] of row numbers, for each sort."""
    hashes = np.ascontiguousarray(fingerprints[:, :HASH_BYTES])
    levels = fingerprints[:, HASH_BYTES:].astype(np.int16)
    for sort in range(SORTS):
        # Eight bytes of the hash, other ones each time, as one number.
        chosen = (5 * sort + (2 * (sort % 8) + 3) * np.arange(8)) % HASH_BYTES
        keys = np.ascontiguousarray(hashes[:, chosen]).view(">u8")[:, 0].astype(np.uint64)
        order = np.argsort(keys, kind="stable")
        words = np.ascontiguousarray(hashes.view(np.uint64)[order].T)  # [4, images]
        pairs = []
        for step in range(1, NEIGHBOURS + 1):
            bits_apart = np.bitwise_count(words[:, step:] ^ words[:, :-step]).sum(0, np.uint16)
            near = np.flatnonzero(bits_apart <= MOST_BITS_APART)
            one, other = order[near], order[near + step]
            alike = np.abs(levels[one] - levels[other]).max(1) <= MOST_LEVELS_APART
            pairs.append(np.stack([one[alike], other[alike]]))
        yield np.concatenate(pairs, 1)
