"""Before any encoding: finds the files that need a choice of pixel rules, and proposes the choice."""

import io
import logging
import warnings
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from typing import IO

import numpy as np
from PIL import Image
from tifffile import TiffFile

from featcache.errors import FeatcacheError, UnreadableImageError, name_some
from featcache.pixels.decode import decode_and_judge
from featcache.pixels.pictures import PILLOW_FORMATS, PNG_BIT_DEPTH_AT
from featcache.pixels.raster import RulesNeededError
from featcache.pixels.reader import Reader
from featcache.reporting import progress
from featcache.rules import PixelRules
from featcache.sources.formats import SIGNATURE_BYTES, format_of, may_hold_bands
from featcache.sources.listing import Listing, spread
from featcache.sources.storage.archives import Tar, Zip
from featcache.sources.storage.base import Folder, Storage

log = logging.getLogger(__name__)

FILES_TRIED, FILES_OF_A_KIND = 12, 3
PLAIN = "an 8-bit JPEG or PNG"
PERCENTILES = (1, 99)
# Red, green and blue by the number of bands: RGB with infrared, and Sentinel-2 from its second
# band. With more, as in Landsat 8 and the whole of Sentinel-2, they are 4,3,2.
USUAL_BANDS = {2: (1,), 3: (1, 2, 3), 4: (1, 2, 3), 5: (3, 2, 1), 6: (3, 2, 1), 10: (3, 2, 1)}


def look_ahead(reader: Reader, paths: Sequence[str], listing: Listing) -> None:
    """Sort the `paths` that may hold bands into kinds by their headers, and try a few of each kind.

    Of the others only a few are tried, so that a folder of photographs starts at once.
    """
    # An RGB picture has no fourth band; and version 1 asks about a 16-bit PNG.
    any_may_need_rules = max(reader.rules.bands or [0]) > 3 or reader.rules.version == 1
    doubtful = [path for path in paths if any_may_need_rules or may_hold_bands(path)]
    kinds = defaultdict(list)
    with progress("Checking", len(doubtful), "files") as advance:
        for path in doubtful:
            kinds[_kind(reader.storage, path)].append(path)
            advance(1)
    for kind, alike in kinds.items():
        if kind != PLAIN or any_may_need_rules:
            require_rules(reader, alike[:FILES_OF_A_KIND], alike, listing.root)
    if any(_kind(reader.storage, path) != PLAIN for path in _some(reader, paths)):
        _refuse_blank(reader, list(listing.table.path), listing.root)


def require_rules(
    reader: Reader, paths: Sequence[str], alike: Sequence[str], where: object
) -> None:
    """Stop if one of `paths` needs a choice, and propose it from the files that are `alike`."""
    if wanting := _outcomes(reader, paths)[0]:
        path, error = next(iter(wanting.items()))
        others = _outcomes(reader, _some(reader, alike))[0].values()
        samples = [e.values for e in (error, *others) if e.values.shape[1] == error.values.shape[1]]
        proposal = _proposal(np.concatenate(samples), reader.rules)
        raise FeatcacheError(f"{where}: {path}: {error}.{proposal}")


def _refuse_blank(reader: Reader, paths: Sequence[str], where: object) -> None:
    """A few blank pictures are remarked on. If most are, the rules do not suit the set."""
    tried = _some(reader, paths)
    wanting, lost = _outcomes(reader, tried)
    require_rules(reader, list(wanting), paths, where)
    if len(lost) > len(tried) / 2:
        values = np.concatenate([sample.ravel() for sample in lost.values()])
        raise FeatcacheError(
            f"{where}: {len(lost)} of the {len(tried)} images tried come out blank, or nearly "
            f"({name_some(lost, 2)}). {_why_blank(values, reader.rules)}"
        )


def _some(reader: Reader, paths: Sequence[str]) -> Sequence[str]:
    """From all over, unless reaching an image may mean decompressing all those before it."""
    is_tree = isinstance(reader.storage, Folder | Zip | Tar)
    return spread(paths, FILES_TRIED) if is_tree else paths[:FILES_TRIED]


def report_remarks(remarks: dict[str, str]) -> None:
    """remarks: by path."""
    for remark in dict.fromkeys(remarks.values()):
        paths = [path for path, said in remarks.items() if said == remark]
        log.warning(f"{len(paths):,} of the images ({name_some(paths)}) {remark}.")


