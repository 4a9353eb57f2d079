"""Copies, conflicting labels and leaks between splits: what must stay out of a support."""

from collections import Counter

import numpy as np

from featcache.catalogue.table import ImageTable, member


def conflicting(images: ImageTable) -> np.ndarray:
    """Mask of the images that are filed under more than one label."""
    labelled = images.labelled
    pairs = set(zip(images.sha256[labelled], images.label[labelled].tolist(), strict=True))
    labels_by_hash = Counter(sha256 for sha256, _ in pairs)
    return member(images.sha256, {sha256 for sha256, n in labels_by_hash.items() if n > 1})


def overlapping(images: ImageTable, others: ImageTable) -> np.ndarray:
    """Mask of the images that share a hash or a group with `others`, and of their copies."""
    # A copy in `images` can be the only row that says which patient a held-out image shows.
    groups = {*others.group, *images.group[member(images.sha256, others.sha256)]} - {""}
    return member(images.sha256, {*others.sha256, *images.sha256[member(images.group, groups)]})


def leaking(images: ImageTable) -> np.ndarray:
    """Mask of the images outside the test split that overlap it."""
    in_test = images.in_split(images.test_split)
    return np.asarray(overlapping(images, images.take(in_test)) & ~in_test)


def distinct_rows(images: ImageTable, mask: np.ndarray) -> np.ndarray:
    """One row for each image under the mask, in order of hash."""
    rows = np.flatnonzero(mask)
    # Of two copies, take one with a group, whichever is listed first.
    rows = rows[np.argsort(images.group[rows] == "", kind="stable")]
    return np.asarray(rows[np.unique(images.sha256[rows], return_index=True)[1]])


def drawable_rows(images: ImageTable) -> np.ndarray:
    """The training images that a support may hold, each once, in order of hash."""
    return distinct_rows(images, images.training & ~conflicting(images) & ~leaking(images))
