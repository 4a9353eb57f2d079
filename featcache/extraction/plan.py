"""What a cache should hold: its images, and the views of each."""

from collections.abc import Container
from dataclasses import dataclass, replace

import numpy as np

from featcache.catalogue.scan import Catalogue
from featcache.extraction.stream import Job
from featcache.prompts.sets import PromptSets
from featcache.store.cache import ViewIndex
from featcache.store.header import DatasetInfo, ViewInfo
from featcache.store.parts import CLEAN, RowKey


@dataclass(frozen=True)
class Plan:
    dataset: DatasetInfo
    catalogue: Catalogue
    views: ViewInfo
    prompts: PromptSets

    def without(self, unreadable: dict[str, str]) -> "Plan":
        catalogue = self.catalogue.without(unreadable)
        catalogue.check_losses()
        return replace(self, catalogue=catalogue)

    @property
    def view_counts(self) -> np.ndarray:
        """With no splits, every image may be drawn and every image may be scored."""
        images = self.catalogue.images
        scored = images.in_split(self.catalogue.test_split) | images.in_split("") | ~images.labelled
        return np.maximum(
            images.training * self.views.per_training_image, scored * self.views.per_test_image
        )

    @property
    def view_index(self) -> ViewIndex:
        counts = self.view_counts
        image = np.repeat(np.arange(len(counts)), counts)
        return ViewIndex(image, np.arange(len(image)) - np.searchsorted(image, image))

    def clean_keys(self) -> list[RowKey]:
        return [(sha256, CLEAN) for sha256 in self.catalogue.images.sha256]

    def view_keys(self) -> list[RowKey]:
        index = self.view_index
        hashes = self.catalogue.images.sha256[index.image]
        return list(zip(hashes, index.number.tolist(), strict=True))

    def jobs(self, have: Container[RowKey]) -> list[Job]:
        """The rows that nobody holds yet. Copies of an image are encoded once."""
        images = self.catalogue.images
        jobs: dict[str, Job] = {}
        for path, sha256, count in zip(images.path, images.sha256, self.view_counts, strict=True):
            missing = tuple(view for view in range(CLEAN, count) if (sha256, view) not in have)
            if len(missing) > (len(jobs[sha256].views) if sha256 in jobs else 0):
                jobs[sha256] = Job(path, sha256, missing)
        return list(jobs.values())
