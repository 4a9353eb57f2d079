"""Writes a cache that has another's features, and different tables or prompts."""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from featcache.catalogue.table import ImageTable, Skipped
from featcache.records import CacheHeader, PromptSetName, layers_of
from featcache.reporting import progress
from featcache.store.cache import NO_VIEWS, Cache, EmbeddedPrompts, cache_arrays
from featcache.store.writer import new_container


def rewrite(
    cache: Cache,
    output: Path,
    header: CacheHeader,
    images: ImageTable,
    skipped: list[Skipped],
    prompts: Mapping[PromptSetName, EmbeddedPrompts],
    still_wanted: Callable[[], bool] = lambda: True,
) -> None:
    """The header says which layers to copy, and whether the views. Closes the cache."""
    with_views = header.views.per_training_image or header.views.per_test_image
    views = cache.view_index if with_views else NO_VIEWS
    arrays = cache_arrays(layers_of(header.encoders), images, skipped, views, prompts, cache.head())
    copied = [name for name, array in arrays.items() if not isinstance(array, np.ndarray)]
    with (
        new_container(output, "cache", header, arrays, still_wanted=still_wanted) as writer,
        progress("Copying", sum(arrays[name].shape[0] for name in copied), "vectors") as advance,
    ):
        for name in copied:
            for rows, values in cache.blocks(name):
                writer.put(name, rows, values)
                advance(len(rows))
        cache.close()  # Windows cannot replace an open file
