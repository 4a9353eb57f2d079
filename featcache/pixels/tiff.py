"""TIFFs that are not plain pictures: deep, multi-band or many-paged."""

import io
import math

import numpy as np
import tifffile
from PIL import Image, ImageOps

from featcache.pixels.levels import bands_to_rgb, check_size, not_one_image
from featcache.rules import PixelRules

ORIENTATION = 274


def is_tiff(data: bytes) -> bool:
    return data[:4] in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def decode_raster(data: bytes, rules: PixelRules) -> Image.Image | None:
    """The image, or None for a plain 8-bit picture, whose colour models Pillow knows best."""
    with tifffile.TiffFile(io.BytesIO(data)) as tiff:
        series = tiff.series[0]
        page = series.keyframe
        check_size(page.imagewidth, page.imagelength)
        axes = dict(zip(series.axes, series.shape, strict=True))
        frames = math.prod(size for axis, size in axes.items() if axis not in "YXSC")
        # Thumbnails and pyramid levels are smaller; another page of this size is another image.
        frames *= sum(other.keyframe.shape == page.shape for other in tiff.series)
        if frames > 1:
            raise not_one_image(frames)
        if "C" not in axes and _is_picture(page, rules):
            return None
        values = np.moveaxis(series.asarray(), [series.axes.index(a) for a in "YX"], [0, 1])
        invert = page.photometric == tifffile.PHOTOMETRIC.MINISWHITE
        image = bands_to_rgb(values.reshape(*values.shape[:2], -1), rules, invert=invert)
        image.getexif()[ORIENTATION] = int(page.tags.valueof(ORIENTATION, 1))
    return ImageOps.exif_transpose(image)


def _is_picture(page: tifffile.TiffPage, rules: PixelRules) -> bool:
    if not isinstance(page.bitspersample, int) or page.bitspersample > 8 or page.sampleformat != 1:
        return False
    colours = page.samplesperpixel - len(page.extrasamples)
    only_alpha = len(page.extrasamples) <= 1 and all(page.extrasamples)
    chosen_bands = rules.bands and page.samplesperpixel > 1 and page.photometric <= 2
    grey_with_bands = page.photometric < 2 and colours > 1
    return only_alpha and not chosen_bands and not grey_with_bands
