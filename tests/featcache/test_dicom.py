import io

import imagecodecs
import numpy as np
import pytest
from pydicom import Dataset, uid
from pydicom.encaps import encapsulate
from pydicom.pixels import apply_modality_lut, apply_windowing

import featcache
from featcache.errors import UnreadableImageError
from featcache.pixels.decode import decode
from featcache.rules import PixelRules
from tests.support.dicoms import RAMP, STORED, dataset_of, written

CT = {"RescaleSlope": 2, "RescaleIntercept": -1024}
ENCODERS = {
    uid.JPEGLosslessSV1: lambda v: imagecodecs.jpeg8_encode(
        v, lossless=True, predictor=1, bitspersample=12
    ),
    uid.JPEGLSLossless: imagecodecs.jpegls_encode,
    uid.JPEG2000Lossless: lambda v: imagecodecs.jpeg2k_encode(
        v, codecformat="j2k", reversible=True
    ),
}


def compressed(dataset, syntax, frame):
    dataset.PixelData = encapsulate([bytes(frame)])
    dataset["PixelData"].VR, dataset.file_meta.TransferSyntaxUID = "OB", syntax
    return dataset


def grey(dataset, **rules):
    return np.asarray(decode(written(dataset), PixelRules(**rules))).astype(int)


def test_with_no_window_it_runs_from_minimum_to_maximum():
    assert (grey(dataset_of(**CT)) == RAMP).all()


@pytest.mark.parametrize("function", ["LINEAR", "LINEAR_EXACT", "SIGMOID"])
def test_the_rescale_comes_before_the_stored_window_as_in_pydicom(function):
    dataset = dataset_of(
        **CT, WindowCenter=[40, 600], WindowWidth=[400, 90], VOILUTFunction=function
    )
    windowed = apply_windowing(apply_modality_lut(STORED, dataset), dataset)
    expected = (windowed + 1024) / (2 * 4095) * 255
    assert np.abs(grey(dataset) - expected).max() <= 0.51
    assert len(np.unique(grey(dataset))) > 20


def test_a_given_window_replaces_the_stored_one():
    stored = dataset_of(**CT, WindowCenter=-600, WindowWidth=1500)
    assert (
        grey(dataset_of(**CT, WindowCenter=40, WindowWidth=400), window=(-600, 1500))
        == grey(stored)
    ).all()


def test_monochrome1_is_inverted_after_the_window():
    window = {"WindowCenter": 300, "WindowWidth": 400}
    assert (
        grey(dataset_of(photometric="MONOCHROME1", **window)) == 255 - grey(dataset_of(**window))
    ).all()


def test_an_enhanced_object_keeps_its_window_in_a_functional_group():
    window = {"WindowCenter": 40, "WindowWidth": 400}
    rescale, voi, group = Dataset(), Dataset(), Dataset()
    rescale.update(CT)
    voi.update(window)
    group.PixelValueTransformationSequence, group.FrameVOILUTSequence = [rescale], [voi]
    assert (
        grey(dataset_of(SharedFunctionalGroupsSequence=[group])) == grey(dataset_of(**CT, **window))
    ).all()


def test_a_stored_lookup_table_is_applied():
    table = Dataset()
    table.add_new("LUTDescriptor", "US", [4096, 0, 8])
    table.add_new("LUTData", "US", [255 - min(value // 8, 255) for value in range(4096)])
    assert (grey(dataset_of(VOILUTSequence=[table])) == 255 - RAMP).all()


@pytest.mark.parametrize("syntax", [uid.RLELossless, *ENCODERS], ids=lambda syntax: syntax.keyword)
def test_compressed_syntaxes_give_the_same_pixels(syntax):
    dataset = dataset_of(bits=12 if syntax == uid.JPEGLosslessSV1 else 16)
    if syntax in ENCODERS:
        compressed(dataset, syntax, ENCODERS[syntax](STORED))
    else:
        dataset.compress(syntax)
    assert (grey(dataset) == RAMP).all()


@pytest.mark.parametrize("syntax", ENCODERS, ids=lambda syntax: syntax.keyword)
def test_compressed_pixels_that_are_cut_short_are_never_filled_in(syntax):
    frame = ENCODERS[syntax](STORED)
    with pytest.raises(UnreadableImageError):
        grey(compressed(dataset_of(bits=16), syntax, frame[:-20]))


@pytest.mark.parametrize("syntax", [uid.JPEGLosslessSV1, uid.JPEGLSLossless])
def test_compressed_signed_values_keep_their_sign(syntax):
    values = (RAMP * 8 - 1000).astype("i2")
    frame = ENCODERS[syntax](
        values.view("u2") & (0xFFF if syntax == uid.JPEGLosslessSV1 else 0xFFFF)
    )
    dataset = dataset_of(values, bits=12 if syntax == uid.JPEGLosslessSV1 else 16)
    assert (grey(compressed(dataset, syntax, frame)) == RAMP).all()


def test_twelve_bit_lossy_and_colour_lossless_jpeg_are_read():
    frame = imagecodecs.jpeg8_encode(STORED, 100, bitspersample=12)
    assert np.abs(grey(compressed(dataset_of(), uid.JPEGExtended12Bit, frame)) - RAMP).max() <= 1
    colour = np.dstack([RAMP, RAMP.T, 255 - RAMP]).astype("u1")
    frame = imagecodecs.jpeg8_encode(colour, lossless=True, colorspace="RGB", outcolorspace="RGB")
    dataset = compressed(dataset_of(colour, "RGB", 8), uid.JPEGLosslessSV1, frame)
    assert (np.asarray(decode(written(dataset), PixelRules())) == colour).all()


def test_colour_jpeg_comes_out_as_rgb():
    colour = np.full((16, 16, 3), (200, 40, 90), "u1")
    frame = imagecodecs.jpeg8_encode(colour, 100, subsampling="444")
    dataset = compressed(dataset_of(colour, "YBR_FULL", 8), uid.JPEGBaseline8Bit, frame)
    assert (
        np.abs(np.asarray(decode(written(dataset), PixelRules())).astype(int) - colour).max() <= 2
    )


def test_an_old_file_with_no_preamble_is_read():
    dataset, buffer = dataset_of(), io.BytesIO()
    del dataset.file_meta
    dataset.save_as(buffer, implicit_vr=True, little_endian=True)
    assert (np.asarray(decode(buffer.getvalue(), PixelRules())) == RAMP).all()


def test_a_multi_frame_or_truncated_file_is_refused():
    with pytest.raises(UnreadableImageError, match="3 frames"):
        grey(dataset_of(np.stack([STORED] * 3)))
    with pytest.raises(UnreadableImageError):
        decode(written(dataset_of())[:-100], PixelRules())


def test_files_with_no_suffix_are_found_and_the_patient_becomes_a_coded_group(tmp_path, vit):
    for at, (name, patient) in enumerate(
        [("a/IM0001", "Doe42"), ("a/1.2.840.1", "Doe42"), ("b/x.DCM", "Roe7")]
    ):
        (tmp_path / "scans" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "scans" / name).write_bytes(written(dataset_of(STORED + at, PatientID=patient)))
    featcache.extract(tmp_path / "scans", tmp_path / "c.h5", model=vit)
    with featcache.Cache(tmp_path / "c.h5") as cache:
        groups = dict(zip(cache.images.path, cache.images.group, strict=True))
    assert groups["a/IM0001"] == groups["a/1.2.840.1"] != groups["b/x.DCM"] != ""
    assert b"Doe42" not in (tmp_path / "c.h5").read_bytes()
