"""The one extraction loop: files are read, hashed and decoded while earlier ones are encoded."""

import time
from collections import deque
from collections.abc import Callable, Container, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from featcache.errors import FeatcacheError
from featcache.extraction.workers import read_all, usual_workers
from featcache.pixels.reader import Reader, Reading, Request
from featcache.records import Provenance
from featcache.reporting import progress
from featcache.store.container import all_finite
from featcache.store.parts import RowKey

# Starting a process takes longer than decoding this many files.
FEWEST_FILES_FOR_PROCESSES = 32


class Runner(Protocol):
    """What the extraction loop asks of a tower. If it is `queued`, `start` returns at once."""

    batch_size: int
    precision: str
    queued: bool

    @property
    def provenance(self) -> Provenance:
        """Complete once a batch has been started."""

    def start(self, pictures: Sequence[np.ndarray]) -> Callable[[], np.ndarray]:
        """pictures: uint8 [height, width, 3]. The result waits for [pictures, all layers' widths]."""


class Rows(NamedTuple):
    """features: float16 [keys, all layers' widths], of the encoder at that position."""

    encoder: int
    keys: list[RowKey]
    features: np.ndarray


@dataclass
class Timing:
    rows: int = 0
    seconds: float = 0.0
    waiting_for_pictures: float = 0.0
    waiting_for_disk: float = 0.0

    def verdict(self) -> str:
        pictures, disk = self.waiting_for_pictures, self.waiting_for_disk
        limit = "the encoder"
        if max(pictures, disk) > 0.2 * self.seconds:
            limit = "writing" if disk > pictures else "decoding (use more cores or faster storage)"
        return (
            f"{self.rows / self.seconds:,.1f} images/s. The limit was {limit}: "
            f"{pictures / self.seconds:.0%} of the time went in waiting for pictures."
        )


def encode_files(
    reader: Reader,
    requests: Sequence[Request],
    runners: Sequence[Runner],
    held: Sequence[Container[RowKey]],
    workers: int | None,
    timing: Timing,
) -> Generator[Reading | Rows, None, None]:
    """Yield each file's reading and, later, the rows that each encoder does not hold yet."""
    # Only processes keep up with a GPU. Beside a CPU's slow encoder, threads cost less.
    on_gpu = any(runner.queued for runner in runners)
    readings = read_all(
        reader,
        requests,
        workers or usual_workers(),
        processes=bool(workers) or (on_gpu and len(requests) >= FEWEST_FILES_FOR_PROCESSES),
        rows_ahead=max((runner.batch_size for runner in runners), default=0),
    )
    title = "Encoding" if runners else "Reading"
    with closing(readings), progress(title, len(requests), "files") as advance:
        for event in encode_readings(readings, runners, held, timing):
            if isinstance(event, Reading):
                advance(1)
            yield event


def encode_readings(
    readings: Iterator[Reading],
    runners: Sequence[Runner],
    held: Sequence[Container[RowKey]],
    timing: Timing,
) -> Iterator[Reading | Rows]:
    feeders = [_Feeder(at, runner, held[at]) for at, runner in enumerate(runners)]
    started = time.monotonic() - timing.seconds

    def counted(finished: Iterator[Rows]) -> Iterator[Rows]:
        for rows in finished:
            handed_over = time.monotonic()
            # Both at once, since a rival run can end this pass after any batch.
            timing.rows, timing.seconds = timing.rows + len(rows.keys), handed_over - started
            yield rows
            timing.waiting_for_disk += time.monotonic() - handed_over

    asked = time.monotonic()
    for reading in readings:
        timing.waiting_for_pictures += time.monotonic() - asked
        yield reading
        for feeder in feeders:
            yield from counted(feeder.add(reading))
        asked = time.monotonic()
    for feeder in feeders:
        yield from counted(feeder.finish())


class _Feeder:
    """Fills one encoder's batches. A GPU gets the next before the last is fetched, so it never idles."""

    def __init__(self, position: int, runner: Runner, held: Container[RowKey]) -> None:
        self._position, self._runner, self._held = position, runner, held
        self._taken: set[RowKey] = set()  # so that copies are encoded once
        self._batch: list[tuple[str, RowKey, np.ndarray]] = []
        self._running: deque[tuple[Sequence[str], list[RowKey], Callable[[], np.ndarray]]] = deque()

    def add(self, reading: Reading) -> Iterator[Rows]:
        """An image's views stay in one batch."""
        if reading.facts is None:
            return
        rows = [
            (reading.path, key, inputs[self._position])
            for view, inputs in reading.inputs.items()
            if (key := (reading.facts.sha256, view)) not in self._held and key not in self._taken
        ]
        if len(self._batch) + len(rows) > self._runner.batch_size:
            self._start_batch()
        self._batch += rows
        self._taken.update(key for _, key, _ in rows)
        while len(self._running) > self._runner.queued:
            yield self._fetch()

    def finish(self) -> Iterator[Rows]:
        self._start_batch()
        while self._running:
            yield self._fetch()

    def _start_batch(self) -> None:
        if self._batch:
            paths, keys, pictures = zip(*self._batch, strict=True)
            self._running.append((paths, list(keys), self._runner.start(pictures)))
            self._batch = []

    def _fetch(self) -> Rows:
        paths, keys, result = self._running.popleft()
        features = result()
        if not all_finite(features):
            path = paths[int(np.isfinite(features).all(1).argmin())]
            exact = self._runner.precision == "float32"
            fix = "Check the weights." if exact else "Try `precision=float32`."
            raise FeatcacheError(f"{path}: the encoder's features are not finite in float16. {fix}")
        return Rows(self._position, keys, features)
