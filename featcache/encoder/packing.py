"""float32 on x86: oneDNN's kernels, with weights packed once and activations fused in.

These are the operators that torch.compile emits for a frozen model. Calling them directly needs no
compiler and no warm-up. The tests hold the result to open_clip's own.
"""

import platform
from typing import Any

import torch
from open_clip.modified_resnet import Bottleneck
from open_clip.transformer import ResidualAttentionBlock
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

_onednn = torch.ops.mkldnn


def can_pack(device: torch.device, precision: str) -> bool:
    on_x86 = platform.machine().lower() in ("x86_64", "amd64")
    usable = on_x86 and torch.backends.mkldnn.is_available()
    return usable and device.type == "cpu" and precision == "float32"


def pack(tower: nn.Module) -> None:
    """The tower must have been through `fuse`."""
    for parent in list(tower.modules()):
        for name, child in parent.named_children():
            if isinstance(child, Bottleneck):
                setattr(parent, name, _Bottleneck(child))
            elif type(child) is ResidualAttentionBlock:
                setattr(parent, name, _AttentionBlock(child))


class _Convolution:
    def __init__(self, layer: Any) -> None:
        self._layer = layer
        self._packed: tuple[Any, ...] = ()

    def __call__(self, maps: Tensor, activation: str) -> Tensor:
        return _onednn._convolution_pointwise(maps, *self._arguments(maps), activation, [], "")

    def add_and_rectify(self, maps: Tensor, onto: Tensor) -> Tensor:
        """relu(convolution(maps) + onto), written over `onto`."""
        fused = _onednn._convolution_pointwise_.binary
        return fused(onto, maps, *self._arguments(maps), "add", 1.0, "relu", [], "")

    def _arguments(self, maps: Tensor) -> tuple[Any, ...]:
        if not self._packed:  # the best layout depends on the input's size
            layer = self._layer
            geometry = list(layer.padding), list(layer.stride), list(layer.dilation), layer.groups
            weight = _onednn._reorder_convolution_weight(layer.weight, *geometry, list(maps.shape))
            self._packed = weight, layer.bias, *geometry
        return self._packed


class _Bottleneck(nn.Module):
    def __init__(self, block: Any) -> None:
        super().__init__()
        self._convolutions = [_Convolution(c) for c in (block.conv1, block.conv2, block.conv3)]
        self._shrink = block.avgpool
        self._shortcut = _Convolution(block.downsample[1]) if block.downsample else None

    def forward(self, maps: Tensor) -> Tensor:
        first, second, third = self._convolutions
        inner = self._shrink(second(first(maps, "relu"), "relu"))
        identity = self._shortcut(self._shrink(maps), "none") if self._shortcut else maps
        return third.add_and_rectify(inner, identity)


class _Linear:
    def __init__(self, weight: Tensor, bias: Tensor, scale: Any = None) -> None:
        """`scale` is a LayerScale that follows the layer, and is folded into it."""
        if (gain := getattr(scale, "gamma", None)) is not None:
            weight, bias = weight * gain[:, None], bias * gain
        self._arguments = _onednn._reorder_linear_weight(weight, 512), bias

    def __call__(self, tokens: Tensor, activation: str = "none") -> Tensor:
        return _onednn._linear_pointwise(tokens, *self._arguments, activation, [], "")

    def add(self, tokens: Tensor, onto: Tensor) -> Tensor:
        return _onednn._linear_pointwise.binary(tokens, onto, *self._arguments, "add")


class _AttentionBlock(nn.Module):
    def __init__(self, block: Any) -> None:
        super().__init__()
        attention, mlp = block.attn, block.mlp
        self._heads, self._norms = attention.num_heads, (block.ln_1, block.ln_2)
        is_silu = isinstance(mlp.gelu, nn.SiLU)
        self._fused = "swish" if is_silu else "none"
        self._activation: nn.Module = nn.Identity() if is_silu else mlp.gelu
        self._into_attention = _Linear(attention.in_proj_weight, attention.in_proj_bias)
        self._out_of_attention = _Linear(
            attention.out_proj.weight, attention.out_proj.bias, block.ls_1
        )
        self._widen = _Linear(mlp.c_fc.weight, mlp.c_fc.bias)
        self._narrow = _Linear(mlp.c_proj.weight, mlp.c_proj.bias, block.ls_2)

    def forward(self, tokens: Tensor, attn_mask: None = None) -> Tensor:
        parts = self._into_attention(self._norms[0](tokens)).unflatten(2, (3, self._heads, -1))
        attended = scaled_dot_product_attention(*parts.permute(2, 0, 3, 1, 4))
        tokens = self._out_of_attention.add(attended.transpose(1, 2).flatten(2), tokens)
        wide = self._activation(self._widen(self._norms[1](tokens), self._fused))
        return self._narrow.add(wide, tokens)
