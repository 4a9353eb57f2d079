"""Matches the paths and ids in a table to the files that there are."""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple
from urllib.parse import unquote

from featcache.errors import FeatcacheError, name_some
from featcache.sources.formats import has_image_suffix, stem_of
from featcache.sources.listing import clean_path, is_absolute, spread
from featcache.sources.names import split_in
from featcache.table.spelling import INVISIBLE
from featcache.textfiles import unguarded

ROWS_TRIED = 50
# Addresses that hold a file's path: Label Studio's for a local file, and any on the web or a cloud.
ADDRESSES = (
    re.compile(r"(?:\w+://[^/]*)?/data/local-files/?\?d=(.*)"),
    re.compile(r"\w\w+://[^/]*([^?]*).*"),
)
# Label Studio puts eight random digits before the name of a file that is uploaded to it.
UPLOAD = re.compile(r"/data/upload/\d+/([0-9a-f]{8}-)?(.+)")


class Row(NamedTuple):
    """A path as typed, and the cells that may tell two files of that name apart."""

    path: str
    split: str
    label: str


class Finder:
    """Finds the file that a cell names.

    The cell may lack the suffix and the folders, and differ in case and in the form of its accents.

    Args:
        paths: Gives every image. It is called only if some path is not there as typed.
        exists: Whether a path is there as typed.
        same: Whether two files have the same bytes.
        advice: What else the user can do about a file that is not found, as a sentence.
    """

    def __init__(
        self,
        paths: Callable[[], Iterable[str]] = tuple,
        exists: Callable[[str], bool] = lambda _: False,
        same: Callable[[str, str], bool] = lambda *_: False,
        advice: str = "",
    ) -> None:
        self._paths, self._exists, self._same = paths, exists, same
        self.advice = advice and f" {advice}"

    @classmethod
    def among(cls, paths: Sequence[str]) -> "Finder":
        return cls(lambda: paths, set(paths).__contains__)

    def holds(self, cell: str) -> bool:
        return bool(cell and self._matches(_path_in(cell)))

    def names_image(self, cell: str) -> bool:
        return has_image_suffix(cell) or self.holds(cell)

    def resolve(
        self,
        cells: Sequence[str],
        where: object,
        splits: Sequence[str] = (),
        labels: Sequence[str] = (),
    ) -> tuple[list[str], list[str]]:
        """The path of each cell's file, and notes. A cell with no file stays as it is."""
        blank = [""] * len(cells)
        rows = list(map(Row, map(_path_in, cells), splits or blank, labels or blank))
        listed = [row for row in rows if row.path]
        tried = spread(listed, ROWS_TRIED)
        all_there = all(self._exists(row.path) for row in tried)
        start = self._foreign_start(listed, tried)
        hints = _hints(split_in(posixpath.basename(str(where))))
        # Where train/7.png and test/7.png both exist, a missing test/8.png is not train/8.png.
        binding = [
            hint
            for hint in hints
            if any(len({hint(row, path) for path in self._matches(row.path)}) > 1 for row in tried)
        ]

        def file_of(row: Row) -> str:
            # A million plain paths are not worth a look each; a missing file is reported later.
            if not row.path or (all_there and row.path.isascii() and has_image_suffix(row.path)):
                return row.path
            typed = row.path.removeprefix(start)
            found = self._matches(typed, anywhere=not start)
            if found == [row.path]:
                return row.path
            for hint in hints:
                fitting = [path for path in found if hint(row, path)]
                if fitting or hint in binding:
                    found = fitting
            if found:
                return self._only_one(found, typed, where)
            return typed if start and not self._exists(typed) else row.path

        notes = [f"The paths start with {start!r}, which is not here. They are read without it."]
        return list(map(file_of, rows)), notes if start else []

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for path in self._paths():
            index[_key(path)].append(path)
        return dict(index)

    def _matches(self, typed: str, anywhere: bool = True) -> list[str]:
        """The files that a path may mean. With `anywhere`, also in further folders than it names."""
        if self._exists(typed):
            return [typed]
        if upload := UPLOAD.fullmatch(typed):
            digits, name = upload[1] or "", unquote(upload[2])
            return self._matches(digits + name) or self._matches(name)
        if is_absolute(typed):
            return []
        *folders, name = _plain(typed).split("/")
        exact, deeper = [], []
        for path in self._by_stem.get(_key(typed), ()):
            *own_folders, own_name = _plain(path).split("/")
            # A spreadsheet drops an id's leading zeros, but adds none: 012 does not mean 0012.png.
            may_be_short = not re.match(r"0\d", name) or name == stem_of(own_name)
            if own_name == name or (may_be_short and not has_image_suffix(name)):
                if own_folders == folders:
                    exact.append(path)
                elif anywhere and own_folders[len(own_folders) - len(folders) :] == folders:
                    deeper.append(path)
        return exact or deeper

    def _foreign_start(self, rows: Sequence[Row], tried: Sequence[Row]) -> str:
        """The shortest start that all paths share, and without which most of them are found."""
        if any(self._matches(row.path) for row in tried):
            return ""
        shared = posixpath.commonprefix([row.path for row in rows])
        starts = ["", *(shared[: at + 1] for at, letter in enumerate(shared) if letter == "/")]

        def found_without(start: str) -> int:
            rests = (row.path.removeprefix(start) for row in tried)
            return sum(bool(self._matches(rest, anywhere=False)) for rest in rests)

        return max(starts, key=found_without)

    def _only_one(self, paths: list[str], typed: str, where: object) -> str:
        name = stem_of(posixpath.basename(typed))
        paths = [path for path in paths if stem_of(posixpath.basename(path)) == name] or paths
        if not all(self._same(paths[0], other) for other in paths[1:]):
            raise FeatcacheError(
                f"{where}: {typed!r} may be any of {name_some(paths)}. Give more of its "
                f"path.{self.advice}"
            )
        return paths[0]


def _path_in(cell: str) -> str:
    text = unguarded(cell if cell.isascii() else INVISIBLE.sub("", cell))
    if "://" in text or "?" in text:
        address = next(filter(None, (form.fullmatch(text) for form in ADDRESSES)), None)
        text = unquote(address[1]) if address else text
    return text and clean_path(text)


def _hints(split_of_table: str | None) -> list[Callable[[Row, str], bool]]:
    """What tells files of one name apart: lying in a folder of the row's split, or of its class."""

    def in_split(row: Row, path: str) -> bool:
        split = split_in(row.split) or split_of_table
        return not split or split in map(split_in, path.split("/")[:-1])

    def in_class(row: Row, path: str) -> bool:
        return _plain(row.label) in _plain(path).split("/")[:-1]

    return [in_split, in_class]


def _plain(path: str) -> str:
    return unicodedata.normalize("NFC", path).casefold()


def _key(path: str) -> str:
    """What a file is looked up by. A spreadsheet turns the id 0012 into 12, and pandas into 12.0."""
    stem = stem_of(_plain(path.rpartition("/")[2]))
    if (number := stem.removesuffix(".0")).isdecimal():
        return number.lstrip("0")
    return stem
