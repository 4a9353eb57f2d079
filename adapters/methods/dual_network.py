"""SimNL's weights: a positive and a negative classifier, each of texts and cached keys."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.linalg import vecdot
from torch.nn.functional import normalize

from adapters.episodes.task import Task, class_means
from adapters.methods.training import learnt
from featcache import dot_products

TEXT_SHARES = (0.45, 0.55)  # templates, descriptions


class Frozen(NamedTuple):
    """What training starts from. The keys' classes are `labels`."""

    texts: Tensor  # [2, classes, width]: the templates, and the descriptions
    negative_text: Tensor  # [classes, width]
    keys: Tensor  # [support, width]
    negative_keys: Tensor  # [support, width]
    labels: Tensor  # [support]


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


class ShiftedKeys(NamedTuple):
    """Frozen keys [support, width], each moved by its class's learnt shift [classes, width]."""

    frozen: Tensor
    shifts: Tensor
    labels: Tensor

    def unit(self) -> Tensor:
        return normalize(self.frozen + self._for_each_key(self.shifts), dim=1)

    def cosines(self, queries: Tensor) -> Tensor:
        """unit() @ queries.T, multiplied out, so that the largest product needs no gradient."""
        frozen, shifts = self.frozen, self.shifts
        of_keys = dot_products(frozen, queries)  # [support, queries]
        of_shifts = dot_products(shifts, queries)  # [classes, queries]
        products = of_keys + self._for_each_key(of_shifts)
        squared_lengths = (  # |k + s|^2: [support]
            vecdot(frozen, frozen)
            + 2 * vecdot(frozen, self._for_each_key(shifts))
            + self._for_each_key(vecdot(shifts, shifts))
        )
        return products * squared_lengths.clamp(min=1e-24).rsqrt()[:, None]

    def _for_each_key(self, of_classes: Tensor) -> Tensor:
        return of_classes.index_select(0, self.labels)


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


def mix_texts(texts: Tensor) -> Tensor:
    """w+ from the templates and the descriptions: [2, classes, width] to [classes, width]."""
    templates, descriptions = normalize(texts, dim=2)
    return TEXT_SHARES[0] * templates + TEXT_SHARES[1] * descriptions


class Residuals(nn.Module):
    """What SimNL learns: for each class, a residual on each of the frozen weights."""

    def __init__(self, frozen: Frozen) -> None:
        super().__init__()
        self.texts, self.negative_text, self.keys, self.negative_keys, self.labels = (
            nn.Buffer(values) for values in frozen
        )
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

    def forward(self, queries: Tensor) -> tuple[Tensor, Cosines]:
        """w+, and what `Cosines.of` gives for `classifiers()`, at less cost to a training step."""
        text, negative_text, keys, negatives = self._adapted()
        both_texts = torch.cat([text, negative_text])  # [2 x classes, width]
        to_text, to_negative_text = dot_products(both_texts, queries).T.chunk(2, 1)
        to_keys, to_negatives = keys.cosines(queries), negatives.cosines(queries)
        return text, Cosines(to_text, to_negative_text, to_keys, to_negatives)

    def classifiers(self) -> Classifiers:
        text, negative_text, keys, negatives = self._adapted()
        return Classifiers(text, negative_text, keys.unit(), negatives.unit())

    def adapted_texts(self) -> Tensor:
        """[2, classes, width]."""
        return self.texts + self.on_texts

    def adapted_keys(self) -> ShiftedKeys:
        return ShiftedKeys(self.keys, self.on_keys, self.labels)

    def _adapted(self) -> tuple[Tensor, Tensor, ShiftedKeys, ShiftedKeys]:
        return (
            mix_texts(self.adapted_texts()),
            normalize(self.negative_text + self.on_negative_text, dim=1),
            self.adapted_keys(),
            ShiftedKeys(self.negative_keys, self.on_negative_keys, self.labels),
        )
