"""Tells the images among a tree's files from the rest."""

import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

import numpy as np

from featcache.errors import UnreadableImageError, name_some
from featcache.limits import MAX_IMAGES, refuse_past
from featcache.records import SourceOptions
from featcache.sources.formats import (
    DOCUMENT_SUFFIXES,
    FALSE_TIFF_SUFFIXES,
    SIGNATURE_BYTES,
    format_of,
    has_image_suffix,
    stem_of,
    suffix_of,
)
from featcache.sources.layouts.masks import ask_about_mask_folders, companion_note, masks_among
from featcache.sources.listing import Listing
from featcache.sources.storage.base import Folder, Tree

REPORT_FIGURE = re.compile(r"(^|/)featcache-\d+-[^/]*\.png$", re.IGNORECASE)
PAPERWORK = re.compile(r"(^|/)(readme|licen[cs]e|copying|makefile)[^/]*$|\.parts/", re.I)


class Files(NamedTuple):
    """Sorted paths. `documents` are tables and texts; `unknown` might be images that we cannot read."""

    images: list[str]
    documents: list[str]
    unknown: list[str]


def sort_files(tree: Tree) -> Files:
    found = Files([], [], [])
    for path in tree.files():
        if has_image_suffix(path):
            if not REPORT_FIGURE.search(path):
                found.images.append(path)
            refuse_past(MAX_IMAGES, len(found.images), "images", tree.root)
        elif suffix_of(path) in DOCUMENT_SUFFIXES:
            found.documents.append(path)
        elif _looks_like_image(tree, path):
            found.images.append(path)
        elif not PAPERWORK.search(path):
            found.unknown.append(path)
    about = _arrays_about_images(found.images)
    images = [path for path in found.images if path not in about]
    return Files(sorted(images), sorted(found.documents), sorted([*found.unknown, *about]))


def files_of(tree: Tree, options: SourceOptions | None) -> tuple[Files, Counter[str], list[str]]:
    """A tree's files without exclusions and masks; how many of those there were; and notes.

    options: None for images that are only to be predicted, where nothing is asked.
    """
    globs, everything = options.exclude if options else [], sort_files(tree)
    images, documents, unknown = (
        [path for path in paths if not excluded(path, globs)] for paths in everything
    )
    left_out, notes = Counter[str](), []
    if count := len(everything.images) - len(images):
        left_out["excluded images"] = count
        notes.append(_excluded_note(count, globs))
    if not (options and options.keep_masks):
        # Found before the exclusions, or a mask whose image is excluded would pass for an image.
        masks = masks_among(everything.images).intersection(images)
        if masks and options:
            ask_about_mask_folders(images, tree.root)
        if masks:
            images = [path for path in images if path not in masks]
            left_out["masks"] = len(masks)
            way = "`keep_masks`" if options else "a table of paths"
            notes.append(
                f"Left out {len(masks):,} masks, such as {min(masks)!r} ({way} keeps them)."
            )
        if options and (note := companion_note(images)):
            notes.append(note)
    if unknown:
        notes.append(_unknown_note(unknown))
    return Files(images, documents, unknown), left_out, notes


def find_images(root: Path) -> list[str]:
    return sort_files(Folder(root)).images


def _excluded_note(count: int, globs: Sequence[str]) -> str:
    return f"Left out {count:,} images that match {name_some(globs)}."


def _unknown_note(paths: Sequence[str]) -> str:
    kinds = Counter(suffix_of(path) or "with no suffix" for path in paths).most_common(8)
    counts = ", ".join(f"{count:,} {suffix}" for suffix, count in kinds)
    return (
        f"Skipped {len(paths):,} files that are not read as images ({counts}): {name_some(paths)}."
    )


def leave_out(listing: Listing, globs: Sequence[str]) -> None:
    """Drop the listed images that match a glob, and say so."""
    is_excluded = np.array([excluded(path, globs) for path in listing.table.path], bool)
    if count := int(is_excluded.sum()):
        listing.table = listing.table.take(~is_excluded)
        listing.notes.append(_excluded_note(count, globs))


def excluded(path: str, globs: Sequence[str]) -> bool:
    """Whether a glob matches the file or a folder above it, by name or by path from the root."""
    if not globs:
        return False
    names = path.casefold().split("/")
    targets = [*names, *("/".join(names[:end]) for end in range(2, len(names) + 1))]
    patterns = [glob.casefold().replace("\\", "/").removeprefix("./").strip("/") for glob in globs]
    return any(fnmatchcase(target, pattern) for target in targets for pattern in patterns)


def _looks_like_image(tree: Tree, path: str) -> bool:
    """Judges by its first bytes a file whose name says nothing, as scanners leave them."""
    if tree.size(path) is None or suffix_of(path) in FALSE_TIFF_SUFFIXES:
        return False
    try:
        return bool(format_of(tree.start(path, SIGNATURE_BYTES)))
    except UnreadableImageError:
        return not suffix_of(path)  # it may be an image, so have it reported


def _arrays_about_images(paths: Sequence[str]) -> set[str]:
    """The .npy files that hold labels or features: named after an image, or above their folders."""
    arrays = {path for path in paths if path[-4:].lower() == ".npy"}
    if not arrays:
        return arrays
    stems = {stem_of(path) for path in paths if path not in arrays}
    nested = any("/" in path for path in paths)
    outnumbered = len(arrays) < len(stems)
    return {
        path
        for path in arrays
        if stem_of(path) in stems or (not posixpath.dirname(path) and (nested or outnumbered))
    }
