"""What the benchmarks share: the images, the machine's peak, and timed work."""

import io
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.made_up_cache import RESNET_50, write_cache
from featcache.encoder.runner import PRECISIONS
from featcache.kernels import Linear, has_kernels
from featcache.sources.layouts.files import find_images

# Rivals take turns, so that a noisy neighbour slows them alike.
ROUNDS = 3
IMAGES_ON_A_CPU, IMAGES_ON_A_GPU = 512, 65_536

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
    against: Path | None = None
    _peaks: dict[str, float] = field(default_factory=dict)

    def seconds(self, work: Callable[[], object]) -> float:
        started = time.perf_counter()
        work()
        if self.device.type != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter() - started

    @property
    def adapting_device(self) -> str:
        return "cpu" if self.device.type == "mps" else str(self.device)

    @property
    def has_bfloat16(self) -> bool:
        """oneDNN also runs it where it has to be emulated, which gains nothing."""
        native = torch.cpu._is_avx512_bf16_supported()
        return native and has_kernels(self.device, torch.bfloat16)

    def peak(self, precision: str = "float32") -> float:
        """FLOP/s of the best of twenty large products, by the fastest library at hand."""
        if precision not in self._peaks:
            size, dtype = 2048 if self.device.type == "cpu" else 8192, PRECISIONS[precision]
            square = torch.randn(size, size, device=self.device, dtype=dtype)
            products = [lambda: square @ square]
            if has_kernels(self.device, dtype):
                products.append(partial(Linear(square, None, dtype), square))
            if self.device.type == "cpu" and dtype == torch.float32:
                products.append(lambda: square.numpy() @ square.numpy())
            best = min(self.seconds(product) for product in products for _ in range(20))
            self._peaks[precision] = 2 * size**3 / best
        return self._peaks[precision]

    @cached_property
    def images(self) -> Path:
        count = IMAGES_ON_A_CPU if self.device.type == "cpu" else IMAGES_ON_A_GPU
        if self.given_images:
            paths = find_images(self.given_images)[:count]
            pictures = [(self.given_images / path).read_bytes() for path in paths]
        else:
            pictures = list(map(_made_up_photograph, range(IMAGES_ON_A_CPU)))
        numbered_copies(pictures, self.scratch / "photos", range(count))
        return self.scratch / "photos"

    @cached_property
    def eurosat(self) -> Path:
        return self.given_cache or write_cache(self.scratch / "shape.h5", RESNET_50, 10, 100, 810)

    def afresh(self, work: Callable[..., float], *arguments: object) -> float:
        """work(self, *arguments) in a new process. A heap that earlier work has grown spares the
        baseline its page faults, which no user's script is spared.
        """
        _ = self.images  # made here, once
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(work, self, *arguments).result()


def _made_up_photograph(seed: int) -> bytes:
    blobs = np.random.default_rng(seed).integers(0, 256, (47, 62, 3), np.uint8)
    Image.fromarray(blobs).resize((500, 375)).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def numbered_copies(pictures: list[bytes], folder: Path, numbers: range) -> None:
    """In ten class folders. Bytes after a picture's end give each file a hash of its own."""
    for label in range(10):
        (folder / f"class{label}").mkdir(parents=True, exist_ok=True)
    for at in numbers:
        path = folder / f"class{at % 10}" / f"{at}.jpg"
        path.write_bytes(pictures[at % len(pictures)] + b"%d" % at)


def spread(values: list[float], form: str) -> str:
    return f"{statistics.median(values):{form}} (from {min(values):{form}} to {max(values):{form}})"


def importing(library: str = "torch") -> float:
    """Seconds for a process that does nothing else. torch's are the unit of start-up."""
    started = time.perf_counter()
    subprocess.run([sys.executable, "-c", f"import {library}"], check=True)
    return time.perf_counter() - started


@contextmanager
def busy_core() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
        try:
            yield
        finally:
            other.kill()


def command(*arguments: object, checkout: Path | None = None) -> tuple[float, int]:
    """Seconds, start-up included, and peak bytes of memory of one featcache command. Linux only."""
    with tempfile.NamedTemporaryFile("r") as peak:
        started = time.perf_counter()
        line = [sys.executable, "-c", MEASURED_COMMAND, peak.name, *map(str, arguments)]
        ran = subprocess.run(line, capture_output=True, text=True, cwd=checkout)
        if ran.returncode:
            raise RuntimeError(ran.stderr)
        return time.perf_counter() - started, 1024 * int(peak.read())
