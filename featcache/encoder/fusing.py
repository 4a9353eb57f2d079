"""Rewrites an image tower so that it computes the same function with less work, on any device."""

from collections.abc import Callable
from functools import partial
from typing import Any

from open_clip.modified_resnet import Bottleneck, ModifiedResNet
from open_clip.transformer import QuickGELU, ResidualAttentionBlock
from torch import Tensor, autocast, cat, einsum, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

QUICK_GELU_SLOPE = 1.702


def fuse(tower: Any) -> None:
    for module in list(tower.modules()):
        if isinstance(module, ModifiedResNet | Bottleneck):
            for number in (1, 2, 3):
                _fold_batch_norm(module, f"conv{number}", f"bn{number}")
            if shortcut := getattr(module, "downsample", None):
                _fold_batch_norm(shortcut, "0", "1")
        if isinstance(module, ResidualAttentionBlock) and isinstance(module.mlp.gelu, QuickGELU):
            _quick_gelu_as_silu(module.mlp)
    if isinstance(tower, ModifiedResNet):
        # Rounded to float16, the stem's weights turn a white background into a cosine of 0.994.
        tower.stem = partial(_in_float32, tower.stem)
        tower.attnpool = _OneQueryPool(tower.attnpool)


def _in_float32(step: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
    with autocast(values.device.type, enabled=False):
        return step(values.float())


def _fold_batch_norm(module: Any, convolution: str, norm: str) -> None:
    folded = fuse_conv_bn_eval(getattr(module, convolution), getattr(module, norm))
    setattr(module, convolution, folded)
    setattr(module, norm, nn.Identity())


def _quick_gelu_as_silu(mlp: Any) -> None:
    """x sigmoid(a x) = silu(a x) / a: one pass over the widest tensor in place of three."""
    mlp.c_fc.weight.data *= QUICK_GELU_SLOPE
    mlp.c_fc.bias.data *= QUICK_GELU_SLOPE
    mlp.gelu = nn.SiLU(inplace=True)
    mlp.c_proj.weight.data /= QUICK_GELU_SLOPE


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
