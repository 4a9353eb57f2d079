"""A table's cells as text, before any column has been given a meaning."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from featcache.errors import FeatcacheError, name_some
from featcache.limits import MAX_IMAGES, refuse_past
from featcache.sources.names import folded

UNNAMED = "unnamed "  # and its number: a column with an empty header


class _Absent(str):
    """The type of ABSENT, so that `is` tells it from an empty cell."""


# The cell of a row whose own table lacks the column. Nobody left it empty, so it is no "healthy".
ABSENT = _Absent()


@dataclass(frozen=True)
class Grid:
    """Columns of text, by name.

    Attributes:
        where: The file, for messages.
        lines: Each row's line in that file.
        path_column: Set where the file itself says which column names the images.
        repeated: The names that several columns had. The later ones are called `name (2)`, ...
    """

    where: object
    columns: Mapping[str, Sequence[str]]
    lines: Sequence[int]
    path_column: str | None = None
    repeated: frozenset[str] = frozenset()

    @classmethod
    def of_rows(
        cls, where: object, header: Sequence[str], rows: Sequence[list[str]], lines: Sequence[int]
    ) -> Self:
        columns, seen = {}, Counter[str]()
        for at, typed in enumerate(header):
            cells = [row[at] for row in rows]
            name = typed or f"{UNNAMED}{at + 1}"
            seen[name] += 1
            if typed or any(cells):
                columns[name if seen[name] == 1 else f"{name} ({seen[name]})"] = cells
        return cls(where, columns, lines, repeated=frozenset(n for n in seen if seen[n] > 1))

    @classmethod
    def of_records(cls, where: object, records: Sequence[Mapping[str, str]]) -> Self:
        refuse_past(MAX_IMAGES, len(records), "rows", where)
        names = dict.fromkeys(name for record in records for name in record)
        columns = {name: [record.get(name, ABSENT) for record in records] for name in names}
        return cls(where, columns, range(1, len(records) + 1))

    @classmethod
    def of_paths(cls, where: object, paths: Sequence[str]) -> Self:
        return cls(where, {"path": paths}, range(1, len(paths) + 1), path_column="path")

    @classmethod
    def joined(cls, where: object, grids: Sequence["Grid"]) -> Self:
        """The rows of all, one after another."""
        refuse_past(MAX_IMAGES, sum(map(len, grids)), "rows", where)
        names = dict.fromkeys(name for grid in grids for name in grid.columns)
        columns = {
            name: [cell for grid in grids for cell in grid.columns.get(name, [ABSENT] * len(grid))]
            for name in names
        }
        lines = [line for grid in grids for line in grid.lines]
        repeated = frozenset(name for grid in grids for name in grid.repeated)
        return cls(where, columns, lines, grids[0].path_column, repeated)

    def __len__(self) -> int:
        return len(self.lines)

    @property
    def paths(self) -> Sequence[str]:
        return self.columns[self.path_column or "path"]

    def find(self, name: str) -> str | None:
        """The column of that name, or else the one that differs only in case or punctuation."""
        alike = (found for found in self.columns if folded(found) == folded(name))
        matches = [name] if name in self.columns else list(alike)
        if len(matches) > 1 or self.repeated.intersection(matches):
            raise FeatcacheError(f"{self.where} has two columns named {name!r}. Remove one.")
        return matches[0] if matches else None

    def require(self, name: str) -> str:
        if (found := self.find(name)) is None:
            names = name_some(self.columns, 12)
            raise FeatcacheError(f"{self.where} has no column {name!r}; it has {names}.")
        return found

    def take(self, rows: Sequence[int]) -> Self:
        columns = {name: [cells[at] for at in rows] for name, cells in self.columns.items()}
        return replace(self, columns=columns, lines=[self.lines[at] for at in rows])

    def with_paths(self, paths: Sequence[str], in_place_of: str = "path") -> Self:
        """The grid with those as its column `path`."""
        others = {n: cells for n, cells in self.columns.items() if n not in (in_place_of, "path")}
        return replace(self, columns={"path": paths, **others}, path_column="path")

    def in_split(self, split: str) -> Self:
        """The grid with a column that puts every row in that split, unless it has its own."""
        own = self.find("split")
        if not split or (own and any(self.columns[own])):
            return self
        return replace(self, columns={**self.columns, own or "split": [split] * len(self)})
