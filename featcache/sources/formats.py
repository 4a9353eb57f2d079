"""What a file is, by its suffix or by its first bytes."""

import posixpath

VOLUME_SUFFIXES = (".nii", ".nii.gz", ".nrrd", ".mha", ".mhd")
# These may hold any number of bands, of any depth.
BAND_SUFFIXES = (".tif", ".tiff", ".jp2", ".j2k", ".j2c", ".jpf", ".jpx", ".jxl", ".npy", ".svs")
PICTURE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".gif", ".webp", ".avif", ".tga"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".dcm", ".dicom", ".ima", ".heic", ".heif", ".hif"),
)
# Volumes are listed too, so that they are reported and not passed over.
IMAGE_SUFFIXES = (*PICTURE_SUFFIXES, *BAND_SUFFIXES, *VOLUME_SUFFIXES)
TEXT_TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (*TEXT_TABLE_SUFFIXES, *WORKBOOK_SUFFIXES, *JSON_SUFFIXES, ".parquet")
CONTAINER_SUFFIXES = (".zip", ".tar", ".parquet", ".npz")
DOCUMENT_SUFFIXES = (
    *(*TABLE_SUFFIXES, ".cls", ".xml", ".yaml", ".yml", ".toml", ".ini", ".md", ".html", ".log"),
    *(".py", ".ipynb", ".sh", ".docx", ".tfw", ".prj"),
)
# TIFF inside, but of a sensor's raw values, or of a map's overviews.
FALSE_TIFF_SUFFIXES = (".dng", ".cr2", ".nef", ".arw", ".pef", ".ovr", ".msk")

SIGNATURE_BYTES = 132
SIGNATURES = {
    "jpeg": (b"\xff\xd8\xff",),
    "png": (b"\x89PNG",),
    "gif": (b"GIF87a", b"GIF89a"),
    "tiff": (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"),
    "jpeg 2000": (b"\0\0\0\x0cjP  ", b"\xff\x4f\xff\x51"),
    "jpeg xl": (b"\0\0\0\x0cJXL ", b"\xff\x0a"),
    "npy": (b"\x93NUMPY",),
}
HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx")


def format_of(data: bytes) -> str:
    """By the first SIGNATURE_BYTES. Empty if they are not plainly those of an image."""
    if is_dicom(data):
        return "dicom"
    if data[4:8] == b"ftyp":
        brands = data[8 : min(int.from_bytes(data[:4]), SIGNATURE_BYTES)]
        return "avif" if b"avif" in brands else "heic" * any(b in brands for b in HEIC_BRANDS)
    if data.startswith(b"RIFF") and data[8:12] == b"WEBP":
        return "webp"
    if data.startswith(b"BM") and data[6:10] == bytes(4):
        return "bmp"
    return next((name for name, starts in SIGNATURES.items() if data.startswith(starts)), "")


def is_dicom(data: bytes) -> bool:
    # Old files have no preamble, and open with an element of group 2 or 8.
    bare = data[:2] in (b"\x02\x00", b"\x08\x00") and data[3:4] == b"\x00"
    return data[128:SIGNATURE_BYTES] == b"DICM" or bare


def suffix_of(path: str) -> str:
    return posixpath.splitext(path)[1].lower()


def has_image_suffix(path: str) -> bool:
    return path.lower().endswith(IMAGE_SUFFIXES)


def stem_of(path: str) -> str:
    """Without an image's suffix. Other dots are part of the name, as in DICOM's 1.2.840.7."""
    return path.rpartition(".")[0] if has_image_suffix(path) else path


def may_hold_bands(path: str) -> bool:
    return suffix_of(path) not in ("", *PICTURE_SUFFIXES)
