"""The rules that turn a file into the encoder's input. A cache records them; `predict` reuses them."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, PositiveInt, model_validator

Resize = Literal["crop", "pad", "squash"]
CLEAN = -1  # in place of a view's number: the image itself


class _Rules(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class PixelRules(_Rules):
    """How stored values become 8-bit RGB. Bands count from 1.

    Version 1 is what featcache 0.1 did, faults included: its models need the pixels they were
    fitted on. Ordinary 8-bit pictures are the same under both (docs/pixels.md).
    """

    bands: tuple[PositiveInt, ...] | None = None
    range: tuple[float, float] | None = None
    window: tuple[float, float] | None = None
    background: Literal["white"] = "white"
    version: Literal[1, 2] = 2

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.bands is not None and len(self.bands) not in (1, 3):
            raise ValueError("`bands` takes one band, or three in the order red, green, blue")
        if self.range and self.range[0] >= self.range[1]:
            raise ValueError("`range` takes LO,HI with LO below HI")
        if self.window and self.window[1] <= 1:
            raise ValueError("`window` takes CENTRE,WIDTH with a width above 1")
        return self


class Preprocessing(_Rules):
    """The encoder's own input: (height, width), and how a picture is fitted to it and normalised.

    Some encoders first fit the picture to a larger size, `before_crop`, and take its centre. Where
    the margin is odd, transformers rounds its half down, and torchvision to the even number.
    """

    size: tuple[PositiveInt, PositiveInt]
    resize: Resize
    interpolation: Literal["bicubic", "bilinear"]
    fill: int = 0
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    before_crop: tuple[PositiveInt, PositiveInt] | None = None
    margin: Literal["even", "down"] = "even"


class ViewRecipe(_Rules):
    """A view is a seeded random crop with this share of the area, mirrored half of the time."""

    area: tuple[float, float] = (0.5, 1.0)
    flip: bool = True
    seed: int = 0

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not 0 < self.area[0] <= self.area[1] <= 1:
            raise ValueError("`view_area` takes LO,HI with 0 < LO <= HI <= 1")
        return self
