"""Reads whatever was given as SOURCE into a listing, and checks that."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from featcache.errors import FeatcacheError, name_some
from featcache.limits import MAX_CLASSES, MAX_IMAGES, MAX_NAME_CHARACTERS, refuse_past
from featcache.records import ClassName, Columns, SourceOptions
from featcache.sources.datasets.coop import find_image_folder, is_split_file, list_split_file
from featcache.sources.datasets.manifests import Manifest, read_manifest, shipped_manifests
from featcache.sources.datasets.reading import list_manifest
from featcache.sources.formats import TABLE_SUFFIXES
from featcache.sources.layouts.collection import list_collection
from featcache.sources.layouts.files import leave_out
from featcache.sources.layouts.instructions import EVERY_OPTION, NONE, Instructions
from featcache.sources.layouts.tables import list_table
from featcache.sources.listing import Listing, relative_to_root
from featcache.sources.names import is_code, readable, without_numbering
from featcache.sources.storage.base import Folder
from featcache.sources.storage.containers import open_container, open_tree
from featcache.table.spelling import loosely
from featcache.table.table import Table, check_splits


@dataclass(frozen=True)
class Source:
    """What was given to `extract`. Its `name` is the data set's, unless the user gives another."""

    name: str
    listing: Listing
    manifest: Manifest | None
    path: Path
    is_table: bool = False


def read_source(
    source: str | Path,
    root: Path | None = None,
    options: SourceOptions = SourceOptions(),
    given_columns: Columns = Columns(),
) -> Source:
    """List a source. The `given_columns` must apply; those in `options` may be another source's."""
    path = locate(source, root)
    told = Instructions.of(options, given_columns)
    suffix = "" if path.is_dir() else path.suffix.lower()
    name = path.resolve().name if path.is_dir() else path.stem
    manifest, is_table = None, False
    if suffix == ".toml":
        manifest = read_manifest(path)
        listing = list_manifest(manifest, name, root or path.parent, options, told)
    elif opened := Folder(path) if path.is_dir() else open_container(path):
        if root and path.resolve() != root.resolve():
            raise FeatcacheError(f"{source} holds the images already: leave out `root`.")
        listing = list_collection(opened, options, told)
    elif suffix == ".json" and is_split_file(path):
        told.refuse(EVERY_OPTION, path, "a split file has no columns or levels.")
        listing = find_image_folder(list_split_file(path, root or path.parent))
    elif is_table := suffix in TABLE_SUFFIXES:
        listing = list_table(path, open_tree(root or path.parent), options, told)
    else:
        raise FeatcacheError(
            f"{path} is not a folder, a table (CSV, Excel, Parquet, JSON lines), a container (zip, "
            "tar, Parquet, .npz), a CoOp split (.json) or a manifest (.toml). If it holds labels, "
            "export or write them as a CSV with the columns path and label."
        )
    _tidy(listing, options, path)
    if not len(listing.table):
        raise FeatcacheError(" ".join([f"{path}: found no images.", *listing.notes]))
    check_table(listing.table, path)
    if not (manifest or options.classes):
        _ask_about_a_single_class(listing, told, path)
    return Source(name, listing, manifest, path, is_table)


def locate(source: str | Path, root: Path | None) -> Path:
    """The source's file or folder. That of a data set that is known by name is its manifest."""
    path, shipped = Path(source), shipped_manifests()
    if root and not root.exists():
        raise FeatcacheError(f"`root={root}` is not a folder.")
    if root and str(source).lower() in shipped:
        return shipped[str(source).lower()]
    if not path.exists():
        if str(source).lower() in shipped:
            raise FeatcacheError(f"Say where your copy of {source} is, with `root`.")
        raise FeatcacheError(
            f"{source} is no folder, no file, and not a name that `datasets()` lists."
        )
    return path


