"""Decodes images in parallel with the encoder, and yields their features batch by batch."""

import os
import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from featcache.console import progress
from featcache.encoder.image import ImageTower
from featcache.errors import FeatcacheError, UnreadableImageError
from featcache.pixels.loader import PixelLoader
from featcache.store.container import all_finite
from featcache.store.parts import RowKey

MOST_WORKERS = 16


class Job(NamedTuple):
    """An image, and the views of it to encode."""

    path: str
    sha256: str
    views: Sequence[int]


class Decoded(NamedTuple):
    keys: list[RowKey]
    pictures: Tensor
    unreadable: dict[str, str]
    rows_asked: int
    error: str = ""


class Encoded(NamedTuple):
    """`unreadable` maps the hashes that gave no row to the reason."""

    keys: list[RowKey]
    features: np.ndarray
    unreadable: dict[str, str]


@dataclass
class Timing:
    rows: int = 0
    seconds: float = 0.0
    waiting_for_pictures: float = 0.0

    def verdict(self) -> str:
        share = self.waiting_for_pictures / self.seconds
        limit = (
            "decoding (raise --workers, or use faster storage)" if share > 0.2 else "the encoder"
        )
        return (
            f"{self.rows / self.seconds:,.1f} images/s. The limit was {limit}: "
            f"{share:.0%} of the time went in waiting for pictures."
        )


@dataclass
class _Batches(Dataset[Decoded]):
    loader: PixelLoader
    batches: list[list[Job]] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, index: int) -> Decoded:
        keys: list[RowKey] = []
        pictures, unreadable = [], {}
        for job in self.batches[index]:
            try:
                pictures += self.loader.inputs(*job)
            except UnreadableImageError as error:
                unreadable[job.sha256] = str(error)
            except FeatcacheError as error:  # raised in a worker, it would gain a traceback
                return Decoded([], torch.empty(0), {}, 0, str(error))
            else:
                keys += [(job.sha256, view) for view in job.views]
        stacked = torch.from_numpy(np.stack(pictures)) if pictures else torch.empty(0)
        return Decoded(
            keys, stacked, unreadable, sum(len(job.views) for job in self.batches[index])
        )


def encode_jobs(
    jobs: Sequence[Job], loader: PixelLoader, tower: ImageTower, workers: int | None, timing: Timing
) -> Generator[Encoded, None, None]:
    """Each batch is queued before the one before it is fetched, so that a GPU never idles."""
    asked = time.monotonic()
    started = asked - timing.seconds
    behind: deque[tuple[Decoded, Callable[[], np.ndarray]]] = deque()
    with progress("Encoding", sum(len(job.views) for job in jobs), "images") as advance:

        def finish_oldest() -> Encoded:
            decoded, result = behind.popleft()
            features = result()
            _refuse_non_finite(features, decoded.keys, jobs, tower.precision)
            advance(decoded.rows_asked)
            # Both at once, since a rival run can end this pass after any batch.
            timing.rows, timing.seconds = timing.rows + len(features), time.monotonic() - started
            return Encoded(decoded.keys, features, decoded.unreadable)

        for decoded in _decode(_Batches(loader, _batched(jobs, tower.batch_size)), tower, workers):
            timing.waiting_for_pictures += time.monotonic() - asked
            if decoded.error:
                raise FeatcacheError(decoded.error)
            behind.append((decoded, tower.start(decoded.pictures) if decoded.keys else _no_rows))
            if len(behind) > (tower.device.type == "cuda"):
                yield finish_oldest()
            asked = time.monotonic()
        if behind:
            yield finish_oldest()


def _no_rows() -> np.ndarray:
    return np.empty((0, 0), np.float16)


def _batched(jobs: Sequence[Job], size: int) -> list[list[Job]]:
    """About `size` rows a batch. An image's views stay together, so that it is decoded once."""
    batches: list[list[Job]] = []
    rows = size
    for job in jobs:
        if rows + len(job.views) > size:
            batches.append([])
            rows = 0
        batches[-1].append(job)
        rows += len(job.views)
    return batches


def _decode(batches: _Batches, tower: ImageTower, workers: int | None) -> Iterator[Decoded]:
    on_cuda = tower.device.type == "cuda"
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    cores = max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    count = workers or min(cores, MOST_WORKERS)
    # Only processes keep up with a GPU. Elsewhere than on Linux they would run the caller's
    # script again, so there, and for a CPU's slow encoder, threads decode.
    if sys.platform == "linux" and (on_cuda or workers):
        yield from DataLoader(
            batches,
            batch_size=None,
            collate_fn=lambda decoded: decoded,
            num_workers=count,
            pin_memory=on_cuda,
            multiprocessing_context="fork",
        )
        return
    threads = ThreadPoolExecutor(count)
    ahead: deque[Future[Decoded]] = deque()
    try:
        for index in range(len(batches)):
            ahead.append(threads.submit(batches.__getitem__, index))
            if len(ahead) > 2 * count:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def _refuse_non_finite(
    features: np.ndarray, keys: list[RowKey], jobs: Sequence[Job], precision: str
) -> None:
    if not all_finite(features):
        sha256 = keys[int(np.isfinite(features).all(1).argmin())][0]
        path = next(job.path for job in jobs if job.sha256 == sha256)
        fix = "Check the weights." if precision == "float32" else "Try --precision float32."
        raise FeatcacheError(f"{path}: the model's features are not finite in float16. {fix}")
