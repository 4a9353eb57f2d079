"""All that a method is given. It holds nothing about the test images."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, normalize

from adapters.episodes.features import Features

if TYPE_CHECKING:
    from featcache.encoder.text import TextTower


def class_sums(values: Tensor, labels: Tensor, classes: int) -> Tensor:
    """values: [rows, ...]. Returns [classes, ...]."""
    return values.new_zeros(classes, *values.shape[1:]).index_add(0, labels, values)


def class_means(values: Tensor, labels: Tensor, classes: int) -> Tensor:
    """values: [rows, width]. Returns [classes, width]; zero for a class with no rows."""
    counts = torch.bincount(labels, minlength=classes).clamp(min=1)
    return class_sums(values, labels, classes) / counts[:, None]


@dataclass(frozen=True)
class Sentences:
    """Raw embeddings [sentences, width], each one's class, and the class it is set against or -1."""

    embedding: Tensor
    label: Tensor
    confuser: Tensor


@dataclass(frozen=True)
class Prompts:
    """The cache's prompt sets. `templates` and `negative` are always there."""

    wordings: list[str]
    sets: dict[str, Sentences]
    logit_scale: float
    _classifiers: dict[tuple[str, ...], Tensor] = field(default_factory=dict, init=False)

    def pooled(self, *names: str) -> tuple[Tensor, Tensor]:
        """Unit embeddings and labels of the sentences in those of the sets that exist."""
        present = [self.sets[name] for name in names if name in self.sets]
        embeddings = torch.cat([sentences.embedding for sentences in present])
        return normalize(embeddings, dim=1), torch.cat([sentences.label for sentences in present])

    def classifier(self, *names: str) -> Tensor:
        """[classes, width]: each class's unit sentences, averaged and normalised again."""
        names = names or ("templates",)
        if names not in self._classifiers:
            sums = class_sums(*self.pooled(*names), len(self.wordings))
            self._classifiers[names] = normalize(sums, dim=1)
        return self._classifiers[names]

    def raw_means(self) -> Tensor:
        """[classes, width]: the templates averaged with no normalising."""
        templates = self.sets["templates"]
        return class_means(templates.embedding, templates.label, len(self.wordings))


@dataclass(frozen=True)
class Head:
    """The image tower's final norm and projection."""

    norm_weight: Tensor
    norm_bias: Tensor
    projection: Tensor
    projection_bias: Tensor
    eps: float

    def project(self, features: Tensor, *, norm: bool = True) -> Tensor:
        if norm:
            shape = self.norm_weight.shape
            features = layer_norm(features, shape, self.norm_weight, self.norm_bias, self.eps)
        return features @ self.projection + self.projection_bias


@dataclass(frozen=True)
class Validation:
    features: Features
    labels: Tensor


@dataclass(frozen=True)
class Task:
    """labels, groups: [support]. Images of one patient or scene have the same group number."""

    support: Features
    labels: Tensor
    groups: Tensor
    prompts: Prompts
    seed: int = 0
    modality: str = ""
    head: Head | None = None
    validation: Validation | None = None
    text_tower: "TextTower | None" = None

    @property
    def classes(self) -> int:
        return len(self.prompts.wordings)

    @cached_property
    def counts(self) -> Tensor:
        """[classes]: support images in each; never zero."""
        return torch.bincount(self.labels, minlength=self.classes)

    @property
    def shots(self) -> float:
        """The mean number of support images a class."""
        return len(self.labels) / self.classes

    @cached_property
    def balance(self) -> Tensor:
        """[support]: weights that give each class the same total. All 1 when classes are equal."""
        return self.shots / self.counts[self.labels]

    def one_hot(self) -> Tensor:
        """[support, classes]."""
        zeros = torch.zeros(len(self.labels), self.classes, device=self.labels.device)
        return zeros.scatter_(1, self.labels[:, None], 1.0)

    def generator(self) -> torch.Generator:
        """On the CPU, so that every device draws the same numbers."""
        return torch.Generator().manual_seed(self.seed)
