"""Lists a data set's files as its manifest describes them."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from featcache.errors import FeatcacheError, name_some
from featcache.records import SourceOptions
from featcache.sources.datasets.coop import list_split_file
from featcache.sources.datasets.manifests import (
    CoopLayout,
    FoldersLayout,
    Layout,
    LinesLayout,
    Manifest,
    PatternLayout,
    TableLayout,
)
from featcache.sources.layouts.columns import required_column
from featcache.sources.layouts.folders import label_by_folder, leave_out, list_unlabelled
from featcache.sources.layouts.tables import finder_in, load_grid
from featcache.sources.listing import Entry, Listing, clean_path
from featcache.sources.names import folded, split_named
from featcache.sources.storage.base import Folder
from featcache.sources.tables.cells import Grid
from featcache.sources.tables.finder import Finder
from featcache.sources.tables.labels import cleaned_labels, findings_in_columns, is_single
from featcache.textfiles import read_text


def list_manifest(manifest: Manifest, name: str, root: Path, options: SourceOptions) -> Listing:
    layout = _fitting_layout(manifest, name, root)
    changes: dict[str, object] = {"exclude": [*manifest.exclude, *options.exclude]}
    if manifest.group_pattern or manifest.groups:
        changes["groups"] = manifest.groups or "none"
    options = options.model_copy(update=changes)
    listing = _list_layout(layout, root, options)
    _check_names(manifest, listing, name)
    wording, rename = manifest.wording, manifest.rename
    listing.templates = manifest.templates
    if manifest.class_list:
        from featcache.sources.datasets.imagenet import imagenet

        wording, rename, templates = imagenet()
        listing.templates = manifest.templates or templates
    # The manifest's spelling of a label wins over the copy's: Normal, NORMAL and normal are one.
    spelling = {folded(label): label for label in wording}
    spelling |= {folded(found): label for found, label in rename.items()}
    labels = {
        found: found if found in wording else spelling.get(folded(found), found)
        for found in listing.labels
    }
    listing.entries = [
        entry._replace(
            label=labels.get(entry.label, ""),
            group=entry.group or _group(manifest.group_pattern, entry.path),
        )
        for entry in listing.entries
    ]
    listing.class_order = [labels.get(label, label) for label in listing.class_order] or [*wording]
    listing.wording |= {label: wording[label] for label in listing.labels if label in wording}
    listing.notes += filter(None, [manifest.note, _count_differences(listing, layout, name)])
    return listing


def _check_names(manifest: Manifest, listing: Listing, name: str) -> None:
    """A user's manifest that names a label which no image has, has most likely misspelt it."""
    if manifest.paper:  # a shipped one also serves copies that hold only some classes
        return
    found = set(map(folded, listing.labels))
    renamed = set(map(folded, manifest.rename.values()))
    unknown = [label for label in manifest.wording if folded(label) not in found | renamed]
    unknown += [
        old for old, new in manifest.rename.items() if not found & {folded(old), folded(new)}
    ]
    if unknown:
        raise FeatcacheError(
            f"The manifest {name} names the label {name_some(unknown)}, but the labels are "
            f"{name_some(listing.labels, 10)}."
        )


def _fitting_layout(manifest: Manifest, name: str, root: Path) -> Layout:
    for layout in manifest.layout:
        if all((root / path).exists() for path in layout.needed_paths):
            return layout
    wanted = "; or ".join(", ".join(layout.needed_paths) for layout in manifest.layout)
    source = f" Source: {manifest.source}" if manifest.source else ""
    raise FeatcacheError(f"{root} does not hold {name}: expected {wanted}. Check `root`.{source}")


