"""The image tower on its device: uint8 pictures in, every tap out as float16."""

import platform
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from torch import Tensor

from featcache.console import say
from featcache.encoder.fusing import fuse
from featcache.encoder.packing import can_pack, pack
from featcache.encoder.towers import tapped_forward
from featcache.errors import FeatcacheError
from featcache.pixels.rules import Preprocessing
from featcache.store.header import Provenance

PRECISIONS = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
# A CPU is fastest while a batch's activations stay in its cache.
BATCH_SIZES = {"cpu": 8, "mps": 32, "cuda": 256}
CPU_TOKENS_PER_BATCH = 1600
IMAGES_COMPARED = 8
LIBRARIES = ("featcache", "torch", "open_clip_torch", "timm", "pillow", "pydicom", "h5py")


def pick_precision(name: str | None, device: torch.device) -> str:
    if name in (None, "auto"):
        return "float16" if device.type == "cuda" else "float32"
    if name not in PRECISIONS:
        raise FeatcacheError(f"--precision {name}: use auto, {', '.join(PRECISIONS)}.")
    return str(name)


def _usual_batch_size(tower: Any, device: torch.device) -> int:
    """A ViT with few patches needs more images to fill a matrix product."""
    if device.type == "cpu" and (grid := getattr(tower, "grid_size", None)):
        return min(max(CPU_TOKENS_PER_BATCH // (grid[0] * grid[1]), BATCH_SIZES["cpu"]), 32)
    return BATCH_SIZES[device.type]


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
        if can_pack(device, precision):
            pack(tower)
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
                if self.precision != "float32" and self._lowest_cosine is None:
                    self._compare_with_float32(pictures[: min(IMAGES_COMPARED, self.batch_size)])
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
        reduced = precision != "float32"
        with torch.autocast(self.device.type, PRECISIONS[precision] if reduced else None, reduced):
            return list(tapped_forward(self._tower, pixels).values())

    def _compare_with_float32(self, pictures: Tensor) -> None:
        pairs = zip(
            self._taps(pictures, self.precision), self._taps(pictures, "float32"), strict=True
        )
        lowest = torch.stack([torch.cosine_similarity(a, b).min() for a, b in pairs]).min()
        self._lowest_cosine = round(float(lowest.nan_to_num(0)), 6)
        say(
            f"{self.precision} against float32 on the first {len(pictures)} images: "
            f"the lowest cosine over all layers is {self._lowest_cosine:.6f}."
        )
