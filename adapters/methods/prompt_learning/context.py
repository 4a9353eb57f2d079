"""Prompts of the form `[context] class name.`, whose context is vectors in place of words."""

import logging
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import normalize

from featcache import FeatcacheError

if TYPE_CHECKING:
    from featcache.internal import TextTower

STAND_IN = "x"
OPENING = "a photo of a"
ANNOUNCED_FROM_SECONDS = 10

logger = logging.getLogger(__name__)


def required(tower: "TextTower | None") -> "TextTower":
    if tower is None:
        raise FeatcacheError("This method needs the model's text tower, and was given none.")
    return tower


class ContextPrompts:
    """The classes' prompts, with room for `length` context vectors. The tower stays frozen."""

    def __init__(self, tower: "TextTower", wordings: Sequence[str], length: int) -> None:
        stand_ins = f"{STAND_IN} " * length
        sentences = [f"{stand_ins}{wording}." for wording in wordings]
        if not all(map(tower.fits, sentences)):
            raise FeatcacheError(
                f"{length} context vectors and a class name pass the model's "
                f"{tower.context_length} tokens. Use fewer."
            )
        self._tower, self._tokens = tower, tower.tokenize(sentences)
        word = tower.word_ids(STAND_IN)
        row = self._tokens[0].tolist()
        start = row.index(word[0]) if word[0] in row else 0
        if row[start : start + length] != word * length:
            raise FeatcacheError("This model's tokenizer leaves no room for context vectors.")
        words = tower.word_vectors(self._tokens)
        self._before, self._after = words[:, :start], words[:, start + length :]

    def __call__(self, context: Tensor) -> Tensor:
        """context: [..., length, token width]. Returns unit embeddings [..., classes, width]."""
        contexts, classes = context.reshape(-1, *context.shape[-2:]), len(self._tokens)
        vectors = torch.cat(
            [
                self._before.repeat(len(contexts), 1, 1),
                contexts.repeat_interleave(classes, 0),
                self._after.repeat(len(contexts), 1, 1),
            ],
            1,
        )
        embeddings = self._tower.encode(self._tokens.repeat(len(contexts), 1), vectors)
        return normalize(embeddings, dim=1).reshape(*context.shape[:-2], classes, -1)


def vectors_of(tower: "TextTower", words: str) -> Tensor:
    """[tokens, token width]."""
    if not (ids := tower.word_ids(words)):
        raise FeatcacheError("The context needs at least one word.")
    return tower.word_vectors(torch.tensor(ids, device=tower.device))


def announce(
    name: str, one_pass: Callable[[], Tensor], to_fit: float, per_image: float = 0
) -> None:
    """Say how long it will take, from timed forward passes. A backward pass costs about one more."""
    seconds = float("inf")
    for _ in range(2):  # the first pass also loads kernels
        started = time.perf_counter()
        with torch.no_grad():
            one_pass().cpu()
        seconds = min(seconds, time.perf_counter() - started)
    costs = {"to fit": seconds * to_fit, "to score 1,000 images": seconds * per_image * 1000}
    slow = [
        f"{timedelta(seconds=round(cost))} {what}"
        for what, cost in costs.items()
        if cost >= ANNOUNCED_FROM_SECONDS
    ]
    if slow:
        logger.info("%s: expect about %s.", name, ", and ".join(slow))
