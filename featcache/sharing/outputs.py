"""Keeps two exports or merges from both taking one output."""

from collections.abc import Callable
from pathlib import Path

from featcache.errors import FeatcacheError
from featcache.store.container import stamp_of


def claim(outputs: list[Path], overwrite: bool) -> Callable[[], bool]:
    """Refuse outputs that exist. Returns a test of whether no other run has written one since."""
    found = list(map(stamp_of, outputs))
    for output, stamp in zip(outputs, found, strict=True):
        if stamp and not overwrite:
            raise FeatcacheError(f"{output} exists. Choose another name, or pass `overwrite`.")
    return lambda: list(map(stamp_of, outputs)) == found
