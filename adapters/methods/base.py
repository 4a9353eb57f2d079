"""The contract that every method keeps (docs/own-method.md)."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from torch import Tensor

from adapters.episodes.features import Features
from adapters.episodes.task import Needs, Task
from featcache import FeatcacheError
from featcache.internal import name_some

if TYPE_CHECKING:
    from featcache.internal import TextTower

# Stored name to attribute. Every method saves these, and a file may lack any of them.
SAVED_BY_ALL = {"temperature_": "temperature_", "notes_": "notes_", "class_bias_": "class_bias_"}

Scorer = Callable[[Features], Tensor]
"""Some images' features to the logits of several fitted draws, [draws, images, classes]."""


@dataclass(frozen=True)
class Saves:
    """What a method writes to a model file.

    Attributes:
        version: raise it when the stored names or their meaning change, and convert the older
            states by overriding `Adapter.restore`.
        attributes: stored name to attribute. Users' files hold the stored names, so those stay
            when an attribute is renamed.
    """

    version: int
    attributes: Mapping[str, str]

    @classmethod
    def of(cls, *names: str, version: int = 1, **renamed: str) -> "Saves":
        """`names` are stored under the attribute's own name; `renamed` is stored="attribute"."""
        return cls(version, {name: name for name in names} | renamed)


@dataclass(kw_only=True, eq=False)
class Adapter:
    """A few-shot method: a dataclass whose fields are its options, with `fit` and `logits`.

    What it learns goes in attributes ending in `_`. Those may be tensors, dictionaries of tensors,
    or anything that JSON holds.

    Class attributes:
        needs: what it must be given.
        paper, link: the paper's citation and its address; empty if there is none.
        saves: what a model file stores. It is not inherited: a class that does not declare its
            own saves every attribute that ends in `_`.
        revision: raise it when the method's scores change, so that a study never mixes old runs
            with new ones.

    Attributes:
        temperature_: divides the logits; None if the probabilities are uncalibrated.
        class_bias_: [classes], added to the logits to offset unequal classes; usually None.
        notes_: choices to show in the results.
    """

    needs: ClassVar[Needs] = Needs()
    paper: ClassVar[str] = ""
    link: ClassVar[str] = ""
    saves: ClassVar[Saves | None] = None
    revision: ClassVar[int] = 1

    def __post_init__(self) -> None:
        self.temperature_: float | None = None
        self.class_bias_: Tensor | None = None
        self.notes_: dict[str, str | float] = {}
        self.text_tower: TextTower | None = None

    def fit(self, task: Task) -> Self:
        """Learn from the task, leaving it unchanged."""
        raise NotImplementedError

    def draws_at_once(self, task: Task) -> int:
        """How many draws like this one are best given to `fit_many` together."""
        return 1

    @classmethod
    def fit_many(cls, adapters: Sequence[Self], tasks: Sequence[Task]) -> None:
        """Fit each on its own task. Their options are the same, and their supports equally large."""
        for adapter, task in zip(adapters, tasks, strict=True):
            adapter.fit(task)

    def logits(self, features: Features) -> Tensor:
        """[images, classes]. A row must not depend on the other images."""
        raise NotImplementedError

    @classmethod
    def logits_of_many(cls, fitted: Sequence[Self], features: Features) -> Tensor:
        """[draws, images, classes]. Override it to score many draws in one product."""
        return torch.stack([adapter.logits(features) for adapter in fitted])

    @classmethod
    def scorer(cls, fitted: Sequence[Self]) -> Scorer:
        """It is called on each block of the query. Override it to prepare once what they all need."""
        return partial(cls.logits_of_many, fitted)

    def for_classes(self, task: Task) -> "Adapter | None":
        """What it has learnt, for the classes of a task with no support. None if nothing carries over."""
        return None if self.needs.labels else type(self)(**self.options).fit(task)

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
        """[support, classes]: each support image as scored without its group; NaN where unknown."""
        return None

    def log_probabilities(self, logits: Tensor) -> Tensor:
        """[..., classes], after the class bias and the temperature. Predict by its argmax."""
        if self.class_bias_ is not None:
            logits = logits + self.class_bias_.to(logits)
        top, best = logits.max(-1, keepdim=True)
        shifted = (logits - top) / (self.temperature_ or 1.0)
        # log1p of the other classes' share keeps its digits near certainty, so that confident
        # images still rank.
        others = shifted.exp().scatter_(-1, best, 0.0).sum(-1, keepdim=True)
        return shifted - others.log1p()

    @property
    def options(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    def state(self) -> dict[str, Any]:
        """What a model file stores of this fit, by stored name."""
        attributes = self._saved_attributes(list(vars(self)))
        return {name: getattr(self, attribute) for name, attribute in attributes.items()}

    def restore(self, state: dict[str, Any], version: int) -> None:
        """Become the fit whose `state` was saved under `version`, or raise FeatcacheError."""
        method = type(self).__name__
        if version > self.saved_version():
            raise FeatcacheError(
                f"This {method} was saved by a newer release (version {version} of its state, "
                f"where this release reads up to {self.saved_version()}). Upgrade, or fit it again."
            )
        attributes = self._saved_attributes(list(state))
        if unknown := state.keys() - attributes.keys():
            raise FeatcacheError(
                f"The saved {method} holds {name_some(sorted(unknown))}, which is not a learnt "
                "value of that method."
            )
        if missing := attributes.keys() - state.keys() - SAVED_BY_ALL.keys():
            raise FeatcacheError(f"The saved {method} lacks {name_some(sorted(missing))}.")
        self.temperature_, self.class_bias_, self.notes_ = None, None, {}
        for name, value in state.items():
            setattr(self, attributes[name], value)

    @classmethod
    def saved_version(cls) -> int:
        """The version to store beside `state`."""
        declared = vars(cls).get("saves")
        return declared.version if declared else 1

    @classmethod
    def _saved_attributes(cls, candidates: list[str]) -> dict[str, str]:
        """Stored name to attribute: as declared, or else the candidates that end in `_`."""
        if declared := vars(cls).get("saves"):
            return {**SAVED_BY_ALL, **declared.attributes}
        return {name: name for name in candidates if is_learnt(name)}


def scorer_of(fitted: Sequence[Adapter]) -> Scorer:
    """For adapters of one class. Its own `logits` outranks a short cut that it only inherits."""
    kind = type(fitted[0])
    newest = _newest_of(kind, {"scorer", "logits_of_many", "logits"})
    if "scorer" in newest:
        return kind.scorer(fitted)
    return partial((kind if "logits_of_many" in newest else Adapter).logits_of_many, fitted)


def fits_singly(kind: type[Adapter]) -> bool:
    """Likewise, a class's own `fit` outranks a `fit_many` that it only inherits."""
    return _newest_of(kind, {"fit", "fit_many", "draws_at_once"}) == {"fit"}


def _newest_of(kind: type[Adapter], methods: set[str]) -> set[str]:
    """Those of the methods that the class defines; or if none, its nearest ancestor that does."""
    return next(own for ancestor in kind.__mro__ if (own := methods & vars(ancestor).keys()))


def is_learnt(name: str) -> bool:
    return name.endswith("_") and not name.startswith("_")
