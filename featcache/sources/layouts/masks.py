"""Tells segmentation masks from images. Only a name that pairs a file with an image makes it one."""

import glob
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from featcache.errors import FeatcacheError, name_some
from featcache.sources.formats import stem_of
from featcache.sources.names import split_in

IMAGE_FOLDERS = {"images", "image", "imgs", "img"}
_IMAGE = r"(images?|imgs?|jpegimages|inputs?|data|rgb|originals?|raw|frames|photos|scans|sat)"
_MASK = (
    r"(masks?|msk|seg(mentations?|maps?|s)?(class|object)?|gts?|gtfine|ground[ _-]?truths?|"
    r"labels?|lbl|label(ids|maps?)|ann(o|ot|otations?|s)?|contours?|trimaps?|superpixels)"
)
MASK_FOLDER = re.compile(r"(.*[ _-])?masks?")
PAIRED_MASK_FOLDER = re.compile(rf"(.*[ _-])?{_MASK}([ _-].*|tr|ts|\d+)?")
SPLIT_MASK_FOLDER = re.compile(rf"(train|val|test)[ _-]?{_MASK}")
PAIRED_IMAGE_FOLDER = re.compile(rf"(.*[ _-])?{_IMAGE}([ _-].*|tr|ts|\d+)?")
MASK_STEM = re.compile(rf"(?P<after>.+?)[ _.-]{_MASK}([ _-]?\d+)?|{_MASK}[ _.-](?P<before>.+)")
IMAGE_STEM = re.compile(rf"(?P<after>.+?)[ _.-]{_IMAGE}|{_IMAGE}[ _.-](?P<before>.+)")
IMAGES_IN_NAME = re.compile("image|img|input")
ADDED_WORD = re.compile(r"(.+)([ _.-][a-z]\w*?)")

Stems = dict[str, str]  # by path


def masks_among(paths: Sequence[str]) -> set[str]:
    """The masks: `x_mask.png` beside `x.png`, and what is in a folder such as `masks` beside `images`."""
    by_folder = _by_folder(paths)
    masks = {path for stems in by_folder.values() for path in _named_as_masks(stems)}
    for siblings in _siblings(by_folder):
        for name in siblings:
            if _holds_masks(name, siblings):
                masks.update(path for stems in siblings[name] for path in stems)
    return masks


def ask_about_mask_folders(paths: Sequence[str], where: object) -> None:
    """Stop where a folder of masks stands among what may be classes, since it may be one of them."""
    for siblings in _siblings(_by_folder(paths)):
        masks = [name for name in siblings if _holds_masks(name, siblings)]
        others = [name for name in siblings if name not in masks]
        if all(map(split_in, masks)):  # train_masks beside train and test
            others = [name for name in others if not split_in(name)]
        if masks and len(others) > 1 and not all(map(IMAGES_IN_NAME.search, others)):
            raise FeatcacheError(
                f"{where}: cannot tell whether the folder {masks[0]!r} holds masks, or is a class "
                f"like {name_some(others, 3)}. Pass `exclude={glob.escape(masks[0])}` if it holds masks, and "
                "`keep_masks` if not."
            )


def companion_note(paths: Sequence[str]) -> str:
    """A note on files that repeat the names of the images, and may be masks under another word."""
    by_folder = _by_folder(paths)
    words = Counter[str]()
    for files in by_folder.values():
        stems = set(files.values())
        words.update(m[2] for m in map(ADDED_WORD.fullmatch, stems) if m and m[1] in stems)
    for word, count in words.most_common(1):
        if count >= max(2, len(paths) / 5):
            return (
                f"{count:,} images have another's name with {word!r} added. If they are masks, "
                f"leave them out with `exclude=*{word}.*`."
            )
    for siblings in _siblings(by_folder):
        for images in IMAGE_FOLDERS.intersection(siblings):
            for name in sorted(set(siblings) - {images}):
                if _pair_up(siblings[name], siblings[images]):
                    return (
                        f"The files in {name!r} have the names of those in {images!r}. If they are "
                        f"masks, leave them out with `exclude={name}`."
                    )
    return ""


def _by_folder(paths: Sequence[str]) -> dict[str, Stems]:
    by_folder: dict[str, Stems] = defaultdict(dict)
    for path in paths:
        folder, _, stem = stem_of(path).casefold().rpartition("/")
        by_folder[folder][path] = stem
    return by_folder


def _siblings(by_folder: dict[str, Stems]) -> Iterable[dict[str, list[Stems]]]:
    """For each folder: the folders directly in it, by name, each with all the files below it."""
    children: dict[str, dict[str, list[Stems]]] = defaultdict(lambda: defaultdict(list))
    for folder, stems in by_folder.items():
        while folder:
            folder, _, name = folder.rpartition("/")
            children[folder][name].append(stems)
    return children.values()


def _named_as_masks(stems: Stems) -> list[str]:
    named = {path: base for path, stem in stems.items() if (base := _base(MASK_STEM, stem))}
    images = {stem for path, stem in stems.items() if path not in named} if named else set()
    images |= {_base(IMAGE_STEM, stem) for stem in images}
    return [path for path, base in named.items() if base in images]


def _base(pattern: re.Pattern[str], stem: str) -> str:
    match = pattern.fullmatch(stem)
    return match["after"] or match["before"] if match else ""


def _holds_masks(name: str, siblings: dict[str, list[Stems]]) -> bool:
    is_of_a_split = SPLIT_MASK_FOLDER.fullmatch(name)
    if not (is_of_a_split or PAIRED_MASK_FOLDER.fullmatch(name)):
        return False
    if name in ("mask", "masks") and not IMAGE_FOLDERS.isdisjoint(siblings):
        return True
    # `with_mask` beside `without_mask` is a class, even if both number their files from 1.
    return any(
        _pair_up(siblings[name], files)
        for other, files in siblings.items()
        if (is_of_a_split and other == is_of_a_split[1])
        or (PAIRED_IMAGE_FOLDER.fullmatch(other) and not PAIRED_MASK_FOLDER.fullmatch(other))
    )


def _pair_up(masks: list[Stems], images: list[Stems]) -> bool:
    """Whether most of the first have the name of one of the second."""
    ours = {_base(MASK_STEM, stem) or stem for stems in masks for stem in stems.values()}
    stems = {stem for stems in images for stem in stems.values()}
    theirs = stems | {_base(IMAGE_STEM, stem) for stem in stems}
    return len(ours & theirs) > len(ours) / 2
