"""Gathers the images that a fitted model is asked about."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from featcache.errors import FeatcacheError
from featcache.limits import MAX_IMAGES, refuse_past
from featcache.records import SourceOptions
from featcache.sources.folders import list_unlabelled
from featcache.sources.listing import natural_order
from featcache.sources.memory import InMemory
from featcache.sources.source import TABLE_SUFFIXES
from featcache.sources.storage import Combined, Folder, Storage
from featcache.sources.tables import read_label_table

log = logging.getLogger(__name__)

ImageInput = str | os.PathLike[str] | Image.Image | np.ndarray


class Queries(NamedTuple):
    """`paths` has an id for each row of the answer, so it may repeat one."""

    paths: list[str]
    storage: Storage


def list_queries(inputs: Sequence[ImageInput], root: Path | None) -> Queries:
    """In the order given. If there is just one folder or table, its paths are relative to it."""
    paths: list[str] = []
    homes: dict[str, tuple[Storage, str]] = {}
    for position, given in enumerate(inputs):
        if not isinstance(given, str | os.PathLike):
            image = given if isinstance(given, Image.Image) else np.asarray(given)
            paths.append(f"<image {position}>")
            homes[paths[-1]] = InMemory(image), ""
            continue
        if len(inputs) == 1 and not os.path.exists(given):
            raise FeatcacheError(f"{given} does not exist.")
        start, inside = _images_in(Path(given), root)
        storage = Folder(start)
        for path in inside:
            paths.append(path if len(inputs) == 1 else (start / path).as_posix())
            homes[paths[-1]] = storage, path
    if not paths:
        raise FeatcacheError(f"{inputs[0] if inputs else 'The list'}: found no images.")
    refuse_past(MAX_IMAGES, len(paths), "images", "predict")
    return Queries(paths, Combined(homes))


def _images_in(path: Path, root: Path | None) -> tuple[Path, list[str]]:
    """The folder that some paths start from, and those paths."""
    if path.is_dir():
        listing = list_unlabelled(path, SourceOptions(), "a CSV of paths")
        for note in listing.notes:
            log.warning(note)
        start, entries = path, listing.entries
    elif path.suffix.lower() in TABLE_SUFFIXES:
        start, entries = root or path.parent, read_label_table(path, find_groups=False).entries
    else:
        return Path(), [path.as_posix()]
    return start, sorted({entry.path for entry in entries}, key=natural_order)
