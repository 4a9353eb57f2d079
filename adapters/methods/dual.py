"""What SimNL and SCAN share: a positive score s+, a negative score s-, and their training."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn.functional import normalize

from adapters.episodes.features import Features
from adapters.episodes.task import Needs, Task, Validation
from adapters.methods.base import Adapter
from adapters.methods.dual_network import (
    Classifiers,
    Cosines,
    Frozen,
    Queries,
    Residuals,
    negative_keys,
    positive_texts,
)
from adapters.methods.key_cache import (
    ZERO_SHOT_SCALE,
    cache_scores,
    confidence_weights,
    support_keys,
)
from adapters.methods.optimisers import AdamW
from adapters.methods.search import steps_up_to, validation_score
from adapters.methods.training import Batch, Schedule, batches_of_many, descend
from featcache.internal import EMBEDDING, one_thread_if

NEGATIVE_SCALE = 15.0
NEGATIVE_RATE_FACTOR = 5
BETA_GRID = steps_up_to(20, 40)
ALPHA_GRID = steps_up_to(5, 10)
DUAL_STATE = (
    "classifiers_",
    "labels_",
    "values_",
    "negative_values_",
    "alpha_",
    "beta_",
    "lambda_",
)
# Draws that train together share the overhead of each step, but should fit in the processor's cache.
MOST_DRAWS, MOST_NUMBERS_IN_KEYS = 10, 2_000_000
FEW_NUMBERS = 1_000_000


def key_scores(
    cosines: Cosines, labels: Tensor, values: Tensor, negative_values: Tensor, beta: float
) -> tuple[Tensor, Tensor]:
    """The sums over the keys in s+ and in s-: [queries, classes] each."""
    classes = cosines.text.shape[-1]
    positive = cache_scores(cosines.keys, values, labels, classes, beta)
    unlikeness = 1 - cosines.negative_keys  # makes the kernel exp(-beta q.k-)
    negative = cache_scores(unlikeness, negative_values, labels, classes, beta)
    return positive, negative


def dual_scores(
    cosines: Cosines, of_keys: tuple[Tensor, Tensor], alpha: float
) -> tuple[Tensor, Tensor]:
    """s+ and s- (SCAN's section 3.2), given `key_scores`: [queries, classes] each."""
    of_positive_keys, of_negative_keys = of_keys
    positive = ZERO_SHOT_SCALE * cosines.text + alpha * of_positive_keys
    negative = NEGATIVE_SCALE * (1 - cosines.negative_text) + alpha * of_negative_keys
    return positive, negative


def _queries_of_batches(pool: Tensor, frozen: Frozen) -> Callable[[Batch], Queries]:
    """pool: unit [draws, support, views, width]. Its cosines are found once, unless they outgrow it."""
    _, support, views, width = pool.shape
    if support > width:
        return lambda batch: Queries.of(batch.of(pool), frozen)
    whole = [each.unflatten(1, (support, views)) for each in Queries.of(pool.flatten(1, 2), frozen)]
    return lambda batch: Queries(*map(batch.of, whole))


@dataclass(kw_only=True, eq=False)
class DualClassifier(Adapter):
    """The scores and the training that SimNL and SCAN have in common.

    Options:
        alpha: the weight of the cached keys beside the text.
        beta: the sharpness of the keys' kernel.
        steps: of training.
        rate: the learning rate; the negative side has five times as much.
        batch_size: images in a step.
        reweighting: whether a key counts for more the nearer it is to its class-mates.
        dissimilar_classes: how many classes, the least alike, give a class's negative keys; 0 is all.
    """

    needs = Needs(views=True)

    alpha: NonNegativeFloat = 1.5
    beta: PositiveFloat = 6.0
    steps: NonNegativeInt = 200
    rate: PositiveFloat = 1e-4
    batch_size: PositiveInt = 256
    reweighting: bool = True
    dissimilar_classes: NonNegativeInt = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.classifiers_: dict[str, Tensor] = {}

    def fit(self, task: Task) -> Self:
        self.fit_many([self], [task])
        return self

    def draws_at_once(self, task: Task) -> int:
        numbers = len(task.labels) * task.support.taps[EMBEDDING]
        return min(max(MOST_NUMBERS_IN_KEYS // numbers, 1), MOST_DRAWS)

    @classmethod
    def fit_many(cls, adapters: Sequence[Self], tasks: Sequence[Task]) -> None:
        draws = list(zip(adapters, tasks, strict=True))
        starts = [adapter._start(task) for adapter, task in draws]
        frozen = Frozen(*map(torch.stack, zip(*starts, strict=True)))
        network = adapters[0]._network(frozen, tasks)
        best_scores = [-1.0] * len(draws)
        numbers = frozen.keys.numel() + sum(each.numel() for each in network.parameters())
        with one_thread_if(numbers <= FEW_NUMBERS):
            for _ in adapters[0]._train(network, tasks):
                for draw, classifiers in enumerate(network.classifiers()):
                    adapter, task = draws[draw]
                    score = adapter._score_on(task.validation, classifiers)
                    if score >= best_scores[draw]:
                        adapter.classifiers_, best_scores[draw] = classifiers._asdict(), score
        for adapter, task in draws:
            adapter._finish(task.validation)

    def logits(self, features: Features) -> Tensor:
        return self._predict(self._cosines(features))

    def scores(self, cosines: Cosines) -> tuple[Tensor, Tensor]:
        """s+ and s-: [queries, classes] each."""
        return dual_scores(cosines, self._key_scores(cosines, self.beta_), self.alpha_)

    def _start(self, task: Task) -> Frozen:
        """`_frozen`, with the method's own negative text and lambda."""
        raise NotImplementedError

    def _network(self, frozen: Frozen, tasks: Sequence[Task]) -> Residuals:
        return Residuals(frozen)

    def _loss(self, batch: Batch, queries: Queries, network: Residuals) -> Tensor:
        """[draws], from the batch's images."""
        raise NotImplementedError

    def _finish(self, validation: Validation | None) -> None:
        """Pick the settings, if there are rows to pick on, and note them."""
        raise NotImplementedError

    def _predict(self, cosines: Cosines) -> Tensor:
        """The final score: [queries, classes]."""
        raise NotImplementedError

    def _cosines(self, features: Features) -> Cosines:
        return Cosines.of(features.unit(), Classifiers(**self.classifiers_))

    def _key_scores(self, cosines: Cosines, beta: float) -> tuple[Tensor, Tensor]:
        return key_scores(cosines, self.labels_, self.values_, self.negative_values_, beta)

    def _scores_in_training(self, cosines: Cosines, frozen: Frozen) -> tuple[Tensor, Tensor]:
        of_keys = key_scores(
            cosines, frozen.labels, frozen.values, frozen.negative_values, self.beta
        )
        return dual_scores(cosines, of_keys, self.alpha)

    def _frozen(self, task: Task, negative_text: Tensor, fusion: float) -> Frozen:
        """Set the cache's values and lambda, and return the weights that training starts from."""
        keys = support_keys(task)
        self.alpha_, self.beta_, self.labels_ = self.alpha, self.beta, task.labels
        self.lambda_ = fusion
        confidence = confidence_weights(keys, task) if self.reweighting else 1
        self.values_ = task.balance * confidence
        self.negative_values_ = task.balance

        described = "descriptions" in task.prompts.sets
        self.notes_ = {"text": "templates and descriptions" if described else "templates"}
        return Frozen(
            texts=positive_texts(task.prompts),
            negative_text=negative_text,
            keys=keys,
            negative_keys=negative_keys(keys, task, self.dissimilar_classes),
            labels=task.labels,
            values=self.values_,
            negative_values=self.negative_values_,
            fusion=keys.new_full((1, 1), fusion),
        )

    def _train(self, network: Residuals, tasks: Sequence[Task]) -> Iterator[None]:
        """Pauses at each checkpoint. With no validation rows, the end is the only one."""
        sides = network.positive_parameters(), network.negative_parameters()
        rates = self.rate, NEGATIVE_RATE_FACTOR * self.rate
        optimisers = [
            AdamW(side, rate, eps=1e-3, decay=0.1) for side, rate in zip(sides, rates, strict=True)
        ]
        views = torch.stack([task.support.views() for task in tasks])
        queries_of = _queries_of_batches(normalize(views, dim=-1), network.frozen)

        def loss(batch: Batch) -> Tensor:
            # No weight is shared, so in the sum each draw gets the gradient that it would alone.
            return self._loss(batch, queries_of(batch), network).sum()

        schedule = Schedule(self.steps, self.batch_size)
        earlier_checkpoints = schedule.checkpoints(tasks[0])[1:]
        for step in descend(optimisers, schedule, batches_of_many(tasks, self.batch_size), loss):
            if step in earlier_checkpoints:
                yield
        yield

    def _score_on(self, validation: Validation | None, classifiers: Classifiers) -> float:
        def logits(features: Features) -> Tensor:
            return self._predict(Cosines.of(features.unit(), classifiers))

        return validation_score(validation, logits) if validation else 0.0

    def _grid(self, validation: Validation) -> Iterator[tuple[float, float, Tensor, Tensor]]:
        """(beta, alpha, s+, s-) on the validation rows, beginning with the values trained on."""
        cosines = self._cosines(validation.features)
        for beta in (self.beta, *BETA_GRID):
            of_keys = self._key_scores(cosines, beta)
            for alpha in (self.alpha, *ALPHA_GRID):
                positive, negative = dual_scores(cosines, of_keys, alpha)
                yield beta, alpha, positive, negative
