"""What every kind of source is read into: a table of its images, and where their bytes are."""

import os
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import TypeVar

from featcache.errors import FeatcacheError
from featcache.records import Layout
from featcache.sources.storage.base import Folder, Storage
from featcache.table.table import Table

Item = TypeVar("Item")


@dataclass
class Listing:
    """A source, once it has been read.

    Attributes:
        root: The folder or container that the table's paths start from.
        layout: How it was read. None where a manifest or a split file says it all.
        wording, templates: The source's own words for its classes, and its own prompts.
        notes: What the user should be told.
        takes_patient_ids: Whether a DICOM file's patient id may be its group.
        container: What holds the images, if `root` is no plain folder.
        to_fill_in: Whether it is a table that `suggest` wrote, whose empty labels say nothing.
    """

    root: Path
    table: Table
    layout: Layout | None = None
    wording: dict[str, str] = field(default_factory=dict)
    templates: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    split_file_sha256: str = ""
    takes_patient_ids: bool = True
    container: Storage | None = None
    to_fill_in: bool = False

    @property
    def storage(self) -> Storage:
        return self.container or Folder(self.root)

    @property
    def labels(self) -> list[str]:
        return list(self.table.classes)


def spread(items: Sequence[Item], count: int) -> list[Item]:
    """At most `count` of the items, taken evenly from first to last."""
    count = min(count, len(items))
    return [items[at * len(items) // count] for at in range(count)]


def clean_path(typed: str) -> str:
    """The path with forward slashes, and with no `./` or `//`."""
    path = typed.strip().replace("\\", "/")
    is_clean = path and not path.endswith(("/", ".")) and "//" not in path and "./" not in path
    return path if is_clean else str(PurePosixPath(path))


def is_absolute(path: str) -> bool:
    """On any system, since a table may come from another."""
    return path.startswith("/") or (path[1:2] == ":" and PureWindowsPath(path).is_absolute())


def not_found(path: str) -> str:
    """What an absolute path that leads to no image is called in a cache's list of skipped files."""
    return f"(not found)/{posixpath.basename(path)}"


def relative_to_root(paths: Sequence[str], root: Path, source: object) -> tuple[Path, list[str]]:
    """A root and the paths from it, none absolute: a cache must not say where it was made."""
    absolute = list(filter(is_absolute, paths))
    if not absolute:
        return root, list(paths)
    root = Path(os.path.abspath(root))
    files = {
        path: Path(os.path.normpath(root / path))
        for path in paths
        if os.path.isabs(path) or not is_absolute(path)  # not a Windows path on another system
    }
    if root.is_dir():
        found = [file for file in files.values() if os.path.isfile(file)]
        if not found:
            raise FeatcacheError(
                f"{source}: images such as {absolute[0]} are not on this computer, nor under {root}. "
                "Name the folder that holds them with `root`."
            )
        if not all(file.is_relative_to(root) for file in found):
            root = _folder_around(found, source)

    def relative(path: str) -> str:
        if path in files and files[path].is_relative_to(root):
            return files[path].relative_to(root).as_posix()
        return not_found(path)

    return root, [path and relative(path) for path in paths]


def _folder_around(files: Sequence[Path], source: object) -> Path:
    if len({file.parts[:2] for file in files}) > 1:
        raise FeatcacheError(
            f"{source}: {min(files)} and {max(files)} share no folder, so a cache would have to hold "
            "their whole paths. Link their folders into one, and list the images from there."
        )
    return Path(os.path.commonpath([file.parent for file in files]))
