"""Reads a table of images: as a source, as corrected labels, or as the images to predict."""

import posixpath
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from featcache.errors import FeatcacheError, UnreadableImageError, name_some
from featcache.records import Columns, GroupSource, Layout, SourceOptions
from featcache.sources.layouts.columns import other_columns, propose_columns, unread_columns_note
from featcache.sources.layouts.files import excluded, sort_files
from featcache.sources.layouts.groups import possible_groups_note, with_groups
from featcache.sources.layouts.instructions import NONE, Instructions
from featcache.sources.layouts.levels import Levels
from featcache.sources.layouts.masks import masks_among
from featcache.sources.layouts.reader import describe, read_layout
from featcache.sources.listing import Listing, relative_to_root
from featcache.sources.storage.base import Folder, Tree
from featcache.sources.tables.column_names import path_column
from featcache.sources.tables.finder import Finder
from featcache.sources.tables.grid import Grid
from featcache.sources.tables.headers import read_grid
from featcache.textfiles import read_bytes


def finder_in(tree: Tree, options: SourceOptions = SourceOptions()) -> Finder:
    """A finder of the images in a folder or an archive."""

    @cache
    def images() -> list[str]:
        paths = [path for path in sort_files(tree).images if not excluded(path, options.exclude)]
        masks = set() if options.keep_masks else masks_among(paths)
        return [path for path in paths if path not in masks]

    def same(one: str, other: str) -> bool:
        try:
            return tree.size(one) == tree.size(other) and tree.read(one) == tree.read(other)
        except UnreadableImageError:
            return False

    advice = "Or name the folder of the images with `root`."
    return Finder(images, lambda path: tree.size(path) is not None, same, advice)


def load_grid(path: Path, finder: Finder, *keys: str | None) -> Grid:
    """The cells of a table's file. keys: what the user has called the column of paths."""
    return read_grid(read_bytes(path), path, list(filter(None, keys)), finder)


def list_table(path: Path, tree: Tree, options: SourceOptions, told: Instructions) -> Listing:
    """A table as the source. Its images are in the `tree`."""
    layout, grid, notes = _proposed(path, finder_in(tree, options), told)
    others = other_columns(grid, layout)
    if others and not layout.label and told.said("label") != NONE:
        raise FeatcacheError(
            f"{path} has no column 'label'; the other columns are {name_some(others, 12)}. Name one, "
            f"as in `columns.label={others[0]}`, or pass `columns.label={NONE}`."
        )
    root, paths = relative_to_root(grid.paths, tree.root, path)
    grid, levels = grid.with_paths(paths), _levels(paths, path)
    layout = with_groups(layout, levels, grid, told, folders_are_classes=False)
    listing = read_layout(layout, grid, root, classes=told.classes)
    listing.notes += notes + unread_columns_note(grid, layout)
    listing.notes += possible_groups_note(listing.table, layout, levels, told)
    listing.container = None if isinstance(tree, Folder) else tree
    return listing


def read_label_table(
    path: Path,
    given: Columns = Columns(),
    *,
    before: Columns = Columns(),
    finder: Finder | None = None,
    classes: Collection[str] = (),
    find_groups: bool = True,
    read_labels: bool = True,
) -> Listing:
    """A table to lay over a cache's own. A row with no single, certain label stays, unlabelled.

    Args:
        given: Columns that must be there.
        before: Columns that were named at extraction. They are used if they are there.
        finder: Turns the table's paths into the cache's.
        classes: The labels that exist already.
        find_groups: Look for a column of patients, if none is named.
        read_labels: Look for a column of labels.
    """
    groups: GroupSource = "auto" if find_groups or given.group else "none"
    told = Instructions(given, before, groups, classes, f"`columns.group={NONE}`")
    layout, grid, notes = _proposed(path, finder or Finder(), told, read_labels)
    if given.group:  # it may name a level. Unasked, folders never replace a cache's groups
        layout = with_groups(
            layout, _levels(grid.paths, path), grid, told, folders_are_classes=False
        )
    listing = read_layout(layout, grid, path.parent, classes=classes, keep_set_aside=True)
    if not {*layout.label, *layout.split, *layout.group} <= {"label", "split", "group"}:
        notes.append(describe(layout))
    return replace(listing, notes=notes + listing.notes, to_fill_in=bool(grid.find("guess")))


def listed_paths(path: Path, given: str | None, finder: Finder) -> tuple[list[str], list[str]]:
    """Only the images of a table, whatever is wrong with its labels; and notes."""
    grid = load_grid(path, finder, given)
    cells = grid.columns[path_column(grid, finder, given)]
    return finder.resolve(list(filter(None, cells)), path)


def _proposed(
    path: Path, finder: Finder, told: Instructions, with_labels: bool = True
) -> tuple[Layout, Grid, list[str]]:
    """A table's layout, its cells with the files' own paths, and notes."""
    grid = load_grid(path, finder, told.given.path, told.before.path)
    if told.given.split:  # in a table, only the groups may be a level of folders
        grid.require(told.given.split)
    column = path_column(grid, finder, told.given.path, told.before.path)
    layout = propose_columns(grid, column, told, with_labels)
    if not layout.label and (told.given.label or not other_columns(grid, layout)):
        told.refuse(["finding", "several"], path, "it gives no labels.")
    splits, labels = (
        grid.columns[str(names[0])] if len(names) == 1 else ()
        for names in (layout.split, layout.label)
    )
    paths, notes = finder.resolve(grid.columns[column], path, splits, labels)
    return layout, grid.with_paths(paths, in_place_of=column), notes


def _levels(paths: Sequence[str], where: Path) -> Levels:
    return Levels(map(posixpath.dirname, paths), where)
