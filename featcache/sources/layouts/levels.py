"""Proposes what each level of folders means: a wrapper, a split, a class or a patient."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import accumulate

from featcache.errors import FeatcacheError, name_some
from featcache.records import Layout
from featcache.sources.layouts.instructions import Instructions
from featcache.sources.layouts.masks import IMAGE_FOLDERS, MASK_FOLDER
from featcache.sources.names import split_in, split_named, words_of

UNLABELLED_WORDS = {"pred", "predict", "prediction", "predictions", "unlabelled", "unlabeled"}
_UNIT = r"patient|subject|participant|person|case|lesion|scene|pat|pt|p|subj?"
# `patient12` names a patient wherever it is. `0047` and `s3` do only inside a class.
NAMED_UNIT = re.compile(rf"({_UNIT})[ _-]?\d+.*", re.IGNORECASE)
NUMBERED_UNIT = re.compile(rf"({_UNIT}|s|id)?[ _-]?\d+([ _-].*)?", re.IGNORECASE)
# Folders that only share a large set out, or say where it came from.
BATCH = re.compile(
    r"(.*[ _-])?(images?|imgs?|part|batch|chunk|shard|folder|fold|site)[ _-]?\d+", re.IGNORECASE
)
# Roboflow names the altered copies of SOURCE.jpg as SOURCE_jpg.rf.HASH.jpg.
ROBOFLOW_SOURCE = r"[^/]+(?=\.rf\.[0-9A-Za-z]+\.\w+$)"


def steps_to(folder: str, passed_through: Collection[str]) -> list[str]:
    """The folders on the way to one, a level each: `a`, `a/b` and `a/b/c`."""
    steps = accumulate(folder.split("/"), posixpath.join) if folder else ()
    return [step for step in steps if step not in passed_through]


class Levels:
    """The names of a source's folders, level by level.

    Args:
        folders: Those that hold images.
        wrappers: Folders that are known to be no more than a wrapper.

    Attributes:
        passed_through: The wrappers that only some branches have. They do not count as a level.
        telling: The levels, counted from 1, that are not all wrappers.
    """

    def __init__(self, folders: Iterable[str], where: object, wrappers: Iterable[str] = ()) -> None:
        self.where, distinct = where, set(folders)
        all_wrappers = {*wrappers, *_wrappers(distinct)}
        self.passed_through: set[str] = set()
        self.telling: list[int] = []
        ways, level = [steps_to(folder, ()) for folder in distinct], 1
        while here := {way[level - 1] for way in ways if len(way) >= level}:
            if here.isdisjoint(all_wrappers):
                self.telling.append(level)
            elif not here <= all_wrappers:
                self.passed_through |= here & all_wrappers
                ways = [[step for step in way if step not in self.passed_through] for way in ways]
                continue
            level += 1
        self.depth = level - 1
        self._chains = [list(map(posixpath.basename, way)) for way in ways]

    def names(self, level: int) -> set[str]:
        return {chain[level - 1] for chain in self._chains if 0 < level <= len(chain)}

    def pairs(self, outer: int, inner: int) -> set[tuple[str, str]]:
        """The names at one level, each with those below it at another."""
        return {(c[outer - 1], c[inner - 1]) for c in self._chains if 0 < inner <= len(c)}

    def below(self, level: int) -> list[int]:
        return [deeper for deeper in self.telling if deeper > level]

    def next_below(self, level: int) -> int:
        """The next telling level, or 0, at which there are no names."""
        return next(iter(self.below(level)), 0)

    def require(self, levels: Sequence[int], role: str) -> list[int]:
        if any(level > self.depth for level in levels):
            raise FeatcacheError(
                f"{self.where}: `columns.{role}={max(levels)}` names a level of folders, but no image "
                f"lies more than {self.depth} deep."
            )
        return list(levels)


def propose_levels(levels: Levels, told: Instructions) -> Layout:
    """CLASS/..., SPLIT/CLASS/... or CLASS/SPLIT/..., unless the user has named the levels."""
    if (label := told.levels("label")) is None:
        label, split = _class_and_split(levels, told.levels("split"))
    else:
        label = levels.require(label, "label")
        split = split_levels(levels, told, but=label)
    return Layout(label=[*label], split=[*split], passed_through=sorted(levels.passed_through))


def plain_class_level(levels: Levels) -> int | None:
    """The level that gives two classes or more, beyond doubt."""
    try:
        label, _ = _class_and_split(levels, None)
    except FeatcacheError:
        return None
    names = levels.names(label[0]) if label else set()
    return label[0] if len(names) > 1 and not _are_ids(names) else None


def split_levels(levels: Levels, told: Instructions, but: Collection[int] = ()) -> list[int]:
    """The levels that give the splits, where something else gives the labels."""
    if (said := told.levels("split")) is not None:
        return _require_splits(levels, said)
    return [at for at in levels.telling if at not in but and _are_splits(levels.names(at))]


def with_groups(
    layout: Layout, levels: Levels, paths: Sequence[str], told: Instructions, *, ask: bool
) -> Layout:
    """The layout with the groups that the paths give, unless it has some.

    ask: whether the folders are the source's own order, so that those inside a class need a meaning.
    """
    if layout.group or told.groups == "none":
        return layout
    if (said := told.levels("group")) is not None:
        return layout.but(group=levels.require(said, "group"))
    taken = [at for at in (*layout.label, *layout.split) if isinstance(at, int)]
    class_level = next((at for at in layout.label if isinstance(at, int)), 0)
    free = [at for at in levels.telling if at not in taken and len(_units_at(levels, at)) > 1]
    inside_class = [at for at in free if at > class_level] if ask else []
    for level in free:
        plain = NUMBERED_UNIT if level in inside_class else NAMED_UNIT
        is_insisted_on = told.groups == "folders" and level in inside_class
        if is_insisted_on or all(map(plain.fullmatch, _units_at(levels, level))):
            return layout.but(group=[level])
    if told.groups == "folders":
        choices = [
            f"`columns.group={at}` for {name_some(sorted(levels.names(at)), 2)}" for at in free
        ]
        raise FeatcacheError(
            f"{levels.where}: `groups=folders` finds no folders of patients. Pass `groups=auto`"
            + (f" with {', or '.join(choices)}." if choices else ".")
        )
    for level in inside_class:
        _ask_about_groups(levels, class_level, level)
    is_roboflow = any(".rf." in path and re.search(ROBOFLOW_SOURCE, path) for path in paths)
    return layout.but(group_pattern=ROBOFLOW_SOURCE) if is_roboflow else layout


def _wrappers(folders: Collection[str]) -> set[str]:
    """Folders with no neighbour that are called `images`, or repeat a split: `train/train`."""
    steps = {step for folder in folders for step in steps_to(folder, ())}
    children = Counter(map(posixpath.dirname, steps))
    alone = {step for step in steps if children[posixpath.dirname(step)] == 1}
    # `train` has neighbours as a split and `image` as a class, but only the second is deep.
    classes = {posixpath.basename(step) for step in steps - alone if "/" in step}

    def is_wrapper(step: str) -> bool:
        *_, parent, name = ["", *step.split("/")]
        if split_in(name) and split_in(name) == split_in(parent):
            return name == parent or name not in classes
        return name.casefold() in IMAGE_FOLDERS and name not in classes

    return set(filter(is_wrapper, alone))


def _class_and_split(levels: Levels, split: list[int] | None) -> tuple[list[int], list[int]]:
    """The level of the classes, and that of the splits unless it is given. Either may be missing."""
    if split is not None:
        free = [at for at in levels.telling if at not in _require_splits(levels, split)]
        return [at for at in free if len(levels.names(at)) > 1][:1] or free[-1:], split
    top = levels.next_below(0)
    # Pass through a folder around everything.
    while len(names := levels.names(top)) == 1 and levels.below(top) and not _are_splits(names):
        top = levels.next_below(top)
    if not top:
        return [], []
    if not _holds_splits(levels, top):
        _ask_about_classes(levels, top)
        return [top], _split_inside_class(levels, top)
    label = levels.next_below(top)
    inner = levels.names(levels.next_below(label)) if label else set()
    if (
        len(levels.names(label)) == 1
        and len(inner) > 1
        and not any(map(NAMED_UNIT.fullmatch, inner))
    ):
        label = levels.next_below(label)  # the same folder around everything in each split
    if not label:
        return [], [top]
    _ask_about_classes(levels, label)
    return [label], [top]


def _are_ids(names: Collection[str]) -> bool:
    return all(NAMED_UNIT.fullmatch(name) or BATCH.fullmatch(name) for name in names)


def _beside_splits(names: Collection[str]) -> set[str]:
    """The names that are neither a split's nor that of a folder of unlabelled images."""
    return {n for n in names if not split_in(n) and UNLABELLED_WORDS.isdisjoint(words_of(n))}