def _tidy(listing: Listing, options: SourceOptions, source: Path) -> None:
    """Apply the options that hold for every kind of source, and drop rows that repeat another."""
    listing.root, paths = relative_to_root(list(listing.table.path), listing.root, source)
    listing.table = listing.table.with_cells(path=paths)
    leave_out(listing, options.exclude)
    table = listing.table
    if options.groups == "none":
        table = table.with_cells(group=[""] * len(table))
        listing.takes_patient_ids = False
    first_rows: dict[tuple[object, ...], int] = {}
    for row, cells in enumerate(
        zip(table.path, table.label, table.split, table.group, strict=True)
    ):
        first_rows.setdefault(cells, row)
    table = table.take(np.fromiter(first_rows.values(), np.int64))
    in_use = set(table.label_names)
    listing.table = table.with_classes(
        [*options.classes, *filter(in_use.__contains__, table.classes)]
    )


def _ask_about_a_single_class(listing: Listing, told: Instructions, source: Path) -> None:
    """One class is nearly always a misreading: the wrong column, or a folder that is no class."""
    if len(listing.labels) != 1:
        return
    found = f"{source}: every labelled image is of one class, {listing.labels[0]!r}."
    if not listing.layout or told.said("label"):
        listing.notes.append(found)
        return
    question = (
        f"{found} If that is right, pass `columns.label={listing.layout.label_option}`. If the "
        f"images have no labels, pass `columns.label={NONE}`."
    )
    raise FeatcacheError(" ".join([question, *listing.notes]))


def check_table(table: Table, source: Path) -> None:
    """Refuse a table that is past a limit, or that a cache could not hold."""
    refuse_past(MAX_IMAGES, len(table), "images", source)
    refuse_past(MAX_CLASSES, len(table.classes), "classes", source)
    for cells in (table.path, table.classes, set(table.group)):
        longest = max(map(len, cells), default=0)
        refuse_past(MAX_NAME_CHARACTERS, longest, "characters in one name", source)
        if odd := next(
            (text for text in cells if "\0" in text or "\n" in text or "\r" in text), ""
        ):
            raise FeatcacheError(f"{source}: a line break or a NUL in {odd[:80]!r}.")
    check_splits(table, source)


def check_spelling(labels: Iterable[str], source: Path, settled: Collection[str] = ()) -> None:
    """Refuse `Normal` beside `normal`, unless both are `settled` as classes, as `A` and `a` may be."""
    alike = defaultdict(list)
    for label in labels:
        alike[loosely(label)].append(label)
    for spellings in alike.values():
        if len(spellings) > 1 and not all(label in settled for label in spellings):
            raise FeatcacheError(
                f"{source}: the labels {name_some(spellings)} differ only in case or spacing. "
                "Spell them alike or, if they are different classes, give each a `wording`."
            )


def class_names(labels: Sequence[str], wording: Mapping[str, str], where: Path) -> list[ClassName]:
    """Each class with its words in prompts: from `wording`, or else from its label."""
    chosen = {**without_numbering(labels), **wording}
    check_spelling(labels, where, settled=chosen)
    return [
        ClassName(label=label, wording=chosen.get(label) or readable(label)) for label in labels
    ]


def wording_notes(classes: list[ClassName], source: Source, wording: dict[str, str]) -> list[str]:
    """What the user should know of the classes that nobody has given words for."""
    chosen = source.listing.wording | wording
    left = {name.label: name.wording for name in classes if name.label not in chosen}
    notes = []
    if numbered := [label for label, words in left.items() if words != readable(label)]:
        notes.append(
            f"Prompts leave out the classes' numbering: {numbered[0]!r} is {left[numbered[0]]!r}. "
            "`wording` gives other words."
        )
    codes = [label for label in left if is_code(label) or is_code(left[label])]
    is_shipped = source.manifest and source.manifest.paper
    if codes and len(codes) >= len(classes) / 3 and not is_shipped:
        notes.append(
            f"The labels {name_some(codes)} look like codes. Prompts made of them mean nothing, and "
            f"nor do the methods that use text. Name each class, as in `wording={codes[0]}=WORDS`."
        )
    return notes
