"""The text tower."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from featcache.console import progress

SENTENCES_PER_BATCH = 32


class TextTower:
    def __init__(self, model: Any, tokenizer: Any, device: torch.device) -> None:
        self.model, self.tokenizer, self.device = model.to(device), tokenizer, device
        self.context_length: int = tokenizer.context_length

    def fits(self, sentence: str) -> bool:
        return len(self.tokenizer.encode(sentence, add_special_tokens=True)) <= self.context_length

    @torch.inference_mode()
    def embed(self, sentences: Sequence[str]) -> list[np.ndarray]:
        """`encode_text` of each sentence, in float32, not normalised."""
        embeddings: list[np.ndarray] = []
        with progress("Embedding prompts", len(sentences), "sentences") as advance:
            for start in range(0, len(sentences), SENTENCES_PER_BATCH):
                tokens = self.tokenizer(list(sentences[start : start + SENTENCES_PER_BATCH]))
                batch = self.model.encode_text(tokens.to(self.device), normalize=False)
                embeddings.extend(batch.cpu().numpy())
                advance(len(tokens))
        return embeddings
