"""Encoders from timm. They have no text tower."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import timm
import torch
from timm.layers import Attention, DropPath, LayerScale, Mlp
from timm.models.vision_transformer import Block, VisionTransformer
from torch import nn

from featcache.encoder.blocks import Affine, BlockParts, pack_blocks
from featcache.encoder.hub import explained
from featcache.encoder.protocol import Weights, chosen_preprocessing, values_sha256
from featcache.encoder.repository import Repository
from featcache.encoder.tower import Tokens, Tower
from featcache.errors import FeatcacheError
from featcache.rules import Preprocessing, Resize

RESIZE_MODES = {"center": "crop", "squash": "squash"}
# The modules of a usual block, by name. The first is the block itself.
PLAIN_STEPS = {"", "norm1", "attn", "attn.qkv", "attn.proj"}
PLAIN_STEPS |= {"norm2", "mlp", "mlp.fc1", "mlp.act", "mlp.fc2"}


@dataclass
class TimmEncoder:
    """`config` is the repository's config.json. The embedding is timm's, with no classifier."""

    repository: Repository
    config: dict[str, Any]
    library: str = "timm"
    tuned_from: str | None = None
    activation: str = "its own"
    name: str = field(init=False)
    location: str | None = field(init=False)
    architecture: str = field(init=False)

    def __post_init__(self) -> None:
        self.name, self.location = self.repository.name, self.repository.location
        shape = {"architecture": self.config["architecture"], **self.config.get("model_args", {})}
        self.architecture = json.dumps(shape, sort_keys=True)

    def preprocessing(self, resize: Resize | None) -> Preprocessing:
        own = timm.data.resolve_model_data_config(self._untrained)
        size = own["input_size"][1:]
        settings = {
            "size": size,
            "before_crop": [math.floor(side / own["crop_pct"]) for side in size],
            "resize": RESIZE_MODES.get(own["crop_mode"]),
            "interpolation": own["interpolation"],
            "mean": own["mean"],
            "std": own["std"],
        }
        return chosen_preprocessing(settings, resize, self.name)

    def load(self) -> Weights:
        if self.repository.is_local:
            self.repository.only_checkpoint(self.repository.checkpoints())
        network = self._network(pretrained=True)
        return Weights(values_sha256(network), TimmTower(network, network))

    def untrained_tower(self) -> Tower:
        return TimmTower(self._untrained, self._untrained)

    @cached_property
    def _untrained(self) -> Any:
        return self._network(pretrained=False)

    def _network(self, *, pretrained: bool) -> Any:
        # UNI says that it has a LayerScale at the top of its configuration, where timm does not look.
        layer_scale = self.config.get("init_values")
        with explained(self.name):
            network = timm.create_model(
                self.repository.address, pretrained, init_values=layer_scale
            )
        # Asked for no classifier while it loads, timm would stop checking for missing weights.
        network.reset_classifier(0)
        return network.eval().requires_grad_(False)


class TimmTower(Tower):
    """`trunk` is timm's network, and `network` is that or one built around it."""

    def __init__(self, network: Any, trunk: Any) -> None:
        super().__init__(network, *_blocks_of(trunk))
        self._trunk = trunk

    def pack(self, dtype: torch.dtype) -> None:
        trunk = self._trunk
        if type(trunk) is VisionTransformer and all(map(_is_plain, self.blocks)):
            reads_class_token = trunk.global_pool == "token" and trunk.attn_pool is None
            read = trunk.num_prefix_tokens if reads_class_token else None
            pack_blocks(self.blocks, _parts_of, dtype, read)
        super().pack(dtype)  # whatever products are left, such as the pool's and the head's


def _is_plain(block: Any) -> bool:
    """With no gate, further norm or other option that `BlockParts` leaves out."""
    if type(block) is not Block or (type(block.attn), type(block.mlp)) != (Attention, Mlp):
        return False
    steps = {
        name
        for name, step in block.named_modules()
        if not isinstance(step, nn.Identity | nn.Dropout | DropPath | LayerScale)
    }
    return steps == PLAIN_STEPS


def _parts_of(block: Any) -> BlockParts:
    attention, mlp = block.attn, block.mlp
    first_scale, second_scale = (getattr(each, "gamma", None) for each in (block.ls1, block.ls2))
    return BlockParts(
        norms=(block.norm1, block.norm2),
        heads=attention.num_heads,
        into_attention=Affine.of(attention.qkv),
        out_of_attention=Affine.of(attention.proj, first_scale),
        widen=Affine.of(mlp.fc1),
        activation=mlp.act,
        narrow=Affine.of(mlp.fc2, second_scale),
    )


def _blocks_of(trunk: Any) -> tuple[Sequence[nn.Module], Tokens | None]:
    channels_first = getattr(trunk, "output_fmt", "NCHW") != "NHWC"
    if channels_first and hasattr(trunk, "blocks") and hasattr(trunk, "patch_embed"):
        has_class_token = getattr(trunk, "cls_token", None) is not None
        leading = getattr(trunk, "num_prefix_tokens", int(has_class_token))
        patches = getattr(trunk.patch_embed, "num_patches", None) or 256
        return trunk.blocks, Tokens(leading, has_class_token, patches)
    stages = getattr(trunk, "stages", ())
    if channels_first and stages and all(hasattr(stage, "blocks") for stage in stages):
        return [block for stage in stages for block in stage.blocks], None
    if isinstance(trunk, timm.models.ResNet):
        return [*trunk.layer1, *trunk.layer2, *trunk.layer3, *trunk.layer4], None
    raise FeatcacheError(
        f"featcache cannot read the layers of a {type(trunk).__name__}. Of timm's families it knows "
        "ViT, ConvNeXt and ResNet."
    )
