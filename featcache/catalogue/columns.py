"""Which of a source's columns a cache keeps: those that describe people, and none that could name one."""

from collections.abc import Collection

import numpy as np

from featcache.errors import FeatcacheError, name_some
from featcache.sources.listing import is_absolute
from featcache.table.table import Table

# The source's own cells in a column called `label`. They differ from the labels under `finding`.
TYPED_LABELS = "label.1"


def with_kept_columns(images: Table, offered: Collection[str], asked: Collection[object]) -> Table:
    """Judge the `offered` columns, which are the source's. Any other was kept by an earlier run.

    One is kept if it was `asked` for, or has at most half as many different values as there are
    units. A column of absolute paths never is.
    """
    units = len(np.unique(images.units())) if offered else 0

    def is_kept(name: str) -> bool:
        if name == TYPED_LABELS and "label" in asked:
            return not np.array_equal(images.column(name), images.label_names)
        values = set(images.column(name)) - {""}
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


def column_report(images: Table, source: Table) -> list[str]:
    """Which of the source's columns the cache keeps, and which it leaves."""
    lines = []
    if images.columns:
        lines.append(f"Keeping the columns {name_some(images.columns, 20)}.")
    if left := [name for name in source.columns if name not in (*images.columns, TYPED_LABELS)]:
        lines.append(
            f"Leaving out the columns {name_some(left, 20)}. To keep one that names nobody, pass it "
            "with `keep_columns`."
        )
    return lines
