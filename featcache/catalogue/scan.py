"""Turns a source's listing into the catalogue, by hashing every file."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np

from featcache.catalogue.overlap import drawable_rows
from featcache.catalogue.table import SPLITS, UNLABELLED, ImageTable, Skipped, member, scored_split
from featcache.console import progress
from featcache.errors import FeatcacheError, UnreadableImageError, name_some
from featcache.pixels.decode import read_image_bytes
from featcache.pixels.dicom import is_dicom, patient_code
from featcache.sources.listing import Entry, Listing

MOST_SKIPPED = 0.1
HASHING_THREADS = 8
FILES_PER_JOB = 64


@dataclass(frozen=True)
class Catalogue:
    """The images to encode, in the cache's row order, and the files that could not be read."""

    root: Path
    labels: list[str]
    images: ImageTable
    skipped: list[Skipped]
    listed: int

    @property
    def test_split(self) -> str | None:
        return self.images.test_split

    def without(self, reasons: Mapping[str, str]) -> "Catalogue":
        """Move the images with those hashes to the skipped files."""
        if not reasons:
            return self
        failed = member(self.images.sha256, set(reasons))
        gone = self.images.take(failed)
        newly = [Skipped(p, reasons[h]) for p, h in zip(gone.path, gone.sha256, strict=True)]
        return replace(self, images=self.images.take(~failed), skipped=sorted(self.skipped + newly))

    def can_lose(self, more: int) -> bool:
        return len(self.skipped) + more <= MOST_SKIPPED * self.listed

    def check_losses(self) -> None:
        """A few bad files are normal. Many, or a whole class, would change the task."""
        present = set(self.images.label.tolist())
        emptied = [label for at, label in enumerate(self.labels) if at not in present]
        if not self.can_lose(0):
            loss = f"{len(self.skipped)} of {self.listed} files cannot be used, over a tenth"
        elif emptied:
            loss = f"no image of the class {name_some(emptied)} can be used"
        else:
            return
        reason = Counter(file.reason for file in self.skipped).most_common(1)[0][0]
        example = next(file.path for file in self.skipped if file.reason == reason)
        raise FeatcacheError(
            f"{self.root}: {loss}. For instance {example}: {reason}. Mend the files, check --root, "
            "or leave them out with --exclude."
        )

    def keep_per_class(self, count: int, usable: Callable[[str, str], bool]) -> "Catalogue":
        """Keep the first `count` drawable training images of each class, in order of hash."""
        images = self.images
        keep, drawable = ~images.training, drawable_rows(images)

        def keep_first(label: int) -> None:
            kept = 0
            for row in drawable[images.label[drawable] == label]:
                if kept == count:
                    return
                # An unreadable file stays in, to be reported, but does not use up the class's count.
                keep[row] = True
                kept += usable(images.path[row], images.sha256[row])

        with ThreadPoolExecutor(HASHING_THREADS) as threads:
            list(threads.map(keep_first, range(len(self.labels))))
        return replace(self, images=images.take(keep), listed=self.listed - int((~keep).sum()))

    def share(self, owns: Callable[[str], bool]) -> "Share":
        images = self.images.take(np.fromiter(map(owns, self.images.path), bool))
        skipped = [file for file in self.skipped if owns(file.path)]
        return Share(self.root, self.labels, images, skipped, self.listed, self.test_split)


@dataclass(frozen=True)
class Share(Catalogue):
    """A shard's files. They may lack a split or a class, so the run that assembles judges losses."""

    test_split_of_all: str | None

    @property
    def test_split(self) -> str | None:
        return self.test_split_of_all

    def can_lose(self, more: int) -> bool:
        return True

    def check_losses(self) -> None:
        pass


def scan(listing: Listing) -> Catalogue:
    images, skipped = _tabulate(listing, listing.entries)
    catalogue = Catalogue(listing.root, listing.labels, images, skipped, len(listing.entries))
    catalogue.check_losses()
    return catalogue


def scan_share(listing: Listing, owns: Callable[[str], bool]) -> Share:
    """Opens no file that it does not own."""
    images, skipped = _tabulate(listing, [entry for entry in listing.entries if owns(entry.path)])
    test_split = scored_split({entry.split for entry in listing.entries if entry.label})
    return Share(listing.root, listing.labels, images, skipped, len(listing.entries), test_split)


def _tabulate(listing: Listing, entries: list[Entry]) -> tuple[ImageTable, list[Skipped]]:
    index = {label: at for at, label in enumerate(listing.labels)}
    rows, skipped = [], []
    with progress("Hashing", len(entries), "files") as advance:
        for entry, found in zip(entries, _identify_all(listing.root, entries), strict=True):
            if isinstance(found, UnreadableImageError):
                skipped.append(Skipped(entry.path, str(found)))
            else:
                sha256, patient = found
                label = index.get(entry.label, UNLABELLED)
                rows.append((entry.path, sha256, label, entry.split, entry.group or patient))
            advance(1)
    # By split, then hash: a split reads as one block, and the order says nothing of file names.
    rank = {split: at for at, split in enumerate(("", *SPLITS))}
    rows.sort(key=lambda row: (rank[row[3]], row[1], row[2], row[0]))
    path, sha256s, labels, split, group = (
        np.array([row[at] for row in rows], dtype=object) for at in range(5)
    )
    return ImageTable(path, sha256s, labels.astype(np.int64), split, group), skipped


def _identify_all(
    root: Path, listed: list[Entry]
) -> Iterator[tuple[str, str] | UnreadableImageError]:
    def identify(entries: list[Entry]) -> list[tuple[str, str] | UnreadableImageError]:
        return [_identify(root / entry.path) for entry in entries]

    entries = iter(listed)
    with ThreadPoolExecutor(HASHING_THREADS) as threads:
        # A round at a time, so that Ctrl-C does not wait for the whole data set.
        while jobs := [
            job for _ in range(HASHING_THREADS) if (job := list(islice(entries, FILES_PER_JOB)))
        ]:
            for results in threads.map(identify, jobs):
                yield from results


def _identify(path: Path) -> tuple[str, str] | UnreadableImageError:
    """The file's hash, and its patient's code if it names one."""
    try:
        data = read_image_bytes(path)
    except UnreadableImageError as error:
        return UnreadableImageError(str(error))  # without the frames that the original keeps alive
    return hashlib.sha256(data).hexdigest(), patient_code(data) if is_dicom(data) else ""
