"""Fits a method where some class has no label. Such a class is never predicted.

Its text alone cannot be trusted beside classes that were learnt from labels: it takes their images.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from adapters.episodes.features import Features
from adapters.episodes.task import Task
from adapters.methods.base import Adapter, Saves
from adapters.methods.calibration import fit_calibrated

NEVER = -1e4  # a logit that is finite, and gives a probability of 0


@dataclass(kw_only=True, eq=False)
class AmongLabelled(Adapter):
    """A `method` that was fitted on some of the classes, with a column for each of them all.

    Attributes:
        labelled_: [classes], true for the method's own.
        zero_shot_: Empty, except in a model of format 2. There it is [classes, width], and a class
            with no label keeps its zero-shot probability.
    """

    saves = Saves.of("labelled_", "zero_shot_")

    method: Adapter
    labelled_: Tensor
    zero_shot_: Tensor

    def __post_init__(self) -> None:
        super().__post_init__()
        self.needs = self.method.needs  # type: ignore[misc]
        if self.method.temperature_ is not None and not self.zero_shot_.numel():
            self.temperature_ = 1.0  # the method's own is in the logits already

    def logits(self, features: Features) -> Tensor:
        if self.labelled_.sum() == 1:  # a simulated expert's first labels may all be alike
            return torch.where(self.labelled_, 0.0, NEVER).repeat(len(features), 1)
        self.method.text_tower = self.text_tower or self.method.text_tower
        logits = self.widened(self.method.logits(features))
        if not self.zero_shot_.numel():
            return logits
        by_text = (features.unit() @ self.zero_shot_.T).log_softmax(1)
        left_for_labelled = by_text[:, self.labelled_].logsumexp(1, keepdim=True)
        return torch.where(self.labelled_, logits + left_for_labelled, by_text)

    def widened(self, own_logits: Tensor) -> Tensor:
        """The method's logits [images, its classes] to log probabilities [images, all classes]."""
        own = self.method.log_probabilities(own_logits.float())
        logits = own.new_full((len(own), len(self.labelled_)), NEVER)
        logits[:, self.labelled_] = own
        return logits

    def suspects(self) -> list[tuple[int, int, float]]:
        classes = self.labelled_.nonzero()[:, 0].tolist()
        return [(at, classes[likelier], p) for at, likelier, p in self.method.suspects()]


def fit_any_counts(
    adapter: Adapter, task: Task, fit: Callable[[Adapter, Task], Tensor | None] = fit_calibrated
) -> tuple[Adapter, Tensor | None]:
    """The method as `fit` leaves it, and the held-out logits that `fit` returns."""
    labelled = task.counts > 0
    if not adapter.needs.labels or labelled.all():
        return adapter, fit(adapter, task)
    held_out = None
    if labelled.sum() > 1:
        held_out = fit(adapter, task.with_classes(labelled.nonzero()[:, 0]))
    whole = AmongLabelled(method=adapter, labelled_=labelled, zero_shot_=torch.empty(0))
    return whole, None if held_out is None else whole.widened(held_out)
