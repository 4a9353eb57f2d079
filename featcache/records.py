"""What a cache records beside its arrays: its JSON header (docs/format.md)."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, field_validator

from featcache.errors import FeatcacheError
from featcache.layers import EMBEDDING, name_in_cache
from featcache.limits import MAX_CLASSES
from featcache.rules import PixelRules, Preprocessing, Resize, ViewRecipe

PromptSetName = Literal["templates", "descriptions", "negative", "contrastive"]
PromptOrigin = Literal["default", "manifest", "user"]
PROMPT_SETS: tuple[PromptSetName, ...] = get_args(PromptSetName)

LayerName = Annotated[str, Field(pattern=r"^(embedding|block\d{2,3}/(cls|mean))$")]
Setting = bool | int | float | str
GroupSource = Literal["auto", "folders", "none"]
WITHHELD = "(name withheld)"
PIXEL_VERSION = "version of the pixel rules"


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class ClassName(Record):
    """A label as the user typed it, and the words that stand for it in prompts."""

    label: str
    wording: str


@dataclass(frozen=True)
class Columns:
    """The names of a table's columns, for those that featcache would not find by itself.

    In a folder, the columns are its levels: "2" is the second name in each path.

    Args:
        path, split: The columns of those.
        label: The column of labels. Or a column for each class, joined as in `MEL+NV+BCC`.
        group: The column of patients or scenes. It may join several, as in `site+patient_id`.
        finding: Make two classes: the rows that have this label, and the rest.
        several: What to do with rows that have several labels: "drop" them, or "keep" each
            combination as a class.
    """

    path: str | None = None
    label: str | None = None
    split: str | None = None
    group: str | None = None
    finding: str | None = None
    several: Literal["drop", "keep"] | None = None


class SourceOptions(Record):
    """How the user said to read the source. The next extraction starts from these.

    Once a cache is `labelled_by_table`, a folder only adds images: no table in it is read unasked.
    """

    columns: Columns = Columns()
    exclude: list[str] = []
    keep_masks: bool = False
    groups: GroupSource = "auto"
    classes: list[str] = []
    wording: dict[str, str] = {}
    resize: Resize | None = None
    labelled_by_table: bool = False
    keep_columns: list[str] | None = None  # further ones to keep; if it is empty, none is kept


class Layout(Record):
    """How a source is read. A text names a column, and a number a level of folders, from 1.

    Attributes:
        tables: The files inside the source that the columns come from.
        label: One column or level, or a column of marks for each class.
        split: The first of these that a row has.
        group: All of these, joined.
        group_pattern: Or else the part of each path that this regular expression matches.
        wording: A column with the names of labels that are codes.
        finding, several: As in `Columns`.
        passed_through: Folders that only some branches have, and that do not count as a level.
        unlabelled: Folders beside the splits, inside which no level counts.
        left_out: How many files were left out, by the reason.
    """

    tables: list[str] = []
    path: str = ""
    label: list[str | int] = []
    split: list[str | int] = []
    group: list[str | int] = []
    group_pattern: str = ""
    wording: str = ""
    finding: str | None = None
    several: Literal["drop", "keep"] | None = None
    passed_through: list[str] = []
    unlabelled: list[str] = []
    left_out: dict[str, int] = {}

    @property
    def label_columns(self) -> list[str]:
        return [place for place in self.label if isinstance(place, str)]

    @property
    def label_option(self) -> str:
        """The value of `Columns.label` that asks for these labels."""
        return "+".join(map(str, self.label))

    def but(self, **changes: object) -> "Layout":
        return self.model_copy(update=changes)


class DatasetInfo(Record):
    """`group_key` tells which key turned the groups into codes; it is empty if none did."""

    name: str
    modality: str = ""
    classes: list[ClassName] = Field(max_length=MAX_CLASSES)
    settings: dict[str, dict[str, Setting]] = {}
    settings_with_validation: dict[str, dict[str, Setting]] = {}
    train_per_class: int | None = None
    split_file_sha256: str = ""
    source: SourceOptions | None = None
    layout: Layout | None = None
    group_key: str = ""

    @property
    def labels(self) -> list[str]:
        return [name.label for name in self.classes]


class Identity(Record):
    """All that decides an image's features. Equal identity makes two files compatible."""

    weights_sha256: str
    architecture: str
    activation: str
    preprocessing: Preprocessing
    pixels: PixelRules

    @field_validator("pixels", mode="before")
    @classmethod
    def _unversioned_is_first(cls, pixels: object) -> object:
        return {"version": 1} | pixels if isinstance(pixels, dict) else pixels

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()

    @property
    def unversioned(self) -> "Identity":
        """For comparing, once `with_shared_pixel_version` has found that the versions agree."""
        return self.model_copy(update={"pixels": self.pixels.model_copy(update={"version": 1})})

    def differences(self, other: "Identity", *, any_pixel_version: bool = False) -> str:
        ours, theirs = self._flat(), other._flat()
        if any_pixel_version:
            del ours[PIXEL_VERSION]
        return "; ".join(
            f"{key} {ours[key]} against {theirs[key]}" for key in ours if ours[key] != theirs[key]
        )

    def _flat(self) -> dict[str, object]:
        return {
            "weights": self.weights_sha256[:16],
            "architecture": self.architecture,
            "activation": self.activation,
            **self.preprocessing.model_dump(),
            **self.pixels.model_dump(exclude={"version"}),
            PIXEL_VERSION: self.pixels.version,
        }


