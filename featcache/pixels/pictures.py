"""The formats that Pillow opens: JPEG, PNG, JPEG 2000, plain TIFF and the like."""

import io

import numpy as np
from PIL import Image, ImageOps

from featcache.pixels.levels import is_flat, sampled, stretch
from featcache.pixels.raster import (
    BLANK,
    ORIENTATION,
    Raster,
    Shown,
    check_size,
    not_one_image,
    on_background,
    show,
)
from featcache.rules import PixelRules

# Named one by one, since Pillow hands some other formats to outside programs. TGA has no signature,
# so it comes last.
PILLOW_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "GIF", "WEBP", "AVIF", "JPEG2000", "PPM", "TGA")
PNG_BIT_DEPTH_AT = 24
FULL_16_BITS = (0, 65535)


def decode_picture(data: bytes, rules: PixelRules) -> Shown:
    opened = Image.open(io.BytesIO(data), formats=PILLOW_FORMATS)
    check_size(*opened.size)
    # A phone's MPO is one photograph, with a preview or a depth map attached.
    if opened.format not in ("MPO", "TIFF") and (frames := getattr(opened, "n_frames", 1)) > 1:
        raise not_one_image(frames)
    if deep := _deep_bands(opened, data, rules):
        return show(deep, rules)
    opened.load()
    ImageOps.exif_transpose(opened, in_place=True)
    if opened.mode.startswith(("I", "F")):
        values, key = np.asarray(opened), opened.info.get("transparency")
        has_key = key is not None and rules.version > 1
        opacity = stretch(values != key, (0, 1)) if has_key else None
        return show(Raster(values, opacity=opacity), rules)
    return show_picture(opened, rules)


def show_picture(picture: Image.Image, rules: PixelRules) -> Shown:
    """An upright picture of 8 bits or fewer. Grey stays grey, which resizes in a third of the time."""
    if rules.bands and picture.mode in ("RGB", "RGBA"):
        return show(Raster(np.asarray(picture)), rules)._replace(ordinary=True)
    if picture.has_transparency_data:
        flattened = on_background(picture, rules)
        # Such as white ink on a clear ground.
        is_blank = is_flat(sampled(np.asarray(flattened).reshape(-1, 3)))
        by_alpha = is_blank and np.asarray(picture.convert("RGBA"))[..., 3].min() < 255
        return Shown(flattened, ordinary=True, remark=BLANK if by_alpha else "")
    return Shown(picture if picture.mode in ("L", "RGB") else picture.convert("RGB"), ordinary=True)


def _deep_bands(image: Image.Image, data: bytes, rules: PixelRules) -> Raster | None:
    """Pillow keeps only the high byte of 16-bit colour, which leaves 12-bit data nearly black."""
    deep_png = image.format == "PNG" and data[PNG_BIT_DEPTH_AT] == 16
    if len(image.getbands()) == 1 or not (deep_png or image.format == "JPEG2000"):
        return None
    import imagecodecs

    values = np.asarray((imagecodecs.png_decode if deep_png else imagecodecs.jpeg2k_decode)(data))
    if values.dtype == np.uint8:
        return None
    # After a PNG's pixels there may be EXIF, which version 1 never saw.
    exif = image.getexif() if rules.version > 1 else Image.Image.getexif(image)
    count, orientation = values.shape[2], exif.get(ORIENTATION, 1)
    if rules.version == 1 or not deep_png:
        return Raster(values[..., 0] if count == 2 else values, orientation=orientation)
    # A PNG has no bands but grey or RGB, and alpha.
    span, opacity = FULL_16_BITS if count > 2 else None, None
    if count == 2 or (count == 4 and not rules.bands):
        values, opacity = values[..., :-1], stretch(values[..., -1], FULL_16_BITS)
    return Raster(values, span, opacity=opacity, orientation=orientation)
