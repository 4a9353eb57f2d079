"""The one table of images. Sources are read into it, and a cache's rows align on it."""

import hashlib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from featcache.errors import FeatcacheError, name_some
from featcache.table.spelling import comparable, natural_order
from featcache.table.twins import FINGERPRINT_BYTES, components, first_twins

UNLABELLED = -1
NO_ROW = -1
# In place of a descriptive cell that no table gave. An empty cell may say something: "no finding".
NO_ENTRY = "(no entry)"
SPLITS = ("train", "val", "test")
ROLES = ("label", "split", "group")
OWN_NAMES = ("path", *ROLES, "sha256")
ROW_ARRAYS = ("path", "label", "split", "group", "sha256", "picture", "fingerprint", "picked")


class Skipped(NamedTuple):
    path: str
    reason: str


@dataclass(frozen=True, eq=False)
class Table:
    """A row for each image, and an array for each column. An empty cell means none.

    Attributes:
        label: A number among the `classes`, or UNLABELLED. `label_names` has them as text.
        columns: The descriptive columns, such as sex or site, as text or NO_ENTRY.
        stated: Those of label, split and group that the table speaks of, even to say "none".
        sha256, fingerprint: Empty, and zeros, until the files have been read.
        picture: The same for copies and twins: the lowest `sha256` among them.
        picked: False for a row that `where` left out. It still ties others together.
    """

    path: np.ndarray
    label: np.ndarray
    split: np.ndarray
    group: np.ndarray
    classes: tuple[str, ...]
    columns: Mapping[str, np.ndarray]
    stated: frozenset[str]
    sha256: np.ndarray
    picture: np.ndarray
    fingerprint: np.ndarray
    picked: np.ndarray

    @classmethod
    def of(
        cls,
        path: Iterable[str],
        *,
        label: Iterable[str] | None = None,
        split: Iterable[str] | None = None,
        group: Iterable[str] | None = None,
        columns: Mapping[str, Iterable[str]] | None = None,
        classes: Iterable[str] = (),
    ) -> "Table":
        """A table from columns of text. Labels that are not among `classes` follow those."""
        paths = texts(path)
        empty = np.full(len(paths), "", object)
        bare = cls(
            path=paths,
            label=np.full(len(paths), UNLABELLED),
            split=empty,
            group=empty,
            classes=tuple(dict.fromkeys(classes)),
            columns={},
            stated=frozenset(),
            sha256=empty,
            picture=empty,
            fingerprint=np.zeros((len(paths), FINGERPRINT_BYTES), np.uint8),
            picked=np.ones(len(paths), bool),
        )
        roles = zip(ROLES, (label, split, group), strict=True)
        given = {role: cells for role, cells in roles if cells is not None}
        # As in pandas, a further column called `label` becomes `label.1`.
        for name, cells in (columns or {}).items():
            given[f"{name}.1" if name in OWN_NAMES else name] = cells
        return bare.with_cells(**given)

    @classmethod
    def joined(cls, tables: Sequence["Table"]) -> "Table":
        """The tables' rows, one after another. A column that only some have has NO_ENTRY in the rest."""
        classes = tuple(dict.fromkeys(name for table in tables for name in table.classes))
        all_names = [name for table in tables for name in table.columns]
        tables = [table.with_classes(classes).spelled_as(all_names) for table in tables]
        arrays = {name: np.concatenate([getattr(t, name) for t in tables]) for name in ROW_ARRAYS}
        names = dict.fromkeys(name for table in tables for name in table.columns)
        return cls(
            **arrays,
            classes=classes,
            columns={name: np.concatenate([t._entries(name) for t in tables]) for name in names},
            stated=frozenset().union(*(table.stated for table in tables)),
        )

    def __len__(self) -> int:
        return len(self.path)

    @property
    def digest(self) -> str:
        """Stands for the set of files, whatever their names and order."""
        return hashlib.sha256("".join(sorted(set(self.sha256))).encode()).hexdigest()

    # Columns as text

    @property
    def label_names(self) -> np.ndarray:
        return texts([*self.classes, ""])[self.label]

    @property
    def column_names(self) -> list[str]:
        """Of every column that the table speaks of, apart from the path."""
        return [*(role for role in ROLES if role in self.stated), *self.columns]

    def column(self, name: str) -> np.ndarray:
        """Any column as text, which is empty wherever there is no value."""
        entries = self._entries(name)
        return entries if name in ROLES else np.where(entries == NO_ENTRY, "", entries)

    def _entries(self, name: str) -> np.ndarray:
        if name in ROLES:
            return self.label_names if name == "label" else np.asarray(getattr(self, name))
        return self.columns[name] if name in self.columns else np.full(len(self), NO_ENTRY, object)

    # Other tables made from this one

    def take(self, rows: np.ndarray) -> "Table":
        """Those rows, given by number or as a mask."""
        arrays = {name: getattr(self, name)[rows] for name in ROW_ARRAYS}
        columns = {name: cells[rows] for name, cells in self.columns.items()}
        return replace(self, **arrays, columns=columns)

    def with_cells(self, /, **cells: Iterable[str]) -> "Table":
        """Replace or add whole columns. A new label becomes a new class."""
        given = {name: texts(values) for name, values in cells.items()}
        described = {name: values for name, values in given.items() if name not in OWN_NAMES}
        table = replace(
            self,
            path=given.get("path", self.path),
            split=given.get("split", self.split),
            group=given.get("group", self.group),
            columns={**self.columns, **described},
            stated=self.stated.union(role for role in ROLES if role in given),
        )
        return table._with_labels(given["label"], self.classes) if "label" in given else table

    def without(self, names: Collection[str]) -> "Table":
        """The table that says nothing of those columns."""
        emptied = self.with_cells(**{role: [""] * len(self) for role in ROLES if role in names})
        columns = {name: cells for name, cells in self.columns.items() if name not in names}
        return replace(emptied, columns=columns, stated=self.stated.difference(names))

    def spelled_as(self, names: Iterable[str]) -> "Table":
        """The same table, in which a column `Sex` is called `sex` if that comes first among `names`."""
        spelling: dict[str, str] = {}
        for name in names:
            spelling.setdefault(name.casefold(), name)
        columns = {spelling.get(n.casefold(), n): cells for n, cells in self.columns.items()}
        return replace(self, columns=columns) if len(columns) == len(self.columns) else self

    def with_classes(self, first: Iterable[str]) -> "Table":
        """The same labels. The classes are `first`, and then any other that a row has."""
        return self._with_labels(self.label_names, first)

    def with_hashes(self, sha256: Iterable[str], fingerprint: np.ndarray | None = None) -> "Table":
        """The same rows once their files are read. Only `with_twins` compares the fingerprints."""
        hashes = texts(sha256)
        fingerprint = self.fingerprint if fingerprint is None else fingerprint
        return replace(self, sha256=hashes, picture=hashes, fingerprint=fingerprint)

    def with_twins(self) -> "Table":
        """The same table, with `picture` worked out from the fingerprints."""
        hashes, hash_of_row = numbered(self.sha256)
        # A copy from a cache of format 1 has no fingerprint.
        fingerprints = np.zeros((len(hashes), FINGERPRINT_BYTES), np.uint8)
        known = self.fingerprint.any(1)
        fingerprints[hash_of_row[known]] = self.fingerprint[known]
        return replace(
            self,
            fingerprint=fingerprints[hash_of_row],
            picture=hashes[first_twins(fingerprints)][hash_of_row],
        )

    def overlay(self, top: "Table", rows: np.ndarray, clearing: Collection[str] = ()) -> "Table":
        """This table, with the cells of `top` laid over its own.

        rows: for each row here, the row of `top` that covers it, or NO_ROW.
        clearing: the columns in which an empty cell of `top` counts. Elsewhere it changes nothing.
        """
        covered = np.flatnonzero(rows != NO_ROW)
        cells = {}
        for name in top.column_names:
            cells[name] = self._entries(name).copy()
            below, laid = cells[name][covered], top._entries(name)[rows[covered]]
            empty_counts = (below == NO_ENTRY) | (name in clearing)
            counts = np.where(laid == "", empty_counts, laid != NO_ENTRY)
            cells[name][covered[counts]] = laid[counts]
        return self.with_cells(**cells)

    def without_disagreements(self, image: np.ndarray) -> tuple["Table", list[str]]:
        """Drop each descriptive cell that another row of the same image contradicts.

        image: for each row, one row that stands for its image. Also returns the columns affected.
        """
        emptied = {}
        for name, cells in self.columns.items():
            filled = np.flatnonzero(self.column(name) != "")
            last_value = np.full(len(self), "", object)
            last_value[image[filled]] = cells[filled]
            contradicted = image[filled][cells[filled] != last_value[image[filled]]]
            if len(contradicted):
                emptied[name] = np.where(np.isin(image, contradicted), NO_ENTRY, cells)
        return self.with_cells(**emptied), list(emptied)

    def _with_labels(self, names: np.ndarray, first: Iterable[str]) -> "Table":
        classes = list(dict.fromkeys(first))
        classes += sorted(set(names) - {"", *classes}, key=natural_order)
        number = {"": UNLABELLED} | {name: at for at, name in enumerate(classes)}
        label = np.fromiter(map(number.__getitem__, names), np.int64, len(names))
        return replace(self, label=label, classes=tuple(classes))

    # What each row is for

    @property
    def labelled(self) -> np.ndarray:
        """Mask of the picked rows that have a label."""
        return np.asarray((self.label != UNLABELLED) & self.picked)

    @property
    def training(self) -> np.ndarray:
        """Mask of the labelled images that a support set may come from."""
        return np.asarray(self.labelled & ((self.split == "train") | (self.split == "")))

    @property
    def test_split(self) -> str | None:
        """`test`, or `val` where no test image has a label."""
        labelled_splits = set(self.split[self.label != UNLABELLED])
        return next((name for name in ("test", "val") if name in labelled_splits), None)

    def in_split(self, split: str | None) -> np.ndarray:
        return np.asarray(self.split == split)

    # Which rows must stay together

    @cached_property
    def patient(self) -> np.ndarray:
        """`group` in one spelling, so that `P1` is `p1`. Compare these, and show those."""
        spelling = {group: comparable(group) for group in set(self.group)}
        return texts(spelling[group] for group in self.group)

    def units(self) -> np.ndarray:
        """A number for each row. A unit is a patient's images, joined with all their copies.

        Units are numbered in order of their lowest hash, so neither names nor row order matter.
        Index the result, and do not `take` first: a row that is left out may tie two others.
        """
        return self._units

    @cached_property
    def _units(self) -> np.ndarray:
        pictures, picture = numbered(self.picture)
        named = self.patient != ""
        if not named.any():
            return picture
        patients, patient = numbered(self.patient[named])
        # A graph of the pictures and then the patients, in which each row is a link.
        unit = components(len(pictures) + len(patients), picture[named], len(pictures) + patient)
        _, lowest_picture = np.unique(unit, return_index=True)
        return np.unique(lowest_picture[unit[picture]], return_inverse=True)[1]

    def overlapping(self, held_out: np.ndarray) -> np.ndarray:
        """Mask of the rows that share a unit with those under the mask `held_out`."""
        return np.isin(self.units(), self.units()[held_out])

    def overlapping_other(self, other: "Table") -> np.ndarray:
        """Mask of the rows that share a unit with any image of another table."""
        both = Table.joined([self, other]).with_twins()
        return both.overlapping(np.arange(len(both)) >= len(self))[: len(self)]

    def leaking(self) -> np.ndarray:
        """Mask of the images outside the test split that share a unit with it."""
        in_test = self.in_split(self.test_split)
        return np.asarray(self.overlapping(in_test) & ~in_test) if in_test.any() else in_test

    def conflicting(self) -> np.ndarray:
        """Mask of the pictures that are filed under more than one label."""
        has_label = self.label != UNLABELLED
        pairs = set(zip(self.picture[has_label], self.label[has_label].tolist(), strict=True))
        label_counts = Counter(picture for picture, _ in pairs)
        return member(self.picture, {picture for picture, n in label_counts.items() if n > 1})

    def distinct_rows(self, mask: np.ndarray) -> np.ndarray:
        """One picked row for each picture under the mask, in order of hash."""
        rows = np.flatnonzero(mask & self.picked)
        # Of two copies, take one with a patient, however the rows are ordered.
        rows = rows[np.lexsort((self.sha256[rows], self.patient[rows] == ""))]
        rows = rows[np.unique(self.picture[rows], return_index=True)[1]]
        return np.asarray(rows[np.argsort(self.sha256[rows])])

    def eligible_rows(self) -> np.ndarray:
        """The training images that a support set may hold, each once, in order of hash."""
        return self.distinct_rows(self.training & ~self.conflicting() & ~self.leaking())


def check_splits(table: Table, where: object) -> None:
    """Refuse a table in which only some of the labelled images have a split."""
    without = table.path[table.labelled & (table.split == "")]
    if 0 < len(without) < table.labelled.sum():
        raise FeatcacheError(
            f"{where}: some labelled images have a split, but not {name_some(without, 3)}. "
            "Give every one a split, or none."
        )


def texts(values: Iterable[str]) -> np.ndarray:
    """A column of text."""
    if isinstance(values, np.ndarray):
        return values.astype(object, copy=False)
    return np.fromiter(values, object)


def rows_of(keys: Iterable[object], among: Iterable[object]) -> np.ndarray:
    """For each key, its last row in `among`, or NO_ROW."""
    row_of = {key: row for row, key in enumerate(among)}
    return np.fromiter((row_of.get(key, NO_ROW) for key in keys), np.int64)


def numbered(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The different texts in order, and each value's number among them. np.unique is slower."""
    distinct = texts(sorted(set(values)))
    return distinct, rows_of(values, distinct)


def member(values: Iterable[object], of: Iterable[object]) -> np.ndarray:
    """np.isin for strings, in linear time."""
    known = set(of)
    return np.fromiter((value in known for value in values), bool)
