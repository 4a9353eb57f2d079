"""Each format by its own specification; what the user is asked or told; and the rules' versions."""

import io
import shutil
from pathlib import Path

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image
from pydicom import Dataset

import adapters
import featcache
from featcache import FeatcacheError
from featcache.encoder.runner import TowerRunner
from featcache.errors import UnreadableImageError
from featcache.pixels.decode import decode_and_judge
from featcache.records import with_shared_pixel_version
from featcache.rules import PixelRules
from tests.support.dicoms import RAMP, STORED, dataset_of, written
from tests.support.pictures import colour_folders, picture

RGB = np.asarray(picture("rgb", (150, 90, 40)))
EDGE = np.pad(np.zeros((16, 16), bool), 2, constant_values=True)
FRAMED = np.pad(RAMP, 2)
GEO = [(33550, "d", 3, (10.0, 10.0, 0.0))]
OLD = Path(__file__).parents[1] / "data" / "format-1"


def tiff(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values, **options)
    return file.getvalue()


def no_data(value):
    return [(42113, "s", 0, str(value))]


def seen(data, **rules):
    data = written(data) if isinstance(data, Dataset) else bytes(data)
    return np.asarray(decode_and_judge(data, PixelRules(**rules)).picture).astype(int)


def remark(data, **rules):
    return decode_and_judge(bytes(data), PixelRules(**rules)).remark


def table(entries, first=0, bits=16):
    item = Dataset()
    item.add_new("LUTDescriptor", "US", [len(entries), first, bits])
    item.add_new("LUTData", "OW", np.array(entries, "<u2").tobytes())
    return [item]


def encoders(path):
    with featcache.Cache(path) as cache:
        return cache.header.encoders


def folder_of(folder, files):
    folder.mkdir(exist_ok=True)
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return folder


@pytest.mark.parametrize(("fill", "kind"), [(-32768, "i2"), (900, "u2"), (-3.4e38, "f4")])
def test_no_data_is_black_and_sets_no_stretch(fill, kind):
    heights = np.where(EDGE, fill, 1000 + FRAMED).astype(kind)
    assert (seen(tiff(heights, extratags=no_data(fill))) == FRAMED).all()


def test_so_it_is_in_bands_that_have_a_range():
    bands = np.dstack([np.where(EDGE, 65535, FRAMED)] * 5).astype("u2")
    data = tiff(bands, planarconfig="contig", photometric="minisblack", extratags=no_data(65535))
    assert (seen(data, bands=(3, 2, 1), range=(0, 255)) == FRAMED[..., None]).all()


def test_a_mask_page_is_no_data_and_no_second_frame():
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        writer.write(np.where(EDGE, 400, FRAMED).astype("u2"), metadata=None)
        writer.write(~EDGE, subfiletype=4, photometric="mask", metadata=None)
    assert (seen(file.getvalue()) == FRAMED).all()


def test_a_fill_that_is_not_declared_sets_no_stretch_either():
    assert (seen(tiff(np.where(EDGE, -9999, FRAMED).astype("i2"))) == FRAMED).all()


@pytest.mark.parametrize(("stuck", "level"), [(65535, 255), (2000, 255), (0, 0)])
def test_a_stuck_pixel_sets_no_stretch(stuck, level):
    counts, expected = (1000 + 2 * RAMP).astype("u2"), RAMP.copy()
    counts[3, 3], expected[3, 3] = stuck, level
    assert (seen(tiff(counts)) == expected).all()
    assert (seen(dataset_of(counts, bits=16)) == expected).all()


@pytest.mark.parametrize(("kind", "scale"), [("u1", 257), ("u1", 1), ("u2", 257)])
def test_a_colour_map_is_applied_at_any_depth(kind, scale):
    colours = np.zeros((3, np.iinfo(kind).max + 1), "u2")
    colours[:, :256] = np.random.default_rng(0).integers(0, 256, (3, 256))
    assert (seen(tiff(RAMP.astype(kind), colormap=colours * scale)) == colours.T[RAMP]).all()


def test_deep_cmyk_is_a_picture_and_an_unknown_colour_model_is_refused():
    inks = 257 * np.dstack([255 - RGB, 0 * RGB[..., 0]]).astype("u2")
    assert (seen(tiff(inks, photometric="separated")) == RGB).all()
    with pytest.raises(UnreadableImageError, match="CIELAB"):
        seen(tiff(inks[..., :3], photometric="cielab"), range=(0, 65535))


@pytest.mark.parametrize("compression", ["lerc", "png", "zstd"])
def test_any_compression_is_read(compression):
    assert (seen(tiff(RGB, compression=compression)) == RGB).all()


