"""`from_arrays`: a cache of features that were computed elsewhere."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from featcache.errors import FeatcacheError
from featcache.outputs import check_outputs
from featcache.records import EMBEDDING, CacheHeader, DatasetInfo, EncoderInfo, Identity
from featcache.rules import PixelRules, Preprocessing
from featcache.sources.listing import Entry, Listing
from featcache.sources.names import split_named
from featcache.sources.source import check_listing, class_names
from featcache.store.cache import NO_VIEWS, Cache, cache_arrays
from featcache.store.writer import new_container
from featcache.table.table import Table
from featcache.textfiles import validated

FLOAT16 = np.finfo(np.float16)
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
    encoder: str = "features from elsewhere",
    overwrite: bool = False,
) -> Cache:
    """Make a cache from your own features. It has no text, so it serves the methods that need none.

    Args:
        output: The cache to write.
        features: [images, width], stored as float16; or several such arrays by layer, with the
            names `embedding`, `block01/cls`, `block01/mean`, ...
        labels: Each image's label. None, NaN or "" means that it has none.
        paths: Each image's name. By default its row number. Rows with equal features are copies.
        splits: "train", "val" or "test" for each image.
        groups: Each image's patient or scene.
        encoder: A name for what made the features. Only caches with the same name work together.
        overwrite: Replace a cache that `extract` made. An earlier one from arrays is always replaced.

    Returns:
        The new cache, open, with the rows in the order given.
    """
    target = Path(output)
    check_outputs({"cache": target}, [], overwrite=overwrite)
    if not overwrite and target.exists() and target.stat().st_size:
        with Cache(target) as earlier:
            if earlier.header.encoder.library != "arrays":
                raise FeatcacheError(
                    f"{target} was extracted. Choose another output, or `overwrite`."
                )
    named = features if isinstance(features, Mapping) else {EMBEDDING: features}
    layers = {name: _as_float16(values, name) for name, values in named.items()}
    info = encoder_from_elsewhere(
        encoder, {name: values.shape[1] for name, values in layers.items()}
    )
    count = len(layers[EMBEDDING])
    if any(len(values) != count for values in layers.values()):
        raise FeatcacheError("The layers in `features` have different numbers of rows.")

    given: dict[str, Any] = {"paths": range(count) if paths is None else paths}
    given |= {"labels": labels, "splits": splits, "groups": groups}
    names, texts, split, group = (_texts(values, count, name) for name, values in given.items())
    if unknown := {name for name in split if name and not split_named(name)}:
        raise FeatcacheError(f"`splits` holds {min(unknown)!r}, which is not train, val or test.")
    split = np.array([split_named(name) or "" for name in split], object)
    listing = Listing(Path(), list(map(Entry, names, texts, split, group)))
    check_listing(listing, target)
    rows = (b"".join(values[row].tobytes() for values in layers.values()) for row in range(count))
    images = Table.of(names, label=texts, split=split, group=group)
    images = images.with_hashes(hashlib.sha256(row).hexdigest() for row in rows)
    dataset = DatasetInfo(name=target.stem, classes=class_names(listing, {}, target))
    header = CacheHeader(dataset=dataset, encoder=info, prompts={})
    arrays = cache_arrays(info.taps, images, [], NO_VIEWS, {}, {})
    with new_container(target, "cache", header, arrays) as writer:
        for name, values in layers.items():
            writer.put(f"visual/{name}", np.arange(count), values)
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


def _as_float16(values: ArrayLike, layer: str) -> np.ndarray:
    array = np.asarray(values)
    if array.ndim != 2 or not array.size or array.dtype.kind not in "buif":
        raise FeatcacheError(
            f"The {layer} must be numbers [images, width], not {array.dtype} {list(array.shape)}."
        )
    largest = float(np.abs(array).max())
    # Far below float16's smallest normal number, most of the digits would go.
    if not 100 * float(FLOAT16.tiny) <= largest <= float(FLOAT16.max):
        raise FeatcacheError(
            f"The largest value in the {layer} is {largest:g}, which float16 cannot hold well. "
            "Remove any NaN, and scale the features to about 1."
        )
    return array.astype(np.float16)


def _texts(values: Iterable[Any] | None, count: int, name: str) -> np.ndarray:
    import pandas as pd

    if values is None:
        return np.full(count, "", object)
    # Whole numbers stay whole beside a NaN, and a tensor's entries become numbers.
    column = pd.Series(
        values.tolist() if hasattr(values, "tolist") else list(values)
    ).convert_dtypes()
    if len(column) != count:
        raise FeatcacheError(
            f"`{name}` has {len(column):,} entries, and `features` {count:,} rows."
        )
    return np.array(["" if pd.isna(value) else str(value) for value in column], object)
