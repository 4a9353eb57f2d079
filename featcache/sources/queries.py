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
from featcache.records import Columns
from featcache.sources.formats import TABLE_SUFFIXES
from featcache.sources.layouts.contents import list_images
from featcache.sources.layouts.tables import finder_in, listed_paths
from featcache.sources.storage.base import Combined, Folder, Storage
from featcache.sources.storage.containers import open_container, open_tree
from featcache.sources.storage.memory import InMemory
from featcache.table.spelling import natural_order

log = logging.getLogger(__name__)

ImageInput = str | os.PathLike[str] | Image.Image | np.ndarray


class Queries(NamedTuple):
    """Images to predict. `paths` has an id for each row of the answer, so it may repeat one."""

    paths: list[str]
    storage: Storage


def list_queries(
    inputs: Sequence[ImageInput], root: Path | None, columns: Columns = Columns()
) -> Queries:
    """The images, in the order given. Those of a single folder or table are relative to it."""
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
        storage, start, inside = _images_in(Path(given), root, columns)
        for path in inside:
            paths.append(path if len(inputs) == 1 else (start / path).as_posix())
            homes[paths[-1]] = storage, path
    if not paths:
        raise FeatcacheError(f"{inputs[0] if inputs else 'The list'}: found no images.")
    refuse_past(MAX_IMAGES, len(paths), "images", "predict")
    return Queries(paths, Combined(homes))


def _images_in(path: Path, root: Path | None, columns: Columns) -> tuple[Storage, Path, list[str]]:
    """What holds some images, where that is, and their paths in it."""
    storage: Storage
    if opened := Folder(path) if path.is_dir() else open_container(path):
        storage, paths, notes = list_images(opened)
        start = path
    elif path.suffix.lower() in TABLE_SUFFIXES:
        storage = tree = open_tree(start := root or path.parent)
        paths, notes = listed_paths(path, columns.path, finder_in(tree))
    else:
        return Folder(Path()), Path(), [path.as_posix()]
    for note in notes:
        log.warning(note)
    return storage, start, sorted(set(paths), key=natural_order)
