"""Finds the image files under a folder, and tells them from masks and clutter."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from featcache.errors import FeatcacheError
from featcache.limits import MAX_IMAGES, refuse_past

VOLUME_SUFFIXES = (".nii", ".nii.gz", ".nrrd", ".mha", ".mhd")
DICOM_MAGIC_END = 132
# Formats that we cannot decode are listed too, so that they are reported and not passed over.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff", ".bmp", ".gif", ".webp", ".avif"),
    *(".jp2", ".j2k", ".ppm", ".pgm", ".pbm", ".dcm", ".dicom", ".ima", ".heic", ".heif"),
    *VOLUME_SUFFIXES,
)
CLUTTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "dicomdir"}
IMAGE_FOLDERS = {"images", "image", "imgs", "img"}
MASK_FOLDER = re.compile(r"(.*[ _-])?masks?")
MASK_STEM = re.compile(r"(.+?)[ _.-]mask([ _-]?\d+)?")
REPORT_FIGURE = re.compile(r"featcache-\d+-.*\.png")


def find_images(root: Path) -> list[str]:
    """Relative paths. Links are followed, except back into a folder above."""
    paths = []
    for path in _walk(root, "", above=frozenset(map(_identity, root.resolve().parents))):
        paths.append(path)
        refuse_past(MAX_IMAGES, len(paths), "images", root)
    return sorted(paths)


def is_dicom(data: bytes) -> bool:
    # Old files have no preamble, and open with an element of group 2 or 8.
    bare = data[:2] in (b"\x02\x00", b"\x08\x00") and data[3:4] == b"\x00"
    return data[128:DICOM_MAGIC_END] == b"DICM" or bare


def looks_like_image(path: Path) -> bool:
    """For files whose name says nothing, as scanners and downloads leave them."""
    if not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            start = file.read(DICOM_MAGIC_END)
    except OSError:
        return not path.suffix  # it may be an image, so have it reported
    return is_dicom(start) or (not path.suffix and start.startswith((b"\xff\xd8", b"\x89PNG")))


def excluded(path: str, globs: Sequence[str]) -> bool:
    """Whether a glob matches the file or a folder above it, by name or by path from the root."""
    if not globs:
        return False
    names = path.casefold().split("/")
    targets = [*names, *("/".join(names[:end]) for end in range(2, len(names) + 1))]
    patterns = [glob.casefold().replace("\\", "/").removeprefix("./").strip("/") for glob in globs]
    return any(fnmatchcase(target, pattern) for target in targets for pattern in patterns)


def masks_among(paths: Sequence[str]) -> set[str]:
    """`x_mask.png` beside `x.png`, and whatever is in a `masks` folder beside `images`."""
    stems = {os.path.splitext(path)[0].casefold() for path in paths}
    by_folder = defaultdict(list)
    masks = set()
    for path in paths:
        by_folder[tuple(path.casefold().split("/")[:-1])].append(path)
        named = MASK_STEM.fullmatch(os.path.splitext(path)[0].casefold())
        if named and named[1] in stems:
            masks.add(path)
    with_images = {f[:at] for f in by_folder for at, name in enumerate(f) if name in IMAGE_FOLDERS}
    for folder, inside in by_folder.items():
        if any(
            MASK_FOLDER.fullmatch(n) and folder[:at] in with_images for at, n in enumerate(folder)
        ):
            masks.update(inside)
    return masks


def _identity(folder: Path) -> tuple[int, int]:
    status = folder.stat()
    return status.st_dev, status.st_ino


def _walk(folder: Path, prefix: str, above: frozenset[tuple[int, int]]) -> Iterator[str]:
    try:
        if (identity := _identity(folder)) in above:
            return
        children = list(os.scandir(folder))
    except OSError as error:
        raise FeatcacheError(f"Cannot list {folder}: {error.strerror}.") from None
    for child in children:
        name = child.name.casefold()
        if name.startswith(".") or name in CLUTTER or REPORT_FIGURE.fullmatch(name):
            continue
        if os.path.isdir(child) if child.is_symlink() else child.is_dir():
            yield from _walk(Path(child), f"{prefix}{child.name}/", above | {identity})
        elif name.endswith(IMAGE_SUFFIXES) or looks_like_image(Path(child)):
            yield prefix + child.name
