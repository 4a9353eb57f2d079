"""Works out what each level of folders means: a wrapper, a split, a class or a patient."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from featcache.errors import FeatcacheError, name_some
from featcache.records import Columns
from featcache.sources.groups import NAMED_UNIT
from featcache.sources.layouts.masks import IMAGE_FOLDERS
from featcache.sources.names import split_in, split_named, words_of

UNLABELLED_WORDS = {"pred", "predict", "prediction", "predictions", "unlabelled", "unlabeled"}
# Folders that only share a large set out, or say where it came from.
BATCH = re.compile(
    r"(.*[ _-])?(images?|imgs?|part|batch|chunk|shard|folder|fold|site)[ _-]?\d+", re.I
)
NO_LEVEL = "none"

Chains = dict[str, list[str]]


class Meaning(NamedTuple):
    """Of a folder of images. `below_class` are the names between its class's folder and it."""

    label: str = ""
    split: str = ""
    below_class: Sequence[str] = ()


def level_named(name: str | None) -> int | None:
    """The position in a path that a column's name stands for: "1" is the first folder."""
    return int(name) - 1 if name and re.fullmatch(r"[1-9]\d?", name) else None


def name_at(folder: str, level: int | None) -> str:
    names = folder.split("/")
    return names[level] if level is not None and level < len(names) else ""


def meanings_of(folders: Collection[str], columns: Columns, root: Path) -> dict[str, Meaning]:
    """CLASS/..., SPLIT/CLASS/... or CLASS/SPLIT/..., unless `columns` names the levels."""
    if level_named(columns.label) is not None or columns.label == NO_LEVEL:
        wrappers = set.intersection(*(set(folder.split("/")) for folder in folders or [""]))
        return {folder: _as_told(folder, wrappers, columns, root) for folder in folders}
    chains = _without_wrappers(_telling_names(folders))
    if not (splits := _split_folders(chains, root)):
        _check_classes(chains, root)
        return {folder: _class_first(chain, root) for folder, chain in chains.items()}
    inside = {top: {f: c[1:] for f, c in chains.items() if c[:1] == [top]} for top in splits}
    meanings = {folder: Meaning() for folder in chains}
    for top, below in _without_inner_wrappers(inside).items():
        _check_classes(below, root)
        for folder, names in below.items():
            meanings[folder] = Meaning(names[0] if names else "", splits[top], names[1:])
    return meanings


def _as_told(folder: str, wrappers: set[str], columns: Columns, root: Path) -> Meaning:
    names, label_at = folder.split("/"), level_named(columns.label)
    others = [name for at, name in enumerate(names) if at != label_at]
    others = [name for name in others if name not in wrappers or split_named(name)]
    if told := name_at(folder, level_named(columns.split)):
        if not split_in(told):
            raise FeatcacheError(f"{root / folder}: the split {told!r} is not train, val or test.")
        others = [told]
    split = next(filter(None, map(split_in, others)), "")
    start = 0 if label_at is None else label_at + 1
    below = [name for name in names[start:] if name and not split_in(name)]
    units = [name for name in names[:label_at] if NAMED_UNIT.fullmatch(name)]
    return Meaning(name_at(folder, label_at), split, units[:1] or below)


def _telling_names(folders: Collection[str]) -> Chains:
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


def _tops(chains: Chains) -> set[str]:
    return {chain[0] for chain in chains.values() if chain}


def _one_level_down(chains: Chains) -> Chains:
    return {folder: chain[1:] for folder, chain in chains.items()}


def _without_wrappers(chains: Chains) -> Chains:
    """Drop folders that an archive put around everything. A loose picture beside one is ignored."""
    while len(tops := _tops(chains)) == 1:
        if split_named(tops.pop()) or all(len(chain) <= 1 for chain in chains.values()):
            break
        chains = _one_level_down(chains)
    return chains


