"""The image tower on its device: uint8 pictures in, every tap out as float16."""

import math
import platform
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from open_clip.transformer import VisionTransformer
from torch import Tensor

from featcache.console import say
from featcache.encoder.fusing import fuse
from featcache.encoder.packing import pack
from featcache.encoder.towers import tapped_forward
from featcache.errors import FeatcacheError
from featcache.kernels import has_kernels
from featcache.pixels.rules import Preprocessing
from featcache.store.header import Provenance

PRECISIONS = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
BATCH_SIZES = {"mps": 32, "cuda": 256}
# A CPU is fastest while a batch's activations stay in its cache.
CPU_IMAGES_PER_THREAD, CPU_TOKENS_PER_THREAD, LARGEST_CPU_BATCH = 2, 400, 32
IMAGES_COMPARED = 8
LIBRARIES = ("featcache", "torch", "open_clip_torch", "timm", "pillow", "pydicom", "h5py")


def pick_precision(name: str | None, device: torch.device) -> str:
    if name in (None, "auto"):
        return "float16" if device.type == "cuda" else "float32"
    if name not in PRECISIONS:
        raise FeatcacheError(f"--precision {name}: use auto, {', '.join(PRECISIONS)}.")
    return str(name)


def _usual_batch_size(tower: Any, device: torch.device) -> int:
    if device.type != "cpu":
        return BATCH_SIZES[device.type]
    images = CPU_IMAGES_PER_THREAD
    if isinstance(tower, VisionTransformer):  # few patches need more images to fill a product
        images = max(images, CPU_TOKENS_PER_THREAD // math.prod(tower.grid_size))
    return min(images * torch.get_num_threads(), LARGEST_CPU_BATCH)


class ImageTower:
    def __init__(
        self,
        tower: Any,
        preprocessing: Preprocessing,
        device: torch.device,
        precision: str,
        batch_size: int | None = None,
    ) -> None:
        self.device, self.precision = device, precision
        self.batch_size = batch_size or _usual_batch_size(tower, device)
        self._lowest_cosine: float | None = None
        if device.type == "cuda":  # or every rank would pin its memory through the first GPU
            torch.cuda.set_device(device)
        fuse(tower)
        self._tower = tower.to(device, memory_format=torch.channels_last)
        self._prepared = self._packed = False
        self._mean, self._std = (
            255 * torch.tensor(values, device=device)[:, None, None]
            for values in (preprocessing.mean, preprocessing.std)
        )
        self._upload = torch.cuda.Stream(device) if device.type == "cuda" else None

    @property
    def provenance(self) -> Provenance:
        """Complete once a batch has been started."""
        on_cuda = self.device.type == "cuda"
        return Provenance(
            precision=self.precision,
            device=torch.cuda.get_device_name(self.device) if on_cuda else self.device.type,
            lowest_cosine_to_float32=self._lowest_cosine,
            versions={"python": platform.python_version()} | {n: version(n) for n in LIBRARIES},
        )

    @torch.inference_mode()
    def start(self, pictures: Tensor) -> Callable[[], np.ndarray]:
        """Queue uint8 [batch, height, width, 3]. The result waits for [batch, all taps' widths]."""
        if self._upload is None:
            features = self.encode(pictures.to(self.device)).cpu()
            return features.numpy
        computing = torch.cuda.current_stream(self.device)
        with torch.cuda.stream(self._upload):
            pictures = pictures.to(self.device, non_blocking=True)
        computing.wait_stream(self._upload)
        pictures.record_stream(computing)
        features = self.encode(pictures).to("cpu", non_blocking=True)
        copied = computing.record_event()

        def result() -> np.ndarray:
            copied.synchronize()
            return features.numpy().copy()  # frees the pinned buffer

        return result

    @torch.inference_mode()
    def encode(self, pictures: Tensor) -> Tensor:
        """The same for pictures on the device. Halves the batch size while memory runs out."""
        while True:
            try:
                if not self._prepared:
                    self._prepare(pictures[: min(IMAGES_COMPARED, self.batch_size)])
                batches = [
                    self._taps(batch, self.precision) for batch in pictures.split(self.batch_size)
                ]
                return torch.cat([torch.cat(taps, 1).half() for taps in batches])
            except torch.OutOfMemoryError:
                if self.batch_size == 1:
                    raise FeatcacheError(
                        f"{self.device} has too little free memory for one image. Try --device cpu."
                    ) from None
                self.batch_size = max(1, min(self.batch_size, len(pictures)) // 2)
                say(f"Out of memory; going on in batches of {self.batch_size}.")

    def _taps(self, pictures: Tensor, precision: str) -> list[Tensor]:
        pixels = (pictures.permute(0, 3, 1, 2) - self._mean).div_(self._std)
        reduced = precision != "float32" and not self._packed
        with (
            torch.autocast(self.device.type, PRECISIONS[precision] if reduced else None, reduced),
            # By default, cuDNN rounds a float32 convolution's inputs as float16 would.
            torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
        ):
            return list(tapped_forward(self._tower, pixels).values())

    def _prepare(self, sample: Tensor) -> None:
        """Packing comes this late since it gives up the float32 weights that a comparison needs."""
        exact = [] if self.precision == "float32" else self._taps(sample, "float32")
        if has_kernels(self.device, PRECISIONS[self.precision]):
            pack(self._tower, PRECISIONS[self.precision])
            self._packed = True
        if exact:
            self._compare(self._taps(sample, self.precision), exact)
        self._prepared = True

    def _compare(self, reduced: list[Tensor], exact: list[Tensor]) -> None:
        pairs = zip(reduced, exact, strict=True)
        lowest = torch.stack([torch.cosine_similarity(a, b).min() for a, b in pairs]).min()
        self._lowest_cosine = round(float(lowest.nan_to_num(0)), 6)
        say(
            f"{self.precision} against float32 on the first {len(exact[0])} images: "
            f"the lowest cosine over all layers is {self._lowest_cosine:.6f}."
        )
