"""What SimNL and SCAN share: a positive score s+, a negative score s-, and their training."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn.functional import normalize

from adapters.episodes.features import Features
from adapters.episodes.task import Needs, Task, Validation
from adapters.methods.base import Adapter
from adapters.methods.dual_network import Classifiers, Cosines, Frozen, Residuals, negative_keys
from adapters.methods.key_cache import (
    ZERO_SHOT_SCALE,
    cache_scores,
    confidence_weights,
    support_keys,
)
from adapters.methods.search import steps_up_to
from adapters.methods.training import Batch, Schedule, adamw, train

NEGATIVE_SCALE = 15.0
NEGATIVE_RATE_FACTOR = 5
BETA_GRID = steps_up_to(20, 40)
ALPHA_GRID = steps_up_to(5, 10)
DUAL_STATE = ("classifiers_", "labels_", "values_", "negative_values_", "alpha_", "beta_")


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

    def logits(self, features: Features) -> Tensor:
        return self._predict(self._cosines(features))

    def scores(self, cosines: Cosines) -> tuple[Tensor, Tensor]:
        """s+ and s- (SCAN's section 3.2): [queries, classes] each."""
        return self._with_text(cosines, self._cache_scores(cosines, self.beta_), self.alpha_)

    def _predict(self, cosines: Cosines) -> Tensor:
        """The final score: [queries, classes]."""
        raise NotImplementedError

    def _loss(self, batch: Batch, queries: Tensor, network: Residuals) -> Tensor:
        raise NotImplementedError

    def _cosines(self, features: Features) -> Cosines:
        return Cosines.of(features.unit(), Classifiers(**self.classifiers_))

    def _cache_scores(self, cosines: Cosines, beta: float) -> tuple[Tensor, Tensor]:
        """The sums over the keys in s+ and in s-."""
        classes = cosines.text.shape[1]
        positive = cache_scores(cosines.keys, self.values_, self.labels_, classes, beta)
        unlikeness = 1 - cosines.negative_keys  # makes the kernel exp(-beta q.k-)
        negative = cache_scores(unlikeness, self.negative_values_, self.labels_, classes, beta)
        return positive, negative

    @staticmethod
    def _with_text(
        cosines: Cosines, cached: tuple[Tensor, Tensor], alpha: float
    ) -> tuple[Tensor, Tensor]:
        of_keys, of_negative_keys = cached
        positive = ZERO_SHOT_SCALE * cosines.text + alpha * of_keys
        negative = NEGATIVE_SCALE * (1 - cosines.negative_text) + alpha * of_negative_keys
        return positive, negative

    def _start(self, task: Task, negative_text: Tensor) -> Frozen:
        """Set the cache's values, and return the weights that training starts from."""
        keys = support_keys(task)
        self.alpha_, self.beta_, self.labels_ = self.alpha, self.beta, task.labels
        confidence = confidence_weights(keys, task) if self.reweighting else 1
        self.values_ = task.balance * confidence
        self.negative_values_ = task.balance

        described = "descriptions" in task.prompts.sets
        templates = task.prompts.classifier()
        descriptions = task.prompts.classifier("descriptions") if described else templates
        self.notes_ = {"text": "templates and descriptions" if described else "templates"}
        return Frozen(
            texts=torch.stack([templates, descriptions]),
            negative_text=negative_text,
            keys=keys,
            negative_keys=negative_keys(keys, task, self.dissimilar_classes),
            labels=task.labels,
        )

    def _train(
        self, task: Task, network: Residuals, before_step: Callable[[], None] = lambda: None
    ) -> None:
        groups: list[dict] = [
            {"params": network.positive_parameters()},
            {"params": network.negative_parameters(), "lr": NEGATIVE_RATE_FACTOR * self.rate},
        ]
        optimiser = adamw(groups, self.rate, eps=1e-3, decay=0.1)
        optimiser.register_step_pre_hook(lambda *_: before_step())
        pool = normalize(task.support.views(), dim=2)  # [support, views, width]

        def loss(batch: Batch) -> Tensor:
            return self._loss(batch, batch.of(pool), network)

        def logits_so_far(features: Features) -> Tensor:
            return self._predict(Cosines.of(features.unit(), network.classifiers()))

        schedule = Schedule(self.steps, self.batch_size)
        train(task, optimiser, schedule, loss, checkpoint_by=logits_so_far)
        self.classifiers_ = network.classifiers()._asdict()

    def _grid(self, validation: Validation) -> Iterator[tuple[float, float, Tensor, Tensor]]:
        """(beta, alpha, s+, s-) on the validation rows, beginning with the values trained on."""
        cosines = self._cosines(validation.features)
        for beta in (self.beta, *BETA_GRID):
            cached = self._cache_scores(cosines, beta)
            for alpha in (self.alpha, *ALPHA_GRID):
                positive, negative = self._with_text(cosines, cached, alpha)
                yield beta, alpha, positive, negative
