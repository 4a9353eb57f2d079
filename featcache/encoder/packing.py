"""Rebuilds an image tower on the x86 kernels. The tests hold the result to open_clip's own."""

from typing import Any

import torch
from open_clip.modified_resnet import ModifiedResNet
from open_clip.transformer import ResidualAttentionBlock, VisionTransformer
from torch import Tensor, cat, nn
from torch.nn.functional import scaled_dot_product_attention

from featcache.kernels import Convolution, Linear


def pack(tower: Any, dtype: torch.dtype) -> None:
    """The tower must have been through `fuse`. Its large products then run in `dtype`."""
    if isinstance(tower, ModifiedResNet):
        _pack_resnet(tower, dtype)
    elif isinstance(tower, VisionTransformer) and all(
        type(block) is ResidualAttentionBlock for block in tower.transformer.resblocks
    ):
        _pack_transformer(tower, dtype)
    else:
        for layer in tower.modules():
            if type(layer) is nn.Linear:  # it stays, since some of timm's blocks read its weight
                layer.forward = Linear(layer.weight, layer.bias, dtype).in_float32  # type: ignore[method-assign, assignment]


def _pack_resnet(tower: Any, dtype: torch.dtype) -> None:
    # The stem and the first stage take small differences of neighbours, which bfloat16 would lose.
    for number in (1, 2, 3):
        layer = getattr(tower, f"conv{number}")
        setattr(tower, f"conv{number}", Convolution(layer, torch.float32, "relu"))
        setattr(tower, f"act{number}", nn.Identity())
    for stage in (tower.layer1, tower.layer2, tower.layer3, tower.layer4):
        for at, block in enumerate(stage):
            stage[at] = _Bottleneck(block, torch.float32 if stage is tower.layer1 else dtype)


def _pack_transformer(tower: Any, dtype: torch.dtype) -> None:
    tower.conv1 = _Patches(tower.conv1, dtype)
    blocks = tower.transformer.resblocks
    reads_class_token = tower.attn_pool is None and tower.pool_type == "tok"
    for at, block in enumerate(blocks):
        pooled = reads_class_token and at == len(blocks) - 1
        blocks[at] = _AttentionBlock(block, dtype, pooled)


class _Bottleneck(nn.Module):
    def __init__(self, block: Any, dtype: torch.dtype) -> None:
        super().__init__()
        first, second = (Convolution(c, dtype, "relu") for c in (block.conv1, block.conv2))
        self._inner = nn.Sequential(first, second, block.avgpool)
        self._last = Convolution(block.conv3, dtype)
        self._shortcut: nn.Module = nn.Identity()
        if block.downsample:
            self._shortcut = nn.Sequential(block.avgpool, Convolution(block.downsample[1], dtype))

    def forward(self, maps: Tensor) -> Tensor:
        return self._last.add_and_rectify(self._inner(maps), self._shortcut(maps))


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
        self._fused = "swish" if is_silu else "none"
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
