"""What SimNL and SCAN share: a positive and a negative classifier, each of text and cached keys."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor
from torch.linalg import vecdot
from torch.nn.functional import cosine_similarity, normalize, relu

from adapters.episodes.features import Features
from adapters.episodes.task import Task, Validation, class_means
from adapters.methods.base import Adapter, Needs
from adapters.methods.key_cache import (
    ZERO_SHOT_SCALE,
    cache_scores,
    confidence_weights,
    support_keys,
)
from adapters.methods.search import steps_up_to
from adapters.methods.training import Batch, Schedule, adamw, learnt, train
from featcache.kernels import dot_products, product

TEXT_SHARES = (0.45, 0.55)  # templates, descriptions
NEGATIVE_SCALE = 15.0
NEGATIVE_RATE_FACTOR = 5
CONSISTENCY_WEIGHT = 8.0
RANKED_NEIGHBOURS = 3
BETA_GRID = steps_up_to(20, 40)
ALPHA_GRID = steps_up_to(5, 10)


class Classifiers(NamedTuple):
    """w+ and w-: [classes, width]. The keys: [support, width]."""

    text: Tensor
    negative_text: Tensor
    keys: Tensor
    negative_keys: Tensor


class Cosines(NamedTuple):
    """Of queries with the texts: [queries, classes]. With the keys: [support, queries]."""

    text: Tensor
    negative_text: Tensor
    keys: Tensor
    negative_keys: Tensor

    @classmethod
    def of(cls, queries: Tensor, to: Classifiers) -> "Cosines":
        texts = queries @ to.text.T, queries @ to.negative_text.T
        return cls(*texts, product(to.keys, queries.T), product(to.negative_keys, queries.T))


class ShiftedKeys(NamedTuple):
    """Frozen keys [support, width], each moved by its class's learnt shift [classes, width]."""

    frozen: Tensor
    shifts: Tensor
    labels: Tensor

    def unit(self) -> Tensor:
        return normalize(self.frozen + self.shifts.index_select(0, self.labels), dim=1)

    def cosines(self, queries: Tensor) -> Tensor:
        """unit() @ queries.T, multiplied out, so that the largest product needs no gradient."""
        frozen, shifts, labels = self
        products = dot_products(frozen, queries) + product(shifts, queries.T).index_select(
            0, labels
        )
        squares = vecdot(frozen, frozen) + 2 * vecdot(frozen, shifts.index_select(0, labels))
        squares = squares + vecdot(shifts, shifts).index_select(0, labels)
        return products * squares.clamp(min=1e-24).rsqrt()[:, None]


def negative_keys(keys: Tensor, task: Task, dissimilar: int) -> Tensor:
    """For key j of class c, the mean of the other classes' j-th keys, or of their means if the
    classes are unequal. `dissimilar` limits those classes to the least like c; 0 takes all.
    """
    means = class_means(keys, task.labels, task.classes)
    others = 1 - torch.eye(task.classes, device=keys.device)
    if 0 < dissimilar < task.classes - 1:
        unit = normalize(means, dim=1)
        likeness = (unit @ unit.T).fill_diagonal_(torch.inf)
        others = torch.zeros_like(others).scatter_(
            1, likeness.topk(dissimilar, largest=False)[1], 1
        )
    if task.counts.min() != task.counts.max():
        return normalize(others @ means, dim=1)[task.labels]
    by_class = task.labels.argsort(stable=True)
    mixed = (others @ keys[by_class].reshape(task.classes, -1)).reshape(keys.shape)
    return normalize(mixed, dim=1)[by_class.argsort()]


def mix_texts(texts: Tensor) -> Tensor:
    """w+ from the templates and the descriptions: [2, classes, width] to [classes, width]."""
    templates, descriptions = normalize(texts, dim=2)
    return TEXT_SHARES[0] * templates + TEXT_SHARES[1] * descriptions


def rank_loss(queries: Tensor, labels: Tensor, text: Tensor) -> Tensor:
    """The right text should be nearer than the nearest texts, by a margin that grows with their gap."""
    squares = 1 + text.square().sum(1) - 2 * product(text, queries.T).T
    distances = squares.clamp(min=1e-12).sqrt()
    nearest, neighbours = distances.topk(min(RANKED_NEIGHBOURS, len(text)), largest=False)
    margins = (1 - product(text.index_select(0, labels), text.T).gather(1, neighbours)) / 4
    return relu(distances.gather(1, labels[:, None]) + margins - nearest).mean()


def consistency_loss(text: Tensor, frozen: Tensor) -> Tensor:
    """text: [classes, width]. frozen: [2, classes, width], the templates and the descriptions."""
    return text.new_tensor(TEXT_SHARES) @ (1 - cosine_similarity(text, frozen, dim=2)).mean(1)


