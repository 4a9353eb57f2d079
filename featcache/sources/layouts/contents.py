"""Gathers what a folder or a container holds, before any of it has a meaning."""

import posixpath
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from featcache.errors import FeatcacheError, name_some
from featcache.records import SourceOptions
from featcache.sources.layouts.beside import Described, described_beside, sidecars_in, split_of
from featcache.sources.layouts.files import Files, files_of
from featcache.sources.layouts.instructions import Instructions
from featcache.sources.layouts.shelves import archive_wrappers, containers_in
from featcache.sources.storage.archives import Tar, Zip
from featcache.sources.storage.base import Folder, Storage, Tree
from featcache.sources.storage.containers import Container, Shelf
from featcache.sources.storage.streams import NpzImages, ParquetImages
from featcache.sources.tables.grid import Grid

MOST_NOTES = 5  # a thousand shards would each make the same one


@dataclass
class Contents:
    """A source's images, and whatever else it has that may describe them.

    Attributes:
        folders: By each image's path, the folder in which its levels are counted.
        described: What the source's tables, sidecars or columns say of the images.
        documents: The files that may hold labels, whether they were read or not.
        left_out: How many files were left out, by the reason.
        wrappers: Folders that are known to be no more than a wrapper.
        containers: In a folder of containers, each image's.
    """

    root: Path
    storage: Storage
    folders: dict[str, str]
    described: Described = field(default_factory=lambda: Described({}))
    documents: list[str] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)
    wrappers: Collection[str] = ()
    containers: dict[str, str] = field(default_factory=dict)

    def grid_of_all(self, grid: Grid | None = None) -> Grid:
        """The grid, and a row with nothing but a path for each image that it does not list."""
        listed = set(grid.paths) if grid else set()
        rest = Grid.of_paths(self.root, [path for path in self.folders if path not in listed])
        return Grid.joined(grid.where, [grid, rest]) if grid else rest


def contents_of(
    opened: Folder | Container, options: SourceOptions, told: Instructions, *, read_beside: bool
) -> Contents:
    """read_beside: whether to look for tables and sidecars among the images."""
    if isinstance(opened, ParquetImages | NpzImages):
        if options.keep_masks:
            raise FeatcacheError(
                f"{opened.root}: `keep_masks` cannot apply, since it has no files."
            )
        return _of_columns(opened)
    contents, files = _of_tree(opened, options)
    shelf = Shelf(opened.root)
    if containers := containers_in(shelf, files):
        return _of_shelf(shelf, containers, files, options, told)
    if read_beside:
        contents.described, notes = described_beside(opened, files, told)
        contents.documents = files.documents
        contents.notes += notes
    return contents


def list_images(opened: Folder | Container) -> tuple[Storage, list[str], list[str]]:
    """The storage and the paths of the same images, with no thought of labels; and notes."""
    if isinstance(opened, ParquetImages | NpzImages):
        return opened, list(opened.grid().paths), []
    files, _, notes = files_of(opened, None)
    shelf = Shelf(opened.root)
    inside = [
        f"{name}/{path}"
        for name, container in containers_in(shelf, files).items()
        for path in list_images(container)[1]
    ]
    return (shelf, files.images + inside, []) if inside else (opened, files.images, notes)


def _of_columns(opened: ParquetImages | NpzImages) -> Contents:
    grid, unread = opened.grid(), opened.unread()
    notes = [f"Not reading {name_some(unread, 12)} in {opened.root.name}."] if unread else []
    described = Described({opened.root.name: grid}, are_labels=True)
    return Contents(opened.root, opened, dict.fromkeys(grid.paths, ""), described, notes=notes)


def _of_tree(tree: Tree, options: SourceOptions) -> tuple[Contents, Files]:
    files, left_out, notes = files_of(tree, options)
    folders = {path: posixpath.dirname(path) for path in files.images}
    return Contents(tree.root, tree, folders, left_out=left_out, notes=notes), files


def _of_shard(container: Container, options: SourceOptions, told: Instructions) -> Contents:
    """One container among several. Its `documents` are only those that went unread."""
    if not isinstance(container, Zip | Tar):
        return _of_columns(container)
    contents, files = _of_tree(container, options)
    contents.described = sidecars_in(container, files, told)
    contents.documents = sorted(set(files.documents).difference(contents.described.files))
    return contents


def _of_shelf(
    shelf: Shelf,
    containers: dict[str, Container],
    files: Files,
    options: SourceOptions,
    told: Instructions,
) -> Contents:
    """A folder of containers. An image's path is its container's, and then its own."""
    whole = Contents(shelf.root, shelf, dict.fromkeys(files.images, ""))
    whole.documents = [name for name in files.documents if name not in containers]
    if files.images:
        whole.notes.append(f"{name_some(files.images)}, beside the containers, have no labels.")
    grids, folders = [], {}
    for name, container in containers.items():
        shard = _of_shard(container, options, told)
        grid = shard.grid_of_all(*shard.described.grids.values())
        paths = [f"{name}/{path}" for path in grid.paths]
        grids.append(grid.with_paths(paths).in_split(split_of(name)))
        folders[name] = set(shard.folders.values())
        whole.folders |= {f"{name}/{path}": folder for path, folder in shard.folders.items()}
        whole.containers |= dict.fromkeys(paths, name)
        whole.documents += [f"{name}/{path}" for path in shard.documents]
        whole.left_out += shard.left_out
        whole.notes += [f"{name}: {note}" for note in shard.notes]
    whole.notes = whole.notes[:MOST_NOTES]
    whole.described = Described({"shards": Grid.joined(shelf.root, grids)}, are_labels=True)
    whole.wrappers = archive_wrappers(folders)
    return whole
