"""Proposes what each level of folders means: a wrapper, a split or a class."""

import glob
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import accumulate

from featcache.errors import FeatcacheError, name_some
from featcache.records import Layout
from featcache.sources.layouts.instructions import Instructions
from featcache.sources.layouts.masks import IMAGE_FOLDERS
from featcache.sources.names import split_in, split_named, words_of

UNLABELLED_WORDS = {"pred", "predict", "prediction", "predictions", "unlabelled", "unlabeled"}
UNIT_WORDS = r"patient|subject|participant|person|case|lesion|scene|pat|pt|p|subj?"
NAMED_UNIT = re.compile(rf"({UNIT_WORDS})[ _-]?\d+.*", re.IGNORECASE)
# `p53` and `case2` may be classes too, but these never are.
PERSON = re.compile(r"(patient|subject|participant|person)[ _-]?\d", re.IGNORECASE)
# Folders that only share a large set out, or say where it came from.
BATCH = re.compile(
    r"(.*[ _-])?(images?|imgs?|part|batch|chunk|shard|folder|fold|site)[ _-]?\d+", re.IGNORECASE
)


def steps_to(
    folder: str, passed_through: Collection[str] = (), unlabelled: Collection[str] = ()
) -> list[str]:
    """The folders on the way to one, a level each: `a`, `a/b` and `a/b/c`.

    Those inside an `unlabelled` folder mean nothing, so the way ends there.
    """
    steps = []
    for step in accumulate(folder.split("/"), "{}/{}".format) if folder else ():
        if step not in passed_through:
            steps.append(step)
        if step in unlabelled:
            break
    return steps


class Levels:
    """The names of a source's folders, level by level.

    Args:
        folders: Those that hold images.
        wrappers: Folders that are known to be no more than a wrapper.

    Attributes:
        passed_through: The wrappers that only some branches have. They do not count as a level.
        unlabelled: Folders such as `seg_pred` that stand beside the splits.
        telling: The levels, counted from 1, that are not all wrappers.
    """

    def __init__(self, folders: Iterable[str], where: object, wrappers: Iterable[str] = ()) -> None:
        self.where, distinct = where, set(folders)
        children = _children(distinct)
        all_wrappers = {*wrappers, *_wrappers(children)}
        self.unlabelled = _unlabelled(children)
        self.passed_through: set[str] = set()
        self.telling: list[int] = []
        ways, level = [steps_to(folder, (), self.unlabelled) for folder in distinct], 1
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

    def counted_in(self, layout: Layout) -> Layout:
        """The layout with what it must know in order to count the levels, if it uses any."""
        if int not in map(type, (*layout.label, *layout.split, *layout.group)):
            return layout
        return layout.but(
            passed_through=sorted(self.passed_through), unlabelled=sorted(self.unlabelled)
        )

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

    def choices(self, levels: Sequence[int], role: str) -> str:
        """Advice: the option that gives each of those levels a role, with some of its names."""
        return ", or ".join(
            f"`columns.{role}={at}` for {name_some(sorted(self.names(at)), 2)}" for at in levels
        )

    def require(self, levels: Sequence[int], role: str) -> list[int]:
        """The levels that the user has named, if there are such."""
        if any(level > self.depth for level in levels):
            raise FeatcacheError(
                f"{self.where}: `columns.{role}={max(levels)}` names a level of folders, but no image "
                f"lies more than {self.depth} deep."
            )
        return list(levels)


def propose_levels(levels: Levels, told: Instructions) -> Layout:
    """CLASS/..., SPLIT/CLASS/... or CLASS/SPLIT/..., unless the user has named the levels."""
    if (label := told.levels("label")) is not None:
        split = split_levels(levels, told, but=levels.require(label, "label"))
    else:
        label, split = _class_and_split(levels)
        if told.levels("split"):
            split = split_levels(levels, told)
    return levels.counted_in(Layout(label=[*label], split=[*split]))


def plain_class_level(levels: Levels) -> int | None:
    """The level that gives two classes or more, beyond doubt."""
    try:
        label, _ = _class_and_split(levels)
    except FeatcacheError:
        return None
    names = levels.names(label[0]) if label else set()
    are_no_classes = all(PERSON.match(name) or BATCH.fullmatch(name) for name in names)
    return label[0] if len(names) > 1 and not are_no_classes else None


def split_levels(levels: Levels, told: Instructions, but: Collection[int] = ()) -> list[int]:
    """The levels that give the splits, where something else gives the labels."""
    if (said := told.levels("split")) is None:
        return [at for at in levels.telling if at not in but and _are_splits(levels.names(at))]
    (level,) = levels.require(said, "split")
    if odd := sorted(_beside_splits(levels.names(level))):
        raise FeatcacheError(f"{levels.where}: the split {odd[0]!r} is not train, val or test.")
    return said


def _children(folders: Collection[str]) -> dict[str, set[str]]:
    """The names of the folders in each folder."""
    children = defaultdict(set)
    for step in {step for folder in folders for step in steps_to(folder)}:
        parent, _, name = step.rpartition("/")
        children[parent].add(name)
    return children


