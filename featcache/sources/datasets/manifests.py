"""The schema of a manifest, and the manifests that ship with featcache (docs/datasets.md)."""

import re
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from featcache.errors import FeatcacheError
from featcache.records import GroupSource, Setting
from featcache.rules import PixelRules, Resize
from featcache.textfiles import read_toml, validated

Split = Literal["train", "val", "test", "all"]


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class _Layout(_Section):
    """`images` is the folder that paths start from, under the root."""

    images: str = "."
    counts: dict[Split | Literal["classes"], PositiveInt] = {}

    @property
    def needed_paths(self) -> list[str]:
        """What must exist under the root for this layout to be the one in use."""
        return [self.images]


class FoldersLayout(_Layout):
    kind: Literal["folders"]
    splits: dict[Split, str] = {}

    @property
    def needed_paths(self) -> list[str]:
        return [Path(self.images, f).as_posix() for f in self.splits.values()] or [self.images]


class CoopLayout(_Layout):
    kind: Literal["coop"]
    file: str

    @property
    def needed_paths(self) -> list[str]:
        return [self.file, self.images]


class PatternLayout(_Layout):
    """The label, and optionally the split, are named groups of a pattern on each image's path."""

    kind: Literal["pattern"]
    pattern: re.Pattern[str]


class _ListedLayout(_Layout):
    files: dict[Split, str]

    @property
    def needed_paths(self) -> list[str]:
        return [*self.files.values(), self.images]


class LinesLayout(_ListedLayout):
    """Text files with an image a line; the pattern's named groups fill in `path`."""

    kind: Literal["lines"]
    pattern: re.Pattern[str]
    path: str = "{path}"


class TableLayout(_ListedLayout):
    """Tables with a label column, or with a 0/1 column a class of which exactly one is 1."""

    kind: Literal["table"]
    path_column: str = "path"
    label_column: str = "label"
    class_columns: list[str] = []
    where: dict[str, str] = {}
    per_class: PositiveInt | None = None


Layout = Annotated[
    FoldersLayout | CoopLayout | PatternLayout | LinesLayout | TableLayout,
    Field(discriminator="kind"),
]


class Manifest(_Section):
    title: str = ""
    modality: str = ""
    model: str | None = None
    source: str = ""
    citation: str = ""
    licence: str = ""
    note: str = ""
    paper: Literal["tcla", "scan"] | None = None
    tested_on: Literal["real", "mock"] | None = None
    layout: list[Layout] = Field(min_length=1)
    exclude: list[str] = []
    rename: dict[str, str] = {}
    groups: GroupSource | None = None
    group_pattern: re.Pattern[str] | None = None
    wording: dict[str, str] = {}
    class_list: Literal["imagenet"] | None = None
    templates: list[str] = []
    prompts: str | None = None
    pixels: PixelRules = PixelRules()
    resize: Resize | None = None
    settings: dict[str, dict[str, Setting]] = {}
    settings_with_validation: dict[str, dict[str, Setting]] = {}


def read_manifest(path: Path) -> Manifest:
    return validated(Manifest, read_toml(path), path)


def shipped_manifests() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(str(files("data_manifests"))).glob("*.toml"))}


def is_public(name: str) -> bool:
    """Whether a data set's name may be shared. A folder is often named after its owner."""
    return name in shipped_manifests()


def shipped_manifest(name: str) -> Manifest:
    if name not in (paths := shipped_manifests()):
        raise FeatcacheError(f"There is no data set {name!r}. `datasets()` lists them.")
    return read_manifest(paths[name])


def datasets() -> dict[str, Manifest]:
    """The data sets that `extract` knows by name, each with its source, citation and layout."""
    return {name: read_manifest(path) for name, path in shipped_manifests().items()}
