"""Sizes past which input is refused at once (docs/inputs.md), and the checks on arguments."""

import os
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

from featcache.errors import FeatcacheError

AnyPath = str | os.PathLike[str]

MAX_PIXELS = 150_000_000
MAX_IMAGE_BYTES = 2 * 1024**3
MAX_TABLE_BYTES = 1024**3
MAX_KEY_PARTS = 100
MAX_IMAGES = 20_000_000
MAX_CLASSES = 50_000
MAX_VIEWS = 1_000
MAX_WORKERS = 256
MAX_NAME_CHARACTERS = 4_096
MAX_PROMPT_FILE_BYTES = 64 * 1024**2
MAX_SENTENCE_CHARACTERS = 10_000
MAX_SENTENCES = 2_000_000


def listed(value: Any) -> list[Any]:
    """For an argument that takes one value, several, or None."""
    if isinstance(value, str) or not isinstance(value, Iterable):
        return [] if value is None else [value]
    return list(value)


def refuse_past(limit: int, count: int, unit: str, where: object) -> None:
    if count > limit:
        raise FeatcacheError(f"{where}: {count:,} {unit} is past the limit of {limit:,}.")


def require_within(low: float, high: float | None, **options: float | None) -> None:
    """Refuse a numeric option that is out of range. None means that it was not given."""
    for name, value in options.items():
        if value is not None and not low <= value <= (value if high is None else high):
            allowed = f"at least {low:,}" if high is None else f"from {low:,} to {high:,}"
            raise FeatcacheError(f"`{name}` must be {allowed}, not {value}.")


def require_whole(low: int, high: int | None, **options: int | None) -> None:
    """The same for an option that counts something."""
    for name, value in options.items():
        if value is not None and not isinstance(value, Integral):
            raise FeatcacheError(f"`{name}` must be a whole number, not {value!r}.")
    require_within(low, high, **options)


def require_among(allowed: Sequence[str], **options: str) -> None:
    for name, value in options.items():
        if value not in allowed:
            raise FeatcacheError(f"`{name}` must be one of {', '.join(allowed)}, not {value!r}.")