def _wrappers(children: dict[str, set[str]]) -> Iterator[str]:
    """Folders with no neighbour that are called `images`, or repeat a split: `train/train`."""
    # test/image is a class after all, if train/image has neighbours.
    classes = {n for parent, names in children.items() if parent and len(names) > 1 for n in names}
    for parent, (name, *neighbours) in children.items():
        outer, _, above = parent.rpartition("/")
        if neighbours or (name in classes and name != above):
            continue
        is_in_a_split = split_in(above) and not _beside_splits(children[outer])
        repeats_split = is_in_a_split and split_in(name) == split_in(above)
        if name.casefold() in IMAGE_FOLDERS or repeats_split:
            yield posixpath.join(parent, name)


def _unlabelled(children: dict[str, set[str]]) -> set[str]:
    """Folders such as `seg_pred` and `unlabelled`, where all their neighbours are splits."""
    return {
        posixpath.join(parent, name)
        for parent, names in children.items()
        if len(names) > 1 and _are_splits(names) and not _beside_splits(names)
        for name in names
        if not split_in(name)
    }


def _class_and_split(levels: Levels) -> tuple[list[int], list[int]]:
    """The level of the classes, and that of the splits. Either may be missing."""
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
    holds_classes = len(inner) > 1 and not any(map(NAMED_UNIT.fullmatch, inner))
    if len(levels.names(label)) == 1 and holds_classes:  # one more folder in every split
        label = levels.next_below(label)
    if not label:
        return [], [top]
    _ask_about_classes(levels, label)
    return [label], [top]


def _beside_splits(names: Collection[str]) -> set[str]:
    """The names that are neither a split's nor that of a folder of unlabelled images."""
    return {n for n in names if not split_in(n) and UNLABELLED_WORDS.isdisjoint(words_of(n))}


def _are_splits(names: Collection[str]) -> bool:
    """Whether they name two splits, or plainly one. `test_tube` alone is no split."""
    named = [name for name in names if split_in(name)]
    is_plain = bool(named) and all(map(split_named, named)) and not _beside_splits(names)
    return is_plain or len(set(map(split_in, named))) > 1


def _holds_splits(levels: Levels, top: int) -> bool:
    """Whether the top folders are splits, and not classes. It asks if they are some of each."""
    names = levels.names(top)
    if not (others := _beside_splits(names)):
        return _are_splits(names)
    with_classes = {outer for outer, _ in levels.pairs(top, levels.next_below(top))}
    splits = {name for name in names if split_in(name)}
    if not (splits <= with_classes and _are_splits(splits)):
        splits = set(filter(split_named, names))  # `test_tube` is a class, but `test` is in doubt
    is_the_vehicle = {name.casefold() for name in splits} == {"train"} and (
        with_classes.isdisjoint(splits) or len(others) > 2
    )
    if splits and not is_the_vehicle:
        raise FeatcacheError(
            f"{levels.where} holds splits ({name_some(sorted(splits))}) beside other folders of "
            f"images ({name_some(sorted(others))}). Leave those out, as in "
            f"`exclude={glob.escape(min(others))}`. If all are classes, pass `columns.label={top}`."
        )
    return False


def _split_inside_class(levels: Levels, label: int) -> list[int]:
    """The level of the splits in CLASS/SPLIT. It asks if that could be SITE/SPLIT/CLASS."""
    found = [at for at in levels.below(label) if any(map(split_named, levels.names(at)))]
    if not found:
        return []
    holds_only_patients = all(map(NAMED_UNIT.fullmatch, levels.names(levels.next_below(found[0]))))
    if found[0] != levels.next_below(label) or not holds_only_patients:
        others = [at for at in (label, *levels.below(label)) if at not in found]
        raise FeatcacheError(
            f"{levels.where}: cannot tell which of these folders is the class. Pass "
            f"{levels.choices(others, 'label')}."
        )
    return found[:1]


def _ask_about_classes(levels: Levels, outer: int) -> None:
    """Stop where the folders at a level may be patients, sites or batches, with classes inside."""
    inner = levels.next_below(outer)
    tops, below, pairs = levels.names(outer), levels.names(inner), levels.pairs(outer, inner)
    if len(below) < 2 or len(pairs) == len(below) or any(map(split_named, below)):
        return
    are_ids = all(NAMED_UNIT.fullmatch(top) or BATCH.fullmatch(top) for top in tops)
    are_many_numbers = all(map(str.isdecimal, tops)) and len(tops) > len(below)
    hold_patients = any(map(NAMED_UNIT.fullmatch, below))
    all_hold_the_same = len(pairs) == len(tops) * len(below)
    hold_grades = all_hold_the_same and "0" in below and max(map(len, below)) == 1
    if are_ids or hold_grades or (are_many_numbers and not hold_patients):
        raise FeatcacheError(
            f"{levels.where}: cannot tell whether the classes are {name_some(sorted(tops), 3)} or the "
            f"folders inside them, {name_some(sorted(below), 3)}. Pass `columns.label={outer}` for "
            f"the first, `columns.label={inner}` for the second, or `columns.label=none`. If the "
            f"first are patients, add `columns.group={outer}`."
        )
