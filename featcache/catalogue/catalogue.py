"""Joins a source's listing to what reading its files has shown."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from featcache.errors import FeatcacheError, name_some
from featcache.sources.patients import NOBODY, one_patient_code
from featcache.table.table import NO_ROW, SPLITS, Skipped, Table, member, rows_of
from featcache.table.twins import FINGERPRINT_BYTES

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

    images: Table
    skipped: list[Skipped]
    notes: list[str]


def catalogue_of(
    listed: Table,
    facts: Mapping[str, FileFacts],
    faults: Mapping[str, str],
    takes_patient_ids: bool,
) -> Catalogue:
    """Each listed path is in `faults`, with the reason, or else in `facts`."""
    is_lost = member(listed.path, faults)
    skipped = sorted({Skipped(path, faults[path]) for path in listed.path[is_lost]})
    images = listed.take(~is_lost)
    files = [facts[path] for path in images.path]
    fingerprints = b"".join(file.fingerprint.ljust(FINGERPRINT_BYTES, b"\0") for file in files)
    images = images.with_hashes(
        (file.sha256 for file in files),
        np.frombuffer(fingerprints, np.uint8).reshape(-1, FINGERPRINT_BYTES),
    )
    notes: list[str] = []
    if takes_patient_ids:
        patients, notes = _usable_patient_ids([file.patient for file in files])
        images = images.with_cells(group=np.where(images.group == "", patients, images.group))
    return Catalogue(images.take(_cache_order(images)), skipped, notes)


def _usable_patient_ids(patients: list[str]) -> tuple[np.ndarray, list[str]]:
    """DICOM files' patient ids, without those that anonymising has left; and notes on them."""
    notes = []
    if count := patients.count(NOBODY):
        patients = ["" if patient == NOBODY else patient for patient in patients]
        notes.append(
            f"The patient id of {count:,} DICOM files is a placeholder, such as 'Anonymous'. It is "
            "set aside, and is no group."
        )
    if one_patient_code(patients):
        patients = [""] * len(patients)
        notes.append("Every DICOM file has the same patient id, so it is not taken as a group.")
    return np.array(patients, object), notes


def _cache_order(images: Table) -> np.ndarray:
    """By split, then hash: a split reads as one block, and the order says nothing of file names."""
    split_rank = rows_of(images.split, ("", *SPLITS)).tolist()
    keys = list(zip(split_rank, images.sha256, images.label.tolist(), images.path, strict=True))
    return np.array(sorted(range(len(images)), key=keys.__getitem__), np.int64)


def check_losses(listed: Table, faults: Mapping[str, str], root: object) -> None:
    """A few bad files are normal. Many, or a whole class, would change the task."""
    is_lost, labels = member(listed.path, faults), listed.label_names
    emptied = sorted(set(labels[is_lost]) - set(labels[~is_lost]) - {""})
    if is_lost.sum() > MOST_SKIPPED * len(listed):
        loss = f"at least {is_lost.sum()} of {len(listed)} files cannot be used, over a tenth"
    elif emptied:
        loss = f"no image of the class {name_some(emptied)} can be used"
        is_lost &= member(labels, emptied)
    else:
        return
    lost = listed.path[is_lost]
    reason = Counter(faults[path] for path in lost).most_common(1)[0][0]
    example = next(path for path in lost if faults[path] == reason)
    raise FeatcacheError(
        f"{root}: {loss}. For instance {example}: {reason}. Mend the files, check `root`, "
        "or leave them out with `exclude`."
    )


def first_per_class(
    listed: Table, images: Table, count: int, unusable: Callable[[list[str]], set[str]]
) -> Table:
    """Keep the first `count` eligible training images of each class, in order of hash.

    `images` are the listed ones, with their hashes. `unusable` decodes some paths, and returns those
    that fail. They stay in, to be reported, but do not use up their class's count.
    """
    labels = images.label_names
    waiting: dict[str, list[str]] = {label: [] for label in labels[images.training]}
    for row in images.eligible_rows():
        waiting[labels[row]].append(images.path[row])
    if emptied := [label for label, paths in waiting.items() if not paths]:
        raise FeatcacheError(
            f"`train_per_class` would keep no training image of {name_some(emptied)}: each has two "
            "labels, or shares its picture or its group with a test image."
        )
    kept: set[tuple[str, str]] = set()
    lacking = dict.fromkeys(waiting, count)
    while tried := [(path, label) for label, n in lacking.items() for path in waiting[label][:n]]:
        failed = unusable([path for path, _ in tried])
        kept.update(tried)
        waiting = {label: paths[lacking[label] :] for label, paths in waiting.items()}
        lacking = dict.fromkeys(waiting, 0) | Counter(label for p, label in tried if p in failed)
    may_go = member(listed.path, images.path[images.training]) & member(listed.split, ("", "train"))
    is_kept = member(zip(listed.path, listed.label_names, strict=True), kept)
    return listed.take(is_kept | ~may_go)


def with_earlier_cells(listed: Table, earlier: Table, facts: Mapping[str, FileFacts]) -> Table:
    """Fill the columns that the source says nothing about from an earlier cache's rows.

    A file is known by its hash or, until it has been read, by its path.
    """
    earlier = earlier.spelled_as(listed.columns)
    empty = [name for name in earlier.column_names if not any(earlier.column(name))]
    carried = earlier.without([*listed.column_names, *empty])
    if not carried.column_names:
        return listed
    hashes = np.array([facts[path].sha256 if path in facts else "" for path in listed.path], object)
    by_path, by_hash = rows_of(listed.path, earlier.path), rows_of(hashes, earlier.sha256)
    is_unchanged = (by_path != NO_ROW) & ((hashes == "") | (hashes == earlier.sha256[by_path]))
    rows = np.where(is_unchanged, by_path, by_hash)
    # A file that has changed is still of its patient and split, but its label needs a new look.
    changed = np.where(rows == NO_ROW, by_path, NO_ROW)
    return listed.overlay(carried, rows).overlay(carried.without(["label"]), changed)
