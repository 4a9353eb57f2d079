"""A cache as a classification problem: its labels after corrections, its prompts and its tasks."""

import difflib
import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

import featcache
from adapters.episodes.draws import NO_ROWS, Episode
from adapters.episodes.features import CacheReader, Features
from adapters.episodes.task import Needs, ProjectionHead, Prompts, Sentences, Task, Validation
from featcache import Cache, FeatcacheError, internal
from featcache.internal import EMBEDDING, name_some, records

if TYPE_CHECKING:
    from featcache.internal import TextTower, TokenMaps

log = logging.getLogger(__name__)

NO_CLASS = -1


class Dataset:
    """Its classes are the `classes` given; else those that some image has; else all the cache's.

    `every_class` also keeps those that were named but have never had an image.
    `corrections`, `columns`, `target`, `where` and `other_columns` make its table, as in `table_for`.
    `encoder_copy` says where the encoder is, for the methods that need it, and `root` where
    the images are.
    """

    def __init__(
        self,
        cache: Cache,
        device: torch.device,
        corrections: Sequence[Path] = (),
        encoder_copy: str | None = None,
        classes: Sequence[str] | None = None,
        *,
        columns: featcache.Columns = featcache.Columns(),
        every_class: bool = False,
        root: Path | None = None,
        target: str | None = None,
        where: "internal.Where" = None,
        other_columns: Sequence[str] = (),
    ) -> None:
        self.cache, self.device, self._encoder_copy = cache, device, encoder_copy
        self._root = root
        self.info = cache.header.dataset
        self.target, self.columns = target, columns
        images = internal.table_for(cache, corrections, columns, target, where, other_columns)
        self.texts = internal.texts_for(cache, images, target)
        self.labels = self._labels_of(images, every_class) if classes is None else list(classes)
        wording = {name.label: name.wording for name in self.texts.classes}
        self.classes = [
            records.ClassName(label=label, wording=wording.get(label) or internal.readable(label))
            for label in self.labels
        ]
        numbers = self._numbers_of(images.classes)[images.label]
        self.images = replace(images, label=numbers, classes=tuple(self.labels))
        self.without_prompts = [label for label in self.labels if label not in wording]
        self._reader = CacheReader(cache, NO_ROWS)

    def how_to_add_prompts(self) -> str:
        """Advice for the classes `without_prompts`."""
        classes = f"`classes={','.join(self.without_prompts)}`"
        target = "" if self.target is None else f"`target={self.target}` and "
        return f"`add_prompts()` with {target}{classes}"

    def require_classes(self) -> None:
        if len(self.classes) < 2 and not self.images.picked.all():
            raise FeatcacheError(
                f"The rows that `where` picks in {self.cache.path} have fewer than two classes, and a "
                "classifier needs two."
            )
        if len(self.classes) < 2:
            raise FeatcacheError(
                f"{self.cache.path} has {len(self.classes)} classes, and a classifier needs two. "
                "Name them with `add_prompts()` and `classes`, or give `labels`. To label its images "
                "with a fitted model, use `predict()`."
            )

    def findings(self) -> list[str]:
        """What a user should hear of before trusting a score."""
        found = internal.take_census(self.images, self.classes, self.cache.skipped).findings()
        views = self.cache.header.views.per_training_image
        if short := int((self.cache.view_counts[self.images.training] < views).sum()):
            found.append(
                f"{short:,} training images have too few crops, so the whole image is used."
            )
        if self.cache.format_version == 1:
            found.append(
                "This cache has no fingerprints, so a picture that was saved again is not known for "
                "a copy. `extract()` adds them, and encodes nothing."
            )
        return found

    def settings(self, method: str, episode: Episode) -> dict[str, records.Setting]:
        """What the data set's manifest sets for a method."""
        tuned = self.info.settings_with_validation if len(episode.validation) else {}
        chosen: dict[str, records.Setting] = {}
        for name, options in [*self.info.settings.items(), *tuned.items()]:
            if name.lower().replace("_", "-") == method.lower().replace("_", "-"):
                chosen |= options
        return chosen

    def check_settings(self, known_methods: Sequence[str]) -> None:
        for name in [*self.info.settings, *self.info.settings_with_validation]:
            if ":" not in name and name.lower().replace("_", "-") not in known_methods:
                close = difflib.get_close_matches(name, known_methods, 1)
                hint = f" Did it mean {close[0]!r}?" if close else ""
                raise FeatcacheError(
                    f"The manifest of {self.cache.path} has settings for {name!r}, which is no "
                    f"method.{hint} Mend it and run `extract()` again, which encodes nothing."
                )

    def share_rows(self, rows: Sequence[np.ndarray]) -> None:
        """Have these rows, which several fits will use, read once for all of them."""
        self._reader = CacheReader(self.cache, np.unique(np.concatenate(rows)))

    def support_views(self, rows: np.ndarray) -> int:
        """The cache's views per training image, even if a relabelled image among `rows` has fewer."""
        if not len(rows):
            return 0
        counts, usual = self.cache.view_counts[rows], self.cache.header.views.per_training_image
        return int(np.clip(usual, counts.min(), counts.max()))

    def query_views(self, rows: np.ndarray) -> int:
        return int(self.cache.view_counts[rows].min()) if len(rows) else 0

    def layers_for(self, needs: Needs, encoder: int = 0) -> dict[str, int]:
        if needs.layers and needs.all_encoders:
            return self.cache.taps
        widths = self.cache.header.encoders[encoder].taps
        wanted = widths if needs.layers else [EMBEDDING]
        return {internal.name_in_cache(layer, encoder): widths[layer] for layer in wanted}

    def features(self, rows: np.ndarray, needs: Needs | None = None, views: int = 0) -> Features:
        """With no `needs`, every layer is on offer."""
        layers = self.layers_for(needs) if needs else self.cache.taps
        return self._features(rows, layers, views)

    def task(self, episode: Episode, needs: Needs, encoder: int | None = None) -> Task:
        """Given the position of an `encoder`, the task has that one alone."""
        layers = self.layers_for(needs, encoder or 0)

        def features(rows: np.ndarray, views: int = 0) -> Features:
            return self._features(rows, layers, views).of_encoder(encoder)

        validation = None
        if len(episode.validation):
            labels = self._tensor(self.images.label[episode.validation])
            validation = Validation(features(episode.validation), labels)
        views = self.support_views(episode.support) if needs.views else 0
        has_prompts = not encoder  # they belong to the first
        return Task(
            support=features(episode.support, views),
            labels=self._tensor(episode.labels),
            groups=self.groups(episode.support),
            prompts=self.prompts if has_prompts else replace(self.prompts, sets={}),
            seed=episode.seed,
            modality=self.info.modality,
            head=self.head if has_prompts else None,
            validation=validation,
            text_tower=self._text_tower if needs.text_tower else None,
            pool=features(episode.pool) if needs.pool and len(episode.pool) else None,
        )

    def groups(self, rows: np.ndarray) -> torch.Tensor:
        """[rows]: each row's unit, numbered in order of first use."""
        numbers: dict[int, int] = {}
        groups = [numbers.setdefault(unit, len(numbers)) for unit in self.images.units()[rows]]
        return self._tensor(np.array(groups, np.int64))

    @cached_property
    def prompts(self) -> Prompts:
        sets = {}
        added = np.array([self.labels.index(label) for label in self.without_prompts], np.int64)
        renumber = self._numbers_of(self.texts.labels)
        for name, stored in self.texts.sets.items():
            # A class that a table brought gets the mean sentence, which says nothing of it.
            neutral = np.tile(stored.embedding.mean(0), (len(added), 1))
            embeddings = np.concatenate([stored.embedding, neutral]).astype(np.float32)
            labels = np.concatenate([renumber[stored.label], added])
            confusers = np.concatenate([renumber[stored.confuser], np.full_like(added, -1)])
            columns = embeddings, labels, confusers
            sets[str(name)] = Sentences(*(self._tensor(c[labels != NO_CLASS]) for c in columns))
        wordings = [name.wording for name in self.classes]
        return Prompts(wordings, sets, self.cache.header.encoder.logit_scale)

    @cached_property
    def head(self) -> ProjectionHead | None:
        eps = self.cache.header.encoder.head_eps
        arrays = {name: self._tensor(values).float() for name, values in self.cache.head().items()}
        return None if eps is None else ProjectionHead(**arrays, eps=eps)

    @cached_property
    def _text_tower(self) -> "TextTower":
        encoder, path = self.cache.header.encoder, self.cache.path
        return internal.load_text_tower(encoder, path, self._encoder_copy, self.device)

    @cached_property
    def token_maps(self) -> "TokenMaps":
        return internal.TokenMaps(self.cache, self._root, self._encoder_copy, self.device)

    def _labels_of(self, images: "internal.Table", every_class: bool) -> list[str]:
        known = list(dict.fromkeys([*images.classes, *self.texts.labels]))
        in_use = set(images.label_names[images.labelled])
        if every_class:
            as_stored = self.cache.images if self.target is None else images
            in_use |= set(self.texts.labels) - set(as_stored.label_names)
        # While labelling starts afresh, the first label must not leave a single class.
        too_few = len(in_use) < (2 if every_class and images.picked.all() else 1)
        labels = known if too_few else [label for label in known if label in in_use]
        if emptied := sorted(set(known) - set(labels)):
            rows = "image" if images.picked.all() else "image that `where` picks"
            log.warning(f"No {rows} has the label {name_some(emptied)}; leaving that class out.")
        return labels

    def _numbers_of(self, labels: Sequence[str]) -> np.ndarray:
        """Each label's number here, or NO_CLASS. One more entry maps NO_CLASS to itself."""
        number = {label: at for at, label in enumerate(self.labels)}
        return np.array([*(number.get(label, NO_CLASS) for label in labels), NO_CLASS])

    def _features(self, rows: np.ndarray, layers: dict[str, int], views: int) -> Features:
        return Features(self._reader, rows, layers, self.device, views, lambda: self.token_maps)

    def _tensor(self, values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(values).to(self.device)
