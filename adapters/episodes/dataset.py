"""A cache as a classification problem: its labels after corrections, its prompts and its tasks."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from adapters.episodes.corrections import corrected_images
from adapters.episodes.draws import NO_ROWS, Episode
from adapters.episodes.features import CacheReader, Features
from adapters.episodes.task import Head, Prompts, Sentences, Task, Validation
from adapters.methods.base import Adapter, Needs
from featcache.catalogue.table import UNLABELLED
from featcache.console import say
from featcache.errors import FeatcacheError, name_some
from featcache.store.cache import Cache
from featcache.store.header import EMBEDDING, Setting

if TYPE_CHECKING:
    from featcache.encoder.text import TextTower


class Dataset:
    def __init__(
        self,
        cache: Cache,
        device: torch.device,
        corrections: Path | None = None,
        model: str | None = None,
    ) -> None:
        self.cache, self.device, self._model = cache, device, model
        self.info = cache.header.dataset
        images = corrected_images(cache, corrections) if corrections else cache.images
        kept = np.unique(images.label[images.labelled])
        if emptied := sorted(set(cache.classes) - {cache.classes[at] for at in kept}):
            say(f"No image has the label {name_some(emptied)}; leaving that class out.")
        # One entry longer than the classes, so that -1 maps to itself.
        self._renumber = np.full(len(cache.classes) + 1, UNLABELLED)
        self._renumber[kept] = np.arange(len(kept))
        self.images = replace(images, label=self._renumber[images.label])
        self.classes = [self.info.classes[at] for at in kept]
        self.labels = [name.label for name in self.classes]
        self._reader = CacheReader(cache, NO_ROWS)

    def require_classes(self) -> None:
        if len(self.classes) < 2:
            raise FeatcacheError(
                f"{self.cache.path} has {len(self.classes)} labelled classes, and a classifier "
                "needs two. To label its images with a fitted model, use `featcache predict`."
            )

    def settings(self, method: str, episode: Episode) -> dict[str, Setting]:
        """What the data set's manifest sets for a method."""
        tuned = self.info.settings_with_validation if len(episode.validation) else {}
        return self.info.settings.get(method, {}) | tuned.get(method, {})

    def share_rows(self, episodes: list[Episode]) -> None:
        """Have the episodes' support images read once for all of them."""
        if len(episodes) > 1:
            rows = np.unique(np.concatenate([episode.support for episode in episodes]))
            self._reader = CacheReader(self.cache, rows)

    def view_count(self, rows: np.ndarray) -> int:
        return int(self.cache.view_counts[rows].min()) if len(rows) else 0

    def features(self, rows: np.ndarray, *, layers: bool = True, views: bool = False) -> Features:
        taps = self.cache.taps if layers else {EMBEDDING: self.cache.taps[EMBEDDING]}
        return Features(
            self._reader, rows, taps, self.device, self.view_count(rows) if views else 0
        )

    def task(self, episode: Episode, needs: Needs) -> Task:
        validation = None
        if len(episode.validation):
            labels = self._tensor(self.images.label[episode.validation])
            validation = Validation(self.features(episode.validation, layers=needs.layers), labels)
        support = self.images.take(episode.support)
        numbers: dict[str, int] = {}
        groups = [
            numbers.setdefault(group or sha256, len(numbers))
            for group, sha256 in zip(support.group, support.sha256, strict=True)
        ]
        return Task(
            support=self.features(episode.support, layers=needs.layers, views=needs.views),
            labels=self._tensor(episode.labels),
            groups=self._tensor(np.array(groups)),
            prompts=self.prompts,
            seed=episode.seed,
            modality=self.info.modality,
            head=self._head,
            validation=validation,
            text_tower=self._text_tower if needs.text_tower else None,
        )

    def suspects(self, episode: Episode, adapter: Adapter) -> list[tuple[str, str, str, float]]:
        """(path, label, likelier label, its probability) of the support images that a method doubts."""
        return [
            (
                self.images.path[episode.support[at]],
                self.labels[episode.labels[at]],
                self.labels[other],
                p,
            )
            for at, other, p in adapter.suspects()
        ]

    @cached_property
    def prompts(self) -> Prompts:
        sets = {}
        for name, stored in self.cache.all_prompts().items():
            labels, confusers = self._renumber[stored.label], self._renumber[stored.confuser]
            columns = stored.embedding.astype(np.float32), labels, confusers
            sets[str(name)] = Sentences(*(self._tensor(c[labels != UNLABELLED]) for c in columns))
        wordings = [name.wording for name in self.classes]
        return Prompts(wordings, sets, self.cache.header.encoder.logit_scale)

    @cached_property
    def _head(self) -> Head | None:
        eps = self.cache.header.encoder.head_eps
        arrays = {name: self._tensor(values).float() for name, values in self.cache.head().items()}
        return None if eps is None else Head(**arrays, eps=eps)

    @cached_property
    def _text_tower(self) -> "TextTower":
        from featcache.encoder.model import load_recorded_model

        encoder = self.cache.header.encoder
        return load_recorded_model(encoder, self.cache.path, self._model, self.device).text

    def _tensor(self, values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(values).to(self.device)
