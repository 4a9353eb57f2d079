"""Lists the images of a folder or an archive, and labels them by their folders."""

from collections.abc import Sequence
from pathlib import Path

from featcache.errors import name_some
from featcache.records import Columns, SourceOptions
from featcache.sources.groups import folder_groups
from featcache.sources.layouts.files import excluded, sort_files, unknown_note
from featcache.sources.layouts.hierarchy import NO_LEVEL, level_named, meanings_of, name_at
from featcache.sources.layouts.masks import IMAGE_FOLDERS, MASK_FOLDER, companion_note, masks_among
from featcache.sources.listing import Entry, Listing
from featcache.sources.storage.base import Tree
from featcache.sources.tables.labels import visible


def leave_out(listing: Listing, globs: Sequence[str]) -> None:
    kept = [entry for entry in listing.entries if not excluded(entry.path, globs)]
    if dropped := len(listing.entries) - len(kept):
        listing.notes.append(f"Left out {dropped} files that match {name_some(globs)}.")
    listing.entries = kept


def list_unlabelled(
    tree: Tree, options: SourceOptions, to_keep_masks: str = "`keep_masks`"
) -> Listing:
    files = sort_files(tree)
    masks = set() if options.keep_masks else masks_among(files.images)
    listing = Listing(tree.root, [Entry(path) for path in files.images if path not in masks])
    listing.container = tree
    if masks:
        listing.notes.append(f"Left out {len(masks)} masks ({to_keep_masks} keeps them).")
    leave_out(listing, options.exclude)
    listing.documents = [path for path in files.documents if not excluded(path, options.exclude)]
    listing.unknown = [path for path in files.unknown if not excluded(path, options.exclude)]
    if listing.unknown:
        listing.notes.append(unknown_note(listing.unknown))
    if not options.keep_masks and (note := companion_note([e.path for e in listing.entries])):
        listing.notes.append(note)
    return listing


def label_by_folder(listing: Listing, options: SourceOptions) -> None:
    folders = [entry.path.rpartition("/")[0] for entry in listing.entries]
    meanings = meanings_of(set(folders), options.columns, listing.root)
    below_class = {
        folder: (found.label, _without_kinds(found.below_class))
        for folder, found in meanings.items()
    }
    group_of = _groups(below_class, options, listing.root)
    labels = {folder: _label(found.label) for folder, found in meanings.items()}
    listing.entries = [
        Entry(entry.path, labels[folder], meanings[folder].split, group_of.get(folder, ""))
        for entry, folder in zip(listing.entries, folders, strict=True)
    ]
    if groups := sorted(set(group_of.values()) - {""}):
        listing.notes.append(
            f"Taking the folders {name_some(groups, 3)} as groups, which stay on one side of a "
            "split. `groups=none` turns that off."
        )


def names_levels(columns: Columns) -> bool:
    return level_named(columns.label) is not None or columns.label == NO_LEVEL


def _groups(
    below_class: dict[str, tuple[str, list[str]]], options: SourceOptions, root: Path
) -> dict[str, str]:
    if options.groups == "none":
        return {}
    levels = [level_named(name) for name in (options.columns.group or "").split("+")]
    if None not in levels:
        return {f: "+".join(filter(None, (name_at(f, at) for at in levels))) for f in below_class}
    return folder_groups(below_class, options.groups == "folders", root)


def _without_kinds(names: Sequence[str]) -> list[str]:
    """`images` and `masks` name no patient."""
    return [
        n
        for n in names
        if n.casefold() not in IMAGE_FOLDERS and not MASK_FOLDER.fullmatch(n.casefold())
    ]


def _label(folder: str) -> str:
    # macOS stores accents decomposed; a name that is not UTF-8 keeps its bytes as escapes.
    return visible(folder).encode(errors="backslashreplace").decode()
