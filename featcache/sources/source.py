"""Reads whatever was given as SOURCE, and checks the listing."""

import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from featcache.console import say
from featcache.errors import FeatcacheError, name_some
from featcache.limits import MAX_CLASSES, MAX_IMAGES, MAX_NAME_CHARACTERS, refuse_past
from featcache.sources.coop import find_image_folder, list_split_file
from featcache.sources.folders import Selection, list_folder, list_unlabelled
from featcache.sources.layouts import list_manifest
from featcache.sources.listing import Entry, Listing, readable, relative_to_root
from featcache.sources.manifests import Manifest, read_manifest, shipped_manifests
from featcache.sources.tables import Columns, read_label_table
from featcache.store.header import ClassName

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")


@dataclass(frozen=True)
class Source:
    name: str
    listing: Listing
    classes: list[ClassName]
    manifest: Manifest | None
    path: Path


def read_source(
    source: str | Path,
    root: Path | None,
    selection: Selection,
    columns: Columns,
    wording: Mapping[str, str],
) -> Source:
    path = _locate(source, root)
    suffix = "" if path.is_dir() else path.suffix.lower()
    name = path.absolute().resolve().name if path.is_dir() else path.stem
    manifest = read_manifest(path) if suffix == ".toml" else None
    if manifest:
        listing = list_manifest(manifest, name, root or path.parent, selection)
    elif path.is_dir():
        listing = list_folder(path, selection)
    else:
        listing = _list_file(path, root, columns)
        selection.filter_listed(listing)
    listing.root, listing.entries = relative_to_root(listing.entries, listing.root, path)
    listing.entries = list(dict.fromkeys(listing.entries))
    check_listing(listing, path)
    if unknown := set(wording) - set(listing.labels):
        raise FeatcacheError(
            f"--wording names {name_some(sorted(unknown))}, but the labels are "
            f"{name_some(listing.labels, 10)}."
        )
    chosen = listing.wording | dict(wording)
    check_spelling(listing.labels, path, settled=chosen)
    classes = [
        ClassName(label=label, wording=chosen.get(label) or readable(label))
        for label in listing.labels
    ]
    return Source(name, listing, classes, manifest, path)


def list_for_prediction(inputs: list[Path], root: Path | None) -> Listing:
    """Folders, image files or tables of paths, with no labels. One folder's paths are relative to it."""
    listings = []
    for path in inputs:
        if not path.exists():
            raise FeatcacheError(f"{path} does not exist.")
        if path.is_dir():
            listings.append(list_unlabelled(path, Selection(), "a CSV of paths"))
        elif path.suffix.lower() in TABLE_SUFFIXES:
            listings.append(Listing(root or path.parent, read_label_table(path, Columns()).entries))
        else:
            listings.append(Listing(Path(), [Entry(path.as_posix())]))
        for note in listings[-1].notes:
            say(note)
    start = listings[0].root if len(listings) == 1 else Path()
    paths = [
        entry.path if len(listings) == 1 else (listing.root / entry.path).as_posix()
        for listing in listings
        for entry in listing.entries
    ]
    merged = Listing(start, [Entry(path) for path in dict.fromkeys(paths)])
    check_listing(merged, inputs[0])
    return merged


def _locate(source: str | Path, root: Path | None) -> Path:
    path, shipped = Path(source), shipped_manifests()
    if root and not root.is_dir():
        raise FeatcacheError(f"--root {root} is not a folder.")
    if root and str(source).lower() in shipped:
        return shipped[str(source).lower()]
    if not path.exists():
        if str(source).lower() in shipped:
            raise FeatcacheError(f"Say where your copy of {source} is, with --root DIR.")
        raise FeatcacheError(
            f"{source} is no folder, no file, and not a name that `featcache datasets` lists."
        )
    if root and path.is_dir() and not path.samefile(root):
        raise FeatcacheError(f"{source} is a folder of images already: leave out --root.")
    return path


def _list_file(path: Path, root: Path | None, columns: Columns) -> Listing:
    if path.suffix.lower() == ".json":
        listing = list_split_file(path, root or path.parent)
        find_image_folder(listing)
        return listing
    if path.suffix.lower() not in TABLE_SUFFIXES:
        raise FeatcacheError(
            f"{path} is not a folder, a CSV, a CoOp split (.json) or a manifest (.toml). "
            "Save a spreadsheet as CSV."
        )
    table = read_label_table(path, columns)
    if table.unused and "label" not in table.present:
        raise FeatcacheError(
            f"{path} has no column 'label'. Name it with --label-column; the other columns are "
            f"{name_some(table.unused, 12)}."
        )
    listing = Listing(root or path.parent, table.entries)
    if table.unused and not {"split", "group"} <= table.present:
        listing.notes.append(
            f"Not reading the columns {name_some(table.unused)}. If one holds splits or patients, "
            "name it with --split-column or --group-column."
        )
    return listing


def check_listing(listing: Listing, source: Path) -> None:
    entries = listing.entries
    if not entries:
        raise FeatcacheError(f"{source}: found no images.")
    refuse_past(MAX_IMAGES, len(entries), "images", source)
    refuse_past(MAX_CLASSES, len({entry.label for entry in entries} - {""}), "classes", source)
    longest = max(len(text) for entry in entries for text in entry)
    refuse_past(MAX_NAME_CHARACTERS, longest, "characters in one name", source)
    if odd := next((e for e in entries if any(c in "".join(e) for c in "\0\n\r")), None):
        raise FeatcacheError(f"{source}: a line break or a NUL in the row of {odd.path[:80]!r}.")
    check_splits([(entry.path, entry.split) for entry in entries if entry.label], source)


def check_splits(labelled: Collection[tuple[str, str]], source: Path) -> None:
    """labelled: (path, split) of each image that has a label."""
    without = [path for path, split in labelled if not split]
    if 0 < len(without) < len(labelled):
        raise FeatcacheError(
            f"{source}: some labelled images have a split, but not {name_some(without, 3)}. "
            "Give every one a split, or none."
        )


def check_spelling(labels: Iterable[str], source: Path, settled: Collection[str] = ()) -> None:
    """`Normal` beside `normal` is usually one class typed two ways, but `A` and `a` may be two."""
    alike = defaultdict(list)
    for label in labels:
        alike[" ".join(unicodedata.normalize("NFKC", label).casefold().split())].append(label)
    for spellings in alike.values():
        if len(spellings) > 1 and not all(label in settled for label in spellings):
            raise FeatcacheError(
                f"{source}: the labels {name_some(spellings)} differ only in case or spacing. "
                "Spell them alike or, if they are different classes, give each a --wording."
            )
