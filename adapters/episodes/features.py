"""The features of some images, read when a method asks for them."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from featcache import Cache, FeatcacheError
from featcache.internal import EMBEDDING, Layer, name_in_cache

if TYPE_CHECKING:
    from featcache.internal import TokenMaps

REMEMBERED_BYTES = 256 * 1024**2
SHARED_BYTES = 768 * 1024**2
BLOCK_ROWS = 1024

Read = Callable[[str, np.ndarray, int], Tensor]
"""(layer, rows, views) to [rows, width] if views is 0, else to [rows, views, width]."""


class Features:
    """The layer features of some images. Treat what it returns as read-only.

    `features["embedding"]` is float32 [images, width], raw, and `taps` has each layer's width.
    """

    def __init__(
        self,
        read: Read,
        rows: np.ndarray,
        taps: Mapping[str, int],
        device: torch.device,
        view_count: int = 0,
        encoder: "Callable[[], TokenMaps] | None" = None,
    ) -> None:
        self._read, self._rows, self._encoder = read, rows, encoder
        self.taps, self.device, self.view_count = dict(taps), device, view_count
        self._remembered: dict[tuple[str, str], Tensor] = {}

    @classmethod
    def of(
        cls, clean: Mapping[str, Tensor], views: Mapping[str, Tensor] | None = None
    ) -> "Features":
        """From tensors in memory: [images, width] and [images, views, width] for each layer."""

        def read(layer: str, rows: np.ndarray, count: int) -> Tensor:
            return views[layer][rows, :count] if views and count else clean[layer][rows]

        embedding = clean[EMBEDDING]
        taps = {layer: values.shape[1] for layer, values in clean.items()}
        count = views[EMBEDDING].shape[1] if views else 0
        return cls(read, np.arange(len(embedding)), taps, embedding.device, count)

    @classmethod
    def read_together(cls, parts: Sequence["Features"]) -> "Features":
        """The images of each in turn, without their views. Each read takes in all of them."""
        first = parts[0]
        if len(parts) == 1:
            return first
        if all(part._read is first._read for part in parts):
            rows = np.concatenate([part._rows for part in parts])
            return cls(first._read, rows, first.taps, first.device)

        def read(layer: str, rows: np.ndarray, _: int) -> Tensor:
            return torch.cat([part._read(layer, part._rows, 0) for part in parts])[rows]

        return cls(read, np.arange(sum(map(len, parts))), first.taps, first.device)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, layer: str) -> Tensor:
        return self._remember("raw", layer, lambda: self._load(layer, 0))

    def unit(self, layer: str = EMBEDDING) -> Tensor:
        """[images, width], L2-normalised."""
        return self._remember("unit", layer, lambda: _to_unit(self._load(layer, 0)))

    def unit_once(self, layer: str = EMBEDDING) -> Tensor:
        """`unit`, but not kept for a second call, so that the next layer reuses its memory."""
        kept = self._remembered.get(("unit", layer))
        return _to_unit(self._load(layer, 0)) if kept is None else kept

    def views(self, layer: str = EMBEDDING) -> Tensor:
        """[images, views, width], raw. With no views in the cache, the image is its only view."""
        if not self.view_count:
            return self[layer][:, None]
        return self._remember(
            f"{self.view_count} views", layer, lambda: self._load(layer, self.view_count)
        )

    def maps(
        self, blocks: Sequence[int], crops: int = 0, area: tuple[float, float] = (1.0, 1.0)
    ) -> list[Tensor]:
        """The embedding and those blocks before pooling, encoded now: see `TokenMaps.read`."""
        return self._live_encoder().read(self._rows, blocks, crops, area)

    def embed_maps(self, maps: Tensor) -> Tensor:
        """The encoder's frozen end: from the shape of its last block to [images, width]."""
        return self._live_encoder().embed(maps)

    def take(self, index: Tensor | np.ndarray | slice, *, views: int | None = None) -> "Features":
        """Some of the images, and optionally fewer views of each."""
        rows = self._rows[index.cpu().numpy() if isinstance(index, Tensor) else index]
        count = self.view_count if views is None else min(views, self.view_count)
        taken = Features(self._read, rows, self.taps, self.device, count, self._encoder)
        if np.array_equal(rows, self._rows):
            taken._remembered = self._remembered
        return taken

    def stored_order(self) -> Tensor:
        """The images' positions, in the order of the file, which is several times faster to read."""
        return torch.from_numpy(self._rows.argsort()).to(self.device)

    def followed_by(self, others: "Features") -> "Features":
        """These images and then the others, without their views."""
        clean = {layer: torch.cat([self[layer], others[layer]]) for layer in self.taps}
        return Features.of(clean)

    def of_encoder(self, position: int | None) -> "Features":
        """One encoder's layers, as if it were the only one. With no `position`, all stay."""
        if position is None:
            return self
        own = {
            layer.own_name: self.taps[str(layer)]
            for layer in map(Layer.named, self.taps)
            if layer.encoder == position
        }

        def read(layer: str, rows: np.ndarray, views: int) -> Tensor:
            return self._read(name_in_cache(layer, position), rows, views)

        encoder = None if position else self._encoder
        return Features(read, self._rows, own, self.device, self.view_count, encoder)

    def blocks(self) -> Iterator[tuple[slice, "Features"]]:
        size = max(1, BLOCK_ROWS // (1 + self.view_count))
        if len(self) <= size:
            yield slice(0, len(self)), self
            return
        for start in range(0, len(self), size):
            block = slice(start, min(start + size, len(self)))
            yield block, self.take(block)

    def _live_encoder(self) -> "TokenMaps":
        if self._encoder is None:
            raise FeatcacheError("The method reads the images, which only `adapt()` supplies.")
        return self._encoder()

    def _load(self, layer: str, views: int) -> Tensor:
        if layer not in self.taps:
            raise FeatcacheError(
                f"The method reads {layer!r}, which it was not given. Does the cache hold it, and "
                "does the method declare `needs = Needs(layers=True)`?"
            )
        return self._read(layer, self._rows, views).to(self.device).to(torch.float32, copy=True)

    def _remember(self, form: str, layer: str, compute: Callable[[], Tensor]) -> Tensor:
        if (form, layer) in self._remembered:
            return self._remembered[form, layer]
        values = compute()
        in_use = sum(kept.nbytes for kept in self._remembered.values())
        if in_use + values.nbytes <= REMEMBERED_BYTES:
            self._remembered[form, layer] = values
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
        self._reading = threading.Lock()

    def __call__(self, layer: str, rows: np.ndarray, views: int) -> Tensor:
        key = layer, views
        at = np.searchsorted(self.shared, rows).clip(max=max(len(self.shared) - 1, 0))
        if not len(self.shared) or (self.shared[at] != rows).any():
            return self._from_disk(layer, rows, views)
        with self._reading:  # two draws at a time would both read the layer
            if key not in self._held and self._has_room_for(layer, views):
                self._held[key] = self._from_disk(layer, self.shared, views)
        if key not in self._held:
            return self._from_disk(layer, rows, views)
        return self._held[key].index_select(0, torch.from_numpy(at))

    def _has_room_for(self, layer: str, views: int) -> bool:
        size = 2 * len(self.shared) * max(views, 1) * self.cache.taps[layer]
        return size + sum(held.nbytes for held in self._held.values()) <= SHARED_BYTES

    def _from_disk(self, layer: str, rows: np.ndarray, views: int) -> Tensor:
        cache = self.cache
        if not views:
            return torch.from_numpy(cache.features(layer, rows))
        # A correction can bring an image with too few views into training. It stands in for the rest.
        counts = cache.view_counts[rows].clip(max=views)
        if (counts == views).all():
            return torch.from_numpy(cache.views(layer, rows, views))
        values = np.repeat(cache.features(layer, rows)[:, None], views, axis=1)
        for count in np.unique(counts[counts > 0]):
            values[counts == count, :count] = cache.views(layer, rows[counts == count], count)
        return torch.from_numpy(values)


def block_layers(taps: Mapping[str, int], prefer: str = "cls") -> list[str]:
    """One layer for each block of the first encoder: the preferred kind, or else the other."""
    order = [prefer, "mean", "cls"]
    layers = [
        each for each in map(Layer.named, taps) if each.encoder == 0 and not each.is_embedding
    ]
    chosen: dict[int, str] = {}
    for layer in sorted(layers, key=lambda each: (each.block, order.index(each.pooling))):
        chosen.setdefault(layer.block, str(layer))
    return list(chosen.values())
