"""The one grid search. Its rows are validation rows or the support, never test rows."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import torch
from torch import Tensor

from adapters.episodes.features import Features
from adapters.episodes.task import Validation

Candidate = TypeVar("Candidate")


def _row_weights(labels: Tensor) -> Tensor:
    counts = torch.bincount(labels)
    return 1 / (counts[labels] * counts.count_nonzero()).double()


def validation_score(validation: Validation, logits: Callable[[Features], Tensor]) -> float:
    """Balanced accuracy."""
    predicted = torch.cat([logits(block).argmax(1) for _, block in validation.features.blocks()])
    return round(
        float(_row_weights(validation.labels) @ (predicted == validation.labels).double()), 12
    )


def best_of(candidates: Iterable[tuple[Candidate, Tensor]], labels: Tensor) -> Candidate:
    """The first candidate whose logits [rows, classes] have the highest balanced accuracy."""
    weights = _row_weights(labels)
    settings, scores = [], []
    for setting, logits in candidates:
        settings.append(setting)
        scores.append(weights @ (logits.argmax(1) == labels).double())
    return settings[int(torch.stack(scores).round(decimals=12).argmax())]


def steps_up_to(end: float, count: int, start: float = 0.1) -> list[float]:
    """Tip-Adapter's grid: `count` even steps from `start`, stopping short of `end`."""
    return [start + step * (end - start) / count for step in range(count)]
