"""Fits a method where some class has nothing in the support set, not even a stand-in."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from adapters.episodes.features import Features
from adapters.episodes.task import Task
from adapters.methods.base import Adapter, Saves
from adapters.methods.calibration import fit_calibrated

NEVER = -1e4  # a logit that is finite, and gives a probability of 0


@dataclass(kw_only=True, eq=False)
class RestByText(Adapter):
    """Each class with no label keeps its zero-shot probability. `method` divides what is left.

    With no text, such a class is never predicted.
    """

    saves = Saves.of("labelled_", "zero_shot_")

    method: Adapter

    def __post_init__(self) -> None:
        super().__post_init__()
        self.needs = self.method.needs  # type: ignore[misc]
        self._held_out: Tensor | None = None

    def fit(self, task: Task) -> Self:
        self.labelled_ = task.counts > 0  # [classes]
        self.zero_shot_ = torch.empty(0)
        if task.prompts.sets:
            self.zero_shot_ = task.prompts.logit_scale * task.prompts.classifier()
        if self.labelled_.sum() > 1:
            held_out = fit_calibrated(
                self.method, task.with_classes(self.labelled_.nonzero()[:, 0])
            )
            if held_out is not None and not task.prompts.sets:
                self._held_out = held_out.new_full((len(held_out), task.classes), NEVER)
                self._held_out[:, self.labelled_] = self.method.log_probabilities(held_out)
        return self

    def logits(self, features: Features) -> Tensor:
        if self.zero_shot_.numel():
            logits = (features.unit() @ self.zero_shot_.T).log_softmax(1)
        else:
            logits = torch.where(self.labelled_, 0.0, NEVER).repeat(len(features), 1)
        if self.labelled_.sum() > 1:
            self.method.text_tower = self.text_tower or self.method.text_tower
            shares = self.method.log_probabilities(self.method.logits(features).float())
            logits[:, self.labelled_] = logits[:, self.labelled_].logsumexp(1, True) + shares
        return logits

    def left_out_logits(self) -> Tensor | None:
        return self._held_out

    def suspects(self) -> list[tuple[int, int, float]]:
        classes = self.labelled_.nonzero()[:, 0].tolist()
        return [(at, classes[likelier], p) for at, likelier, p in self.method.suspects()]


def fit_any_counts(adapter: Adapter, task: Task) -> tuple[Adapter, Tensor | None]:
    """The fitted method, and held-out logits as `fit_calibrated` gives them."""
    if adapter.needs.labels and not task.counts.all():
        whole = RestByText(method=adapter).fit(task)
        return whole, whole.left_out_logits()
    return adapter, fit_calibrated(adapter, task)
