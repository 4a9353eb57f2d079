"""A cache of any size, filled with a cloud of features a class."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch

from adapters.episodes.synthetic import SyntheticSet
from featcache.catalogue.table import ImageTable
from featcache.store.cache import EmbeddedPrompts, ViewIndex, cache_arrays
from featcache.store.header import CacheHeader, ClassName, DatasetInfo, PromptInfo
from featcache.store.writer import new_container

RESNET_50 = {"embedding": 1024} | {
    f"block{n:02d}/mean": width
    for n, width in enumerate([256] * 3 + [512] * 4 + [1024] * 6 + [2048] * 3, 1)
}
VIT_B = {"embedding": 512} | {
    f"block{n:02d}/{kind}": 768 for n in range(1, 13) for kind in ("cls", "mean")
}
SPREAD = 4.0


def write_cache(path: Path, taps: Mapping[str, int], classes: int, train: int, test: int) -> Path:
    """`train` and `test` are images a class."""
    generator = torch.Generator().manual_seed(0)
    labels = np.arange(classes * (train + test)) % classes
    names = np.array([str(row) for row in range(len(labels))], object)
    hashes = np.array([hashlib.sha256(name.encode()).hexdigest() for name in names], object)
    split = np.array(["train"] * classes * train + ["test"] * classes * test, object)
    images = ImageTable(names, hashes, labels, split, np.full(len(labels), "", object))
    centres = {tap: torch.randn(classes, width, generator=generator) for tap, width in taps.items()}
    text = centres["embedding"] + SPREAD * torch.randn(
        classes, taps["embedding"], generator=generator
    )
    sentences = EmbeddedPrompts(
        names[:classes], np.arange(classes), np.full(classes, -1), text.numpy()
    )
    prompts = dict.fromkeys(("templates", "negative"), sentences)
    header = CacheHeader(
        dataset=DatasetInfo(
            name=path.stem, classes=[ClassName(label=n, wording=n) for n in names[:classes]]
        ),
        encoder=SyntheticSet(2).encoder.model_copy(update={"taps": dict(taps)}),
        prompts=dict.fromkeys(prompts, PromptInfo(origin="default")),
    )
    arrays = cache_arrays(taps, images, [], ViewIndex(np.empty(0), np.empty(0)), prompts, {})
    with new_container(path, "cache", header, arrays) as writer:
        for tap, width in taps.items():
            for rows in torch.arange(len(labels)).split(2048):
                values = torch.randn(len(rows), width, generator=generator).mul_(SPREAD)
                values += centres[tap][labels[rows]] + 2
                writer.put(f"visual/{tap}", rows.numpy(), values.half().numpy())
    return path
