"""What the benchmarks share: the baseline loop, the machine's peak, and timed commands."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import open_clip
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from featcache.sources.files import find_images

# The child reports its own peak: the one that wait4 gives starts from its parent's.
MEASURED_COMMAND = """
import atexit, re, sys, cli
def report():
    print(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1], file=open(target, "w"))
target = sys.argv.pop(1)
atexit.register(report)
cli.main()
"""


@dataclass
class Bench:
    device: torch.device
    scratch: Path
    given_images: Path | None
    given_cache: Path | None

    def seconds(self, work: Callable[[], object]) -> float:
        started = time.perf_counter()
        work()
        if self.device.type != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter() - started

    @cached_property
    def peak(self) -> float:
        """FLOP/s of the best of twenty large products; on a CPU, by torch's or NumPy's library."""
        size = 2048 if self.device.type == "cpu" else 8192
        square, out = (torch.randn(size, size, device=self.device) for _ in range(2))
        products = [lambda: torch.mm(square, square, out=out)]
        if self.device.type == "cpu":
            products.append(lambda: np.matmul(square.numpy(), square.numpy(), out=out.numpy()))
        return 2 * size**3 / min(self.seconds(product) for product in products for _ in range(20))

    @cached_property
    def images(self) -> Path:
        count, folder = (
            128 if self.device.type == "cpu" else 16_384,
            self.scratch / "photos" / "all",
        )
        folder.mkdir(parents=True)
        if self.given_images:
            for at, path in enumerate(find_images(self.given_images)[:count]):
                shutil.copy(self.given_images / path, folder / f"{at}{Path(path).suffix}")
        else:
            for at in range(count):
                blobs = np.random.default_rng(at).integers(0, 256, (47, 62, 3), np.uint8)
                Image.fromarray(blobs).resize((500, 375)).save(folder / f"{at}.jpg", quality=90)
        return folder.parent

    def baseline(self, architecture: str, *, tuned: bool = False) -> Callable[[], float]:
        """What users write: `encode_image` over a DataLoader. Each call gives its images a second.

        `tuned` is the GPU's opponent: float16 autocast, pinned memory and a worker a core.
        """
        model, _, preprocess = open_clip.create_model_and_transforms(
            f"{architecture}-quickgelu", "openai", device=self.device
        )
        workers = min(os.cpu_count() or 1, 16) if tuned else 0
        photos = ImageFolder(self.images, preprocess)
        loader = DataLoader(photos, batch_size=32, num_workers=workers, pin_memory=tuned)
        model.eval()

        @torch.no_grad()
        def loop(most_batches: int | None = None) -> None:
            for at, (batch, _) in enumerate(loader, 1):
                with torch.autocast(self.device.type, enabled=tuned):
                    model.encode_image(batch.to(self.device, non_blocking=True)).cpu()
                if at == most_batches:
                    return

        loop(most_batches=1)
        return lambda: len(photos) / self.seconds(loop)


def command(*arguments: object) -> tuple[float, int]:
    """Seconds, start-up included, and peak bytes of memory of one featcache command. Linux only."""
    with tempfile.NamedTemporaryFile("r") as peak:
        started = time.perf_counter()
        line = [sys.executable, "-c", MEASURED_COMMAND, peak.name, *map(str, arguments)]
        ran = subprocess.run(line, capture_output=True, text=True)
        if ran.returncode:
            raise RuntimeError(ran.stderr)
        return time.perf_counter() - started, 1024 * int(peak.read())
