"""The CSV that keeps a user's labels. Whatever else they have written in it stays."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

import featcache
from featcache import FeatcacheError, internal

CANNOT_TELL = "cannot tell"


class Answer(NamedTuple):
    """The cells `label` and `status` of one image. With neither, it has not been looked at."""

    label: str = ""
    status: str = ""


class LabelFile:
    """The file as it is now. Its first row must name the columns `path` and `label`.

    Under a target, the answers go in another `column`, since `label` is the cache's own.
    """

    def __init__(self, path: Path, column: str = "label") -> None:
        self.path, self._label_column = path, column
        self._file = internal.EditableCsv.read(path) if path.exists() else internal.EditableCsv()
        if not any(cell.strip() for row in self._file.rows for cell in row):
            self._file = internal.EditableCsv([["path", internal.guarded(self._label_column)]])
        self._header, *self._rows = self._file.rows
        if self._column("path") is None or self._column("label") is None:
            raise FeatcacheError(
                f"Labels are saved in {path}, so its first row must name the columns path and "
                f"{self._label_column}. To start from it and leave it as it is, name a new file "
                "after it, with `labels`."
            )

    @property
    def paths(self) -> list[str]:
        """Of each row, as they were typed."""
        return [self._cell(row, "path") for row in self._rows]

    @property
    def answers(self) -> list[Answer]:
        return [Answer(self._cell(row, "label"), self._cell(row, "status")) for row in self._rows]

    def save(self, answers: Mapping[str, Answer | None], cache_paths: list[str]) -> list[str]:
        """Returns once they are on disk. None takes back a row that has no cell of the user's own.

        cache_paths: what the cache calls each of `paths`. Returns the same for the new rows.
        """
        if self._column("status") is None and any(a and a.status for a in answers.values()):
            self._header.append("status")
            self._rows = [row and self._fill(row) for row in self._rows]
        rows = []
        for row, path in zip(self._rows, cache_paths, strict=True):
            if path in answers:
                self._fill(row, **(answers[path] or Answer())._asdict())
            if answers.get(path, True) or sum(map(bool, row)) > 1:
                rows.append((row, path))
        listed = set(cache_paths)
        for path, answer in answers.items():
            if answer and path not in listed:
                rows.append((self._fill([], path=path, **answer._asdict()), path))
        self._rows = [row for row, _ in rows]
        self._file.rows = [self._header, *self._rows]
        internal.write_text(self.path, self._file.text())
        return [path for _, path in rows]

    def _column(self, name: str) -> int | None:
        names = [each.strip().casefold() for each in self._header]
        name = self._label_column.casefold() if name == "label" else name
        return names.index(name) if name in names else None

    def _cell(self, row: list[str], name: str) -> str:
        at = self._column(name)
        return "" if at is None or at >= len(row) else internal.unguarded(row[at].strip())

    def _fill(self, row: list[str], **cells: str) -> list[str]:
        row += [""] * (len(self._header) - len(row))
        for name, text in cells.items():
            at = self._column(name)
            is_users_own = name == "status" and self._cell(row, name) not in ("", CANNOT_TELL)
            if at is not None and (text or not is_users_own):
                row[at] = internal.guarded(text)
        return row


def set_aside_in(
    cache: featcache.Cache, tables: Sequence[Path], column: str = "label"
) -> np.ndarray:
    """Mask of the cache's rows that were answered "cannot tell"."""
    paths: set[str] = set()
    for table in tables:
        with suppress(FeatcacheError):  # a table of another kind has no such answer
            file = LabelFile(table, column)
            rows = zip(internal.paths_in(cache, file.paths), file.answers, strict=True)
            paths |= {path for path, answer in rows if answer == ("", CANNOT_TELL)}
    return np.array([path in paths for path in cache.images.path], bool)
