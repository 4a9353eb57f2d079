"""The schema of a manifest, and the manifests that ship with featcache (docs/datasets.md)."""

import re
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from featcache.pixels.rules import PixelRules, Resize
from featcache.store.header import Setting
from featcache.textfiles import read_toml, validated

Split = Literal["train", "val", "test", "all"]


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class _Layout(_Section):
    """`images` is the folder that paths start from, under the root."""

    images: str = "."
    counts: dict[Split | Literal["classes"], PositiveInt] = {}


class FoldersLayout(_Layout):
    kind: Literal["folders"]
    splits: dict[Split, str] = {}


class CoopLayout(_Layout):
    kind: Literal["coop"]
    file: str


class PatternLayout(_Layout):
    """The label, and optionally the split, are named groups of a pattern on each image's path."""

    kind: Literal["pattern"]
    pattern: re.Pattern[str]


class LinesLayout(_Layout):
    """Text files with an image a line; the pattern's named groups fill in `path`."""

    kind: Literal["lines"]
    files: dict[Split, str]
    pattern: re.Pattern[str]
    path: str = "{path}"


class TableLayout(_Layout):
    """CSV files with a label column, or with a 0/1 column a class of which exactly one is 1."""

    kind: Literal["table"]
    files: dict[Split, str]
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
    paper: Literal["tcla", "scan"] | None = None
    tested_on: Literal["real", "mock"] | None = None
    layout: list[Layout] = Field(min_length=1)
    exclude: list[str] = []
    rename: dict[str, str] = {}
    group_pattern: re.Pattern[str] | None = None
    wording: dict[str, str] = {}
    class_list: Literal["imagenet"] | None = None
    templates: list[str] = []
    prompts: str | None = None
    pixels: PixelRules = PixelRules()
    resize: Resize | None = None
    settings: dict[str, dict[str, Setting]] = {}


def read_manifest(path: Path) -> Manifest:
    return validated(Manifest, read_toml(path), path)


def shipped_manifests() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(str(files("data_manifests"))).glob("*.toml"))}


def datasets() -> dict[str, Manifest]:
    """The data sets that `extract` knows by name."""
    return {name: read_manifest(path) for name, path in shipped_manifests().items()}
