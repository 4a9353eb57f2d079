"""Joins a source's listing to what reading its files has shown."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from featcache.catalogue.table import SPLITS, UNLABELLED, ImageTable, Skipped
from featcache.catalogue.twins import FINGERPRINT_BYTES
from featcache.errors import FeatcacheError, name_some
from featcache.sources.groups import NOBODY, one_patient_code
from featcache.sources.listing import Entry, Listing

MOST_SKIPPED = 0.1


class FileFacts(NamedTuple):
    """`stamp` changes when the file does. `fingerprint` is empty until it has been decoded."""

    stamp: str
    sha256: str
    patient: str
    fingerprint: bytes


@dataclass(frozen=True)
class Catalogue:
    """The usable images, in the cache's row order, and the files that could not be read."""

    images: ImageTable
    skipped: list[Skipped]
    notes: list[str]


def catalogue_of(
    listing: Listing, facts: Mapping[str, FileFacts], faults: Mapping[str, str]
) -> Catalogue:
    """Each listed path is in `faults`, with the reason, or else in `facts`."""
    index = {label: at for at, label in enumerate(listing.labels)}
    rank = {split: at for at, split in enumerate(("", *SPLITS))}
    # By split, then hash: a split reads as one block, and the order says nothing of file names.
    usable = sorted(
        (entry for entry in listing.entries if entry.path not in faults),
        key=lambda e: (rank[e.split], facts[e.path].sha256, index.get(e.label, UNLABELLED), e.path),
    )
    found = [facts[entry.path] for entry in usable]
    patients, notes = [file.patient * listing.takes_patient_ids for file in found], []
    if count := patients.count(NOBODY):
        patients = ["" if patient == NOBODY else patient for patient in patients]
        notes.append(
            f"The patient id of {count:,} DICOM files is a placeholder, such as 'Anonymous'. It is "
            "set aside, and is no group."
        )
    if one_patient_code(patients):
        patients = [""] * len(patients)
        notes.append("Every DICOM file has the same patient id, so it is not taken as a group.")
    fingerprints = b"".join(file.fingerprint.ljust(FINGERPRINT_BYTES, b"\0") for file in found)
    images = ImageTable(
        path=np.array([entry.path for entry in usable], object),
        sha256=np.array([file.sha256 for file in found], object),
        label=np.array([index.get(entry.label, UNLABELLED) for entry in usable], np.int64),
        split=np.array([entry.split for entry in usable], object),
        group=np.array([e.group or p for e, p in zip(usable, patients, strict=True)], object),
        fingerprint=np.frombuffer(fingerprints, np.uint8).reshape(-1, FINGERPRINT_BYTES),
    )
    skipped = {Skipped(e.path, faults[e.path]) for e in listing.entries if e.path in faults}
    return Catalogue(images, sorted(skipped), notes)


def check_losses(listing: Listing, faults: Mapping[str, str]) -> None:
    """A few bad files are normal. Many, or a whole class, would change the task."""
    lost = [entry for entry in listing.entries if entry.path in faults]
    left = {entry.label for entry in listing.entries if entry.path not in faults}
    emptied = sorted({entry.label for entry in lost} - left - {""})
    if len(lost) > MOST_SKIPPED * len(listing.entries):
        loss = f"at least {len(lost)} of {len(listing.entries)} files cannot be used, over a tenth"
    elif emptied:
        loss = f"no image of the class {name_some(emptied)} can be used"
        lost = [entry for entry in lost if entry.label in emptied]
    else:
        return
    reason = Counter(faults[entry.path] for entry in lost).most_common(1)[0][0]
    example = next(entry.path for entry in lost if faults[entry.path] == reason)
    raise FeatcacheError(
        f"{listing.root}: {loss}. For instance {example}: {reason}. Mend the files, check `root`, "
        "or leave them out with `exclude`."
    )


def first_per_class(
    listing: Listing,
    images: ImageTable,
    count: int,
    unusable: Callable[[list[str]], set[str]],
) -> Listing:
    """Keep the first `count` eligible training images of each class, in order of hash.

    `unusable` decodes some paths, and returns those that fail. They stay in, to be reported, but do
    not use up their class's count.
    """
    eligible = images.eligible_rows()
    waiting: dict[int, list[str]] = {label: [] for label in images.label[images.training].tolist()}
    for row in eligible:
        waiting[int(images.label[row])].append(images.path[row])
    if emptied := [listing.labels[label] for label, paths in waiting.items() if not paths]:
        raise FeatcacheError(
            f"`train_per_class` would keep no training image of {name_some(emptied)}: each has two "
            "labels, or shares its picture or its group with a test image."
        )
    kept: set[tuple[str, str]] = set()
    lacking = dict.fromkeys(waiting, count)
    while tried := [(label, path) for label, n in lacking.items() for path in waiting[label][:n]]:
        failed = unusable([path for _, path in tried])
        kept |= {(path, listing.labels[label]) for label, path in tried}
        waiting = {label: paths[lacking[label] :] for label, paths in waiting.items()}
        lacking = dict.fromkeys(waiting, 0) | Counter(label for label, p in tried if p in failed)
    training = set(images.path[images.training])

    def stays(entry: Entry) -> bool:
        cut = entry.path in training and entry.split in ("", "train")
        return not cut or (entry.path, entry.label) in kept

    return replace(listing, entries=list(filter(stays, listing.entries)))


def carried_over(
    listing: Listing, earlier: ImageTable, classes: Sequence[str], facts: Mapping[str, FileFacts]
) -> Listing:
    """Fill the columns that the source says nothing about from an earlier cache's rows.

    A file is known by its hash or, until it has been read, by its path.
    """
    labels = np.array([*classes, ""], object)[earlier.label]
    columns = {"label": labels, "split": earlier.split, "group": earlier.group}
    columns = {name: c for name, c in columns.items() if name not in listing.columns and any(c)}
    if not columns:
        return listing
    by_path = {path: row for row, path in enumerate(earlier.path)}
    by_hash = {sha256: row for row, sha256 in enumerate(earlier.sha256)}

    def filled(entry: Entry) -> Entry:
        row, file = by_path.get(entry.path), facts.get(entry.path)
        if file and (row is None or earlier.sha256[row] != file.sha256):
            # A file that has changed is still of its patient and split, but needs a new look.
            row = by_hash.get(file.sha256, None if "label" in columns else row)
        if row is None:
            return entry
        return entry._replace(**{name: column[row] for name, column in columns.items()})

    return replace(listing, entries=list(map(filled, listing.entries)))
