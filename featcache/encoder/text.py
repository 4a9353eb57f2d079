"""A text tower: sentences to embeddings, and learnt word vectors to embeddings."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from featcache.devices import exact_float32
from featcache.encoder.hub import OFFLINE_ADVICE, explained
from featcache.errors import FeatcacheError
from featcache.reporting import progress

SENTENCES_PER_BATCH = 32


class TextTower:
    """Each library's subclass supplies `context_length`, `tokenize` and `_encode_tokens`."""

    def __init__(
        self, network: Any, vocabulary: nn.Module, load_tokenizer: Callable[[], Any], name: str
    ) -> None:
        self.network, self._vocabulary = network, vocabulary
        self._load_tokenizer, self._name = load_tokenizer, name
        self.device = torch.device("cpu")

    @cached_property
    def tokenizer(self) -> Any:
        """Loaded at first use, since to classify an image needs none."""
        with explained(self._name):
            tokenizer = self._load_tokenizer()
        one, other = (tokenizer.encode(word, add_special_tokens=False) for word in ("a", "photo"))
        # With no vocabulary file, transformers makes a tokenizer that reads every word as unknown.
        if set(one) == set(other):
            raise FeatcacheError(
                f"The tokenizer of {self._name} has no vocabulary, so every prompt would read alike. "
                f"Add its vocab.txt or tokenizer.json. {OFFLINE_ADVICE}"
            )
        return tokenizer

    @property
    def context_length(self) -> int:
        """In tokens."""
        raise NotImplementedError

    def to(self, device: torch.device) -> Self:
        self.network, self.device = self.network.to(device), device
        return self

    def tokenize(self, sentences: Sequence[str]) -> Tensor:
        """[sentences, length], with the padding after the longest cut where that changes nothing."""
        raise NotImplementedError

    def fits(self, sentence: str) -> bool:
        return len(self.tokenizer.encode(sentence, add_special_tokens=True)) <= self.context_length

    def word_ids(self, words: str) -> list[int]:
        return list(self.tokenizer.encode(words, add_special_tokens=False))

    def word_vectors(self, tokens: Tensor) -> Tensor:
        """[..., width] for token numbers."""
        return self._vocabulary(tokens)

    def encode(self, tokens: Tensor, vectors: Tensor | None = None) -> Tensor:
        """The library's own embedding, not normalised, with `vectors` standing in for the words."""
        hook = self._vocabulary.register_forward_hook(lambda *_: vectors)
        try:
            return self._encode_tokens(tokens)
        finally:
            hook.remove()

    @torch.no_grad()
    @exact_float32()
    def embed(self, sentences: Sequence[str]) -> list[np.ndarray]:
        # Sentences of like length go together, which leaves little padding.
        order = sorted(range(len(sentences)), key=lambda at: len(sentences[at]))
        embeddings: dict[int, np.ndarray] = {}
        with progress("Embedding prompts", len(sentences), "sentences") as advance:
            for start in range(0, len(order), SENTENCES_PER_BATCH):
                batch = order[start : start + SENTENCES_PER_BATCH]
                encoded = self.encode(self.tokenize([sentences[at] for at in batch]))
                embeddings.update(zip(batch, encoded.cpu().numpy(), strict=True))
                advance(len(batch))
        return [embeddings[at] for at in range(len(sentences))]

    def _encode_tokens(self, tokens: Tensor) -> Tensor:
        raise NotImplementedError


def without_spare_padding(tokens: Tensor, padding: int) -> Tensor:
    last_used = int((tokens != padding).any(0).nonzero().max())
    return tokens[:, : last_used + 1]
