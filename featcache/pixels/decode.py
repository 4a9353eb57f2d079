"""One file's bytes to one upright 8-bit RGB image. The content picks the decoder, not the suffix."""

import io
import logging
import stat
import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from featcache.errors import FeatcacheError, UnreadableImageError
from featcache.limits import MAX_IMAGE_BYTES, MAX_PIXELS
from featcache.pixels.dicom import MAGIC_END, decode_dicom, is_dicom
from featcache.pixels.levels import bands_to_rgb, check_size, not_one_image
from featcache.pixels.rules import PixelRules
from featcache.pixels.tiff import decode_raster, is_tiff

# Named one by one, since Pillow hands some other formats to outside programs.
PILLOW_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "GIF", "WEBP", "AVIF", "JPEG2000", "PPM")
VOLUME_SUFFIXES = (".nii", ".nii.gz", ".nrrd", ".mha", ".mhd")
PNG_BIT_DEPTH_AT = 24

# check_size holds our own limit, and a bad file is reported once, as skipped.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
logging.getLogger("tifffile").setLevel(logging.CRITICAL)


def looks_like_image(path: Path) -> bool:
    """For files whose name says nothing, as scanners and downloads leave them."""
    if not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            start = file.read(MAGIC_END)
    except OSError:
        return not path.suffix  # it may be an image, so have it reported
    return is_dicom(start) or (not path.suffix and start.startswith((b"\xff\xd8", b"\x89PNG")))


def read_image_bytes(path: Path) -> bytes:
    if path.name.lower().endswith(VOLUME_SUFFIXES):
        raise UnreadableImageError("unsupported: a volume; save the slices as 2-D images")
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # reading a pipe would never end
            raise UnreadableImageError("unreadable: not a regular file")
        if status.st_size > MAX_IMAGE_BYTES:
            raise UnreadableImageError(f"too large: past the limit of {MAX_IMAGE_BYTES:,} bytes")
        data = path.read_bytes()
    except OSError as error:
        raise UnreadableImageError(f"unreadable: {error.strerror}") from None
    if not data:
        raise UnreadableImageError("unreadable: the file is empty")
    return data


def decode(data: bytes, rules: PixelRules) -> Image.Image:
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
    return opened if opened.mode == "RGB" else opened.convert("RGB")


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
