"""timm's networks."""

from typing import Any

from torch import nn

from featcache.encoder.tower import Tokens
from featcache.errors import FeatcacheError


def timm_blocks(trunk: Any) -> tuple[list[nn.Module], Tokens | None]:
    if hasattr(trunk, "blocks") and hasattr(trunk, "patch_embed"):
        has_class_token = getattr(trunk, "cls_token", None) is not None
        leading = getattr(trunk, "num_prefix_tokens", int(has_class_token))
        patches = getattr(trunk.patch_embed, "num_patches", None) or 256
        return list(trunk.blocks), Tokens(leading, has_class_token, patches)
    if hasattr(trunk, "stages") and all(hasattr(stage, "blocks") for stage in trunk.stages):
        return [block for stage in trunk.stages for block in stage.blocks], None
    raise FeatcacheError(
        f"featcache cannot read the layers of a {type(trunk).__name__}. It knows open_clip's ViT "
        "and ResNet, and timm's ViT and ConvNeXt families."
    )