def _list_layout(layout: Layout, root: Path, options: SourceOptions) -> Listing:
    images = root / layout.images
    match layout:
        case FoldersLayout(splits=splits) if splits:
            listing = Listing(images, [])
            for split, folder in splits.items():
                part = _list_folder(images / folder, options)
                listing.notes += part.notes
                listing.entries += [
                    entry._replace(path=clean_path(f"{folder}/{entry.path}"), split=_split(split))
                    for entry in part.entries
                ]
            return listing
        case FoldersLayout():
            return _list_folder(images, options)
        case PatternLayout():
            listing = list_unlabelled(Folder(images), options)
            matches = [(e.path, layout.pattern.search(e.path)) for e in listing.entries]
            listing.entries = [_entry(path, m.groupdict(), "all") for path, m in matches if m]
            if missed := [path for path, match in matches if not match]:
                listing.notes.append(f"Left out {name_some(missed, 3)}: no label in the name.")
            return listing
        case CoopLayout():
            listing = list_split_file(root / layout.file, images)
        case LinesLayout():
            listing = Listing(images, list(_line_entries(layout, root)))
        case TableLayout():
            listing = Listing(images, _first_per_class(_table_entries(layout, root), layout))
    listing.entries, notes = finder_in(Folder(images)).resolve(listing.entries, root)
    listing.notes += notes
    leave_out(listing, options.exclude)
    return listing


def _list_folder(root: Path, options: SourceOptions) -> Listing:
    listing = list_unlabelled(Folder(root), options)
    label_by_folder(listing, options)
    return listing


def _split(name: str) -> str:
    return split_named(name) or ""


def _entry(path: str, fields: dict[str, str | None], split: str) -> Entry:
    label, group = fields.get("label") or "", fields.get("group") or ""
    return Entry(clean_path(path), label, _split(fields.get("split") or split), group)


def _line_entries(layout: LinesLayout, root: Path) -> Iterator[Entry]:
    for split, file in layout.files.items():
        for number, line in enumerate(read_text(root / file).splitlines(), 1):
            if not line.strip():
                continue
            if not (match := layout.pattern.fullmatch(line.strip())):
                raise FeatcacheError(
                    f"{root / file}, line {number} does not fit {layout.pattern.pattern!r}."
                )
            fields = {"split": split, **match.groupdict()}
            path = layout.path
            for field, value in fields.items():
                path = path.replace(f"{{{field}}}", value or "")
            yield _entry(path, fields, split)


def _table_entries(layout: TableLayout, root: Path) -> Iterator[Entry]:
    for split, file in layout.files.items():
        grid = load_grid(root / file, Finder(), layout.path_column)
        paths = grid.column(required_column(grid, layout.path_column))
        wanted = {required_column(grid, column): value for column, value in layout.where.items()}
        for path, label, cells in zip(paths, _table_labels(grid, layout), grid.rows, strict=True):
            if label is not None and all(cells[at] == value for at, value in wanted.items()):
                yield Entry(clean_path(path), label, _split(split))


def _table_labels(grid: Grid, layout: TableLayout) -> Sequence[str | None]:
    """None for a row with several classes or none, or with one that is uncertain."""
    if not layout.class_columns:
        return cleaned_labels(grid.column(required_column(grid, layout.label_column)), ())[0]
    rows = findings_in_columns(grid, [required_column(grid, n) for n in layout.class_columns])
    return [row[0] if row and is_single(row) else None for row in rows]


def _first_per_class(entries: Iterator[Entry], layout: TableLayout) -> list[Entry]:
    if layout.per_class is None:
        return list(entries)
    kept, seen = [], Counter[tuple[str, str]]()
    for entry in sorted(entries, key=lambda entry: hashlib.sha256(entry.path.encode()).digest()):
        seen[entry.split, entry.label] += 1
        if seen[entry.split, entry.label] <= layout.per_class:
            kept.append(entry)
    return kept


def _group(pattern: re.Pattern[str] | None, path: str) -> str:
    match = pattern.search(path) if pattern else None
    return match[0] if match else ""


def _count_differences(listing: Listing, layout: Layout, name: str) -> str:
    found = Counter(entry.split for entry in listing.entries)
    found["all"], found["classes"] = len(listing.entries), len(listing.labels)
    differing = [
        f"{what} {found[what]:,} (published {count:,})"
        for what, count in layout.counts.items()
        if found[what] != count
    ]
    return (
        f"This copy of {name} differs in its counts: {', '.join(differing)}." if differing else ""
    )
