"""Reads CoOp's split files: {"train": [[path, number, class name], ...], "val": ..., "test": ...}."""

import hashlib
import re
from collections import Counter
from pathlib import Path

from pydantic import RootModel

from featcache.errors import FeatcacheError
from featcache.sources.listing import Entry, Listing, clean_path
from featcache.sources.names import readable, split_named
from featcache.textfiles import read_json, read_text, validated


class SplitFile(RootModel[dict[str, list[tuple[str, int, str]]]]):
    pass


def is_split_file(path: Path) -> bool:
    """Other JSON is a table: a list of rows, or a row on each line."""
    text = read_text(path).lstrip()
    return not text.startswith("[") and not re.match(r"\{.*\}[ \t]*\n\s*\{", text)


def list_split_file(path: Path, root: Path) -> Listing:
    splits = validated(SplitFile, read_json(path), f"{path} is not a CoOp split file").root
    names: dict[int, str] = {}
    for split, rows in splits.items():
        if not split_named(split):
            raise FeatcacheError(f"{path}: the split {split!r} is not train, val or test.")
        for _, number, name in rows:
            if names.setdefault(number, spaced := " ".join(name.split())) != spaced:
                raise FeatcacheError(
                    f"{path}: class {number} is named both {names[number]!r} and {name!r}."
                )
    uses = Counter(names.values())
    labels = {n: name if uses[name] == 1 else f"{name} ({n})" for n, name in sorted(names.items())}
    return Listing(
        root,
        [
            Entry(clean_path(image), labels[number], split_named(split) or "")
            for split, rows in splits.items()
            for image, number, _ in rows
        ],
        class_order=list(labels.values()),
        wording={labels[n]: readable(name) for n, name in names.items() if uses[name] > 1},
        split_file_sha256=hashlib.sha256(path.read_bytes()).hexdigest(),
    )


def find_image_folder(listing: Listing) -> None:
    """CoOp keeps the images in a folder beside the split file. Use it if only one fits."""
    sample = [entry.path for entry in listing.entries[:20]]

    def holds_images(folder: Path) -> bool:
        return any((folder / path).exists() for path in sample)

    if listing.root.is_dir() and not holds_images(listing.root):
        fitting = [path for path in listing.root.iterdir() if holds_images(path)]
        if len(fitting) == 1:
            listing.root = fitting[0]
            listing.notes.append(f"Found the images in {listing.root}.")
