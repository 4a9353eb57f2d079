"""All that a method is given. It holds nothing about the test images."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, normalize

from adapters.episodes.features import Features

if TYPE_CHECKING:
    from featcache.internal import TextTower

NUMBERS_IN_CACHE = 1_000_000


def class_sums(values: Tensor, labels: Tensor, classes: int) -> Tensor:
    """values: [rows, ...]. labels: [rows]. Returns [classes, ...]. All may have [draws] in front."""
    if labels.ndim == 2:
        sums = class_sums(values.flatten(0, 1), across(labels, classes), len(labels) * classes)
        return sums.unflatten(0, (len(labels), classes))
    return values.new_zeros(classes, *values.shape[1:]).index_add(0, labels, values)


def rows_of(values: Tensor, rows: Tensor) -> Tensor:
    """values[rows], and for each draw if both have [draws] in front. Indexing is slower to train."""
    if rows.ndim == 2:
        taken = rows_of(values.flatten(0, 1), across(rows, values.shape[1]))
        return taken.unflatten(0, rows.shape)
    return values.index_select(0, rows)


def across(numbers: Tensor, count: int) -> Tensor:
    """[draws, rows] of numbers below `count`, renumbered to run on from draw to draw, in one list."""
    starts = torch.arange(0, len(numbers) * count, count, device=numbers.device)
    return (numbers + starts[:, None]).flatten()


def class_means(values: Tensor, labels: Tensor, classes: int) -> Tensor:
    """values: [rows, width]. Returns [classes, width]; zero for a class with no rows."""
    counts = torch.bincount(labels, minlength=classes).clamp(min=1)
    return class_sums(values, labels, classes) / counts[:, None]


def row_blocks(values: Tensor, copies: int = 1) -> list[slice]:
    """Rows of [rows, classes], few enough that so many copies of them stay in the processor's cache."""
    size = max(NUMBERS_IN_CACHE // (copies * values.shape[1]), 1)
    return [slice(start, start + size) for start in range(0, max(len(values), 1), size)]


def balanced_weights(labels: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """[rows]: weights with a mean of 1 that give the same total to each class that is present."""
    counts = torch.bincount(labels)
    mean_count = len(labels) / max(int(counts.count_nonzero()), 1)
    return mean_count / counts[labels].to(dtype)


def members_by_size(sets: Tensor) -> Iterator[Tensor]:
    """sets: [rows], each row's class or group. Yields their rows as [sets, size], for each size."""
    sizes = torch.bincount(sets)
    by_set, starts = sets.argsort(stable=True), sizes.cumsum(0) - sizes
    for size in filter(None, sizes.unique().tolist()):
        yield by_set[starts[sizes == size, None] + torch.arange(size, device=sets.device)]


def rank_in_class(
    labels: Tensor, generator: torch.Generator, groups: Tensor | None = None
) -> Tensor:
    """[rows]: each row's place in a shuffle of its class. `rank < k` draws up to k per class.

    Given `groups`, it is they that are shuffled, so that a draw touches as few as it can.
    """
    shuffled = torch.randperm(len(labels), generator=generator).to(labels.device)
    if groups is not None:
        _, numbers = groups.unique(return_inverse=True)
        shuffled = shuffled[numbers].argsort(stable=True)
    by_class = shuffled[labels[shuffled].argsort(stable=True)]
    counts = torch.bincount(labels)
    class_starts = counts.cumsum(0) - counts
    return by_class.argsort() - class_starts[labels]


def _numbers(kept: Tensor, classes: int) -> Tensor:
    """[classes + 1]: each class's place among those `kept`, or -1. The last maps -1 to itself."""
    numbers = kept.new_full((classes + 1,), -1)
    numbers[kept] = torch.arange(len(kept), device=kept.device)
    return numbers


@dataclass(frozen=True)
class Needs:
    """What a method must be given beyond the final embedding.

    Attributes:
        layers: the features of every layer.
        views: random crops of the support images, if the cache has any.
        query_views: random crops of the images to be scored.
        text_tower: the live text encoder.
        labels: a labelled support. If false, the support may be empty.
        text: text embeddings of the classes. If false, `task.prompts.sets` may be empty.
        all_encoders: the layers of a cache's further encoders too, named `2/embedding` and so on.
        pool: training images without their labels.
        images: the images themselves and the live image encoder, through `Features.maps`.
    """

    layers: bool = False
    views: bool = False
    query_views: bool = False
    text_tower: bool = False
    labels: bool = True
    text: bool = True
    all_encoders: bool = False
    pool: bool = False
    images: bool = False

    @property
    def live_encoder(self) -> bool:
        """Whether the cache alone is not enough."""
        return self.text_tower or self.images


@dataclass(frozen=True)
class Sentences:
    """Raw embeddings [sentences, width], each one's class, and the class it is set against or -1."""

    embedding: Tensor
    label: Tensor
    confuser: Tensor


@dataclass(frozen=True)
class Prompts:
    """The classes' wordings, and the cache's prompt sets.

    With no text, `sets` is empty. Otherwise `templates` and `negative` are always there.
    """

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

    def of_classes(self, classes: Tensor) -> "Prompts":
        """Those classes alone, numbered in that order."""
        number = _numbers(classes, len(self.wordings))
        sets = {}
        for name, found in self.sets.items():
            kept = number[found.label] >= 0
            columns = found.embedding, number[found.label], number[found.confuser]
            sets[name] = Sentences(*(column[kept] for column in columns))
        return Prompts([self.wordings[at] for at in classes.tolist()], sets, self.logit_scale)

    def raw_means(self) -> Tensor:
        """[classes, width]: the templates averaged with no normalising."""
        templates = self.sets["templates"]
        return class_means(templates.embedding, templates.label, len(self.wordings))


@dataclass(frozen=True)
class ProjectionHead:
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
    """Labelled images outside the support, on which a method may pick its settings."""

    features: Features
    labels: Tensor


@dataclass(frozen=True)
class Task:
    """One classification problem, as a method's `fit` receives it.

    Attributes:
        support: the features of the labelled images. Empty only for methods that use no labels.
        labels: [support], each image's class number.
        groups: [support]. Images of one patient or scene have the same number.
        prompts: the classes' wordings, and their text embeddings if the encoder has any.
        seed: of `generator()`.
        modality: such as "ct" or "x-ray"; empty if unknown.
        head: takes a block's features into the text's space, if the encoder has such a head.
        validation: images to pick settings on, if the user allows any.
        text_tower: the live text encoder, for a method whose `needs` ask for it.
        pool: unlabelled training images, if its `needs` ask for them and there are any.
    """

    support: Features
    labels: Tensor
    groups: Tensor
    prompts: Prompts
    seed: int = 0
    modality: str = ""
    head: ProjectionHead | None = None
    validation: Validation | None = None
    text_tower: "TextTower | None" = None
    pool: Features | None = None

    @property
    def classes(self) -> int:
        return len(self.prompts.wordings)

    @cached_property
    def counts(self) -> Tensor:
        """[classes]: support images in each; never zero for a method that uses labels."""
        return torch.bincount(self.labels, minlength=self.classes)

    @property
    def shots(self) -> float:
        """The mean number of support images per class."""
        return len(self.labels) / self.classes

    @cached_property
    def equal_classes(self) -> bool:
        """Whether every class has the same number of support images."""
        return bool(self.counts.min() == self.counts.max())

    @cached_property
    def balance(self) -> Tensor:
        """[support]: weights that give each class the same total. All 1 when classes are equal."""
        return balanced_weights(self.labels)

    def one_hot(self) -> Tensor:
        """[support, classes]."""
        zeros = torch.zeros(len(self.labels), self.classes, device=self.labels.device)
        return zeros.scatter_(1, self.labels[:, None], 1.0)

    def take(self, images: Tensor) -> "Task":
        """The same problem with only some of the support, given by position."""
        support = self.support.take(images)
        return replace(
            self, support=support, labels=self.labels[images], groups=self.groups[images]
        )

    def with_classes(self, classes: Tensor) -> "Task":
        """The same problem among only those classes, which must include all of the support's."""
        number, validation = _numbers(classes, self.classes), self.validation
        if validation:
            kept = (number[validation.labels] >= 0).nonzero()[:, 0]
            validation = Validation(validation.features.take(kept), number[validation.labels[kept]])
        prompts = self.prompts.of_classes(classes)
        return replace(self, labels=number[self.labels], prompts=prompts, validation=validation)

    def generator(self) -> torch.Generator:
        """On the CPU, so that every device draws the same numbers."""
        return torch.Generator().manual_seed(self.seed)
