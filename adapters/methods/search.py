"""The one grid search. Its rows are validation rows or the support, never test rows."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import torch
from torch import Tensor

from adapters.episodes.features import Features
from adapters.episodes.task import Validation, balanced_weights

Candidate = TypeVar("Candidate")
DECIMALS = 12  # equal scores must tie, whatever the order of their sums


def validation_score(validation: Validation, logits: Callable[[Features], Tensor]) -> float:
    """Balanced accuracy."""
    labels = validation.labels
    predicted = torch.cat([logits(block).argmax(1) for _, block in validation.features.blocks()])
    shares = balanced_weights(labels, torch.float64) / len(labels)
    return round(float(shares @ (predicted == labels).double()), DECIMALS)


def best_of(candidates: Iterable[tuple[Candidate, Tensor]], labels: Tensor) -> Candidate:
    """The first candidate whose logits [rows, classes] have the highest balanced accuracy."""
    shares = balanced_weights(labels, torch.float64) / len(labels)
    settings, scores = [], []
    for setting, logits in candidates:
        settings.append(setting)
        scores.append(shares @ (logits.argmax(1) == labels).double())
    return settings[int(torch.stack(scores).round(decimals=DECIMALS).argmax())]


def steps_up_to(end: float, count: int, start: float = 0.1) -> list[float]:
    """Tip-Adapter's grid: `count` even steps from `start`, stopping short of `end`."""
    return [start + step * (end - start) / count for step in range(count)]
