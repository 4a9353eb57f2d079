"""Rewrites an image tower so that it computes the same function with less work, on any device."""

from typing import Any

from open_clip.modified_resnet import Bottleneck, ModifiedResNet
from open_clip.transformer import QuickGELU, ResidualAttentionBlock
from torch import Tensor, cat, nn
from torch.nn.functional import scaled_dot_product_attention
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
        tower.attnpool = _OneQueryPool(tower.attnpool)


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
    """CLIP's attention pool keeps one token's output, so only that token's query is computed."""

    def __init__(self, pool: Any) -> None:
        super().__init__()
        self.pool = pool

    def forward(self, maps: Tensor) -> Tensor:
        pool = self.pool
        tokens = maps.flatten(2).transpose(1, 2)
        tokens = cat([tokens.mean(1, keepdim=True), tokens], 1) + pool.positional_embedding
        query, keys, values = (
            part.unflatten(2, (pool.num_heads, -1)).transpose(1, 2)
            for part in (pool.q_proj(tokens[:, :1]), pool.k_proj(tokens), pool.v_proj(tokens))
        )
        return pool.c_proj(scaled_dot_product_attention(query, keys, values).flatten(1))
