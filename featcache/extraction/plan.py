"""What a cache should hold, and what has been learnt so far of the source's files."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from featcache.catalogue.catalogue import (
    MOST_SKIPPED,
    Catalogue,
    FileFacts,
    carried_over,
    catalogue_of,
    check_losses,
    first_per_class,
)
from featcache.catalogue.table import ImageTable, scored_split
from featcache.errors import FeatcacheError, name_some
from featcache.extraction.lookahead import look_ahead, require_rules
from featcache.extraction.stream import Timing, encode_files
from featcache.pixels.reader import Reader, Reading, Request
from featcache.records import ViewInfo
from featcache.rules import CLEAN
from featcache.sources.listing import Listing
from featcache.sources.source import check_splits
from featcache.store.cache import Cache
from featcache.store.parts import RowKey

FEW_ROWS = 5


@dataclass
class Plan:
    """A shard has a test for the paths that it `owns`; it leaves judging losses to the last run.

    `facts` and `faults` are what this run has seen. `recorded` are facts from earlier runs, which
    count once the file is found unchanged. `remarks` are by path, and `all_ordinary` is of the
    pictures that this run has decoded.
    """

    source_listing: Listing
    reader: Reader
    views: ViewInfo
    train_per_class: int | None
    drop_missing: bool
    workers: int | None
    owns: Callable[[str], bool] | None = None
    facts: dict[str, FileFacts] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)
    recorded: dict[str, FileFacts] = field(default_factory=dict)
    remarks: dict[str, str] = field(default_factory=dict)
    all_ordinary: bool = True

    def listing(self, earlier: Cache | None) -> Listing:
        """The source's files, with what `earlier` knows of them, cut to `train_per_class`."""
        listing = self._with_earlier_columns(earlier)
        if self.train_per_class:
            # Which images come first in a class depends on every file's hash.
            self.read([entry.path for entry in listing.entries], decode=False)
            listing = self._with_earlier_columns(earlier)
            images = catalogue_of(listing, self.facts, self.faults).images
            listing = first_per_class(listing, images, self.train_per_class, self._undecodable)
        return listing

    def read(self, paths: Sequence[str], *, decode: bool) -> None:
        """Learn the facts of those files, and encode nothing."""
        requests = [
            Request(path, known=self._known(path), decode=decode)
            for path in dict.fromkeys(paths)
            if not self._is_settled(path, decode)
        ]
        for reading in encode_files(self.reader, requests, [], [], self.workers, Timing()):
            assert isinstance(reading, Reading)
            self.note(reading)

    def look_ahead(self, paths: Sequence[str]) -> None:
        """Stop now if a file that no run has decoded needs a choice from the user."""
        new = [path for path in paths if not ((known := self._known(path)) and known.fingerprint)]
        look_ahead(self.reader, new, self.source_listing)

    def note(self, reading: Reading) -> None:
        if reading.needs_rules:
            listed = [entry.path for entry in self.source_listing.entries]
            require_rules(self.reader, [reading.path], listed, self.source_listing.root)
        if reading.remark:
            self.remarks[reading.path] = reading.remark
        self.all_ordinary &= reading.ordinary
        if reading.facts:
            self.facts[reading.path] = reading.facts
        else:
            self.faults[reading.path] = reading.fault

    def is_hopeless(self) -> bool:
        return not self.owns and len(self.faults) > MOST_SKIPPED * len(self.source_listing.entries)

    def requests(self, listing: Listing, held: Sequence[Container[RowKey]]) -> list[Request]:
        """For each file that is not yet seen, or of which some encoder lacks a row."""
        usable = [entry for entry in listing.entries if entry.path not in self.faults]
        test_split = scored_split({entry.split for entry in usable if entry.label})
        counts: dict[str, int] = {}
        for path, label, split, _ in usable:
            if not self.owns or self.owns(path):
                count = self.view_count(bool(label), split, test_split)
                counts[path] = max(count, counts.get(path, 0))
        requests = []
        for path, count in counts.items():
            views, known = range(CLEAN, count), self._known(path)
            missing = [v for v in views if known and any((known.sha256, v) not in h for h in held)]
            if missing or not self._is_settled(path, decode=True):
                requests.append(Request(path, views, known, missing))
        return requests

    def view_count(self, labelled: bool, split: str, test_split: str | None) -> int:
        """With no splits, every image is eligible, and any may be scored."""
        trained_on = labelled and split in ("train", "")
        scored = not labelled or split in (test_split, "")
        return max(trained_on * self.views.per_training_image, scored * self.views.per_test_image)

    def view_counts(self, images: ImageTable) -> np.ndarray:
        kinds, test_split = (
            zip(images.labelled.tolist(), images.split, strict=True),
            images.test_split,
        )
        return np.array([self.view_count(*kind, test_split) for kind in kinds], np.int64)

    def catalogue(self, listing: Listing) -> Catalogue:
        """Once every file has been read."""
        if self.owns:
            own = [entry for entry in listing.entries if self.owns(entry.path)]
            return catalogue_of(replace(listing, entries=own), self.facts, self.faults)
        check_losses(listing, self.faults)
        check_splits([(e.path, e.split) for e in listing.entries if e.label], listing.root)
        catalogue = catalogue_of(listing, self.facts, self.faults)
        return replace(catalogue, images=catalogue.images.with_twins())

    def protect(self, earlier: Cache, listing: Listing) -> int:
        """Refuse to drop more than a few of the earlier cache's rows unasked. Returns how many go."""
        gone = self._rows_gone(earlier, listing)
        if len(gone) > FEW_ROWS or len(gone) == len(earlier.images):
            # They may only have been renamed.
            before = set(earlier.images.path)
            self.read([e.path for e in listing.entries if e.path not in before], decode=False)
            gone = self._rows_gone(earlier, listing)
        if len(gone) == len(earlier.images) and not self.faults:
            raise FeatcacheError(
                f"{earlier.path} holds another data set ({earlier.header.dataset.name}), with none of "
                "these images. Choose another output, or pass `overwrite`."
            )
        if len(gone) > FEW_ROWS and not self.drop_missing:
            raise FeatcacheError(
                f"{len(gone):,} of the {len(earlier.images):,} images in {earlier.path} are no "
                f"longer listed or readable ({name_some(gone, 3)}). The cache is unchanged. Check "
                "that the source is whole or, to drop them, pass `drop_missing`."
            )
        return len(gone)

    def _rows_gone(self, earlier: Cache, listing: Listing) -> list[str]:
        paths = {entry.path for entry in listing.entries} - set(self.faults)
        hashes = {self.facts[path].sha256 for path in paths if path in self.facts}
        # A changed file takes its old row's place, unless only the cache knows that row's label.
        replaceable = ~earlier.images.labelled | ("label" in listing.columns)
        return [
            path
            for path, sha256, may_change in zip(
                earlier.images.path, earlier.images.sha256, replaceable, strict=True
            )
            if sha256 not in hashes
            and not (path in paths and (may_change or path not in self.facts))
        ]

    def _with_earlier_columns(self, earlier: Cache | None) -> Listing:
        if earlier is None:
            return self.source_listing
        return carried_over(self.source_listing, earlier.images, earlier.classes, self.facts)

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
