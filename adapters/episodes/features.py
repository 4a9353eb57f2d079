"""The features of some images, read when a method asks for them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from featcache.errors import FeatcacheError
from featcache.store.cache import Cache
from featcache.store.header import EMBEDDING, block_number

REMEMBERED_BYTES = 256 * 1024**2
SHARED_BYTES = 768 * 1024**2
BLOCK_ROWS = 1024

Read = Callable[[str, np.ndarray, int], Tensor]
"""(tap, rows, views) to [rows, width] if views is 0, else to [rows, views, width]."""


class Features:
    """`features["embedding"]` is float32 [images, width], raw. Treat what it returns as read-only."""

    def __init__(
        self,
        read: Read,
        rows: np.ndarray,
        taps: Mapping[str, int],
        device: torch.device,
        view_count: int = 0,
    ) -> None:
        self._read, self._rows = read, rows
        self.taps, self.device, self.view_count = dict(taps), device, view_count
        self._remembered: dict[tuple[str, str], Tensor] = {}

    @classmethod
    def of(
        cls, clean: Mapping[str, Tensor], views: Mapping[str, Tensor] | None = None
    ) -> "Features":
        """From tensors in memory: [images, width] and [images, views, width] for each tap."""

        def read(tap: str, rows: np.ndarray, count: int) -> Tensor:
            return views[tap][rows, :count] if views and count else clean[tap][rows]

        embedding = clean[EMBEDDING]
        taps = {tap: values.shape[1] for tap, values in clean.items()}
        count = views[EMBEDDING].shape[1] if views else 0
        return cls(read, np.arange(len(embedding)), taps, embedding.device, count)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, tap: str) -> Tensor:
        return self._remember("raw", tap, lambda: self._load(tap, 0))

    def unit(self, tap: str = EMBEDDING) -> Tensor:
        """[images, width], L2-normalised."""
        return self._remember("unit", tap, lambda: _to_unit(self._load(tap, 0)))

    def views(self, tap: str = EMBEDDING) -> Tensor:
        """[images, views, width], raw. With no views in the cache, the image is its only view."""
        if not self.view_count:
            return self[tap][:, None]
        return self._remember(
            f"{self.view_count} views", tap, lambda: self._load(tap, self.view_count)
        )

    def take(self, index: Tensor | np.ndarray | slice, *, views: int | None = None) -> "Features":
        """Some of the images, and optionally fewer views of each."""
        rows = self._rows[index.cpu().numpy() if isinstance(index, Tensor) else index]
        count = self.view_count if views is None else min(views, self.view_count)
        taken = Features(self._read, rows, self.taps, self.device, count)
        if np.array_equal(rows, self._rows):
            taken._remembered = self._remembered
        return taken

    def blocks(self) -> Iterator[tuple[slice, "Features"]]:
        size = max(1, BLOCK_ROWS // (1 + self.view_count))
        if len(self) <= size:
            yield slice(0, len(self)), self
            return
        for start in range(0, len(self), size):
            block = slice(start, min(start + size, len(self)))
            yield block, self.take(block)

    def _load(self, tap: str, views: int) -> Tensor:
        if tap not in self.taps:
            raise FeatcacheError(
                f"The method reads {tap!r}, which it was not given. Does the cache hold it, and "
                "does the method declare `needs = Needs(layers=True)`?"
            )
        return self._read(tap, self._rows, views).to(self.device).to(torch.float32, copy=True)

    def _remember(self, form: str, tap: str, compute: Callable[[], Tensor]) -> Tensor:
        if (form, tap) in self._remembered:
            return self._remembered[form, tap]
        values = compute()
        if (
            values.nbytes + sum(kept.nbytes for kept in self._remembered.values())
            <= REMEMBERED_BYTES
        ):
            self._remembered[form, tap] = values
        return values


def _to_unit(values: Tensor) -> Tensor:
    return values.div_(torch.linalg.vector_norm(values, dim=-1, keepdim=True).clamp_(min=1e-12))


@dataclass
class CacheReader:
    """Reads rows of a cache. Those in `shared`, which many draws use, are read once a layer."""

    cache: Cache
    shared: np.ndarray

    def __post_init__(self) -> None:
        self._held: dict[tuple[str, int], Tensor] = {}

    def __call__(self, tap: str, rows: np.ndarray, views: int) -> Tensor:
        key = tap, views
        at = np.searchsorted(self.shared, rows).clip(max=max(len(self.shared) - 1, 0))
        if not len(self.shared) or (self.shared[at] != rows).any():
            return self._from_disk(tap, rows, views)
        if key not in self._held:
            size = 2 * len(self.shared) * max(views, 1) * self.cache.taps[tap]
            if size + sum(held.nbytes for held in self._held.values()) > SHARED_BYTES:
                return self._from_disk(tap, rows, views)
            self._held[key] = self._from_disk(tap, self.shared, views)
        return self._held[key].index_select(0, torch.from_numpy(at))

    def _from_disk(self, tap: str, rows: np.ndarray, views: int) -> Tensor:
        values = self.cache.views(tap, rows, views) if views else self.cache.features(tap, rows)
        return torch.from_numpy(values)


def block_taps(taps: Mapping[str, int], prefer: str = "cls") -> list[str]:
    """One tap a block, first to last: the preferred kind, or the other where the block lacks it."""
    blocks = sorted({tap.partition("/")[0] for tap in taps} - {EMBEDDING}, key=block_number)
    kinds = (prefer, "mean", "cls")
    return [next(tap for kind in kinds if (tap := f"{block}/{kind}") in taps) for block in blocks]
