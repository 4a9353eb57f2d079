"""Lists a folder or a container: gathers what it holds, proposes a layout, and has that read."""

import posixpath
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from featcache.errors import DamagedFileError, FeatcacheError, name_some
from featcache.records import Columns, Layout, SourceOptions
from featcache.sources.formats import TABLE_SUFFIXES, suffix_of
from featcache.sources.layouts.beside import Described, described_beside, sidecars_in, split_of
from featcache.sources.layouts.columns import go_together, propose_columns
from featcache.sources.layouts.files import PAPERWORK, Files, files_of
from featcache.sources.layouts.instructions import Instructions
from featcache.sources.layouts.levels import (
    Levels,
    plain_class_level,
    propose_levels,
    split_levels,
    with_groups,
)
from featcache.sources.layouts.reader import read_layout
from featcache.sources.layouts.shelves import archive_wrappers, containers_in, require_one_set
from featcache.sources.listing import Listing
from featcache.sources.storage.archives import Tar, Zip
from featcache.sources.storage.base import Folder, Storage
from featcache.sources.storage.containers import Container, Shelf
from featcache.sources.tables.grid import Grid
from featcache.table.table import ROLES

# Files in which labels are often kept.
LABEL_SUFFIXES = {*TABLE_SUFFIXES, ".cls", ".xml", ".yaml", ".yml"}


@dataclass
class Contents:
    """What a folder or a container holds, before any of it has a meaning.

    Attributes:
        folders: By each image's path, the folder in which its levels are counted.
        described: What its tables, sidecars or columns say of the images.
        documents: The files that may hold labels, read or not.
        wrappers: Folders that are known to be no more than a wrapper.
        containers: By each image's path, its container, in a folder of those.
    """

    root: Path
    storage: Storage
    folders: dict[str, str]
    described: Described
    documents: list[str] = field(default_factory=list)
    left_out: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    wrappers: Collection[str] = ()
    containers: dict[str, str] = field(default_factory=dict)


def list_collection(
    opened: Folder | Container, options: SourceOptions, told: Instructions, *, beside: bool = True
) -> Listing:
    """A folder or a container as the source. Without `beside`, no table in it is read."""
    if options.labelled_by_table:  # the columns that were named before are that table's
        told = replace(told, before=Columns())
        beside = told.given != Columns()
    if options.keep_masks and not isinstance(opened, Folder | Zip | Tar):
        raise FeatcacheError(f"{opened.root}: `keep_masks` cannot apply, since it holds no files.")
    contents = _gather(opened, options, told, beside)
    levels = Levels(contents.folders.values(), contents.root, contents.wrappers)
    layout, grid = _propose(contents, levels, told)
    has_label_column = str in map(type, layout.label)
    layout = with_groups(layout, levels, grid.paths, told, ask=not has_label_column)
    listing = _read(layout.but(left_out=contents.left_out), grid, contents, told)
    if contents.containers and not told.said("label"):
        _require_one_set(listing, contents)
    listing.notes = [*contents.notes, *listing.notes, *_unread_note(contents, layout)]
    listing.container = contents.storage
    return listing


def list_images(opened: Folder | Container) -> tuple[Storage, list[str], list[str]]:
    """The storage and the paths of the same images, with no labels; and notes."""
    if not isinstance(opened, Folder | Zip | Tar):
        return opened, list(opened.grid().paths), []
    files, _, notes = files_of(opened, None)
    shelf = Shelf(opened.root)
    inside = [
        f"{name}/{path}"
        for name, container in containers_in(shelf, files).items()
        for path in list_images(container)[1]
    ]
    return (shelf, files.images + inside, []) if inside else (opened, files.images, notes)


# Gathering


