"""DICOM, shown as a viewer would show it (PS3.3 C.11)."""

import hashlib
import io
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from featcache.errors import UnreadableImageError
from featcache.pixels.levels import bands_to_rgb, check_size, not_one_image, stretch
from featcache.rules import PixelRules
from featcache.sources.groups import PATIENT_CODE, comparable

if TYPE_CHECKING:
    from pydicom import Dataset


def patient_code(data: bytes) -> str:
    """The same code for the same patient id, so that two caches name a patient alike."""
    import pydicom

    try:
        header = pydicom.dcmread(io.BytesIO(data), specific_tags=["PatientID"], force=True)
        patient = str(header.get("PatientID") or "").strip()
    except Exception:  # decoding meets the same fault, and reports it
        return ""
    if not comparable(patient):
        return ""
    return PATIENT_CODE + hashlib.sha256(patient.encode()).hexdigest()[:16]


def decode_dicom(data: bytes, rules: PixelRules) -> Image.Image:
    import pydicom
    from pydicom.pixels import apply_color_lut, apply_modality_lut

    import featcache.pixels.dicom_codecs  # noqa: F401 (registers itself with pydicom)

    dataset = pydicom.dcmread(io.BytesIO(data), force=True)
    if "Rows" not in dataset:
        raise UnreadableImageError("unsupported: a DICOM file with no image")
    if (frames := int(dataset.get("NumberOfFrames") or 1)) > 1:
        raise not_one_image(frames)
    check_size(dataset.Columns, dataset.Rows)
    if "TransferSyntaxUID" not in dataset.file_meta:
        implicit, uid = dataset.original_encoding[0], pydicom.uid
        syntax = uid.ImplicitVRLittleEndian if implicit else uid.ExplicitVRLittleEndian
        dataset.file_meta.TransferSyntaxUID = syntax
    values = dataset.pixel_array
    colour = dataset.SamplesPerPixel > 1
    if values.ndim > 2 + colour:  # more frames than the header admits
        raise not_one_image(len(values))
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        values = apply_color_lut(values, dataset)[..., :3]
        return Image.fromarray(stretch(values, (0, 255 if values.max() < 256 else 65535)))
    if colour:
        return Image.fromarray(stretch(values, (0, 2**dataset.BitsStored - 1)))
    values = apply_modality_lut(values, _holder(dataset, "PixelValueTransformationSequence"))
    levels = _window(values, dataset, rules)
    return bands_to_rgb(levels, rules, invert=dataset.PhotometricInterpretation == "MONOCHROME1")


def _holder(dataset: "Dataset", sequence: str) -> Any:
    """Enhanced objects keep the rescale and the window in a functional group."""
    for groups in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        if dataset.get(groups) and dataset[groups][0].get(sequence):
            return dataset[groups][0][sequence][0]
    return dataset


def _window(values: np.ndarray, dataset: "Dataset", rules: PixelRules) -> np.ndarray:
    stored = _holder(dataset, "FrameVOILUTSequence")
    centre, width = _first(stored.get("WindowCenter")), _first(stored.get("WindowWidth"))
    function = str(stored.get("VOILUTFunction") or "LINEAR").upper()
    if rules.window:
        (centre, width), function = rules.window, "LINEAR"
    if centre is None or width is None or width <= (1 if function == "LINEAR" else 0):
        if dataset.get("VOILUTSequence"):
            return _look_up(values, dataset.VOILUTSequence[0])
        return stretch(values, rules.range)
    if function == "SIGMOID":
        return stretch(np.tanh(2 * (values - centre) / width), (-1, 1))
    top = centre + width / 2 - (function == "LINEAR")
    return stretch(values, (centre - width / 2, top))


def _look_up(values: np.ndarray, item: "Dataset") -> np.ndarray:
    # pydicom 3.0's apply_voi wraps its index at 256 when the table's entries have 8 bits.
    count, first, bits = item.LUTDescriptor
    table = item.LUTData
    if isinstance(table, bytes):
        table = np.frombuffer(table, "u1" if len(table) == count else "<u2")
    index = (np.rint(values).astype(np.int64) - first).clip(0, len(table) - 1)
    return stretch(np.asarray(table)[index], (0, 2**bits - 1))


def _first(value: Any) -> float | None:
    """A window may hold several presets; the first is the default."""
    return None if value in (None, "") else float(np.ravel(value)[0])
