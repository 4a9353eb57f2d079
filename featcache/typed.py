"""Reads an argument that may be a Python value, or else the text that the command line takes."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from featcache.errors import FeatcacheError
from featcache.limits import listed
from featcache.textfiles import read_text

Number = TypeVar("Number", int, float)
Names = str | Iterable[str] | None


def names_in(typed: Names) -> list[str] | None:
    """A list, or `A,B`. The text `none` is the empty list."""
    if typed is None:
        return None
    if not isinstance(typed, str):
        return list(map(str, listed(typed)))
    names = [name.strip() for name in typed.split(",") if name.strip()]
    return [] if names == ["none"] else names


def classes_in(typed: Names | os.PathLike[str]) -> list[str] | None:
    """A list, or `A,B`, or a file with a class on each line."""
    if not isinstance(typed, str | os.PathLike):
        return names_in(typed)
    text = os.fspath(typed)
    looks_like_path = "," not in text and (
        os.path.isfile(text) or re.search(r"\.(txt|csv)$|/", text)
    )
    is_file = looks_like_path or isinstance(typed, os.PathLike)
    names = read_text(Path(text)).splitlines() if is_file else text.split(",")
    return [name.strip() for name in names if name.strip()]


def numbers_in(typed: Any, option: str, kind: Callable[[str], Number]) -> tuple[Number, ...] | None:
    """A list, a single number, or `1,2`. The text `none` is the empty list."""
    if typed is None:
        return None
    try:
        return tuple(map(kind, names_in(typed) or ()))
    except ValueError:
        what = "whole numbers" if kind is int else "numbers"
        raise FeatcacheError(f"`{option}` takes a list of {what}, not {typed!r}.") from None


def pairs_in(typed: Mapping[str, str] | Names, option: str) -> dict[str, str]:
    """A dictionary, or `KEY=VALUE`, or a list of those."""
    if isinstance(typed, Mapping):
        return {str(key): value for key, value in typed.items()}
    pairs: dict[str, str] = {}
    for item in listed(typed):
        key, equals, value = item.rpartition("=")
        if not equals:
            raise FeatcacheError(f"`{option}`: {item!r} has no '='.")
        if pairs.setdefault(key, value) != value:
            raise FeatcacheError(f"`{option}`: {key!r} is given twice.")
    return pairs


def where_as_typed(where: Any) -> list[str]:
    """The other way round: each condition as the command line takes it, such as `view=PA,AP`."""
    if isinstance(where, Mapping):
        return [f"{name}={','.join(map(str, listed(values)))}" for name, values in where.items()]
    return listed(where)
