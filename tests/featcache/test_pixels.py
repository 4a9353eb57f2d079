import io
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from open_clip.transform import image_transform
from PIL import Image

from featcache.errors import UnreadableImageError
from featcache.pixels.decode import decode
from featcache.pixels.geometry import clean_view, random_view
from featcache.pixels.raster import RulesNeededError
from featcache.rules import PixelRules, Preprocessing, ViewRecipe
from tests.support.pictures import picture

RGB = picture("rgb", (150, 90, 40))
RAMP = np.arange(256).reshape(16, 16)


def saved(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def tiff(values, **options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, values, **options)
    return buffer.getvalue()


def pixels(data, **rules):
    return np.asarray(decode(data, PixelRules(**rules)).convert("RGB")).astype(int)


@pytest.mark.parametrize(
    ("mode", "format"),
    [
        ("L", "PNG"),
        ("P", "PNG"),
        ("P", "GIF"),
        ("P", "TIFF"),
        ("RGBA", "PNG"),
        ("RGBA", "TIFF"),
        ("CMYK", "TIFF"),
        ("1", "PNG"),
        ("1", "TIFF"),
        ("LA", "PNG"),
        ("RGB", "BMP"),
    ],
)
def test_every_colour_mode_gives_the_same_picture_in_rgb(mode, format):
    converted = RGB.convert(mode)
    assert (pixels(saved(converted, format)) == np.asarray(converted.convert("RGB"))).all()


def test_alpha_is_composited_on_white():
    assert pixels(saved(Image.new("RGBA", (2, 2), (0, 100, 0, 51))))[0, 0].tolist() == [
        204,
        224,
        204,
    ]
    assert (pixels(saved(Image.new("P", (2, 2), 0), transparency=0)) == 255).all()


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP"])
def test_exif_orientation_is_turned_upright(format):
    exif = Image.Exif()
    exif[274] = 6
    sideways = saved(RGB.transpose(Image.Transpose.ROTATE_90), format, exif=exif, lossless=True)
    assert (pixels(sideways) == np.asarray(RGB)).all()


def test_so_is_a_deep_tiffs():
    sideways = tiff(np.rot90(RAMP * 16).astype("u2"), extratags=[(274, "H", 1, 6)])
    assert (pixels(sideways)[..., 0] == RAMP).all()


@pytest.mark.parametrize(
    "data",
    [
        saved(Image.fromarray((RAMP * 16).astype("u2"))),
        saved(Image.fromarray((RAMP * 257).astype("u2"))),
        tiff((RAMP * 16 + 300).astype("u2")),
        tiff((RAMP * 16).astype(">u2"), byteorder=">", compression="lzw"),
        tiff((RAMP * 8 - 1000).astype("i2")),
        tiff((RAMP / 255).astype("f4")),
        tiff(((255 - RAMP) * 16).astype("u2"), photometric="miniswhite"),
    ],
    ids=["png12", "png16", "offset", "big-endian", "signed", "float", "white-is-zero"],
)
def test_deep_grey_is_stretched_from_its_minimum_to_its_maximum(data):
    assert (pixels(data) == RAMP[..., None]).all()


def test_a_range_replaces_the_minimum_and_maximum_and_nan_is_black():
    values = np.array([[np.nan, -5, 0, 100, 255, 900]], "f4")
    assert pixels(tiff(values), range=(0, 255))[0, :, 0].tolist() == [0, 0, 0, 100, 255, 255]


@pytest.mark.parametrize("planes", ["contig", "separate"])
@pytest.mark.parametrize("count", [4, 13])
def test_many_bands_need_bands_and_a_range(count, planes):
    bands = np.stack([np.full((6, 7), 100 * band, "u2") for band in range(1, count + 1)])
    stored = bands if planes == "separate" else bands.transpose(1, 2, 0)
    data = tiff(stored, photometric="minisblack", planarconfig=planes)
    with pytest.raises(RulesNeededError, match=r"`bands`.*`range`"):
        pixels(data)
    with pytest.raises(RulesNeededError, match="`bands` asks"):
        pixels(data, bands=(14, 3, 2), range=(0, 2550))
    found = pixels(data, bands=(4, 3, 2), range=(0, 2550))
    assert found.shape == (6, 7, 3) and found[0, 0].tolist() == [40, 30, 20]


@pytest.mark.parametrize(
    "encode",
    [
        lambda v: imagecodecs.jpeg2k_encode(v, reversible=True),
        lambda v: tiff(v, photometric="rgb"),
    ],
    ids=["jpeg2000", "tiff"],
)
def test_deep_colour_is_never_read_as_nearly_black(encode):
    data = bytes(encode(np.asarray(RGB).astype("u2") * 10))
    with pytest.raises(RulesNeededError, match="`range`"):
        pixels(data)
    assert (pixels(data, range=(0, 2550)) == np.asarray(RGB)).all()


def test_an_infrared_band_is_not_taken_for_alpha():
    values = np.dstack([np.asarray(RGB), np.zeros((36, 40), "u1")])
    data = tiff(values, photometric="rgb", extrasamples=["unspecified"])
    with pytest.raises(RulesNeededError, match="`bands`"):
        pixels(data)
    assert (pixels(data, bands=(1, 2, 3)) == np.asarray(RGB)).all()


@pytest.mark.parametrize(
    "data",
    [
        *(
            saved(RGB, f, save_all=True, append_images=[picture(2)])
            for f in ("GIF", "PNG", "TIFF", "WEBP")
        ),
        tiff(np.zeros((5, 8, 8), "u2"), photometric="minisblack"),
    ],
    ids=["gif", "png", "tiff", "webp", "stack"],
)
def test_several_frames_are_named_as_unsupported(data):
    with pytest.raises(UnreadableImageError, match="multi-frame"):
        pixels(data)


def test_a_thumbnail_page_is_not_a_frame():
    data = saved(RGB, "TIFF", save_all=True, append_images=[RGB.resize((5, 4))])
    assert (pixels(data) == np.asarray(RGB)).all()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "BMP"])
