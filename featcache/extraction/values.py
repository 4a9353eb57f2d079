"""Turns what users of NumPy, pandas and torch have into features and columns of text."""

from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np

from featcache.errors import FeatcacheError

FLOAT16 = np.finfo(np.float16)


def as_float16(values: Any, layer: str) -> np.ndarray:
    """[images, width]."""
    try:
        array = np.asarray(_plain(values))
        if array.dtype.kind in "OV":  # a frame of mixed types; or bfloat16, which NumPy lacks
            array = array.astype(np.float32)
    except (TypeError, ValueError) as error:
        raise FeatcacheError(f"The {layer} must be numbers [images, width]: {error}.") from None
    if array.ndim > 2 and sum(size > 1 for size in array.shape[1:]) == 1:
        array = array.reshape(len(array), -1)  # such as [images, width, 1, 1], after pooling
    if array.ndim != 2 or not array.size or array.dtype.kind not in "buif":
        raise FeatcacheError(
            f"The {layer} must be numbers [images, width], not {array.dtype} {list(array.shape)}."
        )
    largest = float(np.abs(array).max())
    # Far below float16's smallest normal number, most of the digits would go.
    if not 100 * float(FLOAT16.tiny) <= largest <= float(FLOAT16.max):
        raise FeatcacheError(
            f"The largest value in the {layer} is {largest:g}, which float16 cannot hold well. "
            "Remove any NaN, and scale the features to about 1."
        )
    return array.astype(np.float16)


def as_texts(values: Any, count: int, name: str) -> list[str]:
    """A column of `count` cells. A missing value is empty."""
    if values is None:
        return [""] * count
    cells = _cells(values, count, name)
    if cells.shape[1] != 1:
        raise FeatcacheError(
            f"`{name}` must have one value for each image, and has {cells.shape[1]:,}."
        )
    return _as_text(cells[:, 0])


def as_labels(values: Any, count: int) -> list[str]:
    """The same, where the rows may also be one-hot."""
    if values is None:
        return [""] * count
    cells = _cells(values, count, "labels")
    if cells.shape[1] == 1:
        return _as_text(cells[:, 0])
    try:
        marks = cells.astype(float)
    except (TypeError, ValueError):
        marks = np.full(cells.shape, np.nan)
    if not np.isin(marks, (0, 1)).all() or (marks.sum(1) > 1).any():
        raise FeatcacheError(
            f"`labels` has {cells.shape[1]:,} values for each image, and they are not one-hot. Give "
            "each image one label, such as its likeliest class."
        )
    names = list(map(str, getattr(values, "columns", range(cells.shape[1]))))
    return [names[row.argmax()] if row.any() else "" for row in marks]


def _plain(values: Any) -> Any:
    """Tensors and sparse matrices as NumPy's arrays, also inside a list. It imports neither."""
    if hasattr(values, "detach"):
        tensor = values.detach().cpu()
        return (tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor).numpy()
    if hasattr(values, "toarray"):
        return values.toarray()
    if hasattr(values, "__array__") or isinstance(values, str | bytes):
        return values
    return list(map(_plain, values)) if isinstance(values, Iterable) else values


def _cells(values: Any, count: int, name: str) -> np.ndarray:
    """Python's own values, [count, values for each image]."""
    if isinstance(values, Mapping | Set) or not isinstance(values, Iterable):
        raise FeatcacheError(
            f"`{name}` must have a value for each image, in order. It is a {type(values).__name__}."
        )
    plain = list(values) if isinstance(values, str) else _plain(values)
    cells = np.array(plain.tolist() if hasattr(plain, "tolist") else plain, object, ndmin=1)
    if len(cells) != count:
        raise FeatcacheError(f"`{name}` has {len(cells):,} entries, and `features` {count:,} rows.")
    if any(np.ndim(cell) for cell in cells.flat if isinstance(cell, list | np.ndarray)):
        raise FeatcacheError(f"`{name}` has several values for some images. Give each image one.")
    return cells.reshape(count, -1)


def _as_text(cells: np.ndarray) -> list[str]:
    import pandas as pd

    def text(cell: Any) -> str:
        cell = cell.item() if isinstance(cell, np.ndarray | np.generic) else cell
        if isinstance(cell, bytes):
            return cell.decode(errors="backslashreplace")
        if isinstance(cell, float) and cell.is_integer():  # whole numbers beside a NaN
            return str(int(cell))
        return "" if pd.isna(cell) else str(cell)

    return list(map(text, cells))
