"""`from_arrays`: a cache of features that were computed elsewhere."""

import hashlib
import logging
import os
import posixpath
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from featcache.errors import FeatcacheError
from featcache.extraction.values import as_float16, as_labels, as_texts
from featcache.layers import EMBEDDING
from featcache.outputs import check_outputs
from featcache.records import CacheHeader, DatasetInfo, EncoderInfo, Identity
from featcache.rules import PixelRules, Preprocessing
from featcache.sources.listing import clean_path, is_absolute
from featcache.sources.names import split_named
from featcache.sources.source import check_table, class_names
from featcache.store.cache import Cache
from featcache.store.contents import Block, Contents, write_cache
from featcache.table.table import Table
from featcache.textfiles import validated

log = logging.getLogger(__name__)

NO_PIXELS = Preprocessing(
    size=(1, 1), resize="crop", interpolation="bicubic", mean=(0, 0, 0), std=(1, 1, 1)
)


def from_arrays(
    output: str | os.PathLike[str],
    features: ArrayLike | Mapping[str, ArrayLike],
    *,
    labels: Iterable[Any] | None = None,
    paths: Iterable[Any] | None = None,
    splits: Iterable[Any] | None = None,
    groups: Iterable[Any] | None = None,
    columns: Mapping[str, Iterable[Any]] | None = None,
    encoder: str = "features from elsewhere",
    overwrite: bool = False,
) -> Cache:
    """Make a cache from your own features. It has no text, so it serves the methods that need none.

    Every argument with a value for each image may be a list, or of NumPy, pandas or torch.

    Args:
        output: The cache to write.
        features: [images, width], stored as float16; or several such arrays by layer, with the
            names `embedding`, `block01/cls`, `block01/mean`, ...
        labels: Each image's label. None, NaN or "" means that it has none. One-hot rows give the
            number of their column, or its name in a data frame.
        paths: Each image's name. By default its row number. Rows with equal features are copies.
        splits: "train", "val" or "test" for each image.
        groups: Each image's patient or scene.
        columns: Descriptive columns by name, such as {"sex": [...]}, or a data frame. All are kept.
        encoder: A name for what made the features. Only caches with the same name work together.
        overwrite: Replace a cache that `extract` made. An earlier one from arrays is always replaced.

    Returns:
        The new cache, open, with the rows in the order given.
    """
    target = Path(output)
    check_outputs({"cache": target}, [], overwrite=overwrite)
    if not overwrite:
        _refuse_to_replace_an_extraction(target)
    named = features if isinstance(features, Mapping) else {EMBEDDING: features}
    layers = {name: as_float16(values, name) for name, values in named.items()}
    widths = {name: values.shape[1] for name, values in layers.items()}
    info = encoder_from_elsewhere(encoder, widths)
    count = len(layers[EMBEDDING])
    if any(len(values) != count for values in layers.values()):
        raise FeatcacheError("The layers in `features` have different numbers of rows.")

    images = Table.of(
        _relative(as_texts(range(count) if paths is None else paths, count, "paths")),
        label=as_labels(labels, count),
        split=_splits(as_texts(splits, count, "splits")),
        group=as_texts(groups, count, "groups"),
        columns=_columns(columns, count),
    )
    rows = (b"".join(values[row].tobytes() for values in layers.values()) for row in range(count))
    images = images.with_hashes(hashlib.sha256(row).hexdigest() for row in rows)
    check_table(images, target)
    dataset = DatasetInfo(name=target.stem, classes=class_names(images.classes, {}, target))
    header = CacheHeader(dataset=dataset, encoder=info, prompts={})
    blocks = (Block(f"visual/{name}", np.arange(count), values) for name, values in layers.items())
    write_cache(target, Contents(header, images), blocks)
    return Cache(target)


def encoder_from_elsewhere(name: str, widths: dict[str, int]) -> EncoderInfo:
    identity = Identity(
        weights_sha256=hashlib.sha256(name.encode()).hexdigest(),
        architecture=str(widths.get(EMBEDDING)),
        activation="",
        preprocessing=NO_PIXELS,
        pixels=PixelRules(),
    )
    info = {"name": name, "library": "arrays", "has_text": False, "logit_scale": 100.0}
    return validated(EncoderInfo, info | {"identity": identity, "taps": widths}, "`features`")


def _refuse_to_replace_an_extraction(target: Path) -> None:
    if target.exists() and target.stat().st_size:
        with Cache(target) as earlier:
            if earlier.header.encoder.library != "arrays":
                raise FeatcacheError(
                    f"{target} was extracted. Choose another output, or `overwrite`."
                )


def _relative(paths: list[str]) -> list[str]:
    """Absolute paths lose the folder that they share, since a cache never says where it was made."""
    absolute = {path: clean_path(path) for path in paths if is_absolute(clean_path(path))}
    if not absolute:
        return paths
    shared = posixpath.commonprefix(list(absolute.values()))
    folder = shared[: shared.rfind("/") + 1]
    log.info(f"The paths are stored without {folder!r}.")
    return [absolute[path].removeprefix(folder) if path in absolute else path for path in paths]


def _splits(names: list[str]) -> list[str]:
    if unknown := {name for name in names if name and not split_named(name)}:
        raise FeatcacheError(f"`splits` holds {min(unknown)!r}, which is not train, val or test.")
    return [split_named(name) or "" for name in names]


def _columns(columns: Any, count: int) -> dict[str, list[str]]:
    if columns is None:
        return {}
    if not hasattr(columns, "items"):
        raise FeatcacheError("`columns` must be a dictionary of columns by name, or a data frame.")
    return {
        str(name): as_texts(cells, count, f"columns[{name!r}]") for name, cells in columns.items()
    }