def test_a_truncated_file_is_never_filled_in(format):
    data = saved(picture(1, size=(200, 200)), format)
    with pytest.raises(UnreadableImageError):
        pixels(data[: len(data) * 2 // 3])


@pytest.mark.filterwarnings("ignore:Image size")
@pytest.mark.parametrize("side", [13_000, 100_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    data = bytearray(saved(RGB))
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(UnreadableImageError, match="too large"):
        pixels(bytes(data))


def test_a_sixty_megapixel_mammogram_is_read():
    data = saved(Image.new("L", (7000, 9000), 9), compress_level=1)
    assert decode(data, PixelRules()).size == (7000, 9000)


def preprocessing(resize, size=(32, 32)):
    return Preprocessing(
        size=size, resize=resize, interpolation="bicubic", mean=(0, 0, 0), std=(1, 1, 1)
    )


@given(st.integers(3, 150), st.integers(3, 150), st.sampled_from([(32, 32), (24, 40)]))
def test_each_resize_gives_open_clips_pixels(width, height, size):
    image = picture(0, size=(width, height))
    for ours, theirs in (("crop", "shortest"), ("pad", "longest"), ("squash", "squash")):
        transform = image_transform(size, False, (0, 0, 0), (1, 1, 1), theirs)
        expected = 255 * transform(image).permute(1, 2, 0).numpy()
        assert (
            np.abs(np.asarray(clean_view(image, preprocessing(ours, size))) - expected).max() < 2.1
        )


def test_padding_keeps_a_finding_at_the_edge_that_cropping_loses():
    wide = Image.new("RGB", (200, 50))
    wide.paste((255, 255, 255), (0, 10, 20, 40))
    brightest = {
        r: np.asarray(clean_view(wide, preprocessing(r))).max() for r in ("crop", "pad", "squash")
    }
    assert brightest == {"crop": 0, "pad": 255, "squash": 255}


def test_views_cover_half_to_all_of_the_area_and_flip_half_of_the_time():
    across, down = np.meshgrid(np.arange(256), np.arange(256))
    image = Image.fromarray(np.dstack([across, down, down]).astype("u1"))
    settings = preprocessing("crop", (128, 128)), ViewRecipe()
    views = np.array([random_view(image, *settings, "hash", number) for number in range(200)], int)
    widths, heights = views[:, 0, -1, 0] - views[:, 0, 0, 0], views[:, -1, 0, 1] - views[:, 0, 0, 1]
    areas = np.abs(widths) * heights / 255**2
    assert 0.48 < areas.min() < 0.55 and 0.9 < areas.max() <= 1
    assert 80 < (widths < 0).sum() < 120
    assert (np.asarray(random_view(image, *settings, "hash", 7)) == views[7]).all()
