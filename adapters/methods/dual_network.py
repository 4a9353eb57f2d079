"""SimNL's weights: a positive and a negative classifier, each of texts and cached keys.

Several draws are trained at once, so in training every shape here has [draws] in front.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.linalg import vecdot
from torch.nn.functional import normalize

from adapters.episodes.task import Prompts, Task, class_means, rows_of
from adapters.methods.training import learnt
from featcache.internal import dot_products

TEXT_SHARES = (0.45, 0.55)  # templates, descriptions
FEW_CLASSES = 64


class Frozen(NamedTuple):
    """What training starts from, and what it leaves as it is."""

    texts: Tensor  # [2, classes, width]: the templates, and the descriptions
    negative_text: Tensor  # [classes, width]
    keys: Tensor  # [support, width]
    negative_keys: Tensor  # [support, width]
    labels: Tensor  # [support]: the keys' classes
    values: Tensor  # [support]: their weights
    negative_values: Tensor  # [support]
    fusion: Tensor  # lambda: [1, 1]


class Classifiers(NamedTuple):
    """What training ends in. Model files store these names."""

    text: Tensor  # w+: [classes, width]
    negative_text: Tensor  # w-: [classes, width]
    keys: Tensor  # k+: [support, width]
    negative_keys: Tensor  # k-: [support, width]


class Cosines(NamedTuple):
    """Of some queries with each of the classifiers."""

    text: Tensor  # [queries, classes]
    negative_text: Tensor  # [queries, classes]
    keys: Tensor  # [support, queries]
    negative_keys: Tensor  # [support, queries]

    @classmethod
    def of(cls, queries: Tensor, to: Classifiers) -> "Cosines":
        return cls(
            text=queries @ to.text.T,
            negative_text=queries @ to.negative_text.T,
            keys=dot_products(to.keys, queries),
            negative_keys=dot_products(to.negative_keys, queries),
        )


class Queries(NamedTuple):
    """Some unit images, and their cosines with the frozen keys, which no step of training changes."""

    unit: Tensor  # [queries, width]
    to_keys: Tensor  # [queries, support]
    to_negative_keys: Tensor  # [queries, support]

    @classmethod
    def of(cls, unit: Tensor, frozen: Frozen) -> "Queries":
        return cls(unit, dot_products(unit, frozen.keys), dot_products(unit, frozen.negative_keys))


class ShiftedKeys(NamedTuple):
    """Unit keys [support, width], each moved by its class's learnt shift [classes, width]."""

    frozen: Tensor
    shifts: Tensor
    labels: Tensor

    def unit(self) -> Tensor:
        return normalize(self.frozen + rows_of(self.shifts, self.labels), dim=-1)

    def cosines(self, queries: Tensor, to_frozen: Tensor) -> Tensor:
        """unit() @ queries.T, multiplied out around to_frozen, which is queries @ frozen.T."""
        _, shifts, labels = self
        of_shifts = dot_products(shifts, queries)  # [classes, queries]
        products = rows_of(of_shifts, labels) + to_frozen.mT  # [support, queries]
        # |k + s|^2: [support]
        squared_lengths = 1 + 2 * self._keys_dot_shifts() + rows_of(vecdot(shifts, shifts), labels)
        return products * squared_lengths.clamp(min=1e-24).rsqrt()[..., None]

    def _keys_dot_shifts(self) -> Tensor:
        """[support]. With few classes, one product with all of them is faster than picking out one."""
        frozen, shifts, labels = self
        if shifts.shape[-2] > FEW_CLASSES:
            return vecdot(frozen, rows_of(shifts, labels))
        return dot_products(shifts, frozen).gather(-2, labels[..., None, :])[..., 0, :]


class SharedKeys(NamedTuple):
    """Every key is its class's unit prototype [classes, width]."""

    prototypes: Tensor
    labels: Tensor

    def unit(self) -> Tensor:
        return rows_of(self.prototypes, self.labels)

    def cosines(self, queries: Tensor, _: Tensor) -> Tensor:
        return rows_of(dot_products(self.prototypes, queries), self.labels)


Keys = ShiftedKeys | SharedKeys


