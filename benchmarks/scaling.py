"""Extraction's time and memory from 1,000 to 100,000 images, with a tiny tower."""

import io

import numpy as np
from PIL import Image

from benchmarks.measures import Bench, command, numbered_copies
from tests.support.towers import save_tiny_model

COUNTS = (10, 1_000, 10_000, 100_000)


def run(bench: Bench) -> None:
    model, folder = save_tiny_model("vit", bench.scratch / "tiny"), bench.scratch / "many"
    encoded = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)).save(
        encoded, "JPEG"
    )
    found = []
    for start, count in zip((0, *COUNTS), COUNTS, strict=False):
        numbered_copies([encoded.getvalue()], folder, range(start, count))
        options = ["--model", model, "--device", bench.device]
        found.append(command("extract", folder, "-o", bench.scratch / f"{count}.h5", *options))
        _show(f"{count:,} images", count, found[-1], found[0])
    shard = command(
        "extract", folder, "-o", bench.scratch / "shard.h5", *options, "--shard", "0/64"
    )
    _show(f"one shard of 64, of {COUNTS[-1]:,} images", COUNTS[-1], shard, found[0])


def _show(title: str, count: int, cost: tuple[float, int], start_up: tuple[float, int]) -> None:
    line = f"{title}: {cost[0]:.1f} s, {cost[1] / 1e6:,.0f} MB"
    if cost is not start_up:
        seconds, peak = ((ours - least) / count for ours, least in zip(cost, start_up, strict=True))
        line += f"; beyond start-up, {1000 * seconds:.2f} ms and {peak:,.0f} bytes an image"
    print(line, flush=True)