def _are_splits(names: Collection[str]) -> bool:
    """Whether they name two splits, or plainly one. `test_tube` alone is no split."""
    named = [name for name in names if split_in(name)]
    is_plain = bool(named) and all(map(split_named, named)) and not _beside_splits(names)
    return is_plain or len(set(map(split_in, named))) > 1


def _require_splits(levels: Levels, said: list[int]) -> list[int]:
    for level in levels.require(said, "split"):
        if odd := sorted(_beside_splits(levels.names(level))):
            raise FeatcacheError(f"{levels.where}: the split {odd[0]!r} is not train, val or test.")
    return said


def _holds_splits(levels: Levels, top: int) -> bool:
    """Whether the top folders are splits, and not classes. It asks if they are some of each."""
    names = levels.names(top)
    if not (others := _beside_splits(names)):
        return _are_splits(names)
    with_classes = {outer for outer, _ in levels.pairs(top, levels.next_below(top))}
    named = {name for name in names if split_in(name)}
    splits = (
        named if named <= with_classes and _are_splits(named) else set(filter(split_named, names))
    )
    is_the_vehicle = {name.casefold() for name in splits} == {"train"} and (
        with_classes.isdisjoint(splits) or len(others) > 2
    )
    if splits and not is_the_vehicle:
        raise FeatcacheError(
            f"{levels.where} holds splits ({name_some(sorted(splits))}) beside other folders of "
            f"images ({name_some(sorted(others))}). Leave those out, as in `exclude={min(others)}`. "
            f"If all are classes, pass `columns.label={top}`."
        )
    return False


