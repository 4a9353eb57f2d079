"""Which rows exist already, in the earlier cache or in parts. Resume, update and shards rest on it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from featcache.console import say
from featcache.errors import DamagedFileError, FeatcacheError
from featcache.pixels.rules import ViewRecipe
from featcache.store.atomic import OvertakenError
from featcache.store.cache import Cache
from featcache.store.header import EncoderInfo, Provenance
from featcache.store.parts import CLEAN, Part, PartFolder, PartHeader, RowKey, split_taps

GATHERED_BYTES = 128 * 1024**2


@dataclass(frozen=True)
class _Holder:
    """A part, or (with no path) the earlier cache's arrays under `prefix`."""

    provenance: list[Provenance]
    part: Path | None = None
    prefix: str = ""


class Inventory:
    """It indexes only the `wanted` hashes, so a shard does not hold the other shards' rows."""

    def __init__(
        self,
        folder: PartFolder,
        earlier: Cache | None,
        encoder: EncoderInfo,
        recipe: ViewRecipe,
        wanted: set[str],
    ) -> None:
        self._earlier, self._taps, self._recipe = earlier, encoder.taps, recipe
        self._wanted = wanted
        self._holders: list[_Holder] = []
        self._places: dict[RowKey, tuple[int, int]] = {}
        self._parts: list[Path] = []
        self._parts_with_other_views: set[Path] = set()
        for path in folder.parts():
            self._add_part(path)
        if earlier:
            hashes, views = earlier.images.sha256, earlier.view_index
            provenance = earlier.header.provenance
            self._add(_Holder(provenance, prefix="visual"), [(sha256, CLEAN) for sha256 in hashes])
            keys = list(zip(hashes[views.image], views.number.tolist(), strict=True))
            self._add(_Holder(provenance, prefix="views"), keys, earlier.header.views.recipe)

    def __contains__(self, key: object) -> bool:
        return key in self._places

    def provenance(self, keys: Sequence[RowKey]) -> list[Provenance]:
        used = sorted({self._places[key][0] for key in keys})
        runs = {run.model_dump_json(): run for at in used for run in self._holders[at].provenance}
        return list(runs.values())

    def copy(self, keys: Sequence[RowKey]) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        """(tap, positions in `keys`, features), a block of neighbouring positions at a time.

        Shards' rows interleave, so going part by part would write each row of each tap on its own.
        """
        width = sum(self._taps.values())
        step = max(1, GATHERED_BYTES // (2 * width))
        block = np.empty((min(step, len(keys)), width), np.float16)
        for start in range(0, len(keys), step):
            holders, rows = np.array([self._places[key] for key in keys[start : start + step]]).T
            for at in np.unique(holders):
                held = np.flatnonzero(holders == at)
                self._gather(self._holders[at], rows[held], block, held)
            for tap, features in split_taps(block[: len(rows)], self._taps):
                yield tap, start + np.arange(len(rows)), features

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
            if key[1] != CLEAN and recipe != self._recipe:
                if holder.part:
                    self._parts_with_other_views.add(holder.part)
            elif key[0] in self._wanted:
                self._places[key] = at, row

    def _add_part(self, path: Path) -> None:
        try:
            with Part(path) as part:
                header, keys = part.read_header(PartHeader), part.row_keys()
                part.expect("features", "f", len(keys), sum(self._taps.values()))
        except FeatcacheError as error:
            self._discard(path, error)
        else:
            self._parts.append(path)
            self._add(_Holder([header.provenance], path), keys, header.recipe)

    def _gather(self, holder: _Holder, rows: np.ndarray, block: np.ndarray, to: np.ndarray) -> None:
        if holder.part:
            block[to] = self._read_part(holder.part, rows)
        elif self._earlier:
            for tap, columns in split_taps(block, self._taps):
                columns[to] = self._earlier.read(f"{holder.prefix}/{tap}", rows)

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
        say(f"{path} is damaged; its images will be encoded again.")
        path.unlink(missing_ok=True)