@pytest.mark.parametrize("tags", [GEO, []], ids=["georeferenced", "cut into tiles"])
def test_a_band_that_is_tagged_as_alpha_is_told_from_true_alpha(tags):
    infrared = tiff(np.dstack([RGB, RGB[..., 1]]), extratags=tags)
    assert (seen(infrared) == RGB).all() and "infrared" in remark(infrared)
    clear = RGB[..., 0] > 150
    masked = tiff(np.dstack([RGB, 255 * ~clear]).astype("u1"), extratags=tags)
    assert (seen(masked) == np.where(clear[..., None], 255, RGB)).all() and not remark(masked)


def test_premultiplied_alpha_is_not_applied_twice():
    half = np.full((4, 4, 4), (100, 0, 50, 128), "u1")
    found = seen(tiff(half, photometric="rgb", extrasamples=["assocalpha"]))
    assert np.abs(found - [227, 127, 177]).max() <= 1


@pytest.mark.parametrize("axis", [0, 2])
@pytest.mark.parametrize("count", [6, 40])
def test_the_bands_of_a_bare_array_are_found(count, axis):
    bands = np.stack([RAMP + band for band in range(count)], axis).astype("u2")
    np.save(file := io.BytesIO(), bands)
    for data in (tiff(bands), file.getvalue()):
        assert (seen(data, bands=(5,), range=(4, 259)) == RAMP).all()


def test_an_array_of_objects_is_never_unpickled():
    np.save(file := io.BytesIO(), np.array([{}], object))
    with pytest.raises(UnreadableImageError, match="allow_pickle=False"):
        seen(file.getvalue())


def test_a_deep_png_is_read_at_full_scale_with_its_alpha():
    assert (seen(imagecodecs.png_encode(RGB.astype("u2") * 257)) == RGB).all()
    expected = np.where(EDGE, 255, FRAMED)[..., None]
    for colours in (1, 3):
        values = 257 * np.dstack([FRAMED] * colours + [255 * ~EDGE]).astype("u2")
        assert (seen(imagecodecs.png_encode(values)) == expected).all()
    keyed = Image.fromarray(np.where(EDGE, 9000, FRAMED).astype("u2"))
    keyed.save(file := io.BytesIO(), "PNG", transparency=9000)
    assert (seen(file.getvalue()) == expected).all()


def test_heic_is_read_upright_and_so_is_jpeg_xl():
    exif = Image.Exif()
    exif[274] = 6
    sideways = pillow_heif.from_pillow(Image.fromarray(np.rot90(RGB)))
    sideways.save(file := io.BytesIO(), quality=-1, chroma=444, exif=exif.tobytes())
    assert np.abs(seen(file.getvalue()) - RGB).max() <= 3
    assert (seen(imagecodecs.jpegxl_encode(RGB, lossless=True)) == RGB).all()


@pytest.mark.parametrize("photometric", ["MONOCHROME1", "MONOCHROME2"])
def test_an_inverse_shape_inverts_once(photometric):
    dataset = dataset_of(photometric=photometric, PresentationLUTShape="INVERSE")
    assert (seen(dataset) == 255 - RAMP).all()


def test_a_range_of_padding_is_black_even_when_inverted():
    stored = np.where(EDGE, 1300 + np.arange(20), 1000 + FRAMED).astype("u2")
    dataset = dataset_of(stored, "MONOCHROME1")
    dataset.add_new("PixelPaddingValue", "US", 1319)
    dataset.add_new("PixelPaddingRangeLimit", "US", 1300)
    assert (seen(dataset) == np.where(EDGE, 0, 255 - FRAMED)).all()


