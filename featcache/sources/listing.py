"""What every kind of source is read into: files with their labels, splits and groups."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import NamedTuple, TypeVar

from featcache.errors import FeatcacheError
from featcache.sources.names import natural_order
from featcache.sources.storage.base import Folder, Storage

Item = TypeVar("Item")


class Entry(NamedTuple):
    """One file. An empty label, split or group means none."""

    path: str
    label: str = ""
    split: str = ""
    group: str = ""


@dataclass
class Listing:
    """`columns` holds those of label, split and group that the source speaks of, even to say "none".

    `extra_classes` stay classes though no image has their label. The images are in the
    `container`, or else in the folder `root`. `documents` and `unknown` are the other files there.
    """

    root: Path
    entries: list[Entry]
    class_order: list[str] = field(default_factory=list)
    wording: dict[str, str] = field(default_factory=dict)
    templates: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    split_file_sha256: str = ""
    columns: set[str] = field(default_factory=set)
    extra_classes: list[str] = field(default_factory=list)
    takes_patient_ids: bool = True
    container: Storage | None = None
    documents: list[str] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)

    @property
    def storage(self) -> Storage:
        return self.container or Folder(self.root)

    @property
    def labels(self) -> list[str]:
        """The classes: in the source's own order if it has one, else 1, 2, 10, a, B."""
        used = {*self.extra_classes, *(entry.label for entry in self.entries)} - {""}
        ordered = [label for label in dict.fromkeys(self.class_order) if label in used]
        return ordered + sorted(used - set(ordered), key=natural_order)


def spread(items: Sequence[Item], count: int) -> list[Item]:
    """At most `count`, from all over."""
    count = min(count, len(items))
    return [items[at * len(items) // count] for at in range(count)]


def clean_path(typed: str) -> str:
    path = typed.strip().replace("\\", "/")
    is_clean = path and not path.endswith(("/", ".")) and "//" not in path and "./" not in path
    return path if is_clean else str(PurePosixPath(path))


def is_absolute(path: str) -> bool:
    return path.startswith("/") or (path[1:2] == ":" and PureWindowsPath(path).is_absolute())


def relative_to_root(entries: list[Entry], root: Path, source: Path) -> tuple[Path, list[Entry]]:
    """Make absolute paths relative, since a cache must not say where it was made."""
    if not any(is_absolute(entry.path) for entry in entries):
        return root, entries
    root = Path(os.path.abspath(root))
    paths = [Path(os.path.normpath(root / entry.path)) for entry in entries]
    if foreign := [e.path for e in entries if is_absolute(e.path) and not os.path.isabs(e.path)]:
        raise FeatcacheError(
            f"{source}: {foreign[0]} is a path of another system, and its image is not under "
            f"{root}. Name the folder that holds the images with `root`."
        )
    if not all(path.is_relative_to(root) for path in paths):
        root = Path(os.path.commonpath([path.parent for path in paths]))
    return root, [
        entry._replace(path=path.relative_to(root).as_posix())
        for entry, path in zip(entries, paths, strict=True)
    ]
