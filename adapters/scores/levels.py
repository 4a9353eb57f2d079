"""The levels of a descriptive column: its values or, for a column of numbers, some ranges."""

import math
import re
import unicodedata
from typing import NamedTuple

import numpy as np

from featcache.internal import GAP, natural_order

EMPTY = "(empty)"
DECIMAL_COMMA = re.compile(r"(?<=\d),(?!\d{3}$)(?=\d+$)")  # 1,234 may be a thousand
MOST_LEVELS = 100
BINS = 4
MOST_NUMBERS_UNBINNED = 6  # so few are grades or codes


class Levels(NamedTuple):
    """`of_row` has each row's number among the `names`. That of empty cells and `#N/A` comes last."""

    names: list[str]
    of_row: np.ndarray
    are_ranges: bool = False

    @classmethod
    def of(cls, cells: np.ndarray, *, binned: bool = True) -> "Levels":
        """Values that differ only in case, or as 2 and 2.0 do, are one level, as they are to `where`."""
        gaps = {cell for cell in set(cells) if not cell or GAP.fullmatch(cell)}
        values = sorted(set(cells) - gaps, key=natural_order)
        numbers = {value: _number(value) for value in values}
        distinct = set(numbers.values()) - {None}
        # A few cells such as ">89" or "unknown" keep levels of their own beside the ranges.
        are_ranges = binned and len(distinct) > max(MOST_NUMBERS_UNBINNED, len(values) / 2)
        name_of: dict[str, str] = {}
        if are_ranges:
            name_of = _ranges({v: n for v, n in numbers.items() if n is not None}, cells)
        spelling: dict[object, str] = {}
        for value in values:
            same = value.casefold() if numbers[value] is None else numbers[value]
            name_of.setdefault(value, spelling.setdefault(same, value))
        name_of |= dict.fromkeys(gaps, EMPTY)
        position = {name: at for at, name in enumerate(dict.fromkeys(name_of.values()))}
        of_row = np.array([position[name_of[cell]] for cell in cells], np.int64)
        return cls(list(position), of_row, are_ranges)

    @property
    def is_empty(self) -> np.ndarray:
        """Mask of the rows that have no value."""
        return np.asarray(np.array(self.names, object)[self.of_row] == EMPTY)


def _number(text: str) -> float | None:
    try:
        number = float(DECIMAL_COMMA.sub(".", unicodedata.normalize("NFKC", text)))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def _ranges(numbers: dict[str, float], cells: np.ndarray) -> dict[str, str]:
    """Each number's quarter of the rows, named by its lowest and highest value. In ascending order."""
    of_rows = np.array([numbers[cell] for cell in cells if cell in numbers])
    tops = np.unique(np.quantile(of_rows, np.arange(1, BINS + 1) / BINS, method="lower"))
    bottoms = [of_rows[of_rows > below].min() for below in (-math.inf, *tops[:-1])]
    names = [
        f"{low:.10g}" if low == high else f"{low:.10g} to {high:.10g}"
        for low, high in zip(bottoms, tops, strict=True)
    ]
    ascending = sorted(numbers, key=numbers.__getitem__)
    return {value: names[np.searchsorted(tops, numbers[value])] for value in ascending}
