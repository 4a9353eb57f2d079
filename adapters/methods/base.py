"""The contract that every method keeps (docs/own-method.md)."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from torch import Tensor

from adapters.episodes.features import Features
from adapters.episodes.task import Task

if TYPE_CHECKING:
    from featcache.encoder.text import TextTower


@dataclass(frozen=True)
class Needs:
    """What the runner supplies beyond the final embedding. Views come if the cache has them."""

    layers: bool = False
    views: bool = False
    query_views: bool = False
    text_tower: bool = False
    labels: bool = True


@dataclass(kw_only=True, eq=False)
class Adapter:
    """A dataclass whose fields are its options. What it learns goes in attributes ending in `_`.

    Those may be tensors, dictionaries of tensors, or anything that JSON holds; they are what a
    fitted file stores.
    """

    needs: ClassVar[Needs] = Needs()
    paper: ClassVar[str] = ""

    def __post_init__(self) -> None:
        self.temperature_: float | None = None  # set by a method that calibrates its probabilities
        self.notes_: dict[str, str | float] = {}  # choices to show in the results
        self.text_tower: TextTower | None = None

    def fit(self, task: Task) -> Self:
        raise NotImplementedError

    def logits(self, features: Features) -> Tensor:
        """[images, classes]. A row must not depend on the other images."""
        raise NotImplementedError

    @classmethod
    def logits_of_many(cls, fitted: Sequence[Self], features: Features) -> Tensor:
        """[draws, images, classes]. Override it to score many draws in one product."""
        return torch.stack([adapter.logits(features) for adapter in fitted])

    def lacks(self, fewest_shots: int, views: int) -> str:
        """What it needs that a draw with so many shots and views would not give; empty if nothing."""
        return ""

    def explain(self, features: Features) -> dict[str, Tensor]:
        """What the report can draw about this fit, given a sample of the query."""
        return {}

    def suspects(self) -> list[tuple[int, int, float]]:
        """Support labels that look wrong: (position in the support, likelier class, its probability)."""
        return []

    def left_out_logits(self) -> Tensor | None:
        """[support, classes]: each support image as scored without itself; NaN where unknown."""
        return None

    def log_probabilities(self, logits: Tensor) -> Tensor:
        """log_softmax, precise enough near certainty that confident images still rank."""
        top, best = logits.max(-1, keepdim=True)
        shifted = (logits - top) / (self.temperature_ or 1.0)
        return shifted - shifted.exp().scatter_(-1, best, 0.0).sum(-1, keepdim=True).log1p()

    @property
    def options(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    def state(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if is_learnt(name)}


def is_learnt(name: str) -> bool:
    return name.endswith("_") and not name.startswith("_")
