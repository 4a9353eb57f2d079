"""A transformer's block on the x86 kernels. The tests hold it to each library's own."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, cat, nn
from torch.nn.functional import scaled_dot_product_attention

from featcache.kernels import Activation, Linear


class Affine(NamedTuple):
    weight: Tensor
    bias: Tensor | None

    @classmethod
    def of(cls, layer: Any, scale: Tensor | None = None) -> "Affine":
        """`scale` is a LayerScale that follows the layer, and is folded into it."""
        if scale is None:
            return cls(layer.weight, layer.bias)
        bias = None if layer.bias is None else layer.bias * scale
        return cls(layer.weight * scale[:, None], bias)


class BlockParts(NamedTuple):
    """x += attention(norm(x)), and then x += narrow(activation(widen(norm(x))))."""

    norms: tuple[nn.Module, nn.Module]
    heads: int
    into_attention: Affine  # the queries, the keys and the values
    out_of_attention: Affine
    widen: Affine
    activation: nn.Module
    narrow: Affine


class PackedBlock(nn.Module):
    """The residual stream stays in float32. Past so many `kept` tokens, only the mean comes out."""

    def __init__(self, parts: BlockParts, dtype: torch.dtype, kept: int | None) -> None:
        super().__init__()
        self._heads, self._norms, self._kept = parts.heads, parts.norms, kept
        self._fused = _fusable(parts.activation)
        self._activation = parts.activation if self._fused == "none" else nn.Identity()
        self._into_attention = Linear(*parts.into_attention, dtype)
        self._out_of_attention = Linear(*parts.out_of_attention, dtype)
        self._widen, self._narrow = Linear(*parts.widen, dtype), Linear(*parts.narrow, dtype)

    def forward(self, tokens: Tensor, *_: object, **__: object) -> Tensor:
        """[batch, tokens, width]. The libraries also pass a mask, which for images is None."""
        tokens = self._out_of_attention.add(self._attend(tokens), tokens)
        wide = self._activation(self._widen(self._norms[1](tokens), self._fused))
        if self._kept:  # what is left is linear, so the mean may come first
            wide, tokens = _first_and_mean(wide, self._kept), _first_and_mean(tokens, self._kept)
        return self._narrow.add(wide, tokens)

    def _attend(self, tokens: Tensor) -> Tensor:
        """Its tensors are freed before the widest is made, so that one can reuse their memory."""
        parts = self._into_attention(self._norms[0](tokens)).unflatten(2, (3, self._heads, -1))
        queries, keys, values = parts.permute(2, 0, 3, 1, 4)  # [batch, heads, tokens, head's width]
        return scaled_dot_product_attention(queries, keys, values).transpose(1, 2).flatten(2)


def pack_blocks(
    blocks: Any, parts_of: Callable[[Any], BlockParts], dtype: torch.dtype, read: int | None
) -> None:
    """In the network's own list. `read`: how many leading tokens the embedding reads, if no others."""
    for at, block in enumerate(blocks):
        kept = read if at == len(blocks) - 1 else None
        blocks[at] = PackedBlock(parts_of(block), dtype, kept)


def _fusable(activation: nn.Module) -> Activation:
    if isinstance(activation, nn.GELU) and activation.approximate == "none":
        return "gelu"
    return "swish" if isinstance(activation, nn.SiLU) else "none"


def _first_and_mean(tokens: Tensor, first: int) -> Tensor:
    return cat([tokens[:, :first], tokens[:, first:].mean(1, keepdim=True)], 1)
