"""Lists a folder or a container, from whichever of its folders, tables and columns has the labels."""

from dataclasses import replace
from pathlib import Path

from featcache.errors import FeatcacheError, name_some
from featcache.records import Columns, SourceOptions
from featcache.sources.layouts import beside
from featcache.sources.layouts.folders import (
    label_by_folder,
    leave_out,
    list_unlabelled,
    names_levels,
)
from featcache.sources.layouts.hierarchy import BATCH, NO_LEVEL, Meaning, meanings_of
from featcache.sources.layouts.tables import label_table, listing_of
from featcache.sources.listing import Entry, Listing
from featcache.sources.storage.archives import Tar, Zip
from featcache.sources.storage.base import Folder, Storage, Tree
from featcache.sources.storage.containers import Container, Shelf
from featcache.sources.tables.cells import Grid
from featcache.sources.tables.finder import Finder

STRAY_PICTURES = 5  # such as the figures of a README, beside a set's shards


def list_collection(
    opened: Folder | Container, options: SourceOptions, given: Columns = Columns()
) -> Listing:
    if not isinstance(opened, Folder | Zip | Tar):
        return _list_grid(opened.grid(), opened, opened.root, options, given)
    if options.labelled_by_table:  # the columns that were named are that table's
        options = options.model_copy(update={"columns": given})
    listing = list_unlabelled(opened, options)
    shelf = Shelf(opened.root)
    if containers := _containers_in(shelf, listing):
        return _list_shelf(shelf, containers, listing, options, given)
    is_told = options.labelled_by_table or names_levels(options.columns)
    if is_told or not _label_from_beside(opened, listing, options, given):
        if given.label and not names_levels(given):
            raise FeatcacheError(
                f"{opened.root} holds no table with a column {given.label!r}. For folders, "
                "`columns.label` is the level that names the classes, from 1."
            )
        label_by_folder(listing, options)
    return listing


def list_images(opened: Folder | Container, to_keep_masks: str) -> Listing:
    """The same images, with no labels."""
    if not isinstance(opened, Folder | Zip | Tar):
        return Listing(opened.root, list(map(Entry, opened.grid().column(0))), container=opened)
    listing, shelf = list_unlabelled(opened, SourceOptions(), to_keep_masks), Shelf(opened.root)
    entries = [
        Entry(f"{name}/{entry.path}")
        for name, container in _containers_in(shelf, listing).items()
        for entry in list_images(container, to_keep_masks).entries
    ]
    return Listing(opened.root, entries, container=shelf) if entries else listing


def _containers_in(shelf: Shelf, listing: Listing) -> dict[str, Container]:
    """Those that a folder holds in place of images. A zip beside images is what they came from."""
    names = listing.documents + listing.unknown
    if listing.entries:
        names = [name for name in names if name.lower().endswith((".tar", ".parquet"))]
    is_shelf = shelf.root.is_dir() and len(listing.entries) <= STRAY_PICTURES
    return shelf.containers_among(names) if is_shelf else {}


def _list_grid(
    grid: Grid, storage: Storage, root: Path, options: SourceOptions, given: Columns
) -> Listing:
    """grid: with the images' ids as its first column."""
    given, before = replace(given, path=None), replace(options.columns, path=None)
    table = label_table(grid, given, before, options.groups != "none", Finder(exists=bool))
    listing = listing_of(table, root)
    listing.container = storage
    leave_out(listing, options.exclude)
    return listing


def _list_shelf(
    shelf: Shelf,
    containers: dict[str, Container],
    outer: Listing,
    options: SourceOptions,
    given: Columns,
) -> Listing:
    """The containers are the shards, or the splits, of one set."""
    grids, notes = {}, []
    if strays := [entry.path for entry in outer.entries]:
        notes.append(f"Left out {name_some(strays)}, beside the containers.")
    for name, container in containers.items():
        if isinstance(container, Zip | Tar):
            inside = list_unlabelled(container, options)
            grid = beside.sidecar_grid(container, inside, options.columns)
            grid = grid or _grid_of_folders(inside, options)
            notes += [f"{name}: {note}" for note in inside.notes]
        else:
            grid = container.grid()
        grids[name] = grid.with_paths([f"{name}/{path}" for path in grid.column(0)])
    grid = beside.joined_grid(grids, outer.root)
    if names_levels(options.columns) and options.columns.label not in grid.names:
        given = Columns()  # they were levels of the archives' folders, and have been applied
    listing = _list_grid(grid, shelf, outer.root, options, given)
    listing.notes += notes[:5]
    tables = [name for name in outer.documents if name.endswith((".csv", ".xlsx", ".jsonl"))]
    if tables and not listing.labels:
        listing.notes.append(
            f"If {name_some(tables)} has the labels, give it as the source, and the archive as `root`."
        )
    return listing


