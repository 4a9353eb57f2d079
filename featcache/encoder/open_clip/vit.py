"""open_clip's vision transformer, and how it is made fast. The tests hold it to open_clip's own."""

import math
from typing import Any, Literal

import torch
from open_clip.transformer import QuickGELU, ResidualAttentionBlock
from torch import Tensor, cat, nn
from torch.nn.functional import scaled_dot_product_attention

from featcache.encoder.tower import Tokens, Tower
from featcache.kernels import Linear

QUICK_GELU_SLOPE = 1.702


class VitTower(Tower):
    def __init__(self, network: Any) -> None:
        tokens = Tokens(leading=1, has_class_token=True, patches=math.prod(network.grid_size))
        super().__init__(network, network.transformer.resblocks, tokens)

    def embed(self, pixels: Tensor) -> Tensor:
        output = self.network(pixels)
        return output[0] if self.network.output_tokens else output

    def projection(self) -> tuple[Tensor, Tensor | None] | None:
        return None if self.network.proj is None else (self.network.proj, None)

    def fuse(self) -> None:
        for block in self.blocks:
            if isinstance(block, ResidualAttentionBlock) and isinstance(block.mlp.gelu, QuickGELU):
                _quick_gelu_as_silu(block.mlp)

    def pack(self, dtype: torch.dtype) -> None:
        network, blocks = self.network, self.network.transformer.resblocks
        if any(type(block) is not ResidualAttentionBlock for block in blocks):
            super().pack(dtype)
            return
        network.conv1 = _Patches(network.conv1, dtype)
        reads_class_token = network.attn_pool is None and network.pool_type == "tok"
        for at, block in enumerate(blocks):
            blocks[at] = _AttentionBlock(block, dtype, reads_class_token and at == len(blocks) - 1)


def _quick_gelu_as_silu(mlp: Any) -> None:
    """x sigmoid(a x) = silu(a x) / a: one pass over the widest tensor in place of three."""
    mlp.c_fc.weight.data *= QUICK_GELU_SLOPE
    mlp.c_fc.bias.data *= QUICK_GELU_SLOPE
    mlp.gelu = nn.SiLU(inplace=True)
    mlp.c_proj.weight.data /= QUICK_GELU_SLOPE


class _Patches(nn.Module):
    """A convolution whose stride is its size is one product over the patches."""

    def __init__(self, layer: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self._size, self._dtype = layer.kernel_size, dtype
        self._embed = Linear(layer.weight.permute(0, 2, 3, 1).flatten(1), layer.bias, dtype)

    def forward(self, pixels: Tensor) -> Tensor:
        high, wide = self._size
        patches = pixels.to(self._dtype).unfold(2, high, high).unfold(3, wide, wide)
        return self._embed.in_float32(patches.movedim(1, 5).flatten(3)).movedim(3, 1)


class _AttentionBlock(nn.Module):
    """The residual stream stays in float32. If `pooled`, the patches come out as their mean."""

    def __init__(self, block: Any, dtype: torch.dtype, pooled: bool) -> None:
        super().__init__()
        attention, mlp = block.attn, block.mlp
        self._heads, self._norms = attention.num_heads, (block.ln_1, block.ln_2)
        self._pooled = pooled
        is_silu = isinstance(mlp.gelu, nn.SiLU)
        self._fused: Literal["none", "swish"] = "swish" if is_silu else "none"
        self._activation: nn.Module = nn.Identity() if is_silu else mlp.gelu
        self._into_attention = Linear(attention.in_proj_weight, attention.in_proj_bias, dtype)
        self._out_of_attention = Linear(
            attention.out_proj.weight, attention.out_proj.bias, dtype, block.ls_1
        )
        self._widen = Linear(mlp.c_fc.weight, mlp.c_fc.bias, dtype)
        self._narrow = Linear(mlp.c_proj.weight, mlp.c_proj.bias, dtype, block.ls_2)

    def forward(self, tokens: Tensor, attn_mask: None = None) -> Tensor:
        parts = self._into_attention(self._norms[0](tokens)).unflatten(2, (3, self._heads, -1))
        attended = scaled_dot_product_attention(*parts.permute(2, 0, 3, 1, 4))
        tokens = self._out_of_attention.add(attended.transpose(1, 2).flatten(2), tokens)
        wide = self._activation(self._widen(self._norms[1](tokens), self._fused))
        if self._pooled:  # what is left is linear, so the mean may come first
            wide, tokens = _class_token_and_mean(wide), _class_token_and_mean(tokens)
        return self._narrow.add(wide, tokens)


def _class_token_and_mean(tokens: Tensor) -> Tensor:
    return cat([tokens[:, :1], tokens[:, 1:].mean(1, keepdim=True)], 1)
