"""Reads whatever was given as SOURCE, and checks the listing."""

import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from featcache.errors import FeatcacheError, name_some
from featcache.limits import MAX_CLASSES, MAX_IMAGES, MAX_NAME_CHARACTERS, refuse_past
from featcache.records import ClassName, Columns, SourceOptions
from featcache.sources.datasets.coop import find_image_folder, is_split_file, list_split_file
from featcache.sources.datasets.manifests import Manifest, read_manifest, shipped_manifests
from featcache.sources.datasets.reading import list_manifest
from featcache.sources.formats import TABLE_SUFFIXES
from featcache.sources.layouts.contents import list_collection
from featcache.sources.layouts.folders import leave_out
from featcache.sources.layouts.tables import finder_in, listing_of, read_label_table
from featcache.sources.listing import Listing, relative_to_root
from featcache.sources.names import is_code, readable, without_numbering
from featcache.sources.storage.base import Folder
from featcache.sources.storage.containers import open_container, open_tree


@dataclass(frozen=True)
class Source:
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
    """A table must have the `given_columns`; those in `options` may date from another table."""
    path = locate(source, root)
    suffix = "" if path.is_dir() else path.suffix.lower()
    name = path.absolute().resolve().name if path.is_dir() else path.stem
    manifest = read_manifest(path) if suffix == ".toml" else None
    opened = Folder(path) if path.is_dir() else open_container(path)
    if manifest:
        listing = list_manifest(manifest, name, root or path.parent, options)
    elif opened:
        if root and path.resolve() != root.resolve():
            raise FeatcacheError(f"{source} holds the images already: leave out `root`.")
        listing = list_collection(opened, options, given_columns)
    else:
        listing = _list_file(path, root, options, given_columns)
        leave_out(listing, options.exclude)
    entries = listing.entries
    if listing.root.is_dir():
        listing.root, entries = relative_to_root(entries, listing.root, path)
    if options.groups == "none":
        entries = [entry._replace(group="") for entry in entries]
        listing.columns.add("group")
        listing.takes_patient_ids = False
    listing.entries = list(dict.fromkeys(entries))
    listing.columns |= {
        c for c in ("label", "split", "group") if any(getattr(e, c) for e in entries)
    }
    listing.extra_classes = options.classes
    listing.class_order = [*options.classes, *listing.class_order]
    check_listing(listing, path)
    return Source(name, listing, manifest, path, is_table=not (manifest or opened))


def class_names(listing: Listing, wording: dict[str, str], where: Path) -> list[ClassName]:
    """Each class with its words in prompts: from `wording`, else the source's, else the label's."""
    chosen = without_numbering(listing.labels) | listing.wording | wording
    check_spelling(listing.labels, where, settled=chosen)
    return [
        ClassName(label=label, wording=chosen.get(label) or readable(label))
        for label in listing.labels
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


def locate(source: str | Path, root: Path | None) -> Path:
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


def _list_file(path: Path, root: Path | None, options: SourceOptions, given: Columns) -> Listing:
    if path.suffix.lower() == ".json" and is_split_file(path):
        listing = list_split_file(path, root or path.parent)
        find_image_folder(listing)
        return listing
    if path.suffix.lower() not in TABLE_SUFFIXES:
        raise FeatcacheError(
            f"{path} is not a folder, a table (CSV, Excel, Parquet, JSON lines), a container (zip, "
            "tar, Parquet, .npz), a CoOp split (.json) or a manifest (.toml)."
        )
    tree = open_tree(root or path.parent)
    table = read_label_table(
        path,
        given,
        before=options.columns,
        find_groups=options.groups != "none",
        finder=finder_in(tree, options.exclude),
    )
    if table.unused and "label" not in table.present:
        raise FeatcacheError(
            f"{path} has no column 'label'. Name it with `columns.label`; the other columns are "
            f"{name_some(table.unused, 12)}."
        )
    listing = listing_of(table, tree.root)
    listing.container = None if isinstance(tree, Folder) else tree
    return listing


def check_listing(listing: Listing, source: Path) -> None:
    entries = listing.entries
    if not entries:
        raise FeatcacheError(" ".join([f"{source}: found no images.", *listing.notes]))
    refuse_past(MAX_IMAGES, len(entries), "images", source)
    refuse_past(MAX_CLASSES, len(listing.labels), "classes", source)
    longest = max(len(text) for entry in entries for text in entry)
    refuse_past(MAX_NAME_CHARACTERS, longest, "characters in one name", source)
    if odd := next((e for e in entries if any(c in "".join(e) for c in "\0\n\r")), None):
        raise FeatcacheError(f"{source}: a line break or a NUL in the row of {odd.path[:80]!r}.")
    check_splits([(entry.path, entry.split) for entry in entries if entry.label], source)


def check_splits(labelled: Collection[tuple[str, str]], source: object) -> None:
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
                "Spell them alike or, if they are different classes, give each a `wording`."
            )
