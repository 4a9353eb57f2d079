"""Reads labels and splits from the names of folders."""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from featcache.errors import FeatcacheError, name_some
from featcache.records import GroupSource, SourceOptions
from featcache.sources.files import IMAGE_FOLDERS, MASK_FOLDER, excluded, find_images, masks_among
from featcache.sources.groups import NAMED_UNIT, folder_groups
from featcache.sources.listing import Entry, Listing, split_named


class _Meaning(NamedTuple):
    """Of a folder of images. `below_class` are the names between its class's folder and it."""

    label: str = ""
    split: str = ""
    below_class: Sequence[str] = ()


def leave_out(listing: Listing, globs: Sequence[str]) -> None:
    kept = [entry for entry in listing.entries if not excluded(entry.path, globs)]
    if dropped := len(listing.entries) - len(kept):
        listing.notes.append(f"Left out {dropped} files that match {name_some(globs)}.")
    listing.entries = kept


def list_unlabelled(
    root: Path, options: SourceOptions, to_keep_masks: str = "`keep_masks`"
) -> Listing:
    paths = find_images(root)
    masks = set() if options.keep_masks else masks_among(paths)
    listing = Listing(root, [Entry(path) for path in paths if path not in masks])
    if masks:
        listing.notes.append(f"Left out {len(masks)} masks ({to_keep_masks} keeps them).")
    leave_out(listing, options.exclude)
    return listing


def list_folder(root: Path, options: SourceOptions) -> Listing:
    listing = list_unlabelled(root, options)
    paths = [entry.path for entry in listing.entries]
    listing.entries = _label_by_folder(paths, root, options.groups)
    if groups := sorted({entry.group for entry in listing.entries} - {""}):
        listing.notes.append(
            f"Taking the folders inside the classes ({name_some(groups, 3)}) as groups, which stay "
            "on one side of a split. `groups=none` turns that off."
        )
    return listing


def _label_by_folder(paths: list[str], root: Path, groups: GroupSource) -> list[Entry]:
    """CLASS/..., SPLIT/CLASS/... or CLASS/SPLIT/..., under any folders that hold everything."""
    folders = [path.rpartition("/")[0] for path in paths]
    meanings = _meanings(_without_wrappers(_telling_names(set(folders))), root)
    below_class = {
        folder: (found.label, _without_kinds(found.below_class))
        for folder, found in meanings.items()
    }
    group_of = {} if groups == "none" else folder_groups(below_class, groups == "folders", root)
    return [
        Entry(path, meanings[folder].label, meanings[folder].split, group_of.get(folder, ""))
        for path, folder in zip(paths, folders, strict=True)
    ]


def _without_kinds(names: Sequence[str]) -> list[str]:
    """`images` and `masks` name no patient."""
    return [
        n
        for n in names
        if n.casefold() not in IMAGE_FOLDERS and not MASK_FOLDER.fullmatch(n.casefold())
    ]


def _telling_names(folders: set[str]) -> dict[str, list[str]]:
    """Each folder's chain of names, less any `images` that has no neighbour and so is no class."""
    chains = {folder: folder.split("/") if folder else [] for folder in folders}
    children = defaultdict(set)
    for chain in chains.values():
        for at, name in enumerate(chain):
            children[*chain[:at]].add(name)
    return {
        folder: [
            name
            for at, name in enumerate(chain)
            if name.casefold() not in IMAGE_FOLDERS or len(children[*chain[:at]]) > 1
        ]
        for folder, chain in chains.items()
    }


def _without_wrappers(chains: dict[str, list[str]]) -> dict[str, list[str]]:
    """Drop folders that an archive put around everything. A loose picture beside one is ignored."""
    while len(tops := {chain[0] for chain in chains.values() if chain}) == 1:
        if split_named(tops.pop()) or all(len(chain) <= 1 for chain in chains.values()):
            break
        chains = {folder: chain[1:] for folder, chain in chains.items()}
    return chains


def _meanings(chains: dict[str, list[str]], root: Path) -> dict[str, _Meaning]:
    tops = {chain[0] for chain in chains.values() if chain}
    splits = {name for name in tops if split_named(name)}
    if splits and splits != tops:
        raise FeatcacheError(
            f"{root} holds splits ({name_some(sorted(splits))}) beside other folders of images "
            f"({name_some(sorted(tops - splits))}). Leave those out with `exclude`, or list the "
            "images in a CSV."
        )
    if not splits:
        return {folder: _class_first(chain, root) for folder, chain in chains.items()}
    meaning = {folder: _Meaning() for folder, chain in chains.items() if not chain}
    for split in splits:
        inside = {folder: chain[1:] for folder, chain in chains.items() if chain[:1] == [split]}
        # Archives often unpack as train/train/CLASS.
        for folder, chain in inside.items():
            names = [name for name in chain if name != split]
            label = _label(names[0]) if names else ""
            meaning[folder] = _Meaning(label, split_named(split) or "", names[1:])
    return meaning


def _class_first(chain: list[str], root: Path) -> _Meaning:
    splits = [split for name in chain[1:] if (split := split_named(name))]
    # CLASS/SPLIT/patient7 is plain, but SITE/SPLIT/CLASS has the same shape.
    if splits and not (split_named(chain[1]) and all(map(NAMED_UNIT.fullmatch, chain[2:3]))):
        raise FeatcacheError(
            f"{root / '/'.join(chain)}: cannot tell which of these folders is the class. Extract "
            "the folder that holds the splits, or list the images in a CSV."
        )
    if not chain:
        return _Meaning()
    return _Meaning(_label(chain[0]), splits[0] if splits else "", chain[2 if splits else 1 :])


def _label(folder: str) -> str:
    # macOS stores accents decomposed; a name that is not UTF-8 keeps its bytes as escapes.
    return unicodedata.normalize("NFC", folder).encode(errors="backslashreplace").decode()
