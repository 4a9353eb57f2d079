"""open_clip's text towers: its own transformers, and those that it takes from Hugging Face."""

from collections.abc import Callable, Sequence
from typing import Any

import open_clip
from torch import Tensor, nn

from featcache.encoder.text import TextTower, without_spare_padding


class OpenClipText(TextTower):
    def __init__(self, network: Any, load_tokenizer: Callable[[], Any], name: str) -> None:
        side = getattr(network, "text", network)
        inner = getattr(side, "transformer", None)
        self._padding: int | None = None  # where it is None, the tower reads its padding
        self._is_causal = False
        if inner is not None and hasattr(inner, "get_input_embeddings"):
            vocabulary, self._padding = inner.get_input_embeddings(), side.config.pad_token_id
        else:
            vocabulary = side.token_embedding
        if isinstance(network, open_clip.CLIP) and network.attn_mask is not None:
            # Under a causal mask, nothing after the end token reaches it.
            self._is_causal = network.text_pool_type == "argmax"
            self._padding = 0 if self._is_causal else None
        super().__init__(network, vocabulary, load_tokenizer, name)

    @property
    def context_length(self) -> int:
        return self.tokenizer.context_length

    def tokenize(self, sentences: Sequence[str]) -> Tensor:
        tokens = self.tokenizer(list(sentences))
        if self._padding is not None:
            tokens = without_spare_padding(tokens, self._padding)
        return tokens.to(self.device)

    def _encode_tokens(self, tokens: Tensor) -> Tensor:
        network, length = self.network, tokens.shape[1]
        if not self._is_causal or length == self.context_length:
            return network.encode_text(tokens, normalize=False)
        # open_clip's own tower expects its full context, so lend it shorter tables.
        positions, mask = network.positional_embedding, network.attn_mask
        network.positional_embedding = nn.Parameter(positions[:length], requires_grad=False)
        network.attn_mask = mask[:length, :length]
        try:
            return network.encode_text(tokens, normalize=False)
        finally:
            network.positional_embedding, network.attn_mask = positions, mask
