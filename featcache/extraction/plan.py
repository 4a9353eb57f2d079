"""What a cache should hold, and what has been learnt so far of the source's files."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import InitVar, dataclass, field, replace

import numpy as np

from featcache.catalogue.catalogue import (
    MOST_SKIPPED,
    Catalogue,
    FileFacts,
    catalogue_of,
    check_losses,
    first_per_class,
    with_earlier_cells,
)
from featcache.catalogue.columns import with_kept_columns
from featcache.errors import FeatcacheError, name_some
from featcache.extraction.lookahead import look_ahead, require_rules
from featcache.extraction.options import Options
from featcache.extraction.stream import Timing, encode_files
from featcache.pixels.reader import Reader, Reading, Request
from featcache.rules import CLEAN, Preprocessing
from featcache.store.cache import Cache
from featcache.store.parts import RowKey
from featcache.table.table import Table, check_splits, member

FEW_ROWS = 5


@dataclass
class Plan:
    """Tracks which of a source's files still need reading or encoding.

    Attributes:
        inputs: Each encoder's.
        owns: In a shard, whether a path is its own. Losses are judged by the run that assembles.
        facts, faults: What this run has seen of each file.
        recorded: Facts from earlier runs, which count once the file is found unchanged.
        remarks: What to tell the user of a file, by path.
        all_ordinary: Whether every picture that this run has decoded was an ordinary 8-bit one.
    """

    options: Options
    inputs: InitVar[list[Preprocessing]]
    owns: Callable[[str], bool] | None = None
    facts: dict[str, FileFacts] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)
    recorded: dict[str, FileFacts] = field(default_factory=dict)
    remarks: dict[str, str] = field(default_factory=dict)
    all_ordinary: bool = True

    def __post_init__(self, inputs: list[Preprocessing]) -> None:
        options = self.options
        self.listing, self.listed = options.listing, options.listing.table
        self.reader = Reader(self.listing.storage, options.pixels, inputs, options.views.recipe)

    def wanted(self, earlier: Cache | None) -> Table:
        """The source's files, with what `earlier` knows of them, cut to `train_per_class`."""
        per_class = self.options.dataset.train_per_class
        if per_class:  # which images come first in a class depends on every file's hash
            self.read(self.listed.path, decode=False)
        table = self.listed
        if earlier:
            table = with_earlier_cells(table, earlier.images, self.facts)
        if not per_class:
            return table
        images = self._catalogue_of(table).images
        return first_per_class(table, images, per_class, self._undecodable)

    def read(self, paths: Iterable[str], *, decode: bool) -> None:
        """Learn the facts of those files, and encode nothing."""
        requests = [
            Request(path, known=self._known(path), decode=decode)
            for path in dict.fromkeys(paths)
            if not self._is_settled(path, decode)
        ]
        for reading in encode_files(
            self.reader, requests, [], [], self.options.hardware.workers, Timing()
        ):
            assert isinstance(reading, Reading)
            self.note(reading)

    def look_ahead(self, paths: Iterable[str]) -> None:
        """Stop now if a file that no run has decoded needs a choice from the user."""
        new = [path for path in paths if not ((known := self._known(path)) and known.fingerprint)]
        look_ahead(self.reader, new, self.listing)

    def note(self, reading: Reading) -> None:
        if reading.needs_rules:
            require_rules(self.reader, [reading.path], list(self.listed.path), self.listing.root)
        if reading.remark:
            self.remarks[reading.path] = reading.remark
        self.all_ordinary &= reading.ordinary
        if reading.facts:
            self.facts[reading.path] = reading.facts
        else:
            self.faults[reading.path] = reading.fault

    def is_hopeless(self) -> bool:
        return not self.owns and len(self.faults) > MOST_SKIPPED * len(self.listed)

    def check_losses(self, table: Table) -> None:
        check_losses(table, self.faults, self.listing.root)

    def requests(self, wanted: Table, held: Sequence[Container[RowKey]]) -> list[Request]:
        """For each file that is not yet seen, or of which some encoder lacks a row."""
        usable = wanted.take(~member(wanted.path, self.faults))
        counts: dict[str, int] = {}
        for path, count in zip(usable.path, self.view_counts(usable).tolist(), strict=True):
            if not self.owns or self.owns(path):
                counts[path] = max(count, counts.get(path, 0))
        requests = []
        for path, count in counts.items():
            views, known = range(CLEAN, count), self._known(path)
            missing = [v for v in views if known and any((known.sha256, v) not in h for h in held)]
            if missing or not self._is_settled(path, decode=True):
                requests.append(Request(path, views, known, missing))
        return requests

    def view_counts(self, images: Table) -> np.ndarray:
        """How many views each image gets. With no splits, any may be trained on or scored."""
        views = self.options.views
        scored = ~images.labelled | images.in_split(images.test_split) | images.in_split("")
        for_training = np.where(images.training, views.per_training_image, 0)
        return np.asarray(np.maximum(for_training, np.where(scored, views.per_test_image, 0)))

    def catalogue(self, wanted: Table) -> Catalogue:
        """The cache's table, once every file has been read."""
        if self.owns:
            return self._catalogue_of(wanted.take(np.fromiter(map(self.owns, wanted.path), bool)))
        self.check_losses(wanted)
        check_splits(wanted, self.listing.root)
        catalogue = self._catalogue_of(wanted)
        return replace(catalogue, images=self._with_kept_columns(catalogue.images.with_twins()))

    def protect(self, earlier: Cache, wanted: Table) -> int:
        """Refuse to drop more than a few of the earlier cache's rows unasked. Returns how many go."""
        gone = self._rows_gone(earlier, wanted)
        if len(gone) > FEW_ROWS or len(gone) == len(earlier.images):
            # They may only have been renamed.
            before = set(earlier.images.path)
            self.read([path for path in wanted.path if path not in before], decode=False)
            gone = self._rows_gone(earlier, wanted)
        if len(gone) == len(earlier.images) and not self.faults:
            raise FeatcacheError(
                f"{earlier.path} holds another data set ({earlier.header.dataset.name}), with none of "
                "these images. Choose another output, or pass `overwrite`."
            )
        if len(gone) > FEW_ROWS and not self.options.drop_missing:
            raise FeatcacheError(
                f"{len(gone):,} of the {len(earlier.images):,} images in {earlier.path} are no "
                f"longer listed or readable ({name_some(gone, 3)}). The cache is unchanged. Check "
                "that the source is whole or, to drop them, pass `drop_missing`."
            )
        return len(gone)

    def _rows_gone(self, earlier: Cache, wanted: Table) -> list[str]:
        paths = set(wanted.path) - set(self.faults)
        hashes = {self.facts[path].sha256 for path in paths if path in self.facts}
        # A changed file takes its old row's place, unless only the cache knows that row's label.
        replaceable = ~earlier.images.labelled | ("label" in self.listed.stated)
        return [
            path
            for path, sha256, may_change in zip(
                earlier.images.path, earlier.images.sha256, replaceable, strict=True
            )
            if sha256 not in hashes
            and not (path in paths and (may_change or path not in self.facts))
        ]

    def _with_kept_columns(self, images: Table) -> Table:
        if self.options.keep_columns == []:
            return images.without(images.columns)
        label_columns = self.listing.layout.label if self.listing.layout else []
        asked = [*(self.options.keep_columns or ()), *label_columns]
        return with_kept_columns(images, self.listed.columns, asked)

    def _catalogue_of(self, table: Table) -> Catalogue:
        return catalogue_of(table, self.facts, self.faults, self.listing.takes_patient_ids)

    def _undecodable(self, paths: list[str]) -> set[str]:
        self.look_ahead(paths := sorted(paths))  # some containers read fast only in order
        self.read(paths, decode=True)
        return set(paths) & set(self.faults)

    def _known(self, path: str) -> FileFacts | None:
        return self.facts.get(path) or self.recorded.get(path)

    def _is_settled(self, path: str, decode: bool) -> bool:
        facts = self.facts.get(path)
        return path in self.faults or bool(facts and (facts.fingerprint or not decode))


def facts_in(cache: Cache) -> Mapping[str, FileFacts]:
    """A cache holds no stamps, so each file is hashed again; but it need not be decoded."""
    images = cache.images
    return {
        path: FileFacts("", sha256, "", fingerprint.tobytes() if fingerprint.any() else b"")
        for path, sha256, fingerprint in zip(
            images.path, images.sha256, images.fingerprint, strict=True
        )
    }
