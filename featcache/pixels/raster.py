"""What the decoders share: an array of any depth and any bands, and how it becomes a picture."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from featcache.errors import FeatcacheError, UnreadableImageError
from featcache.limits import MAX_PIXELS
from featcache.pixels.levels import Span, is_crushed, is_flat, own_span, sampled, stretch
from featcache.rules import PixelRules

ORIENTATION = 274
BLANK = "come out blank, or nearly. Look at them with `preview`; `range` or `window` may help"


class RulesNeededError(FeatcacheError):
    """The file is sound, but only the user can say how to show it. Skipping it would hide that.

    values: [pixels, bands], a sample from which to propose the rules.
    """

    def __init__(self, message: str, values: np.ndarray) -> None:
        super().__init__(message)
        self.values = values


class Shown(NamedTuple):
    """A picture, grey or RGB. If it is `ordinary`, every version of the rules gives the same one.

    `remark` is what the user must hear, as the end of a sentence on several images. If the rules
    left nothing to see of a file that has more, `lost` is a sample of its values [pixels, bands].
    """

    picture: Image.Image
    ordinary: bool = False
    remark: str = ""
    lost: np.ndarray | None = None


@dataclass(frozen=True)
class Raster:
    """A file's values, with what it says of them.

    Args:
        values: [height, width] or [height, width, bands].
        span: The values that are black and white, where the format defines them.
        no_data: The value that stands for no measurement.
        missing: Mask of further such pixels.
        opacity: uint8 [height, width].
        invert: Whether the lowest value is white.
        orientation: As TIFF and EXIF number it.
    """

    values: np.ndarray
    span: Span | None = None
    no_data: float | None = None
    missing: np.ndarray | None = None
    opacity: np.ndarray | None = None
    invert: bool = False
    orientation: int = 1


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise UnreadableImageError(
            f"too large: {width} x {height} is past the limit of {MAX_PIXELS:,} pixels"
        )


def not_one_image(frames: int, advice: str = "") -> UnreadableImageError:
    return UnreadableImageError(
        f"unsupported: a volume or multi-frame file ({frames} frames){advice}"
    )


def band_axis(shape: tuple[int, ...]) -> int:
    """Of three axes with no names: the odd one beside a square, or else the shortest."""
    odd = [axis for axis, size in enumerate(shape) if shape.count(size) == 1]
    return odd[0] if len(odd) == 1 else 2 - int(np.argmin(shape[::-1]))


def show(raster: Raster, rules: PixelRules) -> Shown:
    values = _chosen_bands(raster, rules)
    missing = _missing(raster, values, rules)
    if values.dtype == np.uint8 and not raster.span:
        levels = values
    else:
        unseen = missing if raster.opacity is None else missing | (raster.opacity == 0)
        seen = values[~unseen] if unseen.any() and not unseen.all() else values
        span = (values.dtype != np.uint8 and rules.range) or raster.span
        levels = stretch(values, span or own_span(seen, rules.version))
    if raster.invert:
        levels = 255 - levels
    if missing.any():
        levels = np.where(missing[..., None], 0, levels)
    picture = Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels)
    if raster.opacity is not None:
        picture.putalpha(Image.fromarray(raster.opacity))
        picture = on_background(picture, rules)
    return upright(judged(picture, values), raster.orientation)


def on_background(picture: Image.Image, rules: PixelRules) -> Image.Image:
    background = Image.new("RGBA", picture.size, rules.background)
    return Image.alpha_composite(background, picture.convert("RGBA")).convert("RGB")


def judged(picture: Image.Image, values: np.ndarray) -> Shown:
    """With a remark if little is left of the `values` that it was made from."""
    pixels = picture.width * picture.height
    levels = sampled(np.asarray(picture).reshape(pixels, -1))
    values = sampled(values.reshape(pixels, -1))
    if is_flat(levels):
        has_more = len(np.unique(values)) > 4 * len(np.unique(levels))
        return Shown(picture, remark=BLANK, lost=values if has_more else None)
    return Shown(picture, remark=BLANK * is_crushed(values[:, 0], levels[:, 0]))


def upright(shown: Shown, orientation: int) -> Shown:
    if orientation == 1:
        return shown
    shown.picture.getexif()[ORIENTATION] = orientation
    return shown._replace(picture=ImageOps.exif_transpose(shown.picture))


def _chosen_bands(raster: Raster, rules: PixelRules) -> np.ndarray:
    """[height, width, 1 or 3]."""
    values = np.atleast_3d(raster.values)
    if (count := values.shape[2]) == 1:
        return values
    needed = [] if rules.bands or count == 3 else ["`bands`"]
    has_scale = values.dtype == np.uint8 or raster.span or rules.range
    if not has_scale and len(rules.bands or "rgb") == 3:
        needed.append("`range`")
    if rules.bands and max(rules.bands) > count:
        fault = f"it has {count} bands, and `bands` asks for {rules.bands}"
    elif needed:
        fault = f"it has {count} bands of {values.dtype.name}. Say how to show them, with "
        fault += " and ".join(needed)
    else:
        return values[..., [band - 1 for band in rules.bands]] if rules.bands else values
    pixels = sampled(values.reshape(-1, count))
    raise RulesNeededError(fault, pixels[(pixels != raster.no_data).any(1)])


def _missing(raster: Raster, values: np.ndarray, rules: PixelRules) -> np.ndarray:
    missing = np.zeros(values.shape[:2], bool) if raster.missing is None else raster.missing
    if raster.no_data is not None:
        with np.errstate(over="ignore"):
            missing = missing | (values == raster.no_data).all(2)
    if rules.version > 1 and values.dtype.kind == "f":
        missing = missing | np.isnan(values).all(2)
    return missing
