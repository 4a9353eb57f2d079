"""TIFF 6.0 and GeoTIFF: bands, colour models, alpha and no-data. Plain pictures go on to Pillow."""

import io
import math
from dataclasses import replace

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffFile, TiffPage, TiffPageSeries

from featcache.errors import UnreadableImageError
from featcache.pixels.levels import stretch
from featcache.pixels.pictures import decode_picture
from featcache.pixels.raster import (
    ORIENTATION,
    Raster,
    Shown,
    band_axis,
    check_size,
    not_one_image,
    show,
)
from featcache.rules import PixelRules

GDAL_NODATA = 42113
GEO_TAGS = (33550, 33922, 34264, 34735)  # pixel scale, tie points, transformation, keys
GREY_OR_RGB = (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB)
JPEG = (COMPRESSION.OJPEG, COMPRESSION.JPEG)
# None, the three of fax, LZW, both of JPEG, both codes for Deflate, PackBits, LZMA and Zstandard.
PILLOW_COMPRESSIONS = (1, 2, 3, 4, 5, 6, 7, 8, 32946, 32773, 34925, 50000)
NOT_ALPHA = (
    "have a last band that is tagged as alpha but looks like a measurement, such as infrared. "
    "It is not shown; `bands` can choose it"
)


def decode_tiff(data: bytes, rules: PixelRules) -> Shown:
    with TiffFile(io.BytesIO(data)) as tiff:
        series = tiff.series[0]
        page = series.keyframe
        check_size(page.imagewidth, page.imagelength)
        is_stack = _is_stack_of_bands(tiff, rules)
        is_picture = not is_stack and "C" not in series.axes and _is_picture(page, rules)
        if is_picture and _suits_pillow(tiff, rules):
            return decode_picture(data, rules)
        raster = Raster(
            _bands_last(series, is_stack),
            invert=page.photometric == PHOTOMETRIC.MINISWHITE,
            orientation=int(page.tags.valueof(ORIENTATION, 1)),
        )
        if rules.version == 1:
            return show(raster, rules)
        raster = replace(raster, no_data=_no_data(page), missing=_masked(tiff))
        raster, remark = _with_alpha(raster, page, rules)
        shown = show(_in_grey_or_rgb(raster, page), rules)
        ordinary = not remark and _is_ordinary(raster, page)
        return shown._replace(ordinary=ordinary, remark=shown.remark or remark)


def _is_stack_of_bands(tiff: TiffFile, rules: PixelRules) -> bool:
    """Whether the pages are bands, as in an array that was saved with no word on its axes."""
    series = tiff.series[0]
    axes = dict(zip(series.axes, series.shape, strict=True))
    frames = math.prod(size for axis, size in axes.items() if axis not in "YXSC")
    # Thumbnails and pyramid levels are smaller; another page of this size is another image.
    pages = [other.keyframe for other in tiff.series if not other.keyframe.is_mask]
    images = sum(page.shape == series.keyframe.shape for page in pages)
    if frames * images <= 1:
        return False
    unnamed = images == 1 and series.axes in ("QYX", "IYX")
    if not (unnamed and rules.bands):
        raise not_one_image(frames * images, "; if they are bands, choose with `bands`" * unnamed)
    return True


def _bands_last(series: TiffPageSeries, is_stack: bool) -> np.ndarray:
    values = series.asarray()
    if is_stack:
        return np.moveaxis(values, band_axis(values.shape) if series.axes == "QYX" else 0, 2)
    values = np.moveaxis(values, [series.axes.index(axis) for axis in "YX"], [0, 1])
    return values.reshape(*values.shape[:2], -1)


def _is_picture(page: TiffPage, rules: PixelRules) -> bool:
    """Whether it has 8 bits or fewer, and no bands but its colours and alpha."""
    if not isinstance(page.bitspersample, int) or page.bitspersample > 8 or page.sampleformat != 1:
        return False
    colours = page.samplesperpixel - len(page.extrasamples)
    only_alpha = len(page.extrasamples) <= 1 and all(page.extrasamples)
    chosen_bands = rules.bands and page.samplesperpixel > 1 and page.photometric <= 2
    grey_with_bands = page.photometric < 2 and colours > 1
    return only_alpha and not chosen_bands and not grey_with_bands


