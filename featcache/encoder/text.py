"""The text tower: sentences to embeddings, and learnt word vectors to embeddings."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
import open_clip
import torch
from torch import Tensor, nn

from featcache.console import progress

SENTENCES_PER_BATCH = 32


class TextTower:
    def __init__(self, model: Any, tokenizer: Any, device: torch.device) -> None:
        self.model, self.tokenizer, self.device = model.to(device), tokenizer, device
        self.context_length: int = tokenizer.context_length
        self._side = getattr(model, "text", model)
        self._from_hub = hasattr(self._side.transformer, "get_input_embeddings")

    def to(self, device: torch.device) -> Self:
        self.model, self.device = self.model.to(device), device
        return self

    def fits(self, sentence: str) -> bool:
        return len(self.tokenizer.encode(sentence, add_special_tokens=True)) <= self.context_length

    def tokenize(self, sentences: Sequence[str]) -> Tensor:
        """[sentences, length], with the padding after the longest cut where that changes nothing."""
        tokens = self.tokenizer(list(sentences)).to(self.device)
        if self._from_hub:  # the padding is masked
            padding = self._side.config.pad_token_id
        else:  # under a causal mask, nothing after the end token reaches it
            causal = isinstance(self.model, open_clip.CLIP) and self.model.attn_mask is not None
            padding = 0 if causal and self.model.text_pool_type == "argmax" else None
        if padding is None:
            return tokens
        return tokens[:, : int((tokens != padding).any(0).nonzero().max()) + 1]

    def word_ids(self, words: str) -> list[int]:
        return list(self.tokenizer.encode(words, add_special_tokens=False))

    def word_vectors(self, tokens: Tensor) -> Tensor:
        """[..., width] for token numbers."""
        return self._vocabulary(tokens)

    def encode(self, tokens: Tensor, vectors: Tensor | None = None) -> Tensor:
        """The model's own `encode_text`, not normalised, with `vectors` standing in for the words."""
        hook = self._vocabulary.register_forward_hook(lambda *_: vectors)
        try:
            with self._shortened(tokens.shape[1]):
                return self.model.encode_text(tokens, normalize=False)
        finally:
            hook.remove()

    @torch.no_grad()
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

    @property
    def _vocabulary(self) -> nn.Module:
        side = self._side
        return side.transformer.get_input_embeddings() if self._from_hub else side.token_embedding

    @contextmanager
    def _shortened(self, length: int) -> Iterator[None]:
        """open_clip's own tower expects its full context, so lend it shorter tables."""
        if self._from_hub or length == self.context_length:
            yield
            return
        positions, mask = self.model.positional_embedding, self.model.attn_mask
        self.model.positional_embedding = nn.Parameter(positions[:length], requires_grad=False)
        self.model.attn_mask = mask[:length, :length]
        try:
            yield
        finally:
            self.model.positional_embedding, self.model.attn_mask = positions, mask
