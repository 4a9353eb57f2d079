"""CLIP's ResNet, and how it is made fast. The tests hold the result to open_clip's own."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, autocast, cat, einsum, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from featcache.encoder.tower import Tower
from featcache.kernels import Convolution


class ResNetTower(Tower):
    def __init__(self, network: Any) -> None:
        self._stages = network.layer1, network.layer2, network.layer3, network.layer4
        super().__init__(network, [block for stage in self._stages for block in stage], None)

    @property
    def embeds_maps(self) -> bool:
        return True

    def embed_maps(self, maps: Tensor) -> Tensor:
        return self.network.attnpool(maps.movedim(3, 1))

    def fuse(self) -> None:
        network = self.network
        for module in (network, *self.blocks):
            for number in (1, 2, 3):
                _fold_batch_norm(module, f"conv{number}", f"bn{number}")
            if shortcut := getattr(module, "downsample", None):
                _fold_batch_norm(shortcut, "0", "1")
        # Rounded to float16, the stem's weights turn a white background into a cosine of 0.994.
        network.stem = partial(_in_float32, network.stem)
        network.attnpool = _OneQueryPool(network.attnpool)

    def pack(self, dtype: torch.dtype) -> None:
        # The stem and the first stage take small differences of neighbours, which bfloat16 would lose.
        for number in (1, 2, 3):
            layer = getattr(self.network, f"conv{number}")
            setattr(self.network, f"conv{number}", Convolution(layer, torch.float32, "relu"))
            setattr(self.network, f"act{number}", nn.Identity())
        for stage in self._stages:
            for at, block in enumerate(stage):
                stage[at] = _Bottleneck(block, torch.float32 if stage is self._stages[0] else dtype)
        self.blocks = [block for stage in self._stages for block in stage]


def _in_float32(step: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
    with autocast(values.device.type, enabled=False):
        return step(values.float())


def _fold_batch_norm(module: Any, convolution: str, norm: str) -> None:
    folded = fuse_conv_bn_eval(getattr(module, convolution), getattr(module, norm))
    setattr(module, convolution, folded)
    setattr(module, norm, nn.Identity())


class _OneQueryPool(nn.Module):
    """CLIP's attention pool keeps one token's output, so no token needs a key or a value.

    The query goes back through the keys' matrix, whose bias shifts all scores alike, and each head
    averages the tokens before it meets the values' matrix.
    """

    def __init__(self, pool: Any) -> None:
        super().__init__()
        self.pool = pool

    def forward(self, maps: Tensor) -> Tensor:
        return _in_float32(self._attend, maps.flatten(2).transpose(1, 2))

    def _attend(self, tokens: Tensor) -> Tensor:
        pool, heads = self.pool, self.pool.num_heads
        tokens = cat([tokens.mean(1, keepdim=True), tokens], 1) + pool.positional_embedding
        keys, values = (
            part.weight.unflatten(0, (heads, -1)) for part in (pool.k_proj, pool.v_proj)
        )
        # b: images, t: tokens, w: the tokens' width, h: heads, d: a head's width
        query = pool.q_proj(tokens[:, 0]).unflatten(1, (heads, -1)) * keys.shape[1] ** -0.5
        scores = einsum("bhw,btw->bht", einsum("bhd,hdw->bhw", query, keys), tokens)
        attended = einsum("bhw,hdw->bhd", scores.softmax(2) @ tokens, values)
        return pool.c_proj(attended.flatten(1) + pool.v_proj.bias)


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
