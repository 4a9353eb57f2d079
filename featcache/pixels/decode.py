"""One file's bytes to an upright 8-bit image, grey or RGB. The content picks the decoder."""

import io

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from featcache.errors import FeatcacheError, UnreadableImageError
from featcache.limits import MAX_PIXELS
from featcache.outputs import is_own_figure
from featcache.pixels.dicom import decode_dicom
from featcache.pixels.levels import bands_to_rgb, check_size, not_one_image
from featcache.pixels.tiff import decode_raster, is_tiff
from featcache.rules import PixelRules
from featcache.sources.files import is_dicom

# Named one by one, since Pillow hands some other formats to outside programs.
PILLOW_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "GIF", "WEBP", "AVIF", "JPEG2000", "PPM")
PNG_BIT_DEPTH_AT = 24


def decode(data: bytes, rules: PixelRules) -> Image.Image:
    """Grey stays grey, since it resizes to the same pixels in a third of the time."""
    if is_own_figure(data):
        raise UnreadableImageError("left out: featcache drew this picture")
    try:
        if is_dicom(data):
            return decode_dicom(data, rules)
        raster = decode_raster(data, rules) if is_tiff(data) else None
        return raster or _decode_picture(data, rules)
    except FeatcacheError:
        raise
    except Image.DecompressionBombError:
        raise UnreadableImageError(f"too large: past the limit of {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise UnreadableImageError("unreadable: not a known image format") from None
    except Exception as error:  # on a broken file, decoders raise errors of every type
        detail = " ".join(str(error).split())[:200] or type(error).__name__
        raise UnreadableImageError(f"unreadable: {detail}") from None


def _decode_picture(data: bytes, rules: PixelRules) -> Image.Image:
    opened = Image.open(io.BytesIO(data), formats=PILLOW_FORMATS)
    check_size(*opened.size)
    # A phone's MPO is one photograph, with a preview or a depth map attached.
    if opened.format not in ("MPO", "TIFF") and (frames := getattr(opened, "n_frames", 1)) > 1:
        raise not_one_image(frames)
    if (deep := _deep_bands(opened, data)) is not None:
        image = bands_to_rgb(deep, rules)
        image.info = opened.info
        return ImageOps.exif_transpose(image)
    opened.load()
    ImageOps.exif_transpose(opened, in_place=True)
    if opened.mode.startswith(("I", "F")) or (rules.bands and opened.mode in ("RGB", "RGBA")):
        return bands_to_rgb(np.asarray(opened), rules)
    if opened.has_transparency_data:
        background = Image.new("RGBA", opened.size, rules.background)
        return Image.alpha_composite(background, opened.convert("RGBA")).convert("RGB")
    return opened if opened.mode in ("L", "RGB") else opened.convert("RGB")


def _deep_bands(image: Image.Image, data: bytes) -> np.ndarray | None:
    """Pillow keeps only the high byte of 16-bit colour, which leaves 12-bit data nearly black."""
    deep_png = image.format == "PNG" and data[PNG_BIT_DEPTH_AT] == 16
    if len(image.getbands()) == 1 or not (deep_png or image.format == "JPEG2000"):
        return None
    import imagecodecs

    values = np.asarray((imagecodecs.png_decode if deep_png else imagecodecs.jpeg2k_decode)(data))
    if values.dtype == np.uint8:
        return None
    return values[..., 0] if values.shape[2] == 2 else values
