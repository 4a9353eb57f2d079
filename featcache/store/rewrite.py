"""Writes a cache whose features are copied from others, in bounded memory."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from featcache.records import CacheHeader, PromptSetName, layer_prefix, layers_of
from featcache.reporting import progress
from featcache.store.cache import NO_VIEWS, Cache, EmbeddedPrompts, cache_arrays
from featcache.store.writer import Reserved, new_container
from featcache.table.table import Skipped, Table

ROWS_AT_ONCE = 4096


class Copy(NamedTuple):
    """Some `rows` of a cache's array, and the array and rows that they become."""

    cache: Cache
    name: str
    rows: np.ndarray
    new_name: str
    new_rows: np.ndarray


def write_copies(
    output: Path,
    header: CacheHeader,
    arrays: Mapping[str, np.ndarray | Reserved],
    copies: Sequence[Copy],
    still_wanted: Callable[[], bool] = lambda: True,
) -> None:
    """Closes the caches that it copies from."""
    with (
        new_container(output, "cache", header, arrays, still_wanted=still_wanted) as writer,
        progress("Copying", sum(len(copy.rows) for copy in copies), "vectors") as advance,
    ):
        for cache, name, rows, new_name, new_rows in copies:
            # In the source's order, so that each read is of rows that lie together.
            order = np.argsort(rows, kind="stable")
            for start in range(0, len(rows), ROWS_AT_ONCE):
                block = np.sort(order[start : start + ROWS_AT_ONCE])
                writer.put(new_name, new_rows[block], cache.read(name, rows[block]))
                advance(len(block))
        for cache in {copy.cache for copy in copies}:
            cache.close()  # Windows cannot replace an open file


def rewrite(
    cache: Cache,
    output: Path,
    header: CacheHeader,
    images: Table,
    skipped: list[Skipped],
    prompts: Mapping[PromptSetName, EmbeddedPrompts],
    still_wanted: Callable[[], bool] = lambda: True,
) -> None:
    """The same rows with other tables. The header says which encoders, layers and views to keep."""
    with_views = header.views.per_training_image or header.views.per_test_image
    views = cache.view_index if with_views else NO_VIEWS
    head = {} if header.encoder.head_eps is None else cache.head()
    arrays = cache_arrays(layers_of(header.encoders), images, skipped, views, prompts, head)
    identities = [encoder.identity for encoder in cache.header.encoders]
    copies = []
    for group, rows in (("visual", np.arange(len(images))), ("views", np.arange(len(views.image)))):
        for position, encoder in enumerate(header.encoders):
            old, new = layer_prefix(identities.index(encoder.identity)), layer_prefix(position)
            copies += [
                Copy(cache, f"{group}/{old}{layer}", rows, f"{group}/{new}{layer}", rows)
                for layer in encoder.taps
            ]
    write_copies(output, header, arrays, copies, still_wanted)