def _suits_pillow(tiff: TiffFile, rules: PixelRules) -> bool:
    page = tiff.series[0].keyframe
    if rules.version == 1:
        return True
    if page.compression not in PILLOW_COMPRESSIONS or (tiff.is_bigtiff and tiff.byteorder == ">"):
        return False
    has_gaps = GDAL_NODATA in page.tags or any(s.keyframe.is_mask for s in tiff.series)
    # Pillow takes the high byte of a colour map, though some writers fill only the low one.
    dim_map = page.photometric == PHOTOMETRIC.PALETTE and np.asarray(page.colormap).max() < 256
    return not (has_gaps or dim_map or page.extrasamples)


def _is_ordinary(raster: Raster, page: TiffPage) -> bool:
    """Whether version 1 would have shown the same."""
    plain = page.bitspersample == 8 and page.sampleformat == 1 and page.compression not in JPEG
    colours = page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB)
    whole = not raster.no_data and raster.missing is None
    return plain and colours and whole and EXTRASAMPLE.ASSOCALPHA not in page.extrasamples


def _no_data(page: TiffPage) -> float | None:
    """tifffile's own `nodata` is 0 where the file has none."""
    text = page.tags.valueof(GDAL_NODATA)
    return float(text.replace(",", ".")) if text and text.strip() else None


def _masked(tiff: TiffFile) -> np.ndarray | None:
    """A page that is a transparency mask is 0 outside the image."""
    image = tiff.series[0].keyframe
    for page in (series.keyframe for series in tiff.series[1:]):
        if page.is_mask and page.shape == (image.imagelength, image.imagewidth):
            return np.asarray(page.asarray() == 0)
    return None


def _full_scale(page: TiffPage, values: np.ndarray) -> int:
    return 1 if values.dtype.kind in "fb" else 2 ** int(np.max(page.bitspersample)) - 1


def _with_alpha(raster: Raster, page: TiffPage, rules: PixelRules) -> tuple[Raster, str]:
    """The raster with its last band as opacity, if it truly is that; and a remark if not."""
    chosen_bands = rules.bands and page.photometric in GREY_OR_RGB
    if chosen_bands or len(page.extrasamples) != 1 or not page.extrasamples[0]:
        return raster, ""
    colours, alpha = raster.values[..., :-1], raster.values[..., -1]
    # GDAL writes 255 for opaque also in some deeper files.
    opaque = 255 if alpha.max() == 255 else _full_scale(page, alpha)
    if page.extrasamples[0] == EXTRASAMPLE.ASSOCALPHA:
        straight = colours * (opaque / np.where(alpha == 0, opaque, alpha))[..., None]
        if colours.dtype.kind != "f":
            straight = np.rint(straight).clip(0, _full_scale(page, colours))
        colours = straight.astype(colours.dtype)
    elif _is_measurement(alpha, opaque, page):
        is_photograph = colours.dtype == np.uint8 and page.photometric == PHOTOMETRIC.RGB
        return (replace(raster, values=colours), NOT_ALPHA) if is_photograph else (raster, "")
    return replace(raster, values=colours, opacity=stretch(alpha, (0, opaque))), ""


def _is_measurement(alpha: np.ndarray, opaque: int, page: TiffPage) -> bool:
    """Writers tag any fourth band as alpha. A map's true alpha is nearly all clear or opaque."""
    if any(tag in page.tags for tag in GEO_TAGS):
        return bool(((alpha == 0) | (alpha == opaque)).mean() < 0.9)
    return bool(alpha.min() < alpha.max() != opaque)


def _in_grey_or_rgb(raster: Raster, page: TiffPage) -> Raster:
    values, model = raster.values, page.photometric
    top = _full_scale(page, values)
    if model == PHOTOMETRIC.PALETTE:
        colour_map, index = np.asarray(page.colormap).T, values[..., 0].astype(np.intp)
        colours = stretch(colour_map, (0, 255 if colour_map.max() < 256 else 65535))[index]
        missing = raster.missing if raster.no_data is None else index == raster.no_data
        return replace(raster, values=colours, no_data=None, missing=missing)
    if model == PHOTOMETRIC.SEPARATED and values.shape[2] == 4:
        paper = 1 - values / np.float32(top)
        return replace(raster, values=stretch(paper[..., :3] * paper[..., 3:], (0, 1)))
    if model == PHOTOMETRIC.YCBCR and page.compression in JPEG:  # the codec has made it RGB
        return raster
    if model not in GREY_OR_RGB:
        raise UnreadableImageError(
            f"unsupported: a TIFF in the colour model {getattr(model, 'name', model)}, at this "
            "depth or compression; save it as RGB"
        )
    return replace(raster, span=(0, top)) if top < 255 and values.dtype.kind in "bu" else raster
