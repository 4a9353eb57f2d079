"""A cache of any size. As in a real one, the classes overlap, and the layers say much the same."""

import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import torch

from featcache.extraction.arrays import encoder_from_elsewhere
from featcache.records import CacheHeader, ClassName, DatasetInfo, EncoderInfo, PromptInfo
from featcache.store import contents
from featcache.store.cache import EmbeddedPrompts
from featcache.store.contents import Block, Contents
from featcache.table.table import Table

RESNET_50 = {"embedding": 1024} | {
    f"block{n:02d}/mean": width
    for n, width in enumerate([256] * 3 + [512] * 4 + [1024] * 6 + [2048] * 3, 1)
}
VIT_B = {"embedding": 512} | {
    f"block{n:02d}/{kind}": 768 for n in range(1, 13) for kind in ("cls", "mean")
}
FACTORS, CLASS_SPREAD, NOISE = 256, 0.35, 0.5


def encoder_of(layers: Mapping[str, int]) -> EncoderInfo:
    return encoder_from_elsewhere("made up", dict(layers)).model_copy(update={"has_text": True})


def write_cache(
    path: Path,
    layers: Mapping[str, int],
    classes: int,
    train: int,
    test: int,
    labelled: bool = True,
    first: int = 0,
) -> Path:
    """`train` and `test` are images per class. They are named by number, from `first`."""
    generator = torch.Generator().manual_seed(0)
    labels = np.arange(classes * (train + test)) % classes
    names = np.array([str(first + row) for row in range(len(labels))], object)
    hashes = np.array([hashlib.sha256(name.encode()).hexdigest() for name in names], object)
    split = np.array(["train"] * classes * train + ["test"] * classes * test, object)
    label_names = [str(label) if labelled else "" for label in labels]
    images = Table.of(names, label=label_names, split=split).with_hashes(hashes)
    centres = CLASS_SPREAD * torch.randn(classes, FACTORS, generator=generator)
    factors = centres[labels] + torch.randn(len(labels), FACTORS, generator=generator)
    strengths = torch.arange(1, FACTORS + 1).rsqrt()[:, None]
    loadings = {
        layer: strengths * torch.randn(FACTORS, width, generator=generator)
        for layer, width in layers.items()
    }
    text = (centres + torch.randn(centres.shape, generator=generator)) @ loadings["embedding"]
    class_names = np.array([str(label) for label in range(classes)], object)
    sentences = EmbeddedPrompts(class_names, np.arange(classes), np.full(classes, -1), text.numpy())
    prompts = dict.fromkeys(("templates", "negative"), sentences)
    header = CacheHeader(
        dataset=DatasetInfo(
            name=path.stem, classes=[ClassName(label=n, wording=n) for n in class_names]
        ),
        encoder=encoder_of(layers),
        prompts=dict.fromkeys(prompts, PromptInfo(origin="default")),
    )

    def blocks() -> Iterator[Block]:
        for layer, width in layers.items():
            for rows in torch.arange(len(labels)).split(2048):
                values = torch.randn(len(rows), width, generator=generator).mul_(NOISE)
                values.addmm_(factors[rows], loadings[layer]).add_(2)
                yield Block(f"visual/{layer}", rows.numpy(), values.half().numpy())

    contents.write_cache(path, Contents(header, images, prompts=prompts), blocks())
    return path
