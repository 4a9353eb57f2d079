"""The formats that Pillow lacks, whose libraries give an array: NumPy's own, JPEG XL and HEIC."""

import io

import numpy as np
from PIL import Image

from featcache.errors import UnreadableImageError
from featcache.pixels.pictures import show_picture
from featcache.pixels.raster import Raster, Shown, band_axis, check_size, not_one_image, show
from featcache.rules import PixelRules


def decode_npy(data: bytes, rules: PixelRules) -> Shown:
    values = np.load(io.BytesIO(data), allow_pickle=False)
    if values.ndim not in (2, 3) or values.dtype.kind not in "buif" or not values.size:
        raise UnreadableImageError(
            f"unsupported: an array of {values.dtype} {list(values.shape)} is no image"
        )
    if values.ndim == 3:
        values = np.moveaxis(values, band_axis(values.shape), 2)
    check_size(*values.shape[:2])
    if values.dtype == np.uint8 and values.shape[2:] in ((), (3,)):
        return show_picture(Image.fromarray(values), rules)
    return show(Raster(values), rules)


def decode_jpeg_xl(data: bytes, rules: PixelRules) -> Shown:
    import imagecodecs

    values = np.atleast_3d(imagecodecs.jpegxl_decode(data))
    if values.ndim > 3 or values.shape[2] > 4:
        raise not_one_image(len(values))
    check_size(*values.shape[:2])
    if values.dtype == np.uint8:
        picture = Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)
        return show_picture(picture, rules)
    return show(Raster(values), rules)


def decode_heic(data: bytes, rules: PixelRules) -> Shown:
    """The primary image. libheif turns it upright, and brings 10 or 12 bits down to 8."""
    try:
        import pillow_heif
    except ImportError:
        raise UnreadableImageError(
            "unsupported: HEIC needs one more library; pip install pillow-heif"
        ) from None

    file = pillow_heif.open_heif(io.BytesIO(data))
    check_size(*file.size)
    return show_picture(file.to_pillow(), rules)
