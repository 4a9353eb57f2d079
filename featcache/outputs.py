"""The one check on outputs: none replaces an input, another output, or a file of another kind."""

import csv
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from featcache.errors import FeatcacheError

OptionalPath = str | os.PathLike[str] | None

# In a PNG's text chunk, so that a later run knows the picture for our own.
FIGURE_MARK = "featcache figure"
START_BYTES = 200


class Kind(NamedTuple):
    """A kind of file that featcache writes: what it is, and a pattern for its first bytes."""

    description: str
    start: bytes | None = None


KINDS = {
    "cache": Kind("a featcache cache"),
    "model": Kind("a fitted model"),
    "hdf5": Kind("an HDF5 file of another program"),
    "prompts": Kind("a file of prompts"),
    "preview": Kind("a preview", rb"(?s)\x89PNG.*Software\0" + FIGURE_MARK.encode()),
    "key": Kind("an export's key", b"code,path,group_code,group"),
    "predictions": Kind("a table of predictions", b"path,label,confidence,p_"),
    "suspects": Kind("a table of suspect labels", b"path,label,looks_like,probability"),
    "suggestions": Kind("a table of suggestions with no label in it yet", b"path,.*,guess\n"),
    "metrics.csv": Kind("an evaluation's measures", b"metric,class,value"),
    "confusion.csv": Kind("an evaluation's counts", b"true,predicted,count"),
    "curves.csv": Kind("an evaluation's curves", b"class,threshold,"),
    "reliability.csv": Kind("an evaluation's bins", b"class,start,"),
    "predictions.csv": Kind("an evaluation's predictions", b"path,true,label,"),
    "subgroups.csv": Kind("an evaluation's subgroups", b"column,level,metric,"),
    "shortcuts.csv": Kind("an evaluation's shortcuts", b"column,alone,within,"),
    "methods.csv": Kind("an evaluation's methods", b"method,metric,class,"),
    "differences.csv": Kind("an evaluation's differences", b"method,minus,metric,class,"),
    "predictions-by-method.csv": Kind("an evaluation's predictions", b"method,path,true,"),
    "page": Kind("a page of featcache's", b"<!doctype html><!-- featcache -->"),
}


def check_outputs(
    outputs: Mapping[str, OptionalPath], inputs: Iterable[OptionalPath], *, overwrite: bool = False
) -> None:
    """Refuse before any work is done, and make the outputs' folders.

    `outputs` is by a name in KINDS, and None is a path not given. With `overwrite`, an .h5 file
    too damaged to tell its kind may be replaced.
    """
    taken = [(Path(path), "an input") for path in inputs if path]
    given = {kind: Path(path) for kind, path in outputs.items() if path}
    for kind, path in given.items():
        for other, role in taken:
            if same_file(path, other):
                raise FeatcacheError(f"{path} is also {role}. Choose another output.")
        taken.append((path, "another output"))
        _require_kind(path, kind, overwrite)
    for path in given.values():
        require_folder(path.resolve().parent)


def require_folder(path: Path) -> None:
    """Make the folder now, so that a long run does not end by finding that it cannot write."""
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FeatcacheError(f"Cannot make the folder {path}: {error.strerror}.") from None
    if not os.access(path, os.W_OK):
        raise FeatcacheError(f"You may not write in {path}. Choose another output.")


def is_own_figure(start: bytes) -> bool:
    return _kind_by(start) == "preview"


def same_file(one: Path, other: Path) -> bool:
    # Some network drives give every file the number 0.
    if one.exists() and other.exists() and one.stat().st_ino:
        return one.samefile(other)
    # macOS and Windows would take names that differ in case for one.
    return str(one.resolve()).casefold() == str(other.resolve()).casefold()


def _require_kind(path: Path, kind: str, overwrite: bool) -> None:
    if path.exists() and not path.is_file():
        raise FeatcacheError(f"{path} is a folder or a device. Name a file to write.")
    if not path.exists() or not path.stat().st_size or (found := _kind_of(path)) == kind:
        return
    may_be_damaged = not found and kind == "cache" and path.suffix.lower() in (".h5", ".hdf5")
    if may_be_damaged and overwrite:
        return
    advice = "pass `overwrite`" if may_be_damaged else "delete it"
    what = f"is {KINDS[found].description}," if found else "exists, and is"
    raise FeatcacheError(
        f"{path} {what} not {KINDS[kind].description}. Choose another output, or {advice}."
    )


def _kind_of(path: Path) -> str:
    """Empty if it is nothing that we know."""
    import h5py  # not at the top: every decoding worker imports this module

    if h5py.is_hdf5(path):
        try:
            with h5py.File(path, "r", locking=False) as file:
                name = file.attrs.get("format")
        except (OSError, RuntimeError, KeyError, ValueError):
            return ""
        return {b"featcache cache": "cache", b"featcache model": "model"}.get(
            name if isinstance(name, bytes) else b"", "hdf5"
        )
    if path.suffix.lower() == ".toml":  # its writer reads it first, and only adds to it
        return "prompts"
    with path.open("rb") as file:
        found = _kind_by(file.read(START_BYTES))
    return "" if found == "suggestions" and _is_filled_in(path) else found


def _kind_by(start: bytes) -> str:
    start = start[:START_BYTES]
    return next((n for n, kind in KINDS.items() if kind.start and re.match(kind.start, start)), "")


def _is_filled_in(suggestions: Path) -> bool:
    with suggestions.open(encoding="utf-8", errors="replace", newline="") as text:
        _, *rows = csv.reader(text)
    return any(any(row[1:2]) for row in rows)
