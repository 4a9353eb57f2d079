"""A folder of containers, which are the shards or the splits of one set."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Mapping

from featcache.errors import FeatcacheError, name_some
from featcache.sources.layouts.files import Files
from featcache.sources.layouts.levels import BATCH
from featcache.sources.names import split_in, words_of
from featcache.sources.storage.containers import Container, Shelf

STRAY_PICTURES = 5  # such as the figures of a README, beside a set's shards


def containers_in(shelf: Shelf, files: Files) -> dict[str, Container]:
    """The containers that a folder holds in place of images."""
    if not shelf.root.is_dir() or len(files.images) > STRAY_PICTURES:
        return {}
    names = files.documents + files.unknown
    if files.images:  # a zip beside images is what they came from
        names = [name for name in names if name.lower().endswith((".tar", ".parquet"))]
    return shelf.containers_among(names)


def archive_wrappers(folders: Mapping[str, set[str]]) -> set[str]:
    """The folders that lie around everything in an archive, and hold what other archives hold too.

    folders: those of the images, by archive.
    """
    names = {archive: {n for f in own for n in f.split("/")} for archive, own in folders.items()}
    archives_with = Counter(name for own in names.values() for name in own)
    wrappers = set()
    for own in folders.values():
        tops, insides = zip(*(folder.partition("/")[::2] for folder in own or [""]), strict=True)
        is_shared = any(archives_with[inside.partition("/")[0]] > 1 for inside in insides)
        if len(set(tops)) == 1 and all(insides) and is_shared and not split_in(tops[0]):
            wrappers.add(tops[0])
    return wrappers


def require_one_set(rows: Mapping[str, set[tuple[str, str]]], label: str, where: object) -> None:
    """Ask before pooling the classes of containers whose names differ in more than split and number.

    Args:
        rows: The (split, label) pairs in each container.
        label: What to pass as the column of labels, in order to pool them.
    """
    sets = defaultdict(list)
    for name, pairs in rows.items():
        if len({label for _, label in pairs} - {""}) > 1:  # cat.zip beside dog.zip is one set
            has_own_splits = len({split for split, _ in pairs}) > 1
            sets[name if has_own_splits else _set_name(name)].append(name)
    if len(sets) > 1:
        first, second, *_ = (names[0] for names in sets.values())
        raise FeatcacheError(
            f"{where}: {name_some([first, second])} look like different data sets. Give one as the "
            f"source, or leave one out, as in `exclude={second}`. If their labels mean the same, pass "
            f"`columns.label={label}`."
        )


def _set_name(container: str) -> str:
    """What is left of a container's path without its split and its number."""
    *folders, name = posixpath.splitext(container)[0].split("/")
    kept = [f for f in folders if not (split_in(f) or BATCH.fullmatch(f) or f.isdecimal())]
    words = words_of(re.sub(r"\d+-of-\d+.*", "", name))  # Hugging Face may add a hash
    return "/".join([*kept, *(word for word in words if not split_in(word))])