def _grid_of_folders(inside: Listing, options: SourceOptions) -> Grid:
    label_by_folder(inside, options)
    fields = [field for field in Entry._fields if any(getattr(e, field) for e in inside.entries)]
    records = [{field: getattr(entry, field) for field in fields} for entry in inside.entries]
    return Grid.of_records(records, inside.root)


def _label_from_beside(
    tree: Tree, listing: Listing, options: SourceOptions, given: Columns
) -> bool:
    """Give the listing the labels of the tables or sidecars in the tree, if those are the ones."""
    by_folder = _classes_by_folder(listing) if listing.documents else {}
    # A .cls file is a label and nothing else, while JSON beside sorted images is often an outline.
    is_declared = bool(given.label) or any(name.endswith(".cls") for name in listing.documents)
    if (is_declared or not by_folder) and (
        sidecars := beside.sidecar_grid(tree, listing, options.columns)
    ):
        grids = {"*.cls" if "cls" in sidecars.names else "*.json": sidecars}
    else:
        grids = beside.tables_beside(tree, listing, options)
        is_declared = bool(given.label) or any(map(beside.HUGGING_FACE_TABLE.fullmatch, grids))
    if not grids:
        return False
    try:
        if not beside.are_parts_of_one(grids):
            raise FeatcacheError(
                f"{name_some(grids)} in {tree.root} list the same images. Give the one that has the "
                "labels as the source."
            )
        told = _list_grid(beside.joined_grid(grids, tree.root), tree, tree.root, options, given)
    except FeatcacheError as error:
        if given != Columns() or is_declared or not by_folder:
            advice = f"To read the images alone, leave {name_some(grids)} out with `exclude`."
            raise FeatcacheError(f"{error} {advice}") from None
        listing.notes.append(f"Not reading labels from {name_some(grids)}: {error}")
        return False
    if not told.labels or (by_folder and not is_declared):
        _check_agreement(by_folder, told, list(grids))
        if told.columns != {"label"}:
            listing.notes.append(
                f"{name_some(grids)} also lists these images, and is not read. For its labels, "
                "splits or patients, give it as the source."
            )
        return False
    _adopt(listing, told, {path for grid in grids.values() for path in grid.column(0)})
    listing.notes.append(f"Taking the labels from {name_some(grids)}.")
    return True


def _classes_by_folder(listing: Listing) -> dict[str, str]:
    """By path. Empty if the folders give fewer than two classes, or none that is plain."""
    folders = {entry.path: entry.path.rpartition("/")[0] for entry in listing.entries}
    try:
        meanings = meanings_of(set(folders.values()), Columns(), listing.root)
    except FeatcacheError:
        return {}
    labels = {meaning.label for meaning in meanings.values()} - {""}
    if len(labels) < 2 or all(map(BATCH.fullmatch, labels)):
        return {}
    return {path: meanings[folder].label for path, folder in folders.items()}


def _check_agreement(by_folder: dict[str, str], told: Listing, tables: list[str]) -> None:
    """A table may number the classes that the folders name, but must sort the images alike."""
    pairs = {
        (by_folder[e.path], e.label) for e in told.entries if e.label and by_folder.get(e.path)
    }
    if not len(pairs) == len({pair[0] for pair in pairs}) == len({pair[1] for pair in pairs}):
        raise FeatcacheError(
            f"{told.root}: the folders and {name_some(tables)} give the images different labels. "
            f"For the table's, give it as the source. For the folders', pass `exclude={tables[0]}`."
        )


def _adopt(listing: Listing, told: Listing, in_tables: set[str]) -> None:
    """Images that no table lists stay, with no label. Their folders may still give the split."""
    folders = {e.path.rpartition("/")[0] for e in listing.entries}
    meanings = meanings_of(folders, Columns(label=NO_LEVEL), listing.root)
    unlisted = [Entry(e.path) for e in listing.entries if e.path not in in_tables]
    listing.entries = []
    for entry in (*told.entries, *unlisted):
        meaning = meanings.get(entry.path.rpartition("/")[0], Meaning())
        listing.entries.append(entry._replace(split=entry.split or meaning.split))
    listing.notes += told.notes
    listing.columns, listing.wording = told.columns, told.wording