def _outcomes(
    reader: Reader, paths: Iterable[str]
) -> tuple[dict[str, RulesNeededError], dict[str, np.ndarray]]:
    """The files that need a choice; and the values of those that come out blank."""
    wanting, lost = {}, {}
    for path in paths:
        try:
            reader.storage.stamp(path)  # refuses what is too large to read
            with warnings.catch_warnings(action="ignore"):  # the run decodes it again
                shown = decode_and_judge(reader.storage.read(path), reader.rules)
        except RulesNeededError as error:
            wanting[path] = error
        except UnreadableImageError:
            continue  # the run itself reports it
        else:
            # An older cache keeps its pixels, so there a blank picture is only remarked on.
            if shown.lost is not None and reader.rules.version > 1:
                lost[path] = shown.lost
    return wanting, lost


def _kind(storage: Storage, path: str) -> Hashable:
    """Equal for files that need the same rules."""
    with suppress(Exception), _opened(storage, path) as file:  # the run itself reports bad files
        start = file.read(SIGNATURE_BYTES)
        file.seek(0)
        match format_of(start):
            case "tiff":
                with TiffFile(file) as tiff:
                    page, is_stack = tiff.pages.first, tiff.pages.is_multipage
                    stack = tiff.series[0].shape if is_stack else None
                    colours = page.photometric, page.samplesperpixel, page.extrasamples
                    return page.dtype, colours, stack and (len(stack), min(stack))
            case "npy":
                np.lib.format.read_magic(file)
                shape, _, dtype = np.lib.format.read_array_header_1_0(file)
                return dtype, len(shape) == 3 and min(shape)
            case "jpeg" | "png" if not start.startswith(b"\x89") or start[PNG_BIT_DEPTH_AT] <= 8:
                return PLAIN
            case "jpeg 2000":
                return Image.open(file, formats=PILLOW_FORMATS).mode, _depth_of_jpeg_2000(start)
            case other:
                return other
    return None


def _depth_of_jpeg_2000(start: bytes) -> bytes:
    """Pillow does not tell it for colour. It is in the header box, or else in the SIZ segment."""
    at = start.find(b"ihdr") + 14 if b"ihdr" in start else 42
    return start[at : at + 1]


def _opened(storage: Storage, path: str) -> IO[bytes]:
    storage.stamp(path)  # refuses pipes, and what is too large to read
    if isinstance(storage, Folder):
        return (storage.root / path).open("rb")
    return io.BytesIO(storage.read(path))


def _proposal(values: np.ndarray, rules: PixelRules) -> str:
    """values: [pixels, bands]."""
    count, said = values.shape[1], ""
    bands = rules.bands
    if not bands or max(bands) > count:
        bands = USUAL_BANDS.get(count, (4, 3, 2))
        if count > 3 or count == 2 or rules.bands:
            said = f" Try `bands={','.join(map(str, bands))}`, if that is your sensor's order."
    span = _usual_span(values[:, [band - 1 for band in bands]])
    if values.dtype != np.uint8 and not rules.range and span:
        said += f" The 1st to the 99th percentile of the values is `range={span[0]:g},{span[1]:g}`."
    return said


def _why_blank(values: np.ndarray, rules: PixelRules) -> str:
    finite = values[np.isfinite(values)]
    low, high = _usual_span(values) or (finite.min(), finite.max())
    cause = "what the files say to show misses them"
    if given := rules.window or rules.range:
        cause = f"`{'window' if rules.window else 'range'}={given[0]:g},{given[1]:g}` misses them"
    return (
        f"Their values run from {finite.min():g} to {finite.max():g}, and {cause}. Try "
        f"`range={low:g},{high:g}` or, for DICOM, `window={(low + high) / 2:g},{high - low:g}`."
    )


def _usual_span(values: np.ndarray) -> tuple[float, float] | None:
    """Rounded to three digits of its width."""
    finite = values[np.isfinite(values)].astype(float)
    low, high = np.percentile(finite, PERCENTILES) if finite.size else (0, 0)
    if low == high:
        return None
    digits = 2 - int(np.floor(np.log10(high - low)))
    return round(float(low), digits), round(float(high), digits)
