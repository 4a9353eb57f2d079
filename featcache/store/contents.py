"""Writes a cache, whoever makes it: its tables at once, and its features in bounded memory."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from featcache.layers import name_in_cache
from featcache.records import CacheHeader, TargetInfo, layers_of
from featcache.reporting import progress
from featcache.store.cache import NO_VIEWS, Cache, ClassTexts, EmbeddedSets, ViewIndex
from featcache.store.writer import Reserved, new_container, text_array
from featcache.table.table import Skipped, Table, numbered, rows_of

ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class Contents:
    """All that a cache holds apart from its features.

    The header's `columns` and `targets` are filled in as it is written, from the fields here.
    """

    header: CacheHeader
    images: Table
    skipped: list[Skipped] = field(default_factory=list)
    views: ViewIndex = NO_VIEWS
    prompts: EmbeddedSets = field(default_factory=dict)
    head: Mapping[str, np.ndarray] = field(default_factory=dict)
    targets: Mapping[str, ClassTexts] = field(default_factory=dict)

    @classmethod
    def of(cls, cache: Cache) -> "Contents":
        tables = cache.images, cache.skipped, cache.view_index
        return cls(cache.header, *tables, cache.all_prompts(), cache.head(), cache.targets)

    def is_stored_in(self, cache: Cache) -> bool:
        """Whether writing these would change nothing in that cache. It compares no features."""
        ours, theirs = self._arrays(), Contents.of(cache)._arrays()
        same_layout = self._full_header() == cache.header and ours.keys() == theirs.keys()
        return same_layout and all(np.array_equal(ours[name], theirs[name]) for name in ours)

    def _full_header(self) -> CacheHeader:
        targets = [
            TargetInfo(column=column, classes=texts.classes, prompts=texts.infos)
            for column, texts in self.targets.items()
        ]
        return self.header.model_copy(
            update={"columns": list(self.images.columns), "targets": targets}
        )

    def _arrays(self) -> dict[str, np.ndarray]:
        images = self.images
        arrays = {
            "images/path": text_array(images.path),
            "images/sha256": text_array(images.sha256),
            "images/label": images.label.astype("<i4"),
            "images/split": text_array(images.split),
            "images/group": text_array(images.group),
            "images/fingerprint": images.fingerprint,
            "images/picture": rows_of(images.picture, images.sha256).astype("<i4"),
            "skipped/path": text_array(file.path for file in self.skipped),
            "skipped/reason": text_array(file.reason for file in self.skipped),
            "views/image": self.views.image.astype("<i4"),
            "views/number": self.views.number.astype("<i4"),
            **{f"head/{name}": values.astype("<f4") for name, values in self.head.items()},
            **_prompt_arrays("text", self.prompts),
        }
        for at, cells in enumerate(images.columns.values()):
            values, index = numbered(cells)
            arrays[f"columns/{at}/value"] = text_array(values)
            arrays[f"columns/{at}/index"] = index.astype("<i4")
        for at, texts in enumerate(self.targets.values()):
            arrays |= _prompt_arrays(f"targets/{at}", texts.sets)
        return arrays

    def _features(self) -> dict[str, Reserved]:
        row_counts = {"visual": len(self.images), "views": len(self.views.image)}
        return {
            f"{group}/{layer}": Reserved((rows, width))
            for layer, width in layers_of(self.header.encoders).items()
            for group, rows in row_counts.items()
            if rows
        }


class Block(NamedTuple):
    """Some `rows` of the array of features that has that `name`, such as `visual/embedding`."""

    name: str
    rows: np.ndarray
    features: np.ndarray


class Copy(NamedTuple):
    """Some `rows` of a cache's array, and the array and rows that they become."""

    cache: Cache
    name: str
    rows: np.ndarray
    new_name: str
    new_rows: np.ndarray


def write_cache(
    output: Path,
    contents: Contents,
    blocks: Iterable[Block],
    *,
    still_wanted: Callable[[], bool] = lambda: True,
    scratch: Path | None = None,
) -> None:
    """`blocks` must give every row of every layer. The other arguments are `atomic_file`'s."""
    features = contents._features()
    header = contents._full_header()
    arrays: dict[str, np.ndarray | Reserved] = {**contents._arrays(), **features}
    vectors = sum(array.shape[0] for array in features.values())
    with (
        new_container(
            output, "cache", header, arrays, scratch=scratch, still_wanted=still_wanted
        ) as writer,
        progress("Writing", vectors, "vectors") as advance,
    ):
        for block in blocks:
            writer.put(*block)
            advance(len(block.rows))


def copied(copies: list[Copy]) -> Iterator[Block]:
    """The copies' features. At the end it closes their caches: Windows cannot replace an open file."""
    for cache, name, rows, new_name, new_rows in copies:
        # In the source's order, so that each read is of rows that lie together.
        order = np.argsort(rows, kind="stable")
        for start in range(0, len(rows), ROWS_AT_ONCE):
            block = np.sort(order[start : start + ROWS_AT_ONCE])
            yield Block(new_name, new_rows[block], cache.read(name, rows[block]))
    for cache in {copy.cache for copy in copies}:
        cache.close()


def same_rows(cache: Cache, contents: Contents) -> Iterator[Block]:
    """The cache's own features, of the encoders, layers and views that `contents` keeps."""
    identities = [encoder.identity for encoder in cache.header.encoders]
    every_row = {
        "visual": np.arange(len(contents.images)),
        "views": np.arange(len(contents.views.image)),
    }
    copies = []
    for position, encoder in enumerate(contents.header.encoders):
        old_position = identities.index(encoder.identity)
        for layer in encoder.taps:
            old, new = name_in_cache(layer, old_position), name_in_cache(layer, position)
            copies += [
                Copy(cache, f"{group}/{old}", rows, f"{group}/{new}", rows)
                for group, rows in every_row.items()
            ]
    return copied(copies)


def _prompt_arrays(folder: str, sets: EmbeddedSets) -> dict[str, np.ndarray]:
    arrays = {}
    for name, embedded in sets.items():
        arrays[f"{folder}/{name}/sentence"] = text_array(embedded.sentence)
        arrays[f"{folder}/{name}/label"] = embedded.label.astype("<i4")
        arrays[f"{folder}/{name}/confuser"] = embedded.confuser.astype("<i4")
        arrays[f"{folder}/{name}/embedding"] = embedded.embedding.astype("<f4")
    return arrays
