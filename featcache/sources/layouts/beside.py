"""Finds what lies beside the images and describes them: tables, or a small file for each image."""

import posixpath
import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from featcache.errors import FeatcacheError, UnreadableImageError, name_some
from featcache.limits import MAX_TABLE_BYTES, refuse_past
from featcache.sources.formats import TABLE_SUFFIXES, stem_of, suffix_of
from featcache.sources.layouts.files import Files
from featcache.sources.layouts.instructions import Instructions
from featcache.sources.listing import is_absolute, not_found, spread
from featcache.sources.names import bare, split_in
from featcache.sources.storage.base import Tree
from featcache.sources.tables.column_names import KNOWN_NAMES, path_column
from featcache.sources.tables.finder import ROWS_TRIED, Finder
from featcache.sources.tables.grid import Grid
from featcache.sources.tables.headers import read_grid
from featcache.sources.tables.typed import records_of
from featcache.textfiles import as_text, parse_json

MOST_TABLES = 20  # more are annotations, one for each image
HUGGING_FACE_TABLE = re.compile(r"(.*/)?metadata\.(csv|jsonl|parquet)")
# Predictions, suspects and suggestions; and the made-up answers that come with a competition.
NOT_THE_TRUTH = {"confidence", "lookslike", "guess"}
SAMPLE_ANSWERS = re.compile(r"submission|prediction", re.IGNORECASE)


class Described(NamedTuple):
    """What some files say of a source's images.

    Attributes:
        grids: By the file's name, or by `*.cls` or `*.json`. Their paths are the images' own.
        files: Every file that was read for them.
        are_labels: Whether their format says that they are the labels, whatever the folders are.
    """

    grids: dict[str, Grid]
    files: Sequence[str] = ()
    are_labels: bool = False

    def joined(self, where: object) -> Grid:
        """One grid, from one for each split or folder. A file's name may give its split."""
        paths = [set(grid.paths) - {""} for grid in self.grids.values()]
        if len(set().union(*paths)) < sum(map(len, paths)):
            raise FeatcacheError(
                f"{name_some(self.grids)} in {where} list the same images. Give the one that has "
                "the labels as the source."
            )
        if len(self.grids) == 1 and "/" not in min(self.grids):  # a lone train.csv lists them all
            return next(iter(self.grids.values()))
        return Grid.joined(where, [grid.in_split(split_of(n)) for n, grid in self.grids.items()])


def described_beside(tree: Tree, files: Files, told: Instructions) -> tuple[Described, list[str]]:
    """The first of these that there is: .cls files, metadata, .json files, other tables; and notes."""
    stems = set(map(stem_of, files.images)) if files.documents else set()
    tables = [
        name
        for name in files.documents
        if suffix_of(name) in TABLE_SUFFIXES and posixpath.splitext(name)[0] not in stems
    ]
    metadata = list(filter(HUGGING_FACE_TABLE.fullmatch, tables))
    sidecars = sidecars_in(tree, files, told)
    if sidecars.are_labels or (sidecars.grids and not metadata):
        return sidecars, []
    names = metadata or (tables if len(tables) <= MOST_TABLES else [])
    grids, notes = {}, []
    everywhere = Finder.among(files.images if names else ())
    for name in names:
        try:
            grid = _table_of_images(tree, name, files.images, everywhere, told)
        except FeatcacheError as error:
            if metadata:
                raise
            if suffix_of(name) != ".txt":  # most of those are no tables at all
                notes.append(str(error))
        else:
            if grid and (metadata or _may_be_the_truth(name, grid, told)):
                grids[name] = grid
    return Described(grids, list(grids), are_labels=bool(metadata)), notes


