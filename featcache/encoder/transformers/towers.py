"""transformers' networks as image and text towers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from featcache.encoder.blocks import Affine, BlockParts, pack_blocks
from featcache.encoder.text import TextTower
from featcache.encoder.tower import Tokens, Tower


class _Embedding(nn.Module):
    """A trunk's pooled output, or its class token if it has no pooler; then any projection."""

    def __init__(self, trunk: nn.Module, projection: nn.Module | None) -> None:
        super().__init__()
        self.trunk, self.projection = trunk, projection

    def forward(self, inputs: Tensor) -> Tensor:
        output = self.trunk(inputs, return_dict=True)
        pooled = output.pooler_output
        pooled = output.last_hidden_state[:, 0] if pooled is None else pooled.flatten(1)
        return pooled if self.projection is None else self.projection(pooled)


class _ImageTower(Tower):
    def projection(self) -> tuple[Tensor, Tensor | None] | None:
        linear = self.network.projection
        return None if linear is None else (linear.weight.T, linear.bias)


class _DinoTower(_ImageTower):
    def pack(self, dtype: torch.dtype) -> None:
        assert self.tokens
        heads = self.network.trunk.config.num_attention_heads
        pack_blocks(self.blocks, partial(_parts_of_dino, heads=heads), dtype, self.tokens.leading)


def _parts_of_dino(block: Any, heads: int) -> BlockParts:
    # Releases name the attention's layers differently, but keep their order.
    *inward, outward = (each for each in block.attention.modules() if isinstance(each, nn.Linear))
    weights, biases = zip(*map(Affine.of, inward), strict=True)
    return BlockParts(
        norms=(block.norm1, block.norm2),
        heads=heads,
        into_attention=Affine(torch.cat(weights), torch.cat(biases)),
        out_of_attention=Affine.of(outward, block.layer_scale1.lambda1),
        widen=Affine.of(block.mlp.fc1),
        activation=nn.GELU(),
        narrow=Affine.of(block.mlp.fc2, block.layer_scale2.lambda1),
    )


def image_tower(network: Any, size: tuple[int, int]) -> Tower:
    """size: of the input, which need not be the one that the configuration states."""
    trunk = getattr(network, "vision_model", network)
    embedding = _Embedding(trunk, getattr(network, "visual_projection", None))
    config, family = trunk.config, network.config.model_type
    if family == "resnet":
        blocks = [block for stage in trunk.encoder.stages for block in stage.layers]
        return _ImageTower(embedding, blocks, None)
    # Releases name the list of blocks differently, but there is only one.
    block_list: Any = next(
        module for module in trunk.modules() if isinstance(module, nn.ModuleList)
    )
    has_class_token = family != "siglip"
    leading = has_class_token + getattr(config, "num_register_tokens", 0)
    patches = size[0] * size[1] // config.patch_size**2
    is_usual_dino = (
        family.startswith("dinov2")
        and config.hidden_act == "gelu"
        and config.qkv_bias
        and not config.use_swiglu_ffn
    )
    kind = _DinoTower if is_usual_dino else _ImageTower
    return kind(embedding, block_list, Tokens(leading, has_class_token, patches))


class TransformersText(TextTower):
    def __init__(self, network: Any, load_tokenizer: Callable[[], Any], name: str) -> None:
        trunk = network.text_model
        # SigLIP reads its last position, so it needs all of the padding that it was trained with.
        self._padding = "max_length" if network.config.model_type == "siglip" else "longest"
        embedding = _Embedding(trunk, getattr(network, "text_projection", None))
        super().__init__(embedding, trunk.embeddings.token_embedding, load_tokenizer, name)

    @property
    def context_length(self) -> int:
        return self.network.trunk.config.max_position_embeddings

    def tokenize(self, sentences: Sequence[str]) -> Tensor:
        encoded = self.tokenizer(
            list(sentences),
            padding=self._padding,
            truncation=True,
            max_length=self.context_length,
            return_tensors="pt",
        )
        return encoded["input_ids"].to(self.device)

    def _encode_tokens(self, tokens: Tensor) -> Tensor:
        return self.network(tokens)
