"""Which rows of one encoder exist already, in the earlier cache or in parts.

Resuming, updating and shards all rest on it.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from featcache.atomic import OvertakenError
from featcache.catalogue.catalogue import FileFacts
from featcache.errors import DamagedFileError, FeatcacheError
from featcache.layers import name_in_cache
from featcache.records import EncoderInfo, Provenance
from featcache.rules import CLEAN, ViewRecipe
from featcache.store.cache import Cache, split_layers
from featcache.store.parts import Part, PartFolder, PartHeader, RowKey

log = logging.getLogger(__name__)

GATHERED_BYTES = 128 * 1024**2


@dataclass(frozen=True)
class _Holder:
    """A part, or (with no path) the earlier cache's `group` of arrays, of its encoder at `position`."""

    provenance: list[Provenance]
    part: Path | None = None
    group: str = ""
    position: int = 0


class Inventory:
    """It passes over the parts that are not `usable`. A shard indexes only the files that it `owns`."""

    def __init__(
        self,
        folder: PartFolder,
        earlier: Cache | None,
        encoder: EncoderInfo,
        recipe: ViewRecipe,
        usable: Callable[[PartHeader], bool] = lambda _: True,
        owns: Callable[[str], bool] | None = None,
    ) -> None:
        self._earlier, self._layers, self._recipe = earlier, encoder.taps, recipe
        self._usable, self._owns = usable, owns
        self.files: dict[str, FileFacts] = {}
        self._holders: list[_Holder] = []
        self._places: dict[RowKey, tuple[int, int]] = {}
        self._parts: list[Path] = []
        self._parts_with_other_views: set[Path] = set()
        for path in folder.parts(encoder.identity):
            self._add_part(path)
        for position, stored in enumerate(earlier.header.encoders if earlier else ()):
            if earlier and stored.identity == encoder.identity:
                self._add_cache(earlier, position)

    def __contains__(self, key: object) -> bool:
        return key in self._places

    def provenance(self, keys: Sequence[RowKey]) -> list[Provenance]:
        used = sorted({self._places[key][0] for key in keys})
        return [run for at in used for run in self._holders[at].provenance]

    def copy(self, keys: Sequence[RowKey]) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        """(layer, positions in `keys`, features), a block of neighbouring positions at a time.

        Parts hold rows in another order, so going part by part would write each row on its own.
        One block is gathered while the one before it is written.
        """
        step = max(1, GATHERED_BYTES // (2 * sum(self._layers.values())))
        with ThreadPoolExecutor(1) as thread:
            coming = thread.submit(self._gather, keys[:step])
            for start in range(0, len(keys), step):
                block = coming.result()
                coming = thread.submit(self._gather, keys[start + step : start + 2 * step])
                for layer, features in split_layers(block, self._layers):
                    yield layer, start + np.arange(len(block)), features

    def spent_parts(self, views_stored: Sequence[RowKey]) -> list[Path]:
        """The parts to delete once the cache is whole: all but those with views it did not take."""
        stored = set(views_stored)
        unspent = self._parts_with_other_views | {
            self._holders[holder].part
            for key, (holder, _) in self._places.items()
            if key[1] != CLEAN and key not in stored
        }
        return [path for path in self._parts if path not in unspent]

    def _add(self, holder: _Holder, keys: list[RowKey], recipe: ViewRecipe | None = None) -> None:
        at = len(self._holders)
        self._holders.append(holder)
        for row, key in enumerate(keys):
            if key[1] == CLEAN or recipe == self._recipe:
                self._places[key] = at, row
            elif holder.part:
                self._parts_with_other_views.add(holder.part)

    def _add_cache(self, cache: Cache, position: int) -> None:
        hashes, views, provenance = cache.images.sha256, cache.view_index, cache.header.provenance
        self._add(
            _Holder(provenance, group="visual", position=position), [(h, CLEAN) for h in hashes]
        )
        keys = list(zip(hashes[views.image], views.number.tolist(), strict=True))
        self._add(
            _Holder(provenance, group="views", position=position), keys, cache.header.views.recipe
        )

    def _add_part(self, path: Path) -> None:
        try:
            with Part(path) as part:
                header, keys, files = part.read_header(PartHeader), part.row_keys(), part.files()
                part.expect("features", "f", len(keys), sum(self._layers.values()))
        except FeatcacheError as error:
            self._discard(path, error)
            return
        self._parts.append(path)
        anothers = self._owns and files and not any(map(self._owns, files))
        if self._usable(header) and not anothers:
            self.files |= files
            self._add(_Holder(header.provenance, path), keys, header.recipe)

    def _gather(self, keys: Sequence[RowKey]) -> np.ndarray:
        block = np.empty((len(keys), sum(self._layers.values())), np.float16)
        holders, rows = np.array([self._places[key] for key in keys], np.int64).reshape(-1, 2).T
        for at in np.unique(holders):
            holder, held = self._holders[at], np.flatnonzero(holders == at)
            if holder.part:
                block[held] = self._read_part(holder.part, rows[held])
            elif self._earlier:
                for layer, columns in split_layers(block, self._layers):
                    name = f"{holder.group}/{name_in_cache(layer, holder.position)}"
                    columns[held] = self._earlier.read(name, rows[held])
        return block

    def _read_part(self, path: Path, rows: np.ndarray) -> np.ndarray:
        try:
            with Part(path) as part:
                return part.read("features", rows)
        except FeatcacheError as error:
            self._discard(path, error)
            raise OvertakenError(path) from None

    @staticmethod
    def _discard(path: Path, error: FeatcacheError) -> None:
        """A part that has vanished went into another run's cache. A damaged one is made again."""
        if not path.exists():
            return
        if not isinstance(error, DamagedFileError):
            raise error
        log.warning(f"{path} is damaged; its images will be encoded again.")
        path.unlink(missing_ok=True)