def _split_inside_class(levels: Levels, label: int) -> list[int]:
    """CLASS/SPLIT/patient7 is plain, but SITE/SPLIT/CLASS has the same shape."""
    found = [at for at in levels.below(label) if any(map(split_named, levels.names(at)))]
    inner = levels.names(levels.next_below(found[0])) if found else set()
    if found and not (
        found[0] == levels.next_below(label) and all(map(NAMED_UNIT.fullmatch, inner))
    ):
        choices = [
            f"`columns.label={at}` for {name_some(sorted(levels.names(at)), 2)}"
            for at in [label, *levels.below(label)]
            if at not in found
        ]
        raise FeatcacheError(
            f"{levels.where}: cannot tell which of these folders is the class. Pass "
            f"{', or '.join(choices)}."
        )
    return found[:1]


def _ask_about_classes(levels: Levels, outer: int) -> None:
    """Stop where the folders at a level may be patients, sites or batches, with classes inside."""
    inner = levels.next_below(outer)
    tops, below, pairs = levels.names(outer), levels.names(inner), levels.pairs(outer, inner)
    if len(below) < 2 or len(pairs) == len(below) or any(map(split_named, below)):
        return
    are_many_numbers = all(map(str.isdecimal, tops)) and len(tops) > len(below)
    hold_patients = any(map(NAMED_UNIT.fullmatch, below))
    hold_grades = (
        len(pairs) == len(tops) * len(below) and "0" in below and max(map(len, below)) == 1
    )
    if _are_ids(tops) or hold_grades or (are_many_numbers and not hold_patients):
        raise FeatcacheError(
            f"{levels.where}: cannot tell whether the classes are {name_some(sorted(tops), 3)} or the "
            f"folders inside them, {name_some(sorted(below), 3)}. Pass `columns.label={outer}` for "
            f"the first, `columns.label={inner}` for the second, or `columns.label=none`. If the "
            f"first are patients, add `columns.group={outer}`."
        )


def _units_at(levels: Levels, level: int) -> set[str]:
    """The names at a level that could be patients', as `images` and `masks` could not."""
    return {
        name
        for name in levels.names(level)
        if name.casefold() not in IMAGE_FOLDERS and not MASK_FOLDER.fullmatch(name.casefold())
    }


def _ask_about_groups(levels: Levels, class_level: int, level: int) -> None:
    """Stop if a class holds several folders at that level, since they may be patients."""
    units, inside = _units_at(levels, level), defaultdict(set)
    for label, name in levels.pairs(class_level or level, level):
        if name in units:
            inside[label if class_level else ""].add(name)
    if several := [sorted(names) for names in inside.values() if len(names) > 1]:
        raise FeatcacheError(
            f"{levels.where}: {'a class' if class_level else 'it'} holds the folders "
            f"{name_some(min(several), 3)}. If each is a patient or a scene, whose images must stay "
            "on one side of a split, pass `groups=folders`. If not, pass `groups=none`. If they are "
            f"the classes, pass `columns.label={level}`."
        )
