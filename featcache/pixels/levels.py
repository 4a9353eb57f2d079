"""Stored values to the levels 0 to 255: which span to stretch, and whether much is left after."""

import numpy as np

from featcache.errors import UnreadableImageError

Span = tuple[float, float]

SAMPLED_PIXELS = 50_000
RARE_SHARE = 0.001
# How far a value may lie from the others and still be part of the picture, in widths of theirs.
REACH_OF_RARE_VALUES, REACH_OF_ONE_VALUE = 0.5, 4
FLAT_LEVELS = 16  # what 12 bits fill of 16
FEW_LEVELS, NEARLY_ALL = 4, 0.97


def stretch(values: np.ndarray, span: Span) -> np.ndarray:
    """Map `span` onto 0 to 255. NaN becomes black."""
    low, high = span
    with np.errstate(over="ignore", invalid="ignore"):
        scaled = values.astype(np.result_type(values.dtype, np.float32))
        scaled -= low
        scaled *= 255 / (high - low) if high > low else 0
    return np.asarray(np.rint(np.nan_to_num(scaled, copy=False).clip(0, 255)).astype(np.uint8))


def own_span(values: np.ndarray, version: int) -> Span:
    """From the minimum to the maximum. Since version 2, a stuck pixel or a fill is neither."""
    values = values[np.isfinite(values)] if values.dtype.kind == "f" else values.ravel()
    if not values.size:
        raise UnreadableImageError("unreadable: no pixel has a finite value, or all are no-data")
    if version > 1:
        # A fill that the file does not declare, such as -9999, is one value far from all others.
        some = sampled(values)
        between = some[(some > values.min()) & (some < values.max())]
        values = _near(values, between, REACH_OF_ONE_VALUE)
        values = _near(values, sampled(values), REACH_OF_RARE_VALUES)
    return float(values.min()), float(values.max())


def sampled(pixels: np.ndarray) -> np.ndarray:
    """Evenly along the first axis. An odd step does not keep to a few columns of an even width."""
    return pixels[:: len(pixels) // SAMPLED_PIXELS | 1]


def is_flat(levels: np.ndarray) -> bool:
    """Whether there is next to nothing to see."""
    low, high = _bulk(levels, RARE_SHARE / 10)
    return high - low <= FLAT_LEVELS


def is_crushed(values: np.ndarray, levels: np.ndarray) -> bool:
    """Whether nearly all pixels have ended in a few levels, though their values were many."""
    counts = np.bincount(levels.ravel(), minlength=256)
    commonest = np.argsort(counts)[-FEW_LEVELS:]
    if counts[commonest].sum() < NEARLY_ALL * levels.size:
        return False
    return len(np.unique(values[np.isin(levels, commonest)])) > 8 * FEW_LEVELS


def _bulk(values: np.ndarray, share: float) -> Span:
    """The extremes, once that share is taken off each end: at least one value, of a hundred."""
    rare = int(np.ceil(share * values.size)) if values.size >= 100 else 0
    ordered = np.partition(values, [rare, -1 - rare], axis=None)
    return float(ordered[rare]), float(ordered[-1 - rare])


def _near(values: np.ndarray, others: np.ndarray, reach: float) -> np.ndarray:
    if not others.size:
        return values
    low, high = _bulk(others, RARE_SHARE)
    least, most = np.array([low - reach * (high - low), high + reach * (high - low)])
    if low == high or (least <= values.min() and values.max() <= most):
        return values
    return values[(least <= values) & (values <= most)]
