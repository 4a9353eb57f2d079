"""Reads CoOp's split files: {"train": [[path, number, class name], ...], "val": ..., "test": ...}."""

import hashlib
from collections import Counter
from pathlib import Path

from pydantic import RootModel

from featcache.errors import FeatcacheError
from featcache.sources.listing import Listing, clean_path
from featcache.sources.names import readable, split_named
from featcache.sources.tables.typed import is_json_table
from featcache.table.table import Table
from featcache.textfiles import parse_json, read_json, read_text, validated


class SplitFile(RootModel[dict[str, list[tuple[str, int, str]]]]):
    pass


def is_split_file(path: Path) -> bool:
    """Whether a JSON file is one object that has a split among its keys."""
    text = read_text(path)
    return not is_json_table(text) and any(map(split_named, _keys(parse_json(text, path))))


def _keys(content: object) -> list[str]:
    return list(content) if isinstance(content, dict) else []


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
    images = [(split_named(split) or "", *row) for split, rows in splits.items() for row in rows]
    table = Table.of(
        [clean_path(image) for _, image, _, _ in images],
        label=[labels[number] for _, _, number, _ in images],
        split=[split for split, *_ in images],
        classes=labels.values(),
    )
    return Listing(
        root,
        table,
        wording={labels[n]: readable(name) for n, name in names.items() if uses[name] > 1},
        split_file_sha256=hashlib.sha256(path.read_bytes()).hexdigest(),
    )


def find_image_folder(listing: Listing) -> Listing:
    """Move the root to the folder beside the split file that has the images, if just one has."""
    sample = listing.table.path[:20]

    def holds_images(folder: Path) -> bool:
        return any((folder / path).exists() for path in sample)

    if listing.root.is_dir() and not holds_images(listing.root):
        fitting = [path for path in listing.root.iterdir() if holds_images(path)]
        if len(fitting) == 1:
            listing.root = fitting[0]
            listing.notes.append(f"Found the images in {listing.root}.")
    return listing
