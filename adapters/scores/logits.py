"""Asks fitted methods for their logits, and checks what they give."""

from collections.abc import Sequence

import torch
from torch import Tensor

from adapters.episodes.features import Features
from adapters.methods.base import Adapter
from featcache import FeatcacheError


def checked_logits(
    fitted: Sequence[Adapter], features: Features, classes: int, name: str
) -> Tensor:
    """[draws, images, classes], from adapters of one class."""
    with torch.no_grad():
        logits = type(fitted[0]).logits_of_many(fitted, features)
    if logits.shape[1:] != (len(features), classes):
        raise FeatcacheError(
            f"{name} gave logits of shape {tuple(logits.shape[1:])}, not [images, classes]."
        )
    if not logits.sum().isfinite():
        raise FeatcacheError(f"{name} gave logits that are not finite. Check its options.")
    return logits.float()


def log_probabilities(adapter: Adapter, features: Features, classes: int) -> Tensor:
    """[images, classes], on the CPU."""
    name = type(adapter).__name__
    blocks = [checked_logits([adapter], block, classes, name)[0] for _, block in features.blocks()]
    return adapter.log_probabilities(torch.cat(blocks)).cpu()
