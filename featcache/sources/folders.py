"""Reads labels and splits from the names of folders."""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from featcache.errors import FeatcacheError, name_some
from featcache.sources.files import IMAGE_FOLDERS, excluded, find_images, masks_among
from featcache.sources.listing import Entry, Listing, split_named


@dataclass(frozen=True)
class Selection:
    """Which of a source's files to leave out."""

    exclude: Sequence[str] = ()
    keep_masks: bool = False

    def filter_listed(self, listing: Listing) -> None:
        kept = [entry for entry in listing.entries if not excluded(entry.path, self.exclude)]
        if dropped := len(listing.entries) - len(kept):
            listing.notes.append(f"Left out {dropped} files that match {name_some(self.exclude)}.")
        listing.entries = kept


def list_unlabelled(
    root: Path, selection: Selection, to_keep_masks: str = "--keep-masks"
) -> Listing:
    paths = find_images(root)
    masks = set() if selection.keep_masks else masks_among(paths)
    listing = Listing(root, [Entry(path) for path in paths if path not in masks])
    if masks:
        listing.notes.append(f"Left out {len(masks)} masks ({to_keep_masks} keeps them).")
    selection.filter_listed(listing)
    return listing


def list_folder(root: Path, selection: Selection) -> Listing:
    listing = list_unlabelled(root, selection)
    listing.entries = label_by_folder([entry.path for entry in listing.entries], root)
    return listing


def label_by_folder(paths: list[str], root: Path) -> list[Entry]:
    """CLASS/..., SPLIT/CLASS/... or CLASS/SPLIT/..., under any folders that hold everything."""
    folders = {path.rpartition("/")[0] for path in paths}
    chains = _without_wrappers(_telling_names(folders))
    meaning = _labels_and_splits(chains, root)
    return [Entry(path, *meaning[path.rpartition("/")[0]]) for path in paths]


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


def _labels_and_splits(chains: dict[str, list[str]], root: Path) -> dict[str, tuple[str, str]]:
    tops = {chain[0] for chain in chains.values() if chain}
    splits = {name for name in tops if split_named(name)}
    if splits and splits != tops:
        raise FeatcacheError(
            f"{root} holds splits ({name_some(sorted(splits))}) beside other folders of images "
            f"({name_some(sorted(tops - splits))}). Leave those out with --exclude, or list the "
            "images in a CSV."
        )
    if not splits:
        return {folder: _class_first(chain, root) for folder, chain in chains.items()}
    meaning = {folder: ("", "") for folder, chain in chains.items() if not chain}
    for split in splits:
        inside = {folder: chain[1:] for folder, chain in chains.items() if chain[:1] == [split]}
        # Archives often unpack as train/train/CLASS.
        for folder, chain in inside.items():
            names = [name for name in chain if name != split]
            meaning[folder] = (_label(names[0]) if names else "", split_named(split) or "")
    return meaning


def _class_first(chain: list[str], root: Path) -> tuple[str, str]:
    splits = [split for name in chain[1:] if (split := split_named(name))]
    if splits and (len(chain) > 2 or not split_named(chain[1])):
        raise FeatcacheError(
            f"{root / '/'.join(chain)}: cannot tell which of these folders is the class. Extract "
            "the folder that holds the splits, or list the images in a CSV."
        )
    return (_label(chain[0]) if chain else "", splits[0] if splits else "")


def _label(folder: str) -> str:
    # macOS stores accents decomposed; a name that is not UTF-8 keeps its bytes as escapes.
    return unicodedata.normalize("NFC", folder).encode(errors="backslashreplace").decode()
