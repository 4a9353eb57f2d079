"""An image network, and how its blocks become layer features. Each family has a subclass."""

import threading
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor, nn

from featcache.kernels import Linear
from featcache.layers import EMBEDDING

# Several threads may run one tower, and each keeps the outputs of its own pass.
_keep = ContextVar[Callable[[int, Tensor], None]]("keep", default=lambda *_: None)


class Tokens(NamedTuple):
    """A transformer's sequence: `leading` class and register tokens, then so many `patches`."""

    leading: int
    has_class_token: bool
    patches: int


@dataclass(frozen=True)
class HeadArrays:
    """The final norm and projection, as a cache stores them."""

    eps: float
    arrays: dict[str, np.ndarray]


class Tower:
    """`blocks` give [batch, tokens, width] if there are `tokens`, else [batch, channels, h, w]."""

    def __init__(self, network: Any, blocks: Sequence[nn.Module], tokens: Tokens | None) -> None:
        self.network, self.blocks, self.tokens = network, blocks, tokens
        self._hooked, self._hooking = WeakSet[nn.Module](), threading.Lock()

    def embed(self, pixels: Tensor) -> Tensor:
        """[batch, 3, height, width] to the library's own embedding, [batch, width]."""
        return self.network(pixels)

    def fuse(self) -> None:
        """Rewrite the network so that it computes the same function with less work, on any device."""

    def pack(self, dtype: torch.dtype) -> None:
        """After `fuse`: move the large products onto the x86 kernels, in `dtype`."""
        for layer in self.network.modules():
            if type(layer) is nn.Linear:  # it stays, since some blocks read its weight
                layer.forward = Linear(layer.weight, layer.bias, dtype).in_float32  # type: ignore[method-assign, assignment]

    def projection(self) -> tuple[Tensor, Tensor | None] | None:
        """The matrix [width, embedding] and the bias that lead into the text's space, if any."""
        return None

    def layers(self, pixels: Tensor) -> dict[str, Tensor]:
        """Every layer's features, float32 [batch, width]. Each block is pooled as soon as it has run."""
        found: dict[str, Tensor] = {}

        def keep(number: int, output: Tensor) -> None:
            for kind, values in self._pooled(output).items():
                found[f"block{number:02d}/{kind}"] = values

        embedding = self._watched(pixels, keep)
        return {EMBEDDING: embedding.float(), **found}

    def maps(self, pixels: Tensor, blocks: Sequence[int]) -> list[Tensor]:
        """Before `pack`: the embedding, then those blocks' [batch, height, width, channels].

        A transformer's tokens lie in one line.
        """
        found: dict[int, Tensor] = {}

        def keep(number: int, output: Tensor) -> None:
            if number in blocks:
                found[number] = output[:, None] if self.tokens else output.movedim(1, 3)

        embedding = self._watched(pixels, keep)
        return [embedding, *(found[number] for number in blocks)]

    @property
    def embeds_maps(self) -> bool:
        return self.projection() is not None

    def embed_maps(self, maps: Tensor) -> Tensor:
        """From maps shaped as the last block's into the text's space, with no final norm."""
        projection = self.projection()
        assert projection is not None
        return maps.mean((1, 2)) @ projection[0]

    def head(self, layers: dict[str, Tensor]) -> HeadArrays | None:
        """The norm and matrix that alone turn the last block into the embedding, on these `layers`."""
        if (projection := self.projection()) is None:
            return None
        matrix, bias = projection
        bias = torch.zeros(matrix.shape[1]) if bias is None else bias
        last_block = f"block{len(self.blocks):02d}"
        last = layers.get(f"{last_block}/cls", layers[f"{last_block}/mean"])
        for norm in reversed(list(self.network.modules())):
            if not isinstance(norm, nn.LayerNorm) or norm.normalized_shape != last.shape[1:]:
                continue
            shift = torch.zeros_like(norm.weight) if norm.bias is None else norm.bias
            normed = nn.functional.layer_norm(last, last.shape[1:], norm.weight, shift, norm.eps)
            if torch.allclose(normed @ matrix + bias, layers[EMBEDDING], atol=1e-4, rtol=1e-3):
                parts: dict[str, Tensor] = {"norm_weight": norm.weight, "norm_bias": shift}
                parts |= {"projection": matrix, "projection_bias": bias}
                return HeadArrays(norm.eps, {name: p.numpy().copy() for name, p in parts.items()})
        return None

    def _watched(self, pixels: Tensor, keep: Callable[[int, Tensor], None]) -> Tensor:
        """The embedding. Each block's number, from 1, and its output go to `keep`."""
        with self._hooking:
            for number, block in enumerate(self.blocks, 1):
                if block not in self._hooked:  # `pack` brings new ones
                    block.register_forward_hook(partial(_hand_over, number))
                    self._hooked.add(block)
        before = _keep.set(keep)
        try:
            return self.embed(pixels)
        finally:
            _keep.reset(before)

    def _pooled(self, output: Tensor) -> dict[str, Tensor]:
        if self.tokens is None:
            return {"mean": output.mean((2, 3), dtype=torch.float32)}
        mean = output[:, self.tokens.leading :].mean(1, dtype=torch.float32)
        if not self.tokens.has_class_token:
            return {"mean": mean}
        return {"cls": output[:, 0].to(torch.float32, copy=True), "mean": mean}


def _hand_over(number: int, _block: nn.Module, _inputs: object, output: Tensor) -> None:
    _keep.get()(number, output)