def _gather(
    opened: Folder | Container, options: SourceOptions, told: Instructions, beside: bool
) -> Contents:
    if not isinstance(opened, Folder | Zip | Tar):
        grid, unread = opened.grid(), opened.unread()
        notes = [f"Not reading {name_some(unread, 12)} in {opened.root.name}."] if unread else []
        described = Described({opened.root.name: grid}, are_labels=True)
        return Contents(opened.root, opened, dict.fromkeys(grid.paths, ""), described, notes=notes)
    files, left_out, notes = files_of(opened, options)
    shelf = Shelf(opened.root)
    if containers := containers_in(shelf, files):
        return _gather_shelf(shelf, containers, files, options, told)
    described, unread = described_beside(opened, files, told) if beside else (Described({}), [])
    folders = {path: posixpath.dirname(path) for path in files.images}
    documents = files.documents if beside else []
    return Contents(opened.root, opened, folders, described, documents, left_out, notes + unread)


def _gather_shelf(
    shelf: Shelf,
    containers: dict[str, Container],
    files: Files,
    options: SourceOptions,
    told: Instructions,
) -> Contents:
    documents = [name for name in files.documents if name not in containers]
    contents = Contents(
        shelf.root, shelf, dict.fromkeys(files.images, ""), Described({}), documents
    )
    if files.images:
        contents.notes.append(f"{name_some(files.images)} lie beside the containers, unlabelled.")
    grids, folders, notes = [], {}, []
    for name, container in containers.items():
        inner = _gather(container, options, told, beside=False)
        if isinstance(container, Zip | Tar):
            inside, _, _ = files_of(container, options)
            inner.described = sidecars_in(container, inside, told)
            unread = set(inside.documents).difference(inner.described.files)
            contents.documents += [f"{name}/{path}" for path in sorted(unread)]
        grid = _with_every_image(next(iter(inner.described.grids.values()), None), inner)
        grids.append(grid.with_paths([f"{name}/{p}" for p in grid.paths]).in_split(split_of(name)))
        contents.folders |= {f"{name}/{path}": folder for path, folder in inner.folders.items()}
        contents.containers |= {f"{name}/{path}": name for path in inner.folders}
        folders[name] = set(inner.folders.values())
        notes += [f"{name}: {note}" for note in inner.notes]
        for reason, count in inner.left_out.items():
            contents.left_out[reason] = contents.left_out.get(reason, 0) + count
    contents.notes += notes[:5]
    contents.described = Described({"the containers": Grid.joined(shelf.root, grids)}, (), True)
    contents.wrappers = archive_wrappers(folders)
    return contents


def _with_every_image(grid: Grid | None, contents: Contents) -> Grid:
    """The grid, and a row of nothing but a path for each image that it does not list."""
    listed = set(grid.paths) if grid else set()
    rest = Grid.of_paths(contents.root, [path for path in contents.folders if path not in listed])
    return Grid.joined(grid.where, [grid, rest]) if grid else rest


# Proposing


def _propose(contents: Contents, levels: Levels, told: Instructions) -> tuple[Layout, Grid]:
    """The layout, and the cells to read it from. Labels come from the columns or the folders."""
    described, class_level = contents.described, plain_class_level(levels)
    if not described.files:
        told.refuse(["path"], contents.root, "no table in it lists the images.")
    named = [role for role in ROLES if getattr(told.given, role) and told.levels(role) is None]
    needs_columns = bool(named or told.given.path or told.given.finding or told.given.several)
    is_optional = not needs_columns and (
        told.levels("label") is not None or (class_level and not described.are_labels)
    )
    columns, grid = Layout(), _with_every_image(None, contents)
    if described.grids:
        try:
            columns, grid = _propose_columns(contents, levels, told)
        except DamagedFileError:
            raise
        except FeatcacheError as error:
            if not described.files:
                raise
            if not is_optional:
                advice = f"To read the images alone, pass `exclude={min(described.grids)}`."
                raise FeatcacheError(f"{error} {advice}") from None
            contents.notes.append(f"Not reading {name_some(described.grids)}: {error}")
    elif needs_columns:
        because = "no table in it is read. Among folders, a column is a level, counted from 1."
        because = " ".join([because, *contents.notes, *_unread_note(contents, columns)])
        told.refuse([*named, "finding", "several"], contents.root, because)

    is_named = told.said("label") and told.columns(grid, "label")
    is_chosen = described.are_labels or is_named or columns.finding or columns.several
    if columns.label and (is_chosen or not class_level):
        if class_level:
            contents.notes.append(
                f"Not taking labels from the folders {name_some(sorted(levels.names(class_level)), 3)}"
                f". To do so, pass `columns.label={class_level}`."
            )
        return columns.but(split=[*columns.split, *split_levels(levels, told)]), grid

    told.refuse(["finding", "several"], contents.root, "no column gives the labels.")
    by_folder = propose_levels(levels, told)
    if columns.label:
        _require_agreement(columns, by_folder, grid, contents, told)
    split = columns.split
    if split and not (described.are_labels or told.said("split")):
        if not by_folder.split:
            contents.notes.append(
                f"Not taking splits from {name_some(columns.tables)}. To do so, pass "
                f"`columns.split={split[0]}`."
            )
        split = []
    here = [row for row, path in enumerate(grid.paths) if path in contents.folders]
    layout = by_folder.but(
        tables=columns.tables, split=by_folder.split + split, group=columns.group
    )
    return layout, grid.take(here)


