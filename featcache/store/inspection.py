"""`info` and `verify`."""

import os
from typing import Any

from featcache.catalogue.census import take_census
from featcache.reporting import progress
from featcache.store.cache import Cache
from featcache.store.container import Container


def info(cache: str | os.PathLike[str]) -> dict[str, Any]:
    """What a cache holds, as plain values. It reads no features.

    Args:
        cache: A cache or its path.
    """
    with Cache(cache) as opened:
        header = opened.header
        census = take_census(opened.images, header.dataset.classes, opened.skipped)
        described = header.model_dump(mode="json")
        for name, prompts in described["prompts"].items():
            prompts["sentences"] = opened.shape(f"text/{name}/sentence")[0]
        return {
            **described.pop("dataset"),
            **vars(census),
            "skipped": [file._asdict() for file in census.skipped],
            "findings": census.findings(),
            **described,
            "format_version": opened.format_version,
            "bytes": opened.path.stat().st_size,
        }


def verify(path: str | os.PathLike[str]) -> int:
    """Check every row of a cache or a fitted model. Returns how many there are, or raises.

    Args:
        path: The file to check against its checksums.
    """
    with Container(path, None) as file:
        total = sum(file.shape(name)[0] for name in file.array_names)
        with progress("Verifying", total, "rows") as advance:
            for name in file.array_names:
                for rows, _ in file.blocks(name):
                    advance(len(rows))
        is_cache = file.kind == "cache"
    if is_cache:
        with Cache(path) as cache:  # each of these checks its arrays against the others
            _ = cache.images, cache.skipped, cache.view_index, cache.all_prompts(), cache.head()
    return total
