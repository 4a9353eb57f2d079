"""Tip-Adapter: Training-free Adaption of CLIP for Few-shot Classification, and its trained form."""

from dataclasses import dataclass
from typing import Self

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn.functional import normalize

from adapters.episodes.features import Features
from adapters.episodes.task import Needs, Task
from adapters.methods.base import Adapter, Saves
from adapters.methods.key_cache import (
    ZERO_SHOT_SCALE,
    TuningRows,
    cache_scores,
    confidence_weights,
    search_cache,
    support_keys,
    tuning_rows,
)
from adapters.methods.optimisers import AdamW
from adapters.methods.search import steps_up_to
from adapters.methods.training import Schedule, learnt, train

CACHE_STATE = ("text_", "keys_", "labels_", "values_", "alpha_", "beta_")


@dataclass(kw_only=True, eq=False)
class KeyCache(Adapter):
    """Zero-shot logits, plus alpha times each class's cache score.

    Options:
        alpha: the weight of the cache, where it is not searched.
        beta: the sharpness of its kernel, likewise.
        most_alpha, most_beta: the ends of the search's grid.
    """

    needs = Needs(views=True)

    alpha: NonNegativeFloat = 2.0
    beta: PositiveFloat = 1.0
    most_alpha: PositiveFloat = 10.0
    most_beta: PositiveFloat = 12.0

    def logits(self, features: Features) -> Tensor:
        return self._score(features.unit())

    def _start(self, task: Task, text: Tensor) -> None:
        self.text_, self.keys_, self.labels_ = text, support_keys(task), task.labels
        self.values_ = task.balance
        self.alpha_, self.beta_ = self.alpha, self.beta

    def _affinity(self, queries: Tensor) -> Tensor:
        """[keys, queries]."""
        return self.keys_ @ queries.T

    def _score(self, queries: Tensor) -> Tensor:
        return self._logits_from(queries, self.text_, self._affinity(queries), self.values_)

    def _logits_from(
        self, queries: Tensor, text: Tensor, affinity: Tensor, values: Tensor
    ) -> Tensor:
        """Unit [queries, width] to [queries, classes]."""
        zero_shot = ZERO_SHOT_SCALE * queries @ text.T
        cached = cache_scores(affinity, values, self.labels_, len(text), self.beta_)
        return zero_shot + self.alpha_ * cached

    def _search(
        self, task: Task, rows: TuningRows | None, values: list[Tensor] | None = None
    ) -> None:
        """Pick beta and alpha, and one of `values` if given, on the authors' grid."""
        if rows:
            values = values or [self.values_]
            self.beta_, self.alpha_, chosen = search_cache(
                task,
                rows,
                zero_shot=ZERO_SHOT_SCALE * rows.queries @ self.text_.T,
                affinity=self._affinity(rows.queries),
                values=values,
                betas=steps_up_to(self.most_beta, 200),
                alphas=steps_up_to(self.most_alpha, 20),
            )
            self.values_ = values[chosen]
        self.notes_ = {"alpha": self.alpha_, "beta": self.beta_}


@dataclass(kw_only=True, eq=False)
class TipAdapter(KeyCache):
    """Adds a cache of the support's embeddings to the zero-shot logits.

    Options:
        reweighting: whether keys have SimNL's weights. The rest are `KeyCache`'s.
    """

    paper = "Zhang et al., ECCV 2022"
    link = "https://arxiv.org/abs/2207.09519"
    saves = Saves.of(*CACHE_STATE)

    reweighting: bool = False

    def fit(self, task: Task) -> Self:
        self._start_cache(task)
        self._search(task, tuning_rows(task, or_support=True))
        return self

    def _start_cache(self, task: Task) -> None:
        self._start(task, task.prompts.classifier())
        if self.reweighting:
            self.values_ = task.balance * confidence_weights(self.keys_, task)


@dataclass(kw_only=True, eq=False)
class TipAdapterF(TipAdapter):
    """Tip-Adapter with its keys fine-tuned.

    Options:
        epochs: passes over the support.
        rate: the learning rate. The rest are `TipAdapter`'s.
    """

    saves = TipAdapter.saves

    epochs: PositiveInt = 20
    rate: PositiveFloat = 1e-3

    def fit(self, task: Task) -> Self:
        self._start_cache(task)
        self.keys_ = learnt(self.keys_)
        pool = normalize(task.support.views(), dim=2)
        train(
            task,
            AdamW([self.keys_], self.rate, eps=1e-4, decay=0.01),
            Schedule.of_epochs(task, self.epochs, 256),
            lambda batch: batch.cross_entropy(self._score(batch.of(pool))),
            checkpoint_by=self.logits,
        )
        # The keys have been fitted to the support, so it cannot stand in for validation rows.
        self._search(task, tuning_rows(task, or_support=False))
        return self
