"""The labels so far. The file is the truth: every change goes there first, and it is read again
whenever another program has changed it."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from filelock import FileLock

import featcache
from adapters.episodes.dataset import Dataset
from adapters.unlabelled.label_file import CANNOT_TELL, Answer, LabelFile, set_aside_in
from featcache import Cache, FeatcacheError, internal
from featcache.internal import limits, name_some

NO_LABEL = -1


class _Before(NamedTuple):
    """An image's row in the file, if it had one; its label; and the label that it was then given."""

    answer: Answer | None
    label: str
    given: str


class Ledger:
    """What has been answered for each of a cache's rows.

    Attributes:
        classes: They are only ever added to, so that a class keeps its number and its key.
        labels: [rows], each a class's number or -1.
        set_aside: [rows], true where the user could not tell.
        checked: The rows whose label was looked at again.
    """

    def __init__(
        self,
        cache: Cache,
        tables: list[Path],
        columns: featcache.Columns,
        target: str | None = None,
        where: "internal.Where" = None,
    ) -> None:
        if not tables or tables[-1].suffix.lower() not in (".csv", ".tsv"):
            raise FeatcacheError("Name a .csv file to keep the labels in, as the last of `labels`.")
        self._cache, self._columns, self._target, self._where = cache, columns, target, where
        self._answers = internal.answer_column(target, columns)
        self._earlier, self.file = tables[:-1], tables[-1]
        internal.require_folder(self.file.resolve().parent)
        self._file_lock = FileLock(self.file.resolve().with_name(f".{self.file.name}.lock"))
        self._picture = np.unique(cache.images.picture, return_inverse=True)[1]
        self._offered = np.zeros(len(cache.images), bool)
        self._changes: dict[int, dict[int, _Before]] = {}
        self._change_count = 0
        self.classes: list[str] = []
        self.checked: set[int] = set()
        self._table: LabelFile
        self._cache_paths: list[str]
        self._read()

    def dataset(self) -> Dataset:
        """As `fit` would read it from the files."""
        has_rows = any(LabelFile(self.file, self._answers).paths)
        tables = [*self._earlier, self.file] if has_rows else self._earlier
        return Dataset(
            self._cache,
            torch.device("cpu"),
            tables,
            columns=self._columns,
            every_class=True,
            target=self._target,
            where=self._where,
        )

    def allow(self, rows: np.ndarray) -> None:
        self._offered[rows] = True

    def require_offered(self, rows: Iterable[int]) -> None:
        for row in rows:
            if not (0 <= row < len(self._offered) and self._offered[row]):
                raise FeatcacheError(f"Row {row} is not a training image of {self._cache.path}.")

    def refresh(self) -> None:
        if self._stamp != internal.stamp_of(self.file):
            self._read()

    def record(self, labels: Mapping[int, str | None], seen: Mapping[int, str]) -> int:
        self.require_offered(labels)
        with self._file_lock:
            self.refresh()
            given = {row: self._spelled(label) for row, label in labels.items()}
            self._require_unchanged({r: (seen[r], given[r]) for r in given if r in seen})
            paths = self._cache.images.path
            in_file = dict(zip(self._cache_paths, self._table.answers, strict=True))
            before = {r: _Before(in_file.get(paths[r]), self._name(r), given[r]) for r in given}
            answers = {r: Answer(label, "" if label else CANNOT_TELL) for r, label in given.items()}
            self._write(answers, given)
        self.checked |= {row for row, was in before.items() if was.label}
        self._change_count += 1
        self._changes[self._change_count] = before
        return self._change_count

    def undo(self, change: int | None) -> None:
        change = max(self._changes, default=0) if change is None else change
        if change not in self._changes:
            raise FeatcacheError("There is nothing to undo.")
        before = self._changes[change]
        with self._file_lock:
            self.refresh()
            self._require_unchanged({row: (was.given,) for row, was in before.items()})
            answers = {row: was.answer for row, was in before.items()}
            self._write(answers, {row: was.label for row, was in before.items()})
        self.checked -= before.keys()
        del self._changes[change]

    def _name(self, row: int) -> str:
        return "" if self.labels[row] == NO_LABEL else self.classes[self.labels[row]]

    def _spelled(self, label: str | None) -> str:
        """As the class is already spelled, or else as a new class that `fit` will accept."""
        if label is None or label in self.classes:
            return label or ""
        name = " ".join(label.split())
        if not name or not name.isprintable() or "|" in name:
            raise FeatcacheError("A class needs a name, of printable characters other than |.")
        if internal.GAP.fullmatch(name):
            raise FeatcacheError(
                f"A table takes {name!r} for no label. Give the class another name."
            )
        limits.refuse_past(
            limits.MAX_NAME_CHARACTERS, len(name), "characters in one name", self.file
        )
        if same := internal.same_but_for_case(name, self.classes):
            return same
        if meant := internal.likely_slip_for(name, self.classes):
            raise FeatcacheError(f"There is no class {name!r}. Did you mean {meant!r}?")
        return name

    def _require_unchanged(self, expected: Mapping[int, tuple[str, ...]]) -> None:
        if changed := [row for row, labels in expected.items() if self._name(row) not in labels]:
            paths = name_some(self._cache.images.path[changed], 3)
            raise FeatcacheError(f"{paths} got another label meanwhile, so nothing was changed.")

    def _write(self, answers: Mapping[int, Answer | None], labels: Mapping[int, str]) -> None:
        paths = self._cache.images.path
        self._stamp: object = "unknown, should the write fail"
        by_path = {paths[row]: answer for row, answer in answers.items()}
        self._cache_paths = self._table.save(by_path, self._cache_paths)
        self._stamp = internal.stamp_of(self.file)
        for row, label in labels.items():
            if label and label not in self.classes:
                self.classes.append(label)
            self.labels[row] = self.classes.index(label) if label else NO_LABEL
            self.set_aside[row] = answers[row] == ("", CANNOT_TELL)

    def _read(self) -> None:
        stamp = internal.stamp_of(self.file)
        table, dataset = LabelFile(self.file, self._answers), self.dataset()
        self.classes += [label for label in dataset.labels if label not in self.classes]
        numbers = np.array([*map(self.classes.index, dataset.labels), NO_LABEL])
        # Whichever copy of a picture has the label, none of them is offered again.
        of_picture = np.full(len(self._picture), NO_LABEL)
        np.maximum.at(of_picture, self._picture, numbers[dataset.images.label])
        self.labels = of_picture[self._picture]
        self.set_aside = set_aside_in(self._cache, [*self._earlier, self.file], self._answers)
        self._cache_paths = internal.paths_in(self._cache, table.paths)
        self._stamp, self._table = stamp, table
