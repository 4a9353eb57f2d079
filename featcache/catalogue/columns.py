"""Which of a source's columns a cache keeps: those that describe people, and none that could name one."""

from collections.abc import Collection

import numpy as np

from featcache.errors import FeatcacheError, name_some
from featcache.sources.listing import is_absolute
from featcache.table.table import Table


def with_kept_columns(images: Table, offered: Collection[str], asked: Collection[str]) -> Table:
    """Judge the `offered` columns, which are the source's. Any other was kept by an earlier run.

    One is kept if it was `asked` for, or has at most half as many different values as there are
    units. A column of absolute paths never is.
    """
    units = len(np.unique(images.units())) if offered else 0

    def is_kept(name: str) -> bool:
        values = set(images.columns[name]) - {""}
        describes = 0 < len(values) <= units / 2
        return (name in asked or describes) and not any(map(is_absolute, values))

    return images.without([name for name in offered if not is_kept(name)])


def require_keepable(names: Collection[str], table: Table, where: object) -> None:
    """Refuse a name in `keep_columns` that could not be kept."""
    if unknown := [name for name in names if name not in table.columns]:
        raise FeatcacheError(
            f"`keep_columns` names {name_some(unknown)}, but the further columns of {where} are "
            f"{name_some(table.columns, 20) or 'none'}."
        )
    if private := [name for name in names if any(map(is_absolute, set(table.columns[name])))]:
        raise FeatcacheError(
            f"`keep_columns` names {name_some(private)}, which holds absolute paths. A cache never "
            "says where it was made."
        )
