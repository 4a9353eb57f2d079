"""Where each kind of image tower keeps its blocks and its head, and how a block is pooled."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from open_clip.modified_resnet import ModifiedResNet
from open_clip.timm_model import TimmModel
from open_clip.transformer import VisionTransformer
from torch import Tensor, nn

from featcache.errors import FeatcacheError
from featcache.store.header import EMBEDDING

Pool = Callable[[Tensor], dict[str, Tensor]]


@dataclass(frozen=True)
class Head:
    eps: float
    arrays: dict[str, np.ndarray]


def tapped_forward(tower: Any, pixels: Tensor) -> dict[str, Tensor]:
    """Every tap, in float32. Hooks pool each block at once, so no token map is kept."""
    blocks, pool = _blocks(tower)
    taps: dict[str, Tensor] = {}

    def keep(number: int, _module: nn.Module, _inputs: object, output: Tensor) -> None:
        taps.update({f"block{number:02d}/{kind}": values for kind, values in pool(output).items()})

    hooks = [block.register_forward_hook(partial(keep, n)) for n, block in enumerate(blocks, 1)]
    try:
        output = tower(pixels)
    finally:
        for hook in hooks:
            hook.remove()
    return {EMBEDDING: (output[0] if isinstance(output, tuple) else output).float(), **taps}


def find_head(tower: Any, taps: dict[str, Tensor]) -> Head | None:
    """The final norm and matrix, if they alone turn the last block's tap into the embedding."""
    if isinstance(tower, VisionTransformer) and tower.proj is not None:
        norms, matrix, bias = [tower.ln_post], tower.proj, None
    elif isinstance(tower, TimmModel) and hasattr(tower.head, "proj"):
        trunk = tower.trunk
        holders = ((trunk, "norm"), (trunk, "fc_norm"), (getattr(trunk, "head", None), "norm"))
        norms = [getattr(holder, name, None) for holder, name in holders]
        matrix, bias = tower.head.proj.weight.T, tower.head.proj.bias
    else:
        return None
    last_block = list(taps)[-1].partition("/")[0]
    last = taps.get(f"{last_block}/cls", taps[f"{last_block}/mean"])
    bias = torch.zeros(matrix.shape[1]) if bias is None else bias
    for norm in norms:
        if not isinstance(norm, nn.LayerNorm) or norm.normalized_shape != last.shape[1:]:
            continue
        shift = torch.zeros_like(norm.weight) if norm.bias is None else norm.bias
        normed = nn.functional.layer_norm(last, last.shape[1:], norm.weight, shift, norm.eps)
        if torch.allclose(normed @ matrix + bias, taps[EMBEDDING], atol=1e-4, rtol=1e-3):
            parts: dict[str, Tensor] = {"norm_weight": norm.weight, "norm_bias": shift}
            parts |= {"projection": matrix, "projection_bias": bias}
            return Head(norm.eps, {name: part.numpy().copy() for name, part in parts.items()})
    return None


def _blocks(tower: Any) -> tuple[list[nn.Module], Pool]:
    if isinstance(tower, VisionTransformer):
        return list(tower.transformer.resblocks), partial(_pool_tokens, 1, True)
    if isinstance(tower, ModifiedResNet):
        return [*tower.layer1, *tower.layer2, *tower.layer3, *tower.layer4], _pool_map
    trunk = getattr(tower, "trunk", tower)
    if hasattr(trunk, "blocks") and hasattr(trunk, "patch_embed"):
        has_class_token = getattr(trunk, "cls_token", None) is not None
        prefix = getattr(trunk, "num_prefix_tokens", int(has_class_token))
        return list(trunk.blocks), partial(_pool_tokens, prefix, has_class_token)
    if hasattr(trunk, "stages") and all(hasattr(stage, "blocks") for stage in trunk.stages):
        return [block for stage in trunk.stages for block in stage.blocks], _pool_map
    raise FeatcacheError(
        f"featcache cannot tap the layers of a {type(trunk).__name__}. It knows open_clip's ViT "
        "and ResNet, and timm's ViT and ConvNeXt families."
    )


def _pool_tokens(prefix: int, has_class_token: bool, tokens: Tensor) -> dict[str, Tensor]:
    """tokens: [batch, prefix + patches, width]."""
    mean = {"mean": tokens[:, prefix:].mean(1, dtype=torch.float32)}
    return {"cls": tokens[:, 0].to(torch.float32, copy=True), **mean} if has_class_token else mean


def _pool_map(maps: Tensor) -> dict[str, Tensor]:
    """maps: [batch, channels, height, width]."""
    return {"mean": maps.mean((2, 3), dtype=torch.float32)}
