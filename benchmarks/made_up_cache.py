"""A cache of any size, filled with a cloud of features a class."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch

from featcache.catalogue.table import ImageTable
from featcache.records import CacheHeader, ClassName, DatasetInfo, EncoderInfo, PromptInfo
from featcache.sharing.arrays import encoder_from_elsewhere
from featcache.store.cache import NO_VIEWS, EmbeddedPrompts, cache_arrays
from featcache.store.writer import new_container

RESNET_50 = {"embedding": 1024} | {
    f"block{n:02d}/mean": width
    for n, width in enumerate([256] * 3 + [512] * 4 + [1024] * 6 + [2048] * 3, 1)
}
VIT_B = {"embedding": 512} | {
    f"block{n:02d}/{kind}": 768 for n in range(1, 13) for kind in ("cls", "mean")
}
SPREAD = 4.0


def encoder_of(layers: Mapping[str, int]) -> EncoderInfo:
    return encoder_from_elsewhere("made up", dict(layers)).model_copy(update={"has_text": True})


def write_cache(
    path: Path,
    layers: Mapping[str, int],
    classes: int,
    train: int,
    test: int,
    labelled: bool = True,
) -> Path:
    """`train` and `test` are images per class."""
    generator = torch.Generator().manual_seed(0)
    labels = np.arange(classes * (train + test)) % classes
    names = np.array([str(row) for row in range(len(labels))], object)
    hashes = np.array([hashlib.sha256(name.encode()).hexdigest() for name in names], object)
    split = np.array(["train"] * classes * train + ["test"] * classes * test, object)
    images = ImageTable(
        names, hashes, np.where(labelled, labels, -1), split, np.full(len(labels), "", object)
    )
    centres = {
        layer: torch.randn(classes, width, generator=generator) for layer, width in layers.items()
    }
    text = centres["embedding"] + SPREAD * torch.randn(
        classes, layers["embedding"], generator=generator
    )
    sentences = EmbeddedPrompts(
        names[:classes], np.arange(classes), np.full(classes, -1), text.numpy()
    )
    prompts = dict.fromkeys(("templates", "negative"), sentences)
    header = CacheHeader(
        dataset=DatasetInfo(
            name=path.stem, classes=[ClassName(label=n, wording=n) for n in names[:classes]]
        ),
        encoder=encoder_of(layers),
        prompts=dict.fromkeys(prompts, PromptInfo(origin="default")),
    )
    arrays = cache_arrays(layers, images, [], NO_VIEWS, prompts, {})
    with new_container(path, "cache", header, arrays) as writer:
        for layer, width in layers.items():
            for rows in torch.arange(len(labels)).split(2048):
                values = torch.randn(len(rows), width, generator=generator).mul_(SPREAD)
                values += centres[layer][labels[rows]] + 2
                writer.put(f"visual/{layer}", rows.numpy(), values.half().numpy())
    return path
