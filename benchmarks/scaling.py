"""Extraction's time and memory from 1,000 to 100,000 images, with a tiny tower."""

import io

import numpy as np
from PIL import Image

from benchmarks.measures import Bench, command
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
        for at in range(start, count):
            (folder / f"class{at % 10}").mkdir(parents=True, exist_ok=True)
            # Bytes after a JPEG's end give each file a hash of its own.
            (folder / f"class{at % 10}" / f"{at}.jpg").write_bytes(encoded.getvalue() + b"%d" % at)
        output = bench.scratch / f"{count}.h5"
        found.append(
            command("extract", folder, "-o", output, "--model", model, "--device", bench.device)
        )
        seconds, peak = (value - first for value, first in zip(found[-1], found[0], strict=True))
        line = f"{count:,} images: {found[-1][0]:.1f} s, {found[-1][1] / 1e6:,.0f} MB"
        extra = f"; beyond start-up, {1000 * seconds / count:.2f} ms and {peak / count:,.0f} bytes an image"
        print(line + extra * (count > COUNTS[0]), flush=True)
