"""An image tower on its device: uint8 pictures in, every layer out as float16."""

import logging
import platform
import threading
from collections.abc import Callable, Sequence
from importlib.metadata import version

import numpy as np
import torch
from torch import Tensor

from featcache.devices import device_name, exact_float32, reuse_freed_memory
from featcache.encoder.tower import Tower
from featcache.errors import FeatcacheError
from featcache.kernels import has_kernels
from featcache.lanes import LANES, lanes_available, side_by_side
from featcache.records import Provenance
from featcache.rules import Preprocessing

log = logging.getLogger(__name__)

PRECISIONS = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
CUDA_BATCH, OTHER_ACCELERATORS_BATCH = 256, 32
# On a CPU, enough rows to pay for reading the weights, and few enough to reuse their memory.
CPU_IMAGES_PER_THREAD, CPU_TOKENS_PER_THREAD, LARGEST_CPU_BATCH = 4, 800, 32
IMAGES_COMPARED = 8
LIBRARIES = (
    "featcache",
    "torch",
    "open_clip_torch",
    "timm",
    "transformers",
    "pillow",
    "pydicom",
    "h5py",
)
# Only CUDA has an exception of its own for this.
OUT_OF_MEMORY = ("out of memory", "invalid buffer size", "can't allocate memory")


def pick_precision(name: str | None, device: torch.device) -> str:
    if name in (None, "auto"):
        return "float16" if device.type == "cuda" else "float32"
    if name not in PRECISIONS:
        raise FeatcacheError(f"`precision={name}`: use auto, {', '.join(PRECISIONS)}.")
    return str(name)


class TowerRunner:
    """It rewrites the tower for speed, so make one for each tower."""

    def __init__(
        self,
        tower: Tower,
        preprocessing: Preprocessing,
        device: torch.device,
        precision: str,
        batch_size: int | None = None,
    ) -> None:
        self.device, self.precision, self.queued = device, precision, device.type != "cpu"
        self.batch_size = batch_size or _usual_batch_size(tower, device)
        self._lowest_cosine: float | None = None
        self._prepared = self._packed = False
        self._tower = tower
        # The first batch rewrites the tower, and any batch may lower the batch size.
        self._in_use = threading.Lock()
        reuse_freed_memory()
        tower.fuse()
        tower.network.to(device, memory_format=torch.channels_last)
        self._mean = 255 * torch.tensor(preprocessing.mean).to(device)[:, None, None]
        self._std = 255 * torch.tensor(preprocessing.std).to(device)[:, None, None]
        self._upload = torch.cuda.Stream(device) if device.type == "cuda" else None

    @property
    def provenance(self) -> Provenance:
        return Provenance(
            precision=self.precision,
            device=device_name(self.device),
            lowest_cosine_to_float32=self._lowest_cosine,
            versions={"python": platform.python_version()} | {n: version(n) for n in LIBRARIES},
        )

    def start(self, pictures: Sequence[np.ndarray]) -> Callable[[], np.ndarray]:
        if self._upload is not None:
            # Or every rank would pin through the first GPU.
            with self._in_use, torch.cuda.device(self.device):
                return self._start_on_cuda(pictures, self._upload)
        with self._in_use:
            features = self.encode(torch.from_numpy(np.stack(pictures)).to(self.device))
        return lambda: features.cpu().numpy()

    @torch.no_grad()
    @exact_float32()
    def encode(self, pictures: Tensor) -> Tensor:
        """The same for a batch on the device. Halves the batch size while memory runs out."""
        while True:
            try:
                if not self._prepared:
                    self._prepare(pictures[: min(IMAGES_COMPARED, self.batch_size)])
                return torch.cat(list(map(self._rows, pictures.split(self.batch_size))))
            except RuntimeError as error:
                said_so = any(words in str(error).lower() for words in OUT_OF_MEMORY)
                if not (said_so or isinstance(error, torch.OutOfMemoryError)):
                    raise
                if self.batch_size == 1:
                    raise FeatcacheError(
                        f"{self.device} has too little free memory for one image. Try `device=cpu`."
                    ) from None
                self.batch_size = max(1, min(self.batch_size, len(pictures)) // 2)
                log.info(f"Out of memory; going on in batches of {self.batch_size}.")

    @torch.no_grad()
    @exact_float32()
    def maps(self, pictures: Tensor, blocks: Sequence[int]) -> list[Tensor]:
        """`Tower.maps`, as float16. Packing drops some tokens, so never mix this with `encode`."""
        maps = self._tower.maps(self._pixels(pictures.to(self.device)), blocks)
        return [values.half() for values in maps]

    def _start_on_cuda(
        self, pictures: Sequence[np.ndarray], upload: torch.cuda.Stream
    ) -> Callable[[], np.ndarray]:
        """The copy to the GPU has a stream of its own, so it overlaps the batch before."""
        pinned = torch.empty(len(pictures), *pictures[0].shape, dtype=torch.uint8, pin_memory=True)
        np.stack(pictures, out=pinned.numpy())
        computing = torch.cuda.current_stream()
        with torch.cuda.stream(upload):
            batch = pinned.to(self.device, non_blocking=True)
        computing.wait_stream(upload)
        batch.record_stream(computing)
        features = self.encode(batch).to("cpu", non_blocking=True)
        copied = computing.record_event()

        def result() -> np.ndarray:
            copied.synchronize()
            return features.numpy().copy()  # frees the pinned buffer

        return result

    def _rows(self, pictures: Tensor) -> Tensor:
        def rows_of(some: Tensor) -> Tensor:
            return torch.cat(self._layers(some, self.precision), 1).half()

        if self.queued or len(pictures) % LANES:  # with uneven halves, a lane would stand idle
            return rows_of(pictures)
        return torch.cat(list(side_by_side(rows_of, pictures.chunk(lanes_available()))))

    def _pixels(self, pictures: Tensor) -> Tensor:
        return (pictures.permute(0, 3, 1, 2) - self._mean).div_(self._std)

    def _layers(self, pictures: Tensor, precision: str) -> list[Tensor]:
        pixels = self._pixels(pictures)
        reduced = precision != "float32" and not self._packed
        with torch.autocast(self.device.type, PRECISIONS[precision] if reduced else None, reduced):
            return list(self._tower.layers(pixels).values())

    def _prepare(self, sample: Tensor) -> None:
        """Packing comes this late since it gives up the float32 weights that a comparison needs."""
        compare = self.precision != "float32" and not self._packed
        exact = self._layers(sample, "float32") if compare else []
        if not self._packed and has_kernels(self.device, PRECISIONS[self.precision]):
            self._tower.pack(PRECISIONS[self.precision])
            self._packed = True
        if exact:
            pairs = zip(self._layers(sample, self.precision), exact, strict=True)
            lowest = torch.stack([torch.cosine_similarity(a, b).min() for a, b in pairs]).min()
            self._lowest_cosine = round(float(lowest.nan_to_num(0)), 6)
            log.info(
                f"{self.precision} against float32 on the first {len(sample)} images: "
                f"the lowest cosine over all layers is {self._lowest_cosine:.6f}."
            )
        self._prepared = True


def _usual_batch_size(tower: Tower, device: torch.device) -> int:
    if device.type != "cpu":
        return CUDA_BATCH if device.type == "cuda" else OTHER_ACCELERATORS_BATCH
    images = CPU_IMAGES_PER_THREAD
    if tower.tokens:  # few patches need more images to fill a product
        images = max(images, CPU_TOKENS_PER_THREAD // tower.tokens.patches)
    return min(images * torch.get_num_threads(), LARGEST_CPU_BATCH)
