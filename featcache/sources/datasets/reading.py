"""Lists a data set's files as its manifest describes them."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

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
from featcache.sources.layouts.collection import list_collection
from featcache.sources.layouts.files import files_of, leave_out
from featcache.sources.layouts.instructions import EVERY_OPTION, Instructions
from featcache.sources.layouts.reader import matched_parts
from featcache.sources.layouts.tables import finder_in, load_grid
from featcache.sources.listing import Listing, clean_path
from featcache.sources.names import folded, split_named
from featcache.sources.storage.base import Folder
from featcache.sources.tables.finder import Finder
from featcache.sources.tables.labels import cleaned_labels, findings_in_columns
from featcache.table.spelling import loosely
from featcache.table.table import ROLES, Table
from featcache.textfiles import read_text

Fields = Mapping[str, str | None]  # of one image: its path, and any label, split and group


def list_manifest(
    manifest: Manifest, name: str, root: Path, options: SourceOptions, told: Instructions
) -> Listing:
    layout = _fitting_layout(manifest, name, root)
    if not isinstance(layout, FoldersLayout):
        told.refuse(EVERY_OPTION, name, "its manifest says how it is read.")
    groups_are_said = told.groups != "auto" or told.said("group")
    if not groups_are_said and (manifest.groups or manifest.group_pattern):
        told = replace(told, groups=manifest.groups or "none")
    options = options.model_copy(update={"exclude": [*manifest.exclude, *options.exclude]})
    listing = _list_layout(layout, root, options, told)
    leave_out(listing, options.exclude)
    table = listing.table
    if manifest.group_pattern:
        matched = matched_parts(manifest.group_pattern, list(table.path))
        table = table.with_cells(group=np.where(table.group == "", matched, table.group))
    # Here an empty column is one that the manifest does not speak of.
    table = table.without([role for role in ROLES if not any(table.column(role))])

    wording, rename, templates = manifest.wording, manifest.rename, manifest.templates
    if manifest.class_list:
        from featcache.sources.datasets.imagenet import imagenet

        wording, rename, usual_templates = imagenet()
        templates = templates or usual_templates
    # A split file has an order of its own.
    listing.table = _renamed(table, wording, rename, isinstance(layout, CoopLayout))
    if not manifest.paper:  # a shipped one also serves copies that hold only some classes
        _check_names(manifest, table.classes, listing.labels, name)
    listing.templates = templates
    listing.wording |= {label: wording[label] for label in listing.labels if label in wording}
    listing.notes += filter(None, [manifest.note, _count_differences(listing, layout, name)])
    return listing


def _renamed(
    table: Table, wording: Mapping[str, str], rename: Mapping[str, str], keep_order: bool
) -> Table:
    """The table with the manifest's labels, in the order of its `wording`."""
    new_names = {**rename, **{label: label for label in wording if label not in rename}}
    keys = _keys_of(table.classes, new_names)
    spelling = {
        label: new_names[keys[label]] if label in keys else label for label in table.classes
    }
    labels = [spelling.get(label, "") for label in table.label_names]
    in_use = set(labels)
    order = [label for label in (spelling.values() if keep_order else wording) if label in in_use]
    return table.with_cells(label=labels).with_classes(order) if table.classes else table


def _keys_of(labels: Collection[str], keys: Collection[str]) -> dict[str, str]:
    """The manifest's key for each label that has one.

    A key matches in any letter case. It also does with other spacing or punctuation, unless that
    would make one class of two.
    """
    matched = {label: label for label in labels if label in keys}
    for spelling in (loosely, folded):
        keys_alike, labels_alike = defaultdict(list), defaultdict(set)
        for key in keys:
            keys_alike[spelling(key)].append(key)
        for label in labels:
            labels_alike[spelling(label)].add(loosely(label))
        for label in labels:
            fitting, rivals = keys_alike[spelling(label)], labels_alike[spelling(label)]
            if len(fitting) == 1 and len(rivals) == 1:
                matched.setdefault(label, fitting[0])
    return matched


def _check_names(
    manifest: Manifest, found: Sequence[str], labels: Sequence[str], name: str
) -> None:
    """Refuse a label that no image has, since it is most likely misspelt."""
    known = set(map(folded, (*found, *labels)))
    unknown = [label for label in manifest.wording if folded(label) not in known]
    unknown += [
        old
        for old, new in manifest.rename.items()
        if not set(map(folded, found)) & {folded(old), folded(new)}
    ]
    if unknown:
        raise FeatcacheError(
            f"The manifest {name} names the label {name_some(unknown)}, but the labels are "
            f"{name_some(found, 10)}."
        )


def _fitting_layout(manifest: Manifest, name: str, root: Path) -> Layout:
    for layout in manifest.layout:
        if all((root / path).exists() for path in layout.needed_paths):
            return layout
    wanted = "; or ".join(", ".join(layout.needed_paths) for layout in manifest.layout)
    source = f" Source: {manifest.source}" if manifest.source else ""
    raise FeatcacheError(f"{root} does not hold {name}: expected {wanted}. Check `root`.{source}")