def sidecars_in(tree: Tree, files: Files, told: Instructions) -> Described:
    """WebDataset's labels: a .cls or .json file with the image's name, up to its first dot."""
    by_name = defaultdict(list)
    for name in files.documents:
        if suffix_of(name) in (".cls", ".json"):
            by_name[name.rpartition(".")[0]].append(name)
    sidecars = {
        path: names
        for path in (files.images if by_name else ())
        if (names := by_name.get(stem_of(path)) or by_name.get(_sample(path)))
    }
    read = [name for names in sidecars.values() for name in names]
    has_cls = any(suffix_of(name) == ".cls" for name in read)
    if not (has_cls or _may_hold_labels(tree, list(sidecars.values()), told)):
        return Described({})
    shared, count = Counter(read).most_common(1)[0]
    if count > 1:
        raise FeatcacheError(
            f"{tree.root}: {shared} belongs to {count} images. Leave all but one kind of them out "
            "with `exclude`."
        )
    grid = Grid.of_records(tree.root, [_fields(tree, names) for names in sidecars.values()])
    name = "*.cls" if has_cls else "*.json"
    return Described({name: grid.with_paths(list(sidecars))}, read, are_labels=has_cls)


def split_of(name: str) -> str:
    """The split in a file's name, as in `train-00001.tar`, or else in a folder above it."""
    parts = reversed(posixpath.splitext(name)[0].split("/"))
    return next(filter(None, map(split_in, parts)), "")


def _may_be_the_truth(name: str, grid: Grid, told: Instructions) -> bool:
    """A table that looks like predictions is read only if the user names a column of its own."""
    said = told.said("label")
    if bare(said) not in ("", "label") and grid.find(said):
        return True
    has_answers = SAMPLE_ANSWERS.search(posixpath.basename(name))
    return not has_answers and NOT_THE_TRUTH.isdisjoint(map(bare, grid.columns))


def _may_hold_labels(tree: Tree, sidecars: Sequence[list[str]], told: Instructions) -> bool:
    """Tries a few, since other JSON files, such as those of polygons, are not worth reading."""
    is_named = told.given.label and told.levels("label") is None
    wanted = {bare(told.said("label"))} | (set() if is_named else KNOWN_NAMES)
    for names in spread(sidecars, ROWS_TRIED):
        with suppress(FeatcacheError):
            if not wanted.isdisjoint(map(bare, _fields(tree, names))):
                return True
    return False


def _fields(tree: Tree, names: Sequence[str]) -> dict[str, str]:
    fields = {}
    for name in names:
        text = as_text(_read(tree, name), where := f"{tree.root}/{name}")
        if suffix_of(name) == ".cls":
            fields["cls"] = text.strip()
        else:
            fields |= next(records_of([parse_json(text, where)], where))
    return fields


def _sample(path: str) -> str:
    start = path.rfind("/") + 1
    return path[:start] + path[start:].partition(".")[0]


def _read(tree: Tree, name: str) -> bytes:
    if (size := tree.size(name)) is None:
        raise FeatcacheError(f"{tree.root / name} is not a regular file.")
    refuse_past(MAX_TABLE_BYTES, size, "bytes", name)
    try:
        return tree.read(name)
    except UnreadableImageError as error:
        raise FeatcacheError(f"{tree.root / name}: {error}.") from None


def _table_of_images(
    tree: Tree, name: str, images: Sequence[str], everywhere: Finder, told: Instructions
) -> Grid | None:
    """A table with its images' own paths. None if it lists none of them, or says nothing more.

    Its paths start from its own folder or, if that has no images, from anywhere.
    """
    folder = name[: name.rfind("/") + 1]
    # The images are sorted, and "0" is the character after "/".
    below = images[bisect_left(images, folder) : bisect_left(images, folder[:-1] + "0")]
    inside = [path.removeprefix(folder) for path in below] if folder else []
    finder, start = (Finder.among(inside), folder) if inside else (everywhere, "")
    grid = read_grid(_read(tree, name), tree.root / name, [told.said("path") or "path"], finder)
    if len(grid.columns) < 2:
        return None
    column = path_column(grid, finder, told.given.path, told.before.path)
    found, _ = finder.resolve(grid.columns[column], grid.where, [split_of(name)] * len(grid))
    # An absolute path is the image's own if the table was written where it lies now.
    home = (tree.root.resolve() / start).as_posix() + "/"
    found = [path.removeprefix(home) for path in found]
    if not any(map(finder.holds, spread(found, ROWS_TRIED))):
        return None
    return grid.with_paths([path and _inside(start, path) for path in found], in_place_of=column)


def _inside(folder: str, path: str) -> str:
    return not_found(path) if is_absolute(path) else folder + path
