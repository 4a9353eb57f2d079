"""open_clip's vision transformer, and how it is made fast. The tests hold it to open_clip's own."""

import math
from typing import Any

import torch
from open_clip.transformer import QuickGELU, ResidualAttentionBlock
from torch import Tensor, nn

from featcache.encoder.blocks import Affine, BlockParts, pack_blocks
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
        pack_blocks(blocks, _parts_of, dtype, read=1 if reads_class_token else None)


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


def _parts_of(block: Any) -> BlockParts:
    attention, mlp = block.attn, block.mlp
    first_scale, second_scale = (getattr(each, "gamma", None) for each in (block.ls_1, block.ls_2))
    return BlockParts(
        norms=(block.ln_1, block.ln_2),
        heads=attention.num_heads,
        into_attention=Affine(attention.in_proj_weight, attention.in_proj_bias),
        out_of_attention=Affine.of(attention.out_proj, first_scale),
        widen=Affine.of(mlp.c_fc),
        activation=mlp.gelu,
        narrow=Affine.of(mlp.c_proj, second_scale),
    )