class EncoderInfo(Record):
    """`taps` is the width of each stored layer. The library `arrays` is features from elsewhere.

    With `any_pixel_version`, every image was an ordinary picture, so the rows are those of every
    version of the pixel rules.
    """

    name: str
    library: str = "open_clip"
    has_text: bool = True
    local: bool = False
    tuned_from: str | None = None
    identity: Identity
    taps: dict[LayerName, PositiveInt]
    head_eps: float | None = None
    logit_scale: float
    logit_bias: float = 0.0
    any_pixel_version: bool = False

    @field_validator("taps")
    @classmethod
    def _has_embedding(cls, taps: dict[str, int]) -> dict[str, int]:
        if EMBEDDING not in taps:
            raise ValueError("the embedding is missing")
        return taps

    def to_share(self) -> "EncoderInfo":
        """A local encoder's folder or checkpoint is often named after its owner."""
        return self.model_copy(update={"name": WITHHELD}) if self.local else self


def layers_of(encoders: Sequence[EncoderInfo]) -> dict[str, int]:
    """The width of every layer of every encoder."""
    return {
        name_in_cache(layer, position): width
        for position, encoder in enumerate(encoders)
        for layer, width in encoder.taps.items()
    }


def require_same_encoders(
    needed: Sequence[EncoderInfo], found: Sequence[EncoderInfo], whose: str, advice: str = ""
) -> None:
    """Each of `needed` must be the encoder at its position in `found`. `whose` names the two sides."""
    for position, encoder in enumerate(needed):
        differences = f"one lacks {encoder.name}"
        if position < len(found):
            other = found[position]
            either = encoder.any_pixel_version or other.any_pixel_version
            differences = encoder.identity.differences(other.identity, any_pixel_version=either)
        if differences.startswith(PIXEL_VERSION):
            raise FeatcacheError(
                f"{whose} show images that are not ordinary 8-bit pictures differently: "
                f"{differences}. Extract the older cache again with `overwrite`. An older model "
                "can still predict from the images themselves."
            )
        if differences:
            raise FeatcacheError(
                f"{whose} have different encoders: {differences}. {advice}".strip()
            )


def with_shared_pixel_version(info: EncoderInfo, joined: Sequence[EncoderInfo]) -> EncoderInfo:
    """`info` for a cache that holds the rows of all the `joined` encoders."""
    bound = {each.identity.pixels.version for each in joined if not each.any_pixel_version}
    if len(bound) > 1:
        raise FeatcacheError(
            f"The caches differ in the {PIXEL_VERSION}, and not all their images are ordinary 8-bit "
            "pictures. Extract the older one again with `overwrite`."
        )
    version = max(bound or {each.identity.pixels.version for each in joined})
    pixels = info.identity.pixels.model_copy(update={"version": version})
    identity = info.identity.model_copy(update={"pixels": pixels})
    return info.model_copy(update={"identity": identity, "any_pixel_version": not bound})


class ViewInfo(Record):
    recipe: ViewRecipe = ViewRecipe()
    per_training_image: NonNegativeInt = 0
    per_test_image: NonNegativeInt = 0


class PromptInfo(Record):
    origin: PromptOrigin
    written_by: str = ""
    templates: list[str] = []
    cut: int = 0


class Provenance(Record):
    """How some of the rows were computed. Shown, and never a reason to refuse a file.

    `ordinary_pictures` says that all of their images were.
    """

    precision: str
    device: str
    lowest_cosine_to_float32: float | None = None
    versions: dict[str, str] = {}
    ordinary_pictures: bool = False


class TargetInfo(Record):
    """The classes of another column than the labels, and their prompts."""

    column: str
    classes: list[ClassName] = Field(max_length=MAX_CLASSES)
    prompts: dict[PromptSetName, PromptInfo]


class CacheHeader(Record):
    """The prompts and the head belong to the first encoder. `columns` are the descriptive ones."""

    dataset: DatasetInfo
    encoder: EncoderInfo
    more_encoders: list[EncoderInfo] = []
    views: ViewInfo = ViewInfo()
    prompts: dict[PromptSetName, PromptInfo]
    provenance: list[Provenance] = []
    columns: list[str] = []
    targets: list[TargetInfo] = []

    @property
    def encoders(self) -> list[EncoderInfo]:
        return [self.encoder, *self.more_encoders]
