"""Which of a source's columns a cache keeps: those that describe people, and none that could name one."""

from collections.abc import Collection

import numpy as np

from featcache.errors import FeatcacheError, name_some
from featcache.sources.layouts.columns import names_patients
from featcache.sources.listing import is_absolute
from featcache.table.table import Table

# The source's own cells in a column called `label`. They differ from the labels under `finding`.
TYPED_LABELS = "label.1"


def with_kept_columns(images: Table, offered: Collection[str], asked: Collection[object]) -> Table:
    """Judge the `offered` columns, which are the source's. Any other was kept by an earlier run.

    One is kept if it was `asked` for, or has at most half as many different values as there are
    units that have one, and is not plainly a patient's id. A column of absolute paths never is.
    """

    def is_kept(name: str) -> bool:
        if name == TYPED_LABELS and "label" in asked:
            return not np.array_equal(images.column(name), images.label_names)
        cells = images.column(name)
        values, units = set(cells) - {""}, len(np.unique(images.units()[cells != ""]))
        describes = 0 < len(values) <= units / 2 and not names_patients(name)
        return (name in asked or describes) and not any(map(_is_a_place, values))

    return images.without([name for name in offered if not is_kept(name)])


def _is_a_place(cell: str) -> bool:
    return is_absolute(cell) or cell.startswith(("~/", "\\\\", "file://", "smb://"))


def require_keepable(names: Collection[str], table: Table, where: object) -> None:
    """Refuse a name in `keep_columns` that could not be kept."""
    if unknown := [name for name in names if name not in table.columns]:
        raise FeatcacheError(
            f"`keep_columns` names {name_some(unknown)}, but the further columns of {where} are "
            f"{name_some(table.columns, 20) or 'none'}."
        )
    if private := [name for name in names if any(map(_is_a_place, set(table.columns[name])))]:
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


def stale_label_columns(images: Table, source: Table) -> list[str]:
    """A warning for each column that an earlier run kept, and that nearly repeats the labels."""
    lines = []
    for name in (name for name in images.columns if name not in source.columns):
        cells = images.column(name)
        differs = (cells != images.label_names)[(cells != "") & images.labelled]
        if 0 < differs.sum() < len(differs) / 2:
            lines.append(
                f"The column {name!r} is from an earlier table, and differs from the labels in "
                f"{differs.sum():,} rows. To correct it too, give it in the table."
            )
    return lines
