"""Arrays of any depth and any number of bands, to 8-bit grey or RGB."""

import numpy as np
from PIL import Image

from featcache.errors import FeatcacheError, UnreadableImageError
from featcache.limits import MAX_PIXELS
from featcache.rules import PixelRules


class RulesNeededError(FeatcacheError):
    """The file is sound, but only the user can say how to show it. Skipping it would hide that."""


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise UnreadableImageError(
            f"too large: {width} x {height} is past the limit of {MAX_PIXELS:,} pixels"
        )


def not_one_image(frames: int) -> UnreadableImageError:
    return UnreadableImageError(f"unsupported: a volume or multi-frame file ({frames} frames)")


def stretch(values: np.ndarray, span: tuple[float, float] | None) -> np.ndarray:
    """Map `span`, or else the minimum to the maximum, onto 0 to 255. NaN becomes black."""
    if span is None:
        finite = values[np.isfinite(values)] if values.dtype.kind == "f" else values
        if not finite.size:
            raise UnreadableImageError("unreadable: no pixel has a finite value")
        span = float(finite.min()), float(finite.max())
    low, high = span
    scaled = values.astype(np.result_type(values.dtype, np.float32))
    scaled -= low
    scaled *= 255 / (high - low) if high > low else 0
    return np.asarray(np.rint(np.nan_to_num(scaled, copy=False).clip(0, 255)).astype(np.uint8))


def bands_to_rgb(values: np.ndarray, rules: PixelRules, *, invert: bool = False) -> Image.Image:
    """values: [height, width] or [height, width, bands]."""
    values = np.atleast_3d(values)
    count, deep = values.shape[2], values.dtype != np.uint8
    if count > 1:
        needed = [] if rules.bands or count == 3 else ["`bands` (such as 4,3,2)"]
        if deep and not rules.range and len(rules.bands or "rgb") == 3:
            needed.append("`range` (such as 0,2750)")
        if needed:
            raise RulesNeededError(
                f"it has {count} bands of {values.dtype.name}. Say how to show them, with "
                f"{' and '.join(needed)}"
            )
        if rules.bands:
            if max(rules.bands) > count:
                raise RulesNeededError(f"it has {count} bands, and `bands` asks for {rules.bands}")
            values = values[..., [band - 1 for band in rules.bands]]
    levels = stretch(values, rules.range) if deep else values
    if invert:
        levels = 255 - levels
    return Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels)
