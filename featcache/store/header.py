"""The JSON header of a cache: everything that is not an array."""

import hashlib
from typing import Annotated, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, field_validator

from featcache.limits import MAX_CLASSES
from featcache.pixels.rules import PixelRules, Preprocessing, ViewRecipe

EMBEDDING = "embedding"

PromptSetName = Literal["templates", "descriptions", "negative", "contrastive"]
PromptOrigin = Literal["default", "manifest", "user"]
PROMPT_SETS: tuple[PromptSetName, ...] = get_args(PromptSetName)

TapName = Annotated[str, Field(pattern=r"^(embedding|block\d{2,3}/(cls|mean))$")]
Setting = bool | int | float | str


def block_number(tap: str) -> int:
    """7 for `block07/cls`."""
    return int(tap.removeprefix("block").partition("/")[0])


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class ClassName(Record):
    """A label as the user typed it, and the words that stand for it in prompts."""

    label: str
    wording: str


class DatasetInfo(Record):
    name: str
    modality: str = ""
    classes: list[ClassName] = Field(max_length=MAX_CLASSES)
    settings: dict[str, dict[str, Setting]] = {}
    settings_with_validation: dict[str, dict[str, Setting]] = {}
    train_per_class: int | None = None
    split_file_sha256: str = ""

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

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()

    def differences(self, other: "Identity") -> str:
        ours, theirs = self._flat(), other._flat()
        return "; ".join(
            f"{key} {ours[key]} against {theirs[key]}" for key in ours if ours[key] != theirs[key]
        )

    def _flat(self) -> dict[str, object]:
        return {
            "weights": self.weights_sha256[:16],
            "architecture": self.architecture,
            "activation": self.activation,
            **self.preprocessing.model_dump(),
            **self.pixels.model_dump(),
        }


class EncoderInfo(Record):
    name: str
    local: bool = False
    tuned_from: str | None = None
    identity: Identity
    taps: dict[TapName, PositiveInt]
    head_eps: float | None = None
    logit_scale: float
    logit_bias: float = 0.0

    @field_validator("taps")
    @classmethod
    def _has_embedding(cls, taps: dict[str, int]) -> dict[str, int]:
        if EMBEDDING not in taps:
            raise ValueError("the embedding is missing")
        return taps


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
    """How some of the rows were computed. Shown, and never a reason to refuse a file."""

    precision: str
    device: str
    lowest_cosine_to_float32: float | None = None
    versions: dict[str, str] = {}


class CacheHeader(Record):
    dataset: DatasetInfo
    encoder: EncoderInfo
    views: ViewInfo = ViewInfo()
    prompts: dict[PromptSetName, PromptInfo]
    provenance: list[Provenance] = []
