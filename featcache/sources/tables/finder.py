"""Matches the paths and ids in a table to the files that there are."""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

from featcache.errors import FeatcacheError, name_some
from featcache.sources.formats import has_image_suffix, stem_of
from featcache.sources.listing import Entry, clean_path, is_absolute, spread
from featcache.sources.names import split_in

ROWS_TRIED = 50


class Finder:
    """An id may lack its suffix and its folders, and differ in case and in the form of its accents.

    Args:
        paths: Gives every image. It is called only if some path is not there as typed.
        exists: Whether a path is there as typed.
        same: Whether two files have the same bytes.
    """

    def __init__(
        self,
        paths: Callable[[], Iterable[str]] = tuple,
        exists: Callable[[str], bool] = lambda _: False,
        same: Callable[[str, str], bool] = lambda *_: False,
    ) -> None:
        self._paths, self._exists, self._same = paths, exists, same

    def holds(self, typed: str) -> bool:
        return bool(typed and self._matches(clean_path(typed)))

    def names_image(self, cell: str) -> bool:
        return has_image_suffix(cell) or self.holds(cell)

    def resolve(self, entries: Sequence[Entry], where: object) -> tuple[list[Entry], list[str]]:
        """The entries with their files' own paths, and notes. One with no file stays as typed."""
        tried = spread(entries, ROWS_TRIED)
        paths = [entry.path for entry in tried]
        all_there = all(map(self._exists, paths))
        start = "" if any(map(self.holds, paths)) else self._foreign_start(entries, paths)
        hints = _hints(split_in(posixpath.basename(str(where))))
        # Where train/7.png and test/7.png both exist, a missing test/8.png is not train/8.png.
        needed = [
            hint
            for hint in hints
            if any(len({hint(e, path) for path in self._matches(e.path)}) > 1 for e in tried)
        ]
        resolved = []
        for entry in entries:
            # A million plain paths are not worth a look each; a missing file is reported later.
            if not (all_there and entry.path.isascii() and has_image_suffix(entry.path)):
                found = self._matches(entry.path.removeprefix(start), anywhere=not start)
                for hint in hints if found != [entry.path] else ():
                    fitting = [path for path in found if hint(entry, path)]
                    found = fitting if fitting or hint in needed else found
                entry = entry._replace(path=self._one(found, entry, where)) if found else entry
            resolved.append(entry)
        notes = [f"The paths start with {start!r}, which is not here. They are read without it."]
        return resolved, notes if start else []

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for path in self._paths():
            index[_key(path)].append(path)
        return dict(index)

    def _matches(self, typed: str, anywhere: bool = True) -> list[str]:
        """With `anywhere`, the file may lie in further folders than the path names."""
        if self._exists(typed):
            return [typed]
        if is_absolute(typed):
            return []
        *folders, name = _plain(typed).split("/")
        exact, deeper = [], []
        for path in self._by_stem.get(_key(typed), ()):
            *own_folders, own_name = _plain(path).split("/")
            may_be_short = not re.match(r"0\d", name) or name == stem_of(own_name)
            if own_name == name or (may_be_short and not has_image_suffix(name)):
                if own_folders == folders:
                    exact.append(path)
                elif anywhere and own_folders[len(own_folders) - len(folders) :] == folders:
                    deeper.append(path)
        return exact or deeper

    def _foreign_start(self, entries: Sequence[Entry], tried: Sequence[str]) -> str:
        """The shortest start that all paths share, and without which most of them are found."""
        shared = posixpath.commonprefix([entry.path for entry in entries])
        starts = ["", *(shared[: at + 1] for at, letter in enumerate(shared) if letter == "/")]

        def found(start: str) -> int:
            return sum(bool(self._matches(p.removeprefix(start), anywhere=False)) for p in tried)

        return max(starts, key=found)

    def _one(self, paths: list[str], entry: Entry, where: object) -> str:
        name = stem_of(posixpath.basename(entry.path))
        paths = [path for path in paths if stem_of(posixpath.basename(path)) == name] or paths
        if not all(self._same(paths[0], other) for other in paths[1:]):
            raise FeatcacheError(
                f"{where}: {entry.path!r} may be any of {name_some(paths)}. Give more of its path, "
                "name its folder with `root`, or leave the others out with `exclude`."
            )
        return paths[0]


def _hints(split_of_table: str | None) -> list[Callable[[Entry, str], bool]]:
    """What tells files of one name apart: lying in a folder of the row's split, or of its class."""

    def in_split(entry: Entry, path: str) -> bool:
        split = entry.split or split_of_table
        return not split or split in map(split_in, path.split("/")[:-1])

    def in_class(entry: Entry, path: str) -> bool:
        return _plain(entry.label) in _plain(path).split("/")[:-1]

    return [in_split, in_class]


def _plain(path: str) -> str:
    return unicodedata.normalize("NFC", path).casefold()


def _key(path: str) -> str:
    """A spreadsheet turns the id 0012 into 12, and pandas into 12.0."""
    stem = stem_of(_plain(path.rpartition("/")[2]))
    if (number := stem.removesuffix(".0")).isdecimal():
        return number.lstrip("0")
    return stem
