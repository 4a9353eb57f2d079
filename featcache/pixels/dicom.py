"""DICOM, shown as a viewer would show it."""

import hashlib
import io
from typing import TYPE_CHECKING

from PIL import Image

from featcache.errors import UnreadableImageError
from featcache.pixels.dicom_grey import holder, numbers, show_grey
from featcache.pixels.levels import stretch
from featcache.pixels.raster import Shown, check_size, judged, not_one_image
from featcache.rules import PixelRules
from featcache.sources.patients import NOBODY, PATIENT_CODE
from featcache.table.spelling import comparable

if TYPE_CHECKING:
    from pydicom import Dataset

# Each is the height of a pixel, then its width.
SPACINGS = ("PixelSpacing", "ImagerPixelSpacing", "NominalScannedPixelSpacing", "PixelAspectRatio")


def patient_code(data: bytes) -> str:
    """The same code for the same patient id, so that two caches name a patient alike."""
    import pydicom

    try:
        header = pydicom.dcmread(io.BytesIO(data), specific_tags=["PatientID"], force=True)
        patient = str(header.get("PatientID") or "").strip()
    except Exception:  # decoding meets the same fault, and reports it
        return ""
    if not comparable(patient):
        return NOBODY if patient else ""
    return PATIENT_CODE + hashlib.sha256(patient.encode()).hexdigest()[:16]


def decode_dicom(data: bytes, rules: PixelRules) -> Shown:
    import pydicom
    from pydicom.pixels import apply_color_lut

    import featcache.pixels.dicom_codecs  # noqa: F401 (registers itself with pydicom)

    dataset = pydicom.dcmread(io.BytesIO(data), force=True)
    if "Rows" not in dataset:
        raise UnreadableImageError("unsupported: a DICOM file with no image")
    if (frames := int(dataset.get("NumberOfFrames") or 1)) > 1:
        raise not_one_image(frames)
    dataset.NumberOfFrames = 1  # it may be there and empty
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
        top = 255 if values.max() < 256 else 65535
        shown = judged(Image.fromarray(stretch(values, (0, top))), values)
    elif colour:
        shown = judged(Image.fromarray(stretch(values, (0, 2**dataset.BitsStored - 1))), values)
    else:
        shown = show_grey(values, dataset, rules)
    if rules.version == 1:
        return shown
    return shown._replace(picture=_with_square_pixels(shown.picture, dataset))


def _with_square_pixels(picture: Image.Image, dataset: "Dataset") -> Image.Image:
    """The coarser side is enlarged, so that no detail is lost."""
    items = holder(dataset, "PixelMeasuresSequence"), dataset
    spacings = (numbers(item, keyword) for keyword in SPACINGS for item in items)
    tall, wide = next((pair for pair in spacings if len(pair) == 2 and min(pair) > 0), (1, 1))
    finer = min(tall, wide)
    size = round(picture.width * wide / finer), round(picture.height * tall / finer)
    check_size(*size)
    return picture if size == picture.size else picture.resize(size, Image.Resampling.BICUBIC)
