"""Encodes new images as a cache's were: the same pixels, encoders and float16 rounding."""

import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from featcache.devices import device_name, pick_device
from featcache.encoder.loading import load_recorded
from featcache.encoder.runner import TowerRunner, pick_precision
from featcache.extraction.lookahead import report_remarks
from featcache.extraction.stream import Rows, Timing, encode_files
from featcache.pixels.reader import Reader, Request
from featcache.records import Columns, EncoderInfo, layers_of
from featcache.rules import CLEAN, ViewRecipe
from featcache.sources.queries import ImageInput, list_queries
from featcache.store.cache import split_layers

log = logging.getLogger(__name__)

_last_used: dict[tuple, "ImageEncoder"] = {}


class EncodedImages(NamedTuple):
    """layers: float16 [images, 1 + views, width] each, for the images with those hashes."""

    hashes: list[str]
    layers: dict[str, np.ndarray]


class ImageEncoder:
    """The encoders that a fitted model names, loaded once and kept.

    Args:
        recorded: The encoders, as a cache or a fitted model describes them.
        owner: That file, for messages.
        copies: Where each encoder is, if not where the file says.
        device, precision: As for `extract`.
    """

    def __init__(
        self,
        recorded: Sequence[EncoderInfo],
        owner: object,
        copies: Sequence[str] = (),
        device: str | None = None,
        precision: str | None = None,
    ) -> None:
        on = pick_device(device)
        precision = pick_precision(precision, on)
        places = [*copies, *[None] * len(recorded)]
        loaded = [
            load_recorded(info, owner, place) for info, place in zip(recorded, places, strict=False)
        ]
        log.info(f"Encoding on {device_name(on)}, in {precision}.")
        self.text_tower = loaded[0].text
        self._infos = [encoder.info for encoder in loaded]
        self._inputs = [info.identity.preprocessing for info in self._infos]
        self._runners = [
            TowerRunner(encoder.tower, preprocessing, on, precision)
            for encoder, preprocessing in zip(loaded, self._inputs, strict=True)
        ]

    @classmethod
    def shared(
        cls,
        recorded: Sequence[EncoderInfo],
        owner: object,
        copies: Sequence[str],
        device: str | None,
        precision: str | None,
    ) -> "ImageEncoder":
        """The one that was last asked for, if it has the same weights and settings; else a new one."""
        key = (
            tuple(info.identity.model_dump_json() for info in recorded),
            *copies,
            device,
            precision,
        )
        if key not in _last_used:
            _last_used.clear()
            _last_used[key] = cls(recorded, owner, copies, device, precision)
        return _last_used[key]

    def encode(
        self, images: "QueryImages", views: int, recipe: ViewRecipe
    ) -> Iterator[EncodedImages]:
        """Batch by batch. It fills in the hashes and faults of `images` as it goes."""
        reader = Reader(images.storage, self._infos[0].identity.pixels, self._inputs, recipe)
        requests = [Request(path, range(CLEAN, views)) for path in dict.fromkeys(images.paths)]
        nothing_held = [()] * len(self._runners)
        # Each image's rows [1 + views, widths] by encoder, until every encoder has given them.
        waiting: dict[str, dict[int, np.ndarray]] = {}
        remarks = {}
        for event in encode_files(reader, requests, self._runners, nothing_held, None, Timing()):
            if isinstance(event, Rows):
                hashes = [sha256 for sha256, view in event.keys if view == CLEAN]
                for sha256, rows in zip(hashes, np.split(event.features, len(hashes)), strict=True):
                    waiting.setdefault(sha256, {})[event.encoder] = rows
                if whole := [h for h in hashes if len(waiting[h]) == len(self._runners)]:
                    yield self._joined(whole, [waiting.pop(sha256) for sha256 in whole])
            elif event.facts:
                images.hashes[event.path] = event.facts.sha256
                if event.remark:
                    remarks[event.path] = event.remark
            elif event.needs_rules:
                images.faults[event.path] = "unsupported: its bands or depth are not the model's"
            else:
                images.faults[event.path] = event.fault
        report_remarks(remarks)

    def _joined(self, hashes: list[str], by_encoder: list[dict[int, np.ndarray]]) -> EncodedImages:
        rows = np.concatenate([np.hstack([own[at] for at in sorted(own)]) for own in by_encoder])
        layers = split_layers(rows, layers_of(self._infos))
        return EncodedImages(hashes, {n: v.reshape(len(hashes), -1, v.shape[1]) for n, v in layers})


class QueryImages:
    """Folders, containers, tables, files, PIL images or arrays. Each path gets a hash or a fault."""

    def __init__(
        self,
        inputs: Sequence[ImageInput],
        root: str | os.PathLike[str] | None = None,
        columns: Columns = Columns(),
    ) -> None:
        self.paths, self.storage = list_queries(inputs, Path(root) if root else None, columns)
        self.hashes: dict[str, str] = {}
        self.faults: dict[str, str] = {}
