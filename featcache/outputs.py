"""The one check on outputs: none replaces an input, another output, or a file of another kind."""

import csv
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from featcache.errors import FeatcacheError

Kind = Literal[
    "cache", "model", "key", "predictions", "suspects", "preview", "prompts", "suggestions"
]
OptionalPath = str | os.PathLike[str] | None

# In a PNG's text chunk, so that a later run knows the picture for our own.
FIGURE_MARK = "featcache figure"
CSV_HEADERS = {
    b"code,path,group_code,group": "key",
    b"path,label,confidence,p_": "predictions",
    b"path,label,looks_like,probability": "suspects",
}
DESCRIPTIONS = {
    "cache": "a featcache cache",
    "model": "a fitted model",
    "key": "an export's key",
    "predictions": "a table of predictions",
    "suspects": "a table of suspect labels",
    "suggestions": "a table of suggestions with no label in it yet",
    "preview": "a preview",
    "prompts": "a file of prompts",
    "hdf5": "an HDF5 file of another program",
}


def check_outputs(
    outputs: dict[Kind, OptionalPath], inputs: Iterable[OptionalPath], *, overwrite: bool = False
) -> None:
    """Refuse before any work is done, and make the outputs' folders. None is a path not given.

    With `overwrite`, an .h5 file too damaged to tell its kind may be replaced.
    """
    taken = [(Path(path), "an input") for path in inputs if path]
    given = {kind: Path(path) for kind, path in outputs.items() if path}
    for kind, path in given.items():
        for other, role in taken:
            if _same_file(path, other):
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
    return start.startswith(b"\x89PNG") and f"Software\0{FIGURE_MARK}".encode() in start[:200]


def _same_file(one: Path, other: Path) -> bool:
    if one.exists() and other.exists():
        return one.samefile(other)
    # macOS and Windows would take names that differ in case for one.
    return str(one.resolve()).casefold() == str(other.resolve()).casefold()


def _require_kind(path: Path, kind: Kind, overwrite: bool) -> None:
    if path.exists() and not path.is_file():
        raise FeatcacheError(f"{path} is a folder or a device. Name a file to write.")
    if not path.exists() or not path.stat().st_size or (found := _kind_of(path)) == kind:
        return
    may_be_damaged = not found and kind == "cache" and path.suffix.lower() in (".h5", ".hdf5")
    if may_be_damaged and overwrite:
        return
    advice = "pass `overwrite`" if may_be_damaged else "delete it"
    what = f"is {DESCRIPTIONS[found]}," if found in DESCRIPTIONS else "exists, and is"
    raise FeatcacheError(
        f"{path} {what} not {DESCRIPTIONS[kind]}. Choose another output, or {advice}."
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
    with path.open("rb") as file:
        start = file.read(200)
    if is_own_figure(start):
        return "preview"
    if path.suffix.lower() == ".toml":  # its writer reads it first, and only adds to it
        return "prompts"
    if start.startswith(b"path,label,guess\n"):
        with path.open(encoding="utf-8", errors="replace", newline="") as text:
            return "" if any(row["label"] for row in csv.DictReader(text)) else "suggestions"
    return next((kind for header, kind in CSV_HEADERS.items() if start.startswith(header)), "")