def _propose_columns(contents: Contents, levels: Levels, told: Instructions) -> tuple[Layout, Grid]:
    described = contents.described
    grid = described.joined(contents.root)
    # Among folders a number is a level, even if a list with no header has a column of that name.
    with_labels = told.levels("label") is None or (
        not levels.depth and told.said("label").isdecimal()
    )
    if with_labels and told.given.label and told.levels("label"):
        grid.require(told.given.label)
    layout = propose_columns(grid, "path", told, with_labels).but(
        tables=list(described.grids) if described.files else [],
        passed_through=sorted(levels.passed_through),
    )
    grid = _with_every_image(grid, contents)
    if not described.are_labels:
        _read(layout, grid, contents, told)  # so that its faults show while it can be passed over
    return layout, grid


def _require_agreement(
    columns: Layout, by_folder: Layout, grid: Grid, contents: Contents, told: Instructions
) -> None:
    """A table may number the classes that the folders name, but must sort the images alike."""
    ours, theirs = (_read(each, grid, contents, told).table for each in (by_folder, columns))
    both = ours.labelled & theirs.labelled
    if not go_together(list(ours.label[both]), list(theirs.label[both])):
        name = "+".join(map(str, columns.label))
        theirs_advice = (
            "give it as the source" if name.isdecimal() else f"pass `columns.label={name}`"
        )
        raise FeatcacheError(
            f"{contents.root}: the folders and {name_some(columns.tables)} give the images different "
            f"labels. For the folders', pass `columns.label={by_folder.label[0]}`. For the others, "
            f"{theirs_advice}."
        )


# Reading


def _read(layout: Layout, grid: Grid, contents: Contents, told: Instructions) -> Listing:
    folders = [contents.folders.get(path, posixpath.dirname(path)) for path in grid.paths]
    return read_layout(layout, grid, contents.root, folders=folders, classes=told.classes)


def _require_one_set(listing: Listing, contents: Contents) -> None:
    table, rows = listing.table, defaultdict(set)
    for path, split, label in zip(table.path, table.split, table.label_names, strict=True):
        rows[contents.containers.get(path, "")].add((split, label))
    label = "+".join(map(str, listing.layout.label if listing.layout else ()))
    require_one_set(rows, label, contents.root)


def _unread_note(contents: Contents, layout: Layout) -> Sequence[str]:
    """A note on every file that may hold labels, and that the layout does not read."""
    read = set(contents.described.files if layout.tables else ())
    unread = [
        name
        for name in contents.documents
        if suffix_of(name) in LABEL_SUFFIXES and name not in read and not PAPERWORK.search(name)
    ]
    if not unread:
        return []
    where = ", with the archive as `root`" if not isinstance(contents.storage, Folder) else ""
    return [
        f"Not reading labels from {name_some(unread)}. To use a table, give it as the "
        f"source{where}."
    ]
