"""What the user has said of a source's layout. It always wins over a proposal."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Self

from featcache.errors import FeatcacheError
from featcache.records import Columns, GroupSource, SourceOptions
from featcache.sources.tables.grid import Grid

NONE = "none"  # in place of a column or a level
MOST_PIECES = 5  # of one column's name, between pluses
EVERY_OPTION = ("path", "label", "split", "group", "finding", "several", "groups")


@dataclass(frozen=True)
class Instructions:
    """The columns and levels that were named.

    Attributes:
        given: Named in this call. Each must apply to this source.
        before: Named for an earlier extraction, perhaps of another source. Each applies if it can.
        classes: Labels that exist already.
        no_groups_advice: How this command's user says that there are no groups.
    """

    given: Columns = Columns()
    before: Columns = Columns()
    groups: GroupSource = "auto"
    classes: Collection[str] = ()
    no_groups_advice: str = "`groups=none`"

    @classmethod
    def of(cls, options: SourceOptions, given: Columns) -> Self:
        if given.group and options.groups == "none":
            raise FeatcacheError(
                f"`columns.group={given.group}` cannot apply under `groups=none`. Pass `groups=auto`."
            )
        return cls(given, options.columns, options.groups, options.classes)

    @property
    def choice(self) -> Columns:
        """Whichever says what to do with rows that have several labels."""
        return self.given if self.given.finding or self.given.several else self.before

    def said(self, role: str) -> str:
        return getattr(self.given, role) or getattr(self.before, role) or ""

    def levels(self, role: str) -> list[int] | None:
        """The levels of folders that were named for a role: [] for `none`, None if none were."""
        said = self.said(role)
        if said == NONE and role != "split":
            return []
        parts = said.split("+") if role == "group" else [said]
        return list(map(int, parts)) if all(map(_is_level, parts)) else None

    def columns(self, grid: Grid, role: str) -> list[str] | None:
        """The columns that were named for a role, or else the one called after it."""
        given = getattr(self.given, role)
        for said in [given] if given else filter(None, [getattr(self.before, role), role]):
            parts = [said] if role == "split" else _joined_names(said, grid)
            is_level = self.levels(role) is not None
            if all(map(grid.find, parts)) or (given and not is_level):
                return list(map(grid.require, parts))
        return None

    def refuse(self, options: Iterable[str], where: object, because: str) -> None:
        """Refuse any of those fields of `Columns` that was given. "groups" is `groups=folders`."""
        for name in options:
            if name == "groups" and self.groups == "folders":
                raise FeatcacheError(f"{where}: `groups=folders` cannot apply, since {because}")
            if value := getattr(self.given, name, None):
                raise FeatcacheError(
                    f"{where}: `columns.{name}={value}` cannot apply, since {because}"
                )


def _joined_names(said: str, grid: Grid) -> list[str]:
    """The names in `site+patient`. A name may hold a plus itself, as in `ER++PR+`."""
    pieces, names = said.split("+"), []
    if grid.find(said):
        return [said]
    while pieces:
        fitting = [
            n
            for n in range(1, min(len(pieces), MOST_PIECES) + 1)
            if grid.find("+".join(pieces[:n]))
        ]
        count = max(fitting, default=1)
        names.append("+".join(pieces[:count]))
        del pieces[:count]
    return names


def _is_level(text: str) -> bool:
    return bool(re.fullmatch(r"[1-9]\d?", text))
