"""Lists a folder or a container, whose labels may be in its folders or in its columns."""

import glob
import posixpath
from dataclasses import replace

from featcache.errors import DamagedFileError, FeatcacheError, name_some
from featcache.records import Columns, Layout, SourceOptions
from featcache.sources.formats import TABLE_SUFFIXES, suffix_of
from featcache.sources.layouts.columns import go_together, propose_columns, unread_columns_note
from featcache.sources.layouts.contents import Contents, contents_of
from featcache.sources.layouts.files import PAPERWORK
from featcache.sources.layouts.groups import possible_groups_note, with_groups
from featcache.sources.layouts.instructions import Instructions
from featcache.sources.layouts.levels import Levels, plain_class_level, propose_levels, split_levels
from featcache.sources.layouts.reader import read_layout
from featcache.sources.layouts.shelves import require_one_set
from featcache.sources.listing import Listing
from featcache.sources.storage.base import Folder
from featcache.sources.storage.containers import Container
from featcache.sources.tables.grid import Grid
from featcache.table.table import ROLES

MAY_HOLD_LABELS = {*TABLE_SUFFIXES, ".cls", ".xml", ".yaml", ".yml"}


def list_collection(
    opened: Folder | Container, options: SourceOptions, told: Instructions, *, beside: bool = True
) -> Listing:
    """A folder or a container as the source. Without `beside`, no table in it is read."""
    if options.labelled_by_table:  # a folder then only adds images
        told, beside = replace(told, before=Columns()), False
    contents = contents_of(opened, options, told, read_beside=beside)
    levels = Levels(contents.folders.values(), contents.root, contents.wrappers)

    layout, grid = _propose(contents, levels, told)
    layout = with_groups(layout, levels, grid, told, folders_are_classes=not layout.label_columns)
    listing = _read(layout.but(left_out=dict(contents.left_out)), grid, contents, told)

    if contents.containers and not told.said("label"):
        require_one_set(listing.table, contents.containers, layout, contents.root)
    listing.notes = [*contents.notes, *listing.notes, *_unread_note(contents, layout)]
    listing.notes += unread_columns_note(grid, layout)
    if layout.label_columns:
        listing.notes += possible_groups_note(listing.table, layout, levels, told)
    listing.container = contents.storage
    return listing


def _propose(contents: Contents, levels: Levels, told: Instructions) -> tuple[Layout, Grid]:
    """The layout, and the cells to read by it.

    Columns give the labels if the user or their format says so, or if the folders give none.
    """
    class_level = plain_class_level(levels)
    by_columns, grid = _propose_columns(contents, levels, told, class_level)
    is_named = told.said("label") and told.columns(grid, "label")
    is_chosen = (
        contents.described.are_labels or is_named or by_columns.finding or by_columns.several
    )
    if by_columns.label and (is_chosen or not class_level):
        if class_level:
            contents.notes.append(
                f"Not taking labels from the folders {name_some(sorted(levels.names(class_level)), 3)}"
                f". To do so, pass `columns.label={class_level}`."
            )
        split = [*by_columns.split, *split_levels(levels, told)]
        return levels.counted_in(by_columns.but(split=split)), grid

    told.refuse(["finding", "several"], contents.root, "no column gives the labels.")
    by_folders = propose_levels(levels, told)
    if by_columns.label:
        _require_agreement(by_folders, by_columns, grid, contents, told)
    layout = by_folders.but(tables=by_columns.tables, group=by_columns.group)
    if contents.described.are_labels or told.said("split"):
        layout = layout.but(split=by_folders.split + by_columns.split)
    elif by_columns.split and not by_folders.split:
        contents.notes.append(
            f"Not taking splits from {name_some(layout.tables)}. To do so, pass "
            f"`columns.split={by_columns.split[0]}`."
        )
    return layout, grid.take(
        [row for row, path in enumerate(grid.paths) if path in contents.folders]
    )


def _propose_columns(
    contents: Contents, levels: Levels, told: Instructions, class_level: int | None
) -> tuple[Layout, Grid]:
    """The layout by columns alone. A faulty table that the folders can do without is passed over."""
    described, root = contents.described, contents.root
    if not described.files:
        told.refuse(["path"], root, "no table in it lists the images.")
    named = [role for role in ROLES if getattr(told.given, role) and told.levels(role) is None]
    needing_columns = [*named, *filter(vars(told.given).get, ("path", "finding", "several"))]
    if not described.grids:
        because = "no table in it is read. Among folders, a column is a level, counted from 1."
        unread = [*contents.notes, *_unread_note(contents, Layout())]
        told.refuse(needing_columns, root, " ".join([because, *unread]))
        return Layout(), contents.grid_of_all()

    # Among folders a number is a level, even where a list with no header has a column of that name.
    is_level = told.levels("label") == [] or (told.levels("label") and levels.depth)
    try:
        grid = described.joined(root)
        layout = propose_columns(grid, "path", told, with_labels=not is_level)
        grid = contents.grid_of_all(grid)
        if not described.are_labels:
            _read(layout, grid, contents, told)  # to meet its faults while it can be passed over
    except FeatcacheError as error:
        if isinstance(error, DamagedFileError) or not described.files:
            raise
        if needing_columns or not (is_level or (class_level and not described.are_labels)):
            names = [n if n.startswith("*.") else glob.escape(n) for n in described.grids]
            excludes = " ".join(f"`exclude={name}`" for name in names[:5])
            advice = f"To read the images alone, pass {excludes}."
            raise FeatcacheError(f"{error} {advice}") from None
        contents.notes.append(str(error))
        return Layout(), contents.grid_of_all()
    tables = list(described.grids) if described.files else []
    return layout.but(tables=tables), grid


def _require_agreement(
    by_folders: Layout, by_columns: Layout, grid: Grid, contents: Contents, told: Instructions
) -> None:
    """A table may number the classes that the folders name, but must sort the images alike."""
    ours, theirs = (_read(each, grid, contents, told).table for each in (by_folders, by_columns))
    both = ours.labelled & theirs.labelled
    if not go_together(list(ours.label[both]), list(theirs.label[both])):
        column = by_columns.label_option
        advice = "give it as the source" if column.isdecimal() else f"pass `columns.label={column}`"
        raise FeatcacheError(
            f"{contents.root}: the folders and {name_some(by_columns.tables)} give the images "
            f"different labels. For the folders', pass `columns.label={by_folders.label_option}`. "
            f"For the others, {advice}."
        )


def _read(layout: Layout, grid: Grid, contents: Contents, told: Instructions) -> Listing:
    folders = [contents.folders.get(path, posixpath.dirname(path)) for path in grid.paths]
    return read_layout(layout, grid, contents.root, folders=folders, classes=told.classes)


def _unread_note(contents: Contents, layout: Layout) -> list[str]:
    """A note that names the files that may hold labels, and that the layout does not read."""
    read = set(contents.described.files if layout.tables else ())
    unread = [
        name
        for name in contents.documents
        if suffix_of(name) in MAY_HOLD_LABELS and name not in read and not PAPERWORK.search(name)
    ]
    if not unread:
        return []
    root = "" if isinstance(contents.storage, Folder) else ", with the archive as `root`"
    return [
        f"Not reading labels from {name_some(unread)}. To use a table, give it as the source{root}."
    ]
