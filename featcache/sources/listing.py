"""What every kind of source is read into: files with their labels, splits and groups."""

import os
import re
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import NamedTuple

from featcache.errors import FeatcacheError
from featcache.sources.storage import Folder, Storage

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


class Entry(NamedTuple):
    """One file. An empty label, split or group means none."""

    path: str
    label: str = ""
    split: str = ""
    group: str = ""


@dataclass
class Listing:
    """`columns` holds those of label, split and group that the source speaks of, even to say "none".

    `extra_classes` stay classes though no image has their label.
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

    @property
    def storage(self) -> Storage:
        return Folder(self.root)

    @property
    def labels(self) -> list[str]:
        """The classes: in the source's own order if it has one, else 1, 2, 10, a, B."""
        used = {*self.extra_classes, *(entry.label for entry in self.entries)} - {""}
        ordered = [label for label in dict.fromkeys(self.class_order) if label in used]
        return ordered + sorted(used - set(ordered), key=natural_order)


def natural_order(text: str) -> tuple[list[int | str], str]:
    pieces = re.split(r"([0-9]{1,18})", text.casefold())
    return [int(piece) if at % 2 else piece for at, piece in enumerate(pieces)], text


def split_named(name: str) -> str | None:
    """`train`, `val` or `test` for the ways people write them, such as `Training_Set`."""
    return SPLIT_NAMES.get(re.sub(r"[ _-]?(set|data|images)$", "", name.strip().casefold()))


def folded(name: str) -> str:
    """Equal for names that differ only in case, spacing or punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFC", name).casefold()) or name


def readable(label: str) -> str:
    """The default wording: `AnnualCrop` and `annual_crop` both become `annual crop`."""
    if not re.search(r"[ _]", label):
        label = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", label)
    return " ".join(label.replace("_", " ").lower().split()) or label


def clean_path(typed: str) -> str:
    return str(PurePosixPath(typed.strip().replace("\\", "/")))


def is_absolute(path: str) -> bool:
    return path.startswith("/") or PureWindowsPath(path).is_absolute()


def relative_to_root(entries: list[Entry], root: Path, source: Path) -> tuple[Path, list[Entry]]:
    """Make absolute paths relative, since a cache must not say where it was made."""
    if not any(is_absolute(entry.path) for entry in entries):
        return root, entries
    root = Path(os.path.abspath(root))
    paths = [Path(os.path.normpath(root / entry.path)) for entry in entries]
    if foreign := [e.path for e in entries if is_absolute(e.path) and not os.path.isabs(e.path)]:
        raise FeatcacheError(
            f"{source}: {foreign[0]} is a path of another system. Make the paths relative, and "
            "give their folder with `root`."
        )
    if not all(path.is_relative_to(root) for path in paths):
        root = Path(os.path.commonpath([path.parent for path in paths]))
    return root, [
        entry._replace(path=path.relative_to(root).as_posix())
        for entry, path in zip(entries, paths, strict=True)
    ]
