"""DICOM's grey pipeline (PS3.3 C.11): modality, then values of interest, then presentation."""

from typing import TYPE_CHECKING, Any

import numpy as np

from featcache.pixels.levels import own_span, stretch
from featcache.pixels.raster import Raster, Shown, judged, show
from featcache.rules import PixelRules

if TYPE_CHECKING:
    from pydicom import Dataset


def show_grey(stored: np.ndarray, dataset: "Dataset", rules: PixelRules) -> Shown:
    is_first = rules.version == 1
    padding = None if is_first else _padding(stored, dataset)
    values = _modality(stored, dataset, rules)
    levels = _values_of_interest(values, padding, dataset, rules)
    # MONOCHROME1 calls for the shape INVERSE, so the two together mean one inversion.
    invert = dataset.PhotometricInterpretation == "MONOCHROME1"
    if not is_first:
        invert |= dataset.get("PresentationLUTShape") == "INVERSE"
        if tables := dataset.get("PresentationLUTSequence"):
            entries, top = _entries(tables[0], dataset, rules)
            index = np.rint(levels / 255 * (len(entries) - 1)).astype(np.intp)
            levels, invert = stretch(entries[index], (0, top)), False
    return judged(show(Raster(levels, missing=padding, invert=invert), rules).picture, values)


def holder(dataset: "Dataset", sequence: str) -> Any:
    """Enhanced objects keep the rescale, the window and the spacing in functional groups."""
    for groups in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        if dataset.get(groups) and dataset[groups][0].get(sequence):
            return dataset[groups][0][sequence][0]
    return dataset


def numbers(item: Any, keyword: str) -> list[float]:
    """An element's values. It may be absent, or empty."""
    found = np.ravel(np.array(item.get(keyword), object))
    return [float(value) for value in found if value is not None and str(value).strip()]


def _padding(stored: np.ndarray, dataset: "Dataset") -> np.ndarray | None:
    """Mask of the pixels that only fill the rectangle: one stored value, or a range (C.7.5.1.1.2)."""
    for kind in ("", "Float", "DoubleFloat"):
        if ends := numbers(dataset, f"{kind}PixelPaddingValue"):
            ends += numbers(dataset, f"{kind}PixelPaddingRangeLimit")
            if stored.dtype.kind != "f":  # writers mix up US and SS
                ends = np.array(ends, np.int64).astype(stored.dtype).tolist()
            padding = (min(ends) <= stored) & (stored <= max(ends))
            return None if padding.all() else padding
    return None


def _modality(stored: np.ndarray, dataset: "Dataset", rules: PixelRules) -> np.ndarray:
    from pydicom.pixels import apply_modality_lut

    item = holder(dataset, "PixelValueTransformationSequence")
    if rules.version == 1:
        return apply_modality_lut(stored, item)
    if tables := item.get("ModalityLUTSequence") or dataset.get("ModalityLUTSequence"):
        return _look_up(stored, tables[0], dataset, rules)[0]
    slope, intercept = numbers(item, "RescaleSlope"), numbers(item, "RescaleIntercept")
    if not slope and not intercept:
        return stored
    return stored * (slope[0] if any(slope) else 1.0) + (intercept[0] if intercept else 0.0)


def _values_of_interest(
    values: np.ndarray, padding: np.ndarray | None, dataset: "Dataset", rules: PixelRules
) -> np.ndarray:
    """Levels from 0 to 255. Of several stored windows or tables, the first is the default."""
    item = holder(dataset, "FrameVOILUTSequence")
    window = (*numbers(item, "WindowCenter")[:1], *numbers(item, "WindowWidth")[:1])
    function = str(item.get("VOILUTFunction") or "LINEAR").upper()
    if rules.window:
        window, function = rules.window, "LINEAR"
    if len(window) == 2 and window[1] > (1 if function == "LINEAR" else 0):
        centre, width = window
        if function == "SIGMOID":
            return stretch(np.tanh(2 * (values - centre) / width), (-1, 1))
        return stretch(values, (centre - width / 2, centre + width / 2 - (function == "LINEAR")))
    if tables := (rules.version > 1 and item.get("VOILUTSequence")) or dataset.get(
        "VOILUTSequence"
    ):
        looked_up, top = _look_up(values, tables[0], dataset, rules)
        return stretch(looked_up, (0, top))
    scanned = values if padding is None else values[~padding]
    return stretch(values, rules.range or own_span(scanned, rules.version))


def _look_up(
    values: np.ndarray, table: "Dataset", dataset: "Dataset", rules: PixelRules
) -> tuple[np.ndarray, int]:
    """The table's output, and the greatest that it could be."""
    # pydicom 3.0's apply_voi wraps its index at 256 when the table's entries have 8 bits.
    entries, top = _entries(table, dataset, rules)
    first = table.LUTDescriptor[1]
    # The first input is signed if the values may be, which an implicit VR does not say.
    may_be_negative = (
        values.dtype.kind == "i" or min([0, *numbers(dataset, "RescaleIntercept")]) < 0
    )
    if rules.version > 1 and first >= 2**15 and may_be_negative:
        first -= 2**16
    index = (np.rint(values).astype(np.int64) - first).clip(0, len(entries) - 1)
    return entries[index], top


def _entries(table: "Dataset", dataset: "Dataset", rules: PixelRules) -> tuple[np.ndarray, int]:
    count, _, bits = table.LUTDescriptor
    entries = table.LUTData
    if isinstance(entries, bytes):
        words = "<u2"
        if rules.version > 1:
            count = count % 2**16 or 2**16
            entries = (
                entries[:count] if len(entries) == count + 1 > 2 else entries
            )  # padded to even
            words = ">u2" if dataset.original_encoding[1] is False else words
        entries = np.frombuffer(entries, "u1" if len(entries) == count else words)
    return np.ravel(entries), 2**bits - 1
