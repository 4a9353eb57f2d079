"""Labels that lie beside the images: in tables, or in a file for each image, as WebDataset has them."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from featcache.errors import FeatcacheError, UnreadableImageError
from featcache.limits import MAX_TABLE_BYTES, refuse_past
from featcache.records import Columns, SourceOptions
from featcache.sources.formats import TABLE_SUFFIXES, stem_of, suffix_of
from featcache.sources.layouts.columns import KNOWN_NAMES, column_named, path_column
from featcache.sources.listing import Entry, Listing, clean_path, spread
from featcache.sources.names import folded, split_in
from featcache.sources.storage.base import Tree
from featcache.sources.tables.cells import Grid, records_of
from featcache.sources.tables.finder import ROWS_TRIED, Finder
from featcache.sources.tables.grids import read_grid
from featcache.textfiles import as_text, parse_json

MOST_TABLES = 20  # more are annotations, one for each image
SIDECAR_SUFFIXES = (".cls", ".json")
HUGGING_FACE_TABLE = re.compile(r"(.*/)?metadata\.(csv|jsonl|parquet)")
# Our predictions, suspects and suggestions; and the made-up answers that come with a competition.
NOT_THE_TRUTH = {"confidence", "lookslike", "guess"}
SAMPLE_ANSWERS = re.compile(r"submission|prediction", re.IGNORECASE)


def tables_beside(tree: Tree, listing: Listing, options: SourceOptions) -> dict[str, Grid]:
    """Those that list some of the images and say more of them. Their first column is the path."""
    paths = [entry.path for entry in listing.entries]
    stems = set(map(stem_of, paths)) if listing.documents else set()
    names = [
        name
        for name in listing.documents
        if suffix_of(name) in TABLE_SUFFIXES
        and posixpath.splitext(name)[0] not in stems
        and not SAMPLE_ANSWERS.search(posixpath.basename(name))
    ]
    if hugging_face := list(filter(HUGGING_FACE_TABLE.fullmatch, names)):
        names = hugging_face
    elif len(names) > MOST_TABLES:
        return {}
    everywhere = _finder(paths) if names else Finder()
    grids = {}
    for name in names:
        try:
            if grid := _table_of_images(tree, name, paths, everywhere, options.columns):
                grids[name] = grid
        except FeatcacheError as error:
            if hugging_face:
                raise
            if suffix_of(name) not in (".txt", ".json"):  # most of those are no tables at all
                listing.notes.append(f"Not reading labels from {name}: {error}")
    return grids


def joined_grid(grids: dict[str, Grid], where: object) -> Grid:
    """One table, from one for each split or each folder, or from the shards of one."""
    splits = {name: _split_of(name) for name in grids}
    if len(grids) == 1 and not ("/" in min(grids) and any(splits.values())):
        return next(iter(grids.values()))
    records = []
    for name, grid in grids.items():
        own = column_named(grid, "split")
        has_splits = own is not None and any(grid.column(own))
        split = {"split": splits[name]} if splits[name] and not has_splits else {}
        records += [record | split for record in grid.records()]
    return Grid.of_records(records, where)


def are_parts_of_one(grids: dict[str, Grid]) -> bool:
    """Whether no image is in two of the tables."""
    listed = [set(grid.column(0)) for grid in grids.values()]
    return len(set().union(*listed)) == sum(map(len, listed))


def sidecar_grid(tree: Tree, listing: Listing, columns: Columns) -> Grid | None:
    """WebDataset: a sample's files share a name up to its first dot. `.cls` and `.json` label it."""
    by_name = defaultdict(list)
    for name in listing.documents:
        if name.lower().endswith(SIDECAR_SUFFIXES):
            by_name[name.rpartition(".")[0]].append(name)
    paths = [entry.path for entry in listing.entries] if by_name else []
    sidecars = [by_name.get(stem_of(path)) or by_name.get(_sample(path), []) for path in paths]
    labelled = [names for names in sidecars if names]
    if len(labelled) <= len(paths) / 2 or not _may_hold_labels(tree, labelled, columns):
        return None
    (shared, count), *_ = Counter(names[0] for names in labelled).most_common(1)
    if count > 1:
        raise FeatcacheError(
            f"{tree.root}: {shared} belongs to {count} images. Leave all but one kind of them out "
            "with `exclude`."
        )
    records = [_fields(tree, names) for names in sidecars]
    return Grid.of_records(records, tree.root).with_paths(paths)


def _may_hold_labels(tree: Tree, sidecars: Sequence[list[str]], columns: Columns) -> bool:
    """Other JSON files, such as those of polygons, are not worth reading to the last."""
    wanted = KNOWN_NAMES | {folded(columns.label or "label")}
    for names in spread(sidecars, ROWS_TRIED):
        with suppress(FeatcacheError):
            if not wanted.isdisjoint(map(folded, _fields(tree, names))):
                return True
    return False


def _fields(tree: Tree, names: Sequence[str]) -> dict[str, str]:
    fields = {}
    for name in names:
        text = as_text(_read(tree, name), where := f"{tree.root}/{name}")
        if name.lower().endswith(".cls"):
            fields["cls"] = text.strip()
        else:
            fields |= next(records_of([parse_json(text, where)], where))
    return fields


def _sample(path: str) -> str:
    start = path.rfind("/") + 1
    return path[:start] + path[start:].partition(".")[0]


def _split_of(name: str) -> str:
    """From the file's name, as in `train-00001.tar`, or else from a folder above it."""
    parts = reversed(posixpath.splitext(name)[0].split("/"))
    return next(filter(None, map(split_in, parts)), "")


def _read(tree: Tree, name: str) -> bytes:
    if (size := tree.size(name)) is None:
        raise FeatcacheError(f"{tree.root / name} is not a regular file.")
    refuse_past(MAX_TABLE_BYTES, size, "bytes", name)
    try:
        return tree.read(name)
    except UnreadableImageError as error:
        raise FeatcacheError(f"{tree.root / name}: {error}.") from None


def _finder(paths: Sequence[str]) -> Finder:
    return Finder(lambda: paths, set(paths).__contains__)


def _table_of_images(
    tree: Tree, name: str, paths: Sequence[str], everywhere: Finder, columns: Columns
) -> Grid | None:
    """Its paths start from its own folder or, if the images are not there, from anywhere."""
    folder = name[: name.rfind("/") + 1]
    inside = [path.removeprefix(folder) for path in paths if path.startswith(folder)]
    finder, start = (_finder(inside), folder) if folder and inside else (everywhere, "")
    grid = read_grid(_read(tree, name), tree.root / name, [columns.path or "path"], finder)
    if len(grid.names) < 2 or NOT_THE_TRUTH.intersection(map(folded, grid.names)):
        return None
    at = path_column(grid, None, columns.path, finder)
    typed = [Entry(clean_path(cell), split=_split_of(name)) for cell in grid.column(at)]
    found = [entry.path for entry in finder.resolve(typed, grid.where)[0]]
    if not any(map(finder.holds, spread(found, ROWS_TRIED))):
        return None
    others = [column for column in range(len(grid.names)) if column != at]
    rows = [[row[column] for column in others] for row in grid.rows]
    rest = replace(grid, names=[grid.names[column] for column in others], rows=rows)
    return rest.with_paths([start + path if path != "." else "" for path in found])
