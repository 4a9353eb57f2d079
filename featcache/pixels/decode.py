"""One file's bytes to an upright 8-bit image, grey or RGB. The content picks the decoder."""

from PIL import Image, UnidentifiedImageError

from featcache.errors import FeatcacheError, UnreadableImageError
from featcache.limits import MAX_PIXELS
from featcache.outputs import is_own_figure
from featcache.pixels.arrays import decode_heic, decode_jpeg_xl, decode_npy
from featcache.pixels.dicom import decode_dicom
from featcache.pixels.pictures import decode_picture
from featcache.pixels.raster import Shown
from featcache.pixels.tiff import decode_tiff
from featcache.rules import PixelRules
from featcache.sources.formats import format_of

DECODERS = {
    "dicom": decode_dicom,
    "tiff": decode_tiff,
    "heic": decode_heic,
    "jpeg xl": decode_jpeg_xl,
    "npy": decode_npy,
}


def decode(data: bytes, rules: PixelRules) -> Image.Image:
    return decode_and_judge(data, rules).picture


def decode_and_judge(data: bytes, rules: PixelRules) -> Shown:
    if is_own_figure(data):
        raise UnreadableImageError("left out: featcache drew this picture")
    try:
        return DECODERS.get(format_of(data), decode_picture)(data, rules)
    except FeatcacheError:
        raise
    except Image.DecompressionBombError:
        raise UnreadableImageError(f"too large: past the limit of {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise UnreadableImageError("unreadable: not a known image format") from None
    except Exception as error:  # on a broken file, decoders raise errors of every type
        detail = " ".join(str(error).split())[:200] or type(error).__name__
        raise UnreadableImageError(f"unreadable: {detail}") from None