def negative_keys(keys: Tensor, task: Task, dissimilar: int) -> Tensor:
    """k-: for key j of class c, the mean of the other classes' j-th keys. [support, width].

    Unequal classes have no j-th key in common, so their means stand in. `dissimilar` limits the
    other classes to so many of the least like c; 0 takes them all.
    """
    means = class_means(keys, task.labels, task.classes)
    others = 1 - torch.eye(task.classes, device=keys.device)  # row c marks the classes to average
    if 0 < dissimilar < task.classes - 1:
        unit = normalize(means, dim=1)
        likeness = (unit @ unit.T).fill_diagonal_(torch.inf)
        least_like = likeness.topk(dissimilar, largest=False).indices
        others = torch.zeros_like(others).scatter_(1, least_like, 1)
    if not task.equal_classes:
        return normalize(others @ means, dim=1)[task.labels]
    by_class = task.labels.argsort(stable=True)
    side_by_side = keys[by_class].reshape(task.classes, -1)  # [classes, shots x width]
    mixed = (others @ side_by_side).reshape(keys.shape)
    return normalize(mixed, dim=1)[by_class.argsort()]


def positive_texts(prompts: Prompts) -> Tensor:
    """Unit [2, classes, width]: the templates, and the descriptions or else the templates again."""
    second = "descriptions" if "descriptions" in prompts.sets else "templates"
    return torch.stack([prompts.classifier(), prompts.classifier(second)])


def mix_texts(texts: Tensor) -> Tensor:
    """w+ from the templates and the descriptions: [2, classes, width] to [classes, width]."""
    templates, descriptions = normalize(texts, dim=-1).unbind(-3)
    return TEXT_SHARES[0] * templates + TEXT_SHARES[1] * descriptions


class Residuals(nn.Module):
    """What SimNL learns: for each class, a residual on each of the frozen weights."""

    def __init__(self, frozen: Frozen) -> None:
        super().__init__()
        self.frozen = frozen
        zeros = torch.zeros_like(frozen.negative_text)  # [classes, width]
        self.on_texts = learnt(torch.zeros_like(frozen.texts))
        self.on_keys = learnt(zeros)
        self.on_negative_text = learnt(zeros)
        self.on_negative_keys = learnt(zeros)

    def negative_parameters(self) -> list[nn.Parameter]:
        return [self.on_negative_text, self.on_negative_keys]

    def positive_parameters(self) -> list[nn.Parameter]:
        named = self.named_parameters()
        return [weights for name, weights in named if not name.startswith("on_negative")]

    def forward(self, queries: Queries) -> tuple[Tensor, Cosines]:
        """w+, and what `Cosines.of` gives for `classifiers()`, at less cost to a training step."""
        text, negative_text, keys, negatives = self._adapted()
        both_texts = torch.cat([text, negative_text], -2)  # [2 x classes, width]
        to_text, to_negative_text = dot_products(both_texts, queries.unit).mT.chunk(2, -1)
        to_keys = keys.cosines(queries.unit, queries.to_keys)
        to_negatives = negatives.cosines(queries.unit, queries.to_negative_keys)
        return text, Cosines(to_text, to_negative_text, to_keys, to_negatives)

    @torch.no_grad()
    def classifiers(self) -> list[Classifiers]:
        """Each draw's."""
        text, negative_text, keys, negatives = self._adapted()
        by_draw = zip(text, negative_text, keys.unit(), negatives.unit(), strict=True)
        return [Classifiers(*own) for own in by_draw]

    def adapted_texts(self) -> Tensor:
        """[2, classes, width]."""
        return self.frozen.texts + self.on_texts

    def adapted_keys(self) -> Keys:
        return ShiftedKeys(self.frozen.keys, self.on_keys, self.frozen.labels)

    def _adapted(self) -> tuple[Tensor, Tensor, Keys, Keys]:
        frozen = self.frozen
        return (
            mix_texts(self.adapted_texts()),
            normalize(frozen.negative_text + self.on_negative_text, dim=-1),
            self.adapted_keys(),
            ShiftedKeys(frozen.negative_keys, self.on_negative_keys, frozen.labels),
        )