def _list_layout(layout: Layout, root: Path, options: SourceOptions, told: Instructions) -> Listing:
    images = root / layout.images
    match layout:
        case FoldersLayout(splits=splits) if splits:
            told.refuse(["split"], root, "the manifest names the splits.")
            listing, parts = Listing(images, Table.of([])), []
            for split, folder in splits.items():
                part = list_collection(Folder(images / folder), options, told, beside=False)
                paths = [clean_path(f"{folder}/{path}") for path in part.table.path]
                parts.append(part.table.with_cells(path=paths, split=[_split(split)] * len(paths)))
                listing.notes += part.notes
            return replace(listing, table=Table.joined(parts))
        case FoldersLayout():
            return list_collection(Folder(images), options, told, beside=False)
        case PatternLayout():
            files, _, notes = files_of(Folder(images), options)
            matches = {path: layout.pattern.search(path) for path in files.images}
            rows = [{**match.groupdict(), "path": path} for path, match in matches.items() if match]
            if missed := [path for path, match in matches.items() if not match]:
                notes.append(f"Left out {name_some(missed, 3)}: no label in the name.")
            return Listing(images, _table_of(rows), notes=notes)
        case CoopLayout():
            listing = list_split_file(root / layout.file, images)
        case LinesLayout():
            listing = Listing(images, _table_of(list(_lines(layout, root))))
        case TableLayout():
            parts = [
                _rows_of_table(layout, root / file, split) for split, file in layout.files.items()
            ]
            listing = Listing(images, _first_per_class(Table.joined(parts), layout.per_class))
    table = listing.table
    paths, notes = finder_in(Folder(images)).resolve(
        list(table.path), root, list(table.split), list(table.label_names)
    )
    return replace(listing, table=table.with_cells(path=paths), notes=listing.notes + notes)


def _split(name: str) -> str:
    """The split of that name. A manifest's `all` is none."""
    return split_named(name) or ""


def _table_of(rows: Sequence[Fields]) -> Table:
    paths, labels, splits, groups = (
        [row.get(name) or "" for row in rows] for name in ("path", *ROLES)
    )
    return Table.of(map(clean_path, paths), label=labels, split=map(_split, splits), group=groups)


def _lines(layout: LinesLayout, root: Path) -> Iterator[Fields]:
    for split, file in layout.files.items():
        for number, line in enumerate(read_text(root / file).splitlines(), 1):
            if not line.strip():
                continue
            if not (match := layout.pattern.fullmatch(line.strip())):
                raise FeatcacheError(
                    f"{root / file}, line {number} does not fit {layout.pattern.pattern!r}."
                )
            fields = match.groupdict()
            fields["split"] = fields.get("split") or split
            path = layout.path
            for field, value in fields.items():
                path = path.replace(f"{{{field}}}", value or "")
            yield fields | {"path": path}


def _rows_of_table(layout: TableLayout, file: Path, split: str) -> Table:
    """The rows that meet `where` and, among class columns, have one certain class."""
    grid = load_grid(file, Finder(), layout.path_column)
    for name, value in layout.where.items():
        grid = grid.take(
            [at for at, c in enumerate(grid.columns[grid.require(name)]) if c == value]
        )
    path, names = grid.require(layout.path_column), layout.class_columns or [layout.label_column]
    cells = {name: grid.columns[name] for name in map(grid.require, names)}
    if layout.class_columns:
        rows = findings_in_columns(cells, file)
        labels = [row.present[0] if row.present and not row.needs_a_choice else "" for row in rows]
    else:  # a manifest's label is one class, whatever marks it holds
        (column,) = cells.values()
        label_of, _ = cleaned_labels(column)
        labels = [label_of.get(cell, "") for cell in column]
    table = Table.of(
        map(clean_path, grid.columns[path]),
        label=labels,
        split=[_split(split)] * len(grid),
        columns={name: column for name, column in grid.columns.items() if name != path},
    )
    return table.take(table.labelled) if layout.class_columns else table


def _first_per_class(table: Table, count: int | None) -> Table:
    """So many rows of each class in each split, picked by a hash of the path."""
    if count is None:
        return table
    kept, seen = [], Counter[tuple[str, int]]()
    hashes = [hashlib.sha256(path.encode()).digest() for path in table.path]
    for row in sorted(range(len(table)), key=hashes.__getitem__):
        seen[table.split[row], table.label[row]] += 1
        if seen[table.split[row], table.label[row]] <= count:
            kept.append(row)
    return table.take(np.array(kept, np.int64))


def _count_differences(listing: Listing, layout: Layout, name: str) -> str:
    found = Counter(listing.table.split)
    found["all"], found["classes"] = len(listing.table), len(listing.labels)
    differing = [
        f"{what} {found[what]:,} (published {count:,})"
        for what, count in layout.counts.items()
        if found[what] != count
    ]
    return (
        f"This copy of {name} differs in its counts: {', '.join(differing)}." if differing else ""
    )
