"""Joining the parts of one shard and of 64, beside a plain copy of as many bytes."""

import hashlib
import os
import shutil
from pathlib import Path

import numpy as np

from benchmarks.made_up_cache import VIT_B, encoder_of
from benchmarks.measures import Bench
from featcache.extraction.inventory import Inventory
from featcache.rules import CLEAN, ViewRecipe
from featcache.store.parts import PartFolder, PartHeader, PartWriter
from featcache.store.writer import Reserved, new_container

ROWS, SHARDS, BATCH = 51_200, (1, 64), 200
ENCODER = encoder_of(VIT_B)
HEADER = PartHeader(identity=ENCODER.identity, recipe=ViewRecipe(), provenance=[])
KEYS = sorted((hashlib.sha256(b"%d" % row).hexdigest(), CLEAN) for row in range(ROWS))


def run(bench: Bench) -> None:
    for shards in SHARDS:
        _measure(bench, shards)


def _measure(bench: Bench, shards: int) -> None:
    output, copy = bench.scratch / "joined.h5", bench.scratch / "copy.h5"
    folder = PartFolder(output)
    features = np.random.default_rng(0).random((BATCH, sum(VIT_B.values()))).astype(np.float16)
    for own in (KEYS[index::shards] for index in range(shards)):
        with PartWriter(folder, features.shape[1], lambda: HEADER) as parts:
            for start in range(0, len(own), BATCH):
                parts.add(own[start : start + BATCH], features)
    ours = bench.seconds(lambda: _join(folder, output))
    folder.remove(folder.parts())
    plain, size = bench.seconds(lambda: _copy(output, copy)), output.stat().st_size
    print(
        f"from {shards}: {ours:.1f} s for {size / 1e9:.1f} GB, or {size / ours / 1e6:.0f} MB/s; "
        f"{ours / plain:.1f} times a plain copy's {plain:.1f} s",
        flush=True,
    )
    output.unlink()
    copy.unlink()


def _join(folder: PartFolder, output: Path) -> None:
    inventory = Inventory(folder, None, ENCODER, HEADER.recipe)
    arrays = {layer: Reserved((ROWS, width)) for layer, width in VIT_B.items()}
    with new_container(output, "cache", HEADER, arrays) as writer:
        for layer, rows, features in inventory.copy(KEYS):
            writer.put(layer, rows, features)


def _copy(source: Path, target: Path) -> None:
    with shutil.copyfile(source, target).open("rb") as file:
        os.fsync(file.fileno())