def _without_inner_wrappers(inside: dict[str, Chains]) -> dict[str, Chains]:
    """Archives often unpack as train/train/CLASS, or with one more folder in every split."""
    unwrapped = {}
    for top, chains in inside.items():
        while len(tops := _tops(chains)) == 1 and split_in(tops.pop()) == split_in(top):
            chains = _one_level_down(chains)
        unwrapped[top] = chains
    everything = {
        folder: chain for chains in unwrapped.values() for folder, chain in chains.items()
    }
    below = _tops(_one_level_down(everything))
    if len(_tops(everything)) == 1 and len(below) > 1 and not any(map(NAMED_UNIT.fullmatch, below)):
        return {top: _one_level_down(chains) for top, chains in unwrapped.items()}
    return unwrapped


def _split_folders(chains: Chains, root: Path) -> dict[str, str]:
    """The split of each top folder that is one. `train` may be a class, and `test_tube` is."""
    tops = _tops(chains)
    named = {top: split for top in tops if (split := split_in(top))}
    others = {top for top in tops - set(named) if UNLABELLED_WORDS.isdisjoint(words_of(top))}
    plain = {top: named[top] for top in named if split_named(top)}
    if not others:
        return named if plain == named or len(set(named.values())) > 1 else {}
    with_classes = {chain[0] for chain in chains.values() if len(chain) > 1}
    if with_classes >= set(named) and len(set(named.values())) > 1:
        plain = named
    is_vehicle = {top.casefold() for top in plain} == {"train"} and (
        with_classes.isdisjoint(plain) or len(others) > 2
    )
    if plain and not is_vehicle:
        raise FeatcacheError(
            f"{root} holds splits ({name_some(sorted(plain))}) beside other folders of images "
            f"({name_some(sorted(others))}). Leave those out with `exclude`. If all are classes, "
            f"pass `columns.label={_level_of(min(plain), chains)}`."
        )
    return {}


def _level_of(top: str, chains: Chains) -> int:
    folder = next(folder for folder, chain in chains.items() if chain[:1] == [top])
    return folder.split("/").index(top) + 1


def _check_classes(chains: Chains, root: Path) -> None:
    """Stop where the top folders may be patients, sites or batches, with the classes inside them."""
    tops, below = _tops(chains), _tops(_one_level_down(chains))
    pairs = {tuple(chain[:2]) for chain in chains.values() if len(chain) > 1}
    if len(below) < 2 or len(pairs) == len(below) or any(map(split_named, below)):
        return
    are_ids = all(NAMED_UNIT.fullmatch(top) or BATCH.fullmatch(top) for top in tops)
    are_many_numbers = all(map(str.isdecimal, tops)) and len(tops) > len(below)
    are_grades = len(pairs) == len(tops) * len(below) and "0" in below and max(map(len, below)) == 1
    if are_ids or are_grades or (are_many_numbers and not any(map(NAMED_UNIT.fullmatch, below))):
        level = _level_of(min(tops), chains)
        raise FeatcacheError(
            f"{root}: cannot tell whether the classes are {name_some(sorted(tops), 3)} or the folders "
            f"inside them, {name_some(sorted(below), 3)}. Pass `columns.label={level}` for the first, "
            f"`columns.label={level + 1}` for the second, or `columns.label={NO_LEVEL}`. If the "
            f"first are patients, add `columns.group={level}`."
        )


def _class_first(chain: list[str], root: Path) -> Meaning:
    splits = [split for name in chain[1:] if (split := split_named(name))]
    # CLASS/SPLIT/patient7 is plain, but SITE/SPLIT/CLASS has the same shape.
    if splits and not (split_named(chain[1]) and all(map(NAMED_UNIT.fullmatch, chain[2:3]))):
        raise FeatcacheError(
            f"{root / '/'.join(chain)}: cannot tell which of these folders is the class. Give its "
            "level below the source, from 1, with `columns.label`."
        )
    if not chain:
        return Meaning()
    return Meaning(chain[0], splits[0] if splits else "", chain[2 if splits else 1 :])