def test_lookup_tables_are_found_wherever_they_are_stored():
    falling = [257 * (255 - min(value // 8, 255)) for value in range(2048)]
    voi, group = Dataset(), Dataset()
    voi.VOILUTSequence, group.FrameVOILUTSequence = table(falling), [voi]
    below_zero = {"RescaleSlope": 1, "RescaleIntercept": -1024}
    for tags in (
        {"ModalityLUTSequence": table(falling)},
        {"SharedFunctionalGroupsSequence": [group]},
        {"VOILUTSequence": table(falling, first=2**16 - 1024), **below_zero},
        {"PresentationLUTSequence": table(falling[::8])},
    ):
        assert (seen(dataset_of(**tags)) == 255 - RAMP).all(), list(tags)


def test_empty_tags_count_as_absent():
    empty = "RescaleSlope RescaleIntercept WindowCenter WindowWidth NumberOfFrames PixelSpacing"
    tags = dict.fromkeys(empty.split()) | {"VOILUTSequence": [], "ModalityLUTSequence": []}
    assert (seen(dataset_of(**tags)) == RAMP).all()


@pytest.mark.parametrize(
    ("tags", "shape"),
    [
        ({"PixelSpacing": [0.6, 0.2]}, (48, 16)),
        ({"ImagerPixelSpacing": [0.1, 0.2]}, (16, 32)),
        ({"PixelAspectRatio": [1, 2]}, (16, 32)),
        ({"PixelSpacing": [0, 0]}, (16, 16)),
    ],
)
def test_oblong_pixels_are_made_square(tags, shape):
    assert seen(dataset_of(**tags)).shape == shape


def test_a_picture_that_the_rules_blank_is_remarked_on_whatever_the_cause():
    white_ink = Image.fromarray(np.dstack([RAMP * 0 + 255, RAMP]).astype("u1"))
    white_ink.save(file := io.BytesIO(), "PNG")
    for data, rules in (
        (file.getvalue(), {}),
        (imagecodecs.png_encode(RGB.astype("u2") * 16), {}),
        (written(dataset_of(WindowCenter=-900, WindowWidth=100)), {}),
        (written(dataset_of()), {"window": (1000, 2)}),
        (tiff(STORED), {"range": (-1e6, 1e6)}),
    ):
        assert "blank" in remark(data, **rules)
    assert not remark(tiff(STORED))


def test_one_blank_picture_is_named_and_a_blank_set_is_refused(tmp_path, messages):
    files = {f"{n}.tif": tiff(STORED + n) for n in range(4)} | {"dim.tif": tiff(STORED / 2040)}
    tiles = folder_of(tmp_path / "tiles", files)
    featcache.extract(tiles, range=(0, 2040), dry_run=True)
    assert "1 of the images ('dim.tif') come out blank" in messages.text
    with pytest.raises(FeatcacheError, match=r"from 0 to 2043, and `range=5000,9000` misses them"):
        featcache.extract(tiles, range=(5000, 9000), dry_run=True)


def test_a_choice_is_asked_for_before_any_encoding_and_proposed(own_images, vit, monkeypatch):
    bands = np.stack([np.linspace(0, 1000, 10_000).reshape(100, 100)] * 13).astype("u2")
    (own_images / "val/red/z.tif").write_bytes(tiff(bands, planarconfig="separate"))
    monkeypatch.setattr(TowerRunner, "start", lambda *_: pytest.fail("an image was encoded"))
    with pytest.raises(FeatcacheError, match=r"z\.tif.*`bands=4,3,2`.*`range=10,989`"):
        featcache.extract(own_images, own_images.parent / "c.h5", model=vit)


def test_version_1_keeps_its_pixels():
    assert (seen(dataset_of(PresentationLUTShape="INVERSE"), version=1) == RAMP).all()
    assert seen(dataset_of(PixelSpacing=[2, 1]), version=1).shape == (16, 16)
    heights = np.where(EDGE, -9999, FRAMED).astype("i2")
    assert seen(tiff(heights, extratags=no_data(-9999)), version=1)[~EDGE].min() == 249


def test_old_and_new_files_go_together_while_their_pictures_are_ordinary(tmp_path):
    encoder, old_model = str(OLD / "encoder"), OLD / "models/layer-ridge.h5"
    colours = colour_folders(tmp_path / "colours", {"train": 3, "test": 2})
    new = featcache.extract(colours, tmp_path / "new.h5", model=encoder).output
    assert len(adapters.predict(old_model, new).labels) == 15
    assert len(adapters.fit(new).predict(OLD / "cache.h5").labels) == 15

    (old_info,), (new_info,) = encoders(OLD / "cache.h5"), encoders(new)
    assert with_shared_pixel_version(new_info, [new_info, old_info]).identity == old_info.identity

    inverse = written(dataset_of(PresentationLUTShape="INVERSE"))
    (colours / "test/red/scan.dcm").write_bytes(inverse)
    featcache.extract(colours, new, shard="0/1")
    featcache.extract(colours, new)
    with pytest.raises(FeatcacheError, match="version of the pixel rules 1 against 2"):
        adapters.predict(old_model, new)
    with pytest.raises(FeatcacheError, match="differ in the version of the pixel rules"):
        with_shared_pixel_version(old_info, [old_info, *encoders(new)])

    # An old model, and an old cache that is updated, still ignore that shape.
    plain = folder_of(tmp_path / "plain", {"scan.dcm": written(dataset_of())})
    expected = adapters.predict(old_model, plain, model=encoder).probabilities[0]
    updated = featcache.extract(colours, shutil.copy(OLD / "cache.h5", tmp_path), model=encoder)
    for images in (colours, updated.output):
        found = adapters.predict(old_model, images, model=encoder)
        row = list(found.paths).index("test/red/scan.dcm")
        assert np.allclose(found.probabilities[row], expected, atol=2e-3)
