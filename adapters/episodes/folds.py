"""The folds of a cross-validation: whole units, with each class spread evenly."""

import numpy as np


def deal_folds(labels: np.ndarray, units: np.ndarray, count: int) -> np.ndarray:
    """[images]: each one's fold, from 0.

    The largest unit goes first, and each goes to the fold that has least of its classes so far.
    Units are numbered by their images' hashes, so neither names nor the order of rows matter.
    """
    _, units, sizes = np.unique(units, return_inverse=True, return_counts=True)
    members = np.split(labels[np.argsort(units, kind="stable")], np.cumsum(sizes)[:-1])
    rarity = 1 / np.maximum(np.bincount(labels), 1) ** 2  # [classes]
    held = np.zeros((len(rarity), count))  # each class's images in each fold
    fold_sizes = np.zeros(count)
    fold_of_unit = np.empty(len(sizes), np.int64)
    for unit in np.argsort(-sizes, kind="stable"):
        own = np.sort(members[unit])
        crowding = rarity[own] @ held[own]  # [folds]
        fold = fold_of_unit[unit] = np.lexsort((fold_sizes, crowding))[0]
        np.add.at(held[:, fold], own, 1)
        fold_sizes[fold] += len(own)
    return fold_of_unit[units]
