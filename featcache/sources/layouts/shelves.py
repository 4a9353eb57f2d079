"""A folder of containers, which are the shards or the splits of one set."""

import glob
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Mapping

from featcache.errors import FeatcacheError
from featcache.records import Layout
from featcache.sources.formats import suffix_of
from featcache.sources.layouts.files import Files
from featcache.sources.layouts.levels import BATCH, NAMED_UNIT
from featcache.sources.layouts.masks import IMAGE_FOLDERS
from featcache.sources.names import split_in, words_of
from featcache.sources.storage.containers import Container, Shelf
from featcache.table.table import Table

FILLERS = {"set", "data", "images", "part", "shard"}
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
        tops, insides = zip(
            *(folder.partition("/")[::2] for folder in own - {""} or [""]), strict=True
        )
        below = {inside.partition("/")[0] for inside in insides} - IMAGE_FOLDERS
        is_shared = any(archives_with[name] > 1 for name in below)
        has_a_meaning = split_in(tops[0]) or NAMED_UNIT.fullmatch(tops[0])
        if len(set(tops)) == 1 and all(insides) and is_shared and not has_a_meaning:
            wrappers.add(tops[0])
    return wrappers


def require_one_set(
    table: Table, containers: Mapping[str, str], layout: Layout, where: object
) -> None:
    """Ask before pooling the classes of containers whose names differ in more than split and number.

    containers: each image's, by its path.
    """
    labels, splits = defaultdict(set), defaultdict(set)
    labelled = table.take(table.labelled)
    for path, label, split in zip(labelled.path, labelled.label, labelled.split, strict=True):
        labels[containers[path]].add(label)
        splits[containers[path]].add(split)
    sets: dict[str, str] = {}
    for name in labels:
        if len(labels[name]) > 1:  # cat.zip beside dog.zip is one set
            is_whole = suffix_of(name) == ".npz" and len(splits[name]) > 1
            sets.setdefault(name if is_whole else _set_name(name), name)
    if len(sets) > 1:
        first, second, *_ = sets.values()
        raise FeatcacheError(
            f"{where}: {first!r} and {second!r} look like different data sets. Give one as the "
            f"source, or leave one out, as in `exclude={glob.escape(second)}`. If their labels "
            f"mean the same, pass `columns.label={layout.label_option}`."
        )


def _set_name(container: str) -> str:
    """What is left of a container's path without its split and its number."""
    *folders, name = posixpath.splitext(container)[0].split("/")
    kept = [f for f in folders if not (split_in(f) or BATCH.fullmatch(f) or f.isdecimal())]
    words = words_of(re.sub(r"\d+-of-\d+.*", "", name))  # Hugging Face may add a hash
    telling = [word for word in words if not split_in(word) and word not in FILLERS]
    return "/".join([*kept, *telling])