class Residuals:
    """What SimNL learns: a residual a class on each of five frozen weights."""

    def __init__(
        self, texts: Tensor, negative_text: Tensor, keys: Tensor, negatives: Tensor, labels: Tensor
    ) -> None:
        self.texts, self.negative_text = texts, negative_text
        self.keys, self.negative_keys, self.labels = keys, negatives, labels
        self.on_texts = learnt(torch.zeros_like(texts))
        self.on_keys, self.on_negative_text, self.on_negative_keys = (
            learnt(torch.zeros_like(negative_text)) for _ in range(3)
        )

    def positive_parameters(self) -> list[Tensor]:
        return [self.on_texts, self.on_keys]

    def adapted_texts(self) -> Tensor:
        return self.texts + self.on_texts

    def adapted_keys(self) -> ShiftedKeys:
        return ShiftedKeys(self.keys, self.on_keys, self.labels)

    def classifiers(self) -> Classifiers:
        text, negative_text, keys, negatives = self._adapted()
        return Classifiers(text, negative_text, keys.unit(), negatives.unit())

    def text_and_cosines(self, queries: Tensor) -> tuple[Tensor, Cosines]:
        """w+, and what `Cosines.of` gives for the classifiers, at less cost to a training step."""
        text, negative_text, keys, negatives = self._adapted()
        to_texts = product(torch.cat([text, negative_text]), queries.T).T.chunk(2, 1)
        return text, Cosines(
            to_texts[0], to_texts[1], keys.cosines(queries), negatives.cosines(queries)
        )

    def _adapted(self) -> tuple[Tensor, Tensor, ShiftedKeys, ShiftedKeys]:
        return (
            mix_texts(self.adapted_texts()),
            normalize(self.negative_text + self.on_negative_text, dim=1),
            self.adapted_keys(),
            ShiftedKeys(self.negative_keys, self.on_negative_keys, self.labels),
        )


@dataclass(kw_only=True, eq=False)
class DualClassifier(Adapter):
    """The scores and the training that SimNL and SCAN have in common."""

    needs = Needs(views=True)

    alpha: NonNegativeFloat = 1.5
    beta: PositiveFloat = 6.0
    steps: NonNegativeInt = 200
    rate: PositiveFloat = 1e-4
    batch_size: PositiveInt = 256
    reweighting: bool = True
    dissimilar_classes: NonNegativeInt = 0

    def logits(self, features: Features) -> Tensor:
        return self._predict(Cosines.of(features.unit(), Classifiers(**self.classifiers_)))

    def scores(self, cosines: Cosines) -> tuple[Tensor, Tensor]:
        """s+ and s-: [queries, classes] each."""
        return self._add(cosines, self._cached(cosines, self.beta_), self.alpha_)

    def _cached(self, cosines: Cosines, beta: float) -> tuple[Tensor, Tensor]:
        classes = cosines.text.shape[1]
        return (
            cache_scores(cosines.keys, self.values_, self.labels_, classes, beta),
            cache_scores(
                1 - cosines.negative_keys, self.negative_values_, self.labels_, classes, beta
            ),
        )

    @staticmethod
    def _add(
        cosines: Cosines, cached: tuple[Tensor, Tensor], alpha: float
    ) -> tuple[Tensor, Tensor]:
        return (
            ZERO_SHOT_SCALE * cosines.text + alpha * cached[0],
            NEGATIVE_SCALE * (1 - cosines.negative_text) + alpha * cached[1],
        )

    def _predict(self, cosines: Cosines) -> Tensor:
        raise NotImplementedError

    def _frozen(
        self, task: Task, negative_text: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """Set the cache's values, and return the arguments of `Residuals`."""
        described = "descriptions" if "descriptions" in task.prompts.sets else "templates"
        texts = torch.stack([task.prompts.classifier(), task.prompts.classifier(described)])
        keys = support_keys(task)
        self.alpha_, self.beta_, self.labels_ = self.alpha, self.beta, task.labels
        self.negative_values_ = task.balance
        self.values_ = task.balance * (confidence_weights(keys, task) if self.reweighting else 1)
        self.notes_ = {
            "text": "templates" if described == "templates" else "templates and descriptions"
        }
        return (
            texts,
            negative_text,
            keys,
            negative_keys(keys, task, self.dissimilar_classes),
            task.labels,
        )

    def _loss(self, batch: Batch, queries: Tensor, network: Residuals) -> Tensor:
        raise NotImplementedError

    def _train(
        self, task: Task, network: Residuals, before_step: Callable[[], None] = lambda: None
    ) -> None:
        negative = [network.on_negative_text, network.on_negative_keys]
        groups: list[dict] = [
            {"params": network.positive_parameters()},
            {"params": negative, "lr": NEGATIVE_RATE_FACTOR * self.rate},
        ]
        pool = normalize(task.support.views(), dim=2)
        optimiser = adamw(groups, self.rate, eps=1e-3, decay=0.1)
        optimiser.register_step_pre_hook(lambda *_: before_step())
        train(
            task,
            optimiser,
            Schedule(self.steps, self.batch_size),
            lambda batch: self._loss(batch, batch.of(pool), network),
            checkpoint_by=lambda rows: self._predict(
                Cosines.of(rows.unit(), network.classifiers())
            ),
        )
        self.classifiers_ = network.classifiers()._asdict()

    def _grid(self, validation: Validation) -> Iterator[tuple[float, float, Tensor, Tensor]]:
        """(beta, alpha, s+, s-) on the validation rows, beginning with the values trained on."""
        cosines = Cosines.of(validation.features.unit(), Classifiers(**self.classifiers_))
        for beta in (self.beta, *BETA_GRID):
            cached = self._cached(cosines, beta)
            for alpha in (self.alpha, *ALPHA_GRID):
                yield beta, alpha, *self._add(cosines, cached, alpha)


def text_losses(batch: Batch, queries: Tensor, text: Tensor, network: Residuals) -> Tensor:
    """L_rank + 8 L_consist."""
    consistency = consistency_loss(text, network.texts)
    return rank_loss(queries, batch.labels, text) + CONSISTENCY_WEIGHT * consistency
