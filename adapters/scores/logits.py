"""Asks fitted methods for their logits, and checks what they give."""

from collections.abc import Sequence

import torch
from torch import Tensor

from adapters.episodes.features import Features
from adapters.methods.base import Adapter, Scorer, scorer_of
from featcache import FeatcacheError


def checked_scorer(fitted: Sequence[Adapter], classes: int, name: str) -> Scorer:
    """For adapters of one class."""
    with torch.no_grad():
        scorer = scorer_of(fitted)

    @torch.no_grad()
    def checked(features: Features) -> Tensor:
        logits = scorer(features)
        if logits.shape[1:] != (len(features), classes):
            raise FeatcacheError(
                f"{name} gave logits of shape {tuple(logits.shape[1:])}, not [images, classes]."
            )
        if not logits.sum().isfinite():
            raise FeatcacheError(f"{name} gave logits that are not finite. Check its options.")
        return logits.float()

    return checked


def checked_logits(adapter: Adapter, features: Features, classes: int, name: str = "") -> Tensor:
    """[images, classes], scored a block at a time."""
    score = checked_scorer([adapter], classes, name or type(adapter).__name__)
    return torch.cat([score(block)[0] for _, block in features.blocks()])


def log_probabilities(adapter: Adapter, features: Features, classes: int) -> Tensor:
    """[images, classes], on the CPU."""
    return adapter.log_probabilities(checked_logits(adapter, features, classes)).cpu()
