"""The cache: its arrays by name, for reading and for writing (docs/format.md)."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from featcache.catalogue.table import SPLITS, UNLABELLED, ImageTable, Skipped
from featcache.errors import FeatcacheError
from featcache.limits import MAX_VIEWS
from featcache.store.container import Container
from featcache.store.header import EMBEDDING, CacheHeader, PromptSetName
from featcache.store.writer import Reserved, text_array

NO_CONFUSER = -1
HEAD_ARRAYS = ("norm_weight", "norm_bias", "projection", "projection_bias")


@dataclass(frozen=True)
class EmbeddedPrompts:
    """Sentences, the class that each is about, the class it is set against, and raw embeddings."""

    sentence: np.ndarray
    label: np.ndarray
    confuser: np.ndarray
    embedding: np.ndarray


@dataclass(frozen=True)
class ViewIndex:
    """For each row under /views: the image's row, and which of its views this is."""

    image: np.ndarray
    number: np.ndarray


class Cache(Container):
    """An open cache. Use it in a `with` block; every read is checked."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(path, "cache")
        try:
            self.header = self.read_header(CacheHeader)
            self._check_shapes()
        except FeatcacheError:
            self.close()
            raise

    @property
    def classes(self) -> list[str]:
        return self.header.dataset.labels

    @property
    def taps(self) -> dict[str, int]:
        """The stored features and their widths: `embedding`, `block01/cls`, `block01/mean`, ..."""
        return self.header.encoder.taps

    @cached_property
    def images(self) -> ImageTable:
        paths = self.strings("images/path")
        table = ImageTable(
            path=paths,
            sha256=self.strings("images/sha256", len(paths)),
            label=self.indices("images/label", len(paths), UNLABELLED, len(self.classes)),
            split=self.strings("images/split", len(paths)),
            group=self.strings("images/group", len(paths)),
        )
        if not set(table.split) <= {"", *SPLITS}:
            raise self.damaged("/images/split holds an unknown split")
        return table

    @cached_property
    def skipped(self) -> list[Skipped]:
        paths = self.strings("skipped/path")
        return list(map(Skipped, paths, self.strings("skipped/reason", len(paths))))

    @cached_property
    def view_index(self) -> ViewIndex:
        image = self.indices("views/image", None, 0, self.shape("images/path")[0])
        number = self.indices("views/number", len(image), 0, MAX_VIEWS)
        in_order = np.arange(len(image)) - np.searchsorted(image, image)
        if (np.diff(image) < 0).any() or (number != in_order).any():
            raise self.damaged("the views are out of order")
        return ViewIndex(image, number)

    @cached_property
    def view_counts(self) -> np.ndarray:
        """How many views each image has."""
        return np.bincount(self.view_index.image, minlength=len(self.images))

    def features(self, tap: str = EMBEDDING, rows: np.ndarray | None = None) -> np.ndarray:
        """float16 [rows, width], not normalised."""
        return self.read(f"visual/{self._known(tap)}", rows)

    def views(self, tap: str, rows: np.ndarray, count: int) -> np.ndarray:
        """The first `count` views of those images: float16 [rows, count, width]."""
        if (self.view_counts[rows] < count).any():
            raise FeatcacheError(f"{self.path} holds fewer than {count} views of some images.")
        wanted = np.searchsorted(self.view_index.image, rows)[:, None] + np.arange(count)
        values = self.read(f"views/{self._known(tap)}", wanted.ravel())
        return values.reshape(len(rows), count, self.taps[tap])

    def prompts(self, name: PromptSetName) -> EmbeddedPrompts:
        sentences = self.strings(f"text/{name}/sentence")
        count, classes = len(sentences), len(self.classes)
        self.expect(f"text/{name}/embedding", "f", count, self.taps[EMBEDDING])
        labels = self.indices(f"text/{name}/label", count, 0, classes)
        if len(set(labels)) != classes:
            raise self.damaged(f"/text/{name} lacks a class")
        confusers = self.indices(f"text/{name}/confuser", count, NO_CONFUSER, classes)
        return EmbeddedPrompts(sentences, labels, confusers, self.read(f"text/{name}/embedding"))

    def all_prompts(self) -> dict[PromptSetName, EmbeddedPrompts]:
        return {name: self.prompts(name) for name in self.header.prompts}

    def head(self) -> dict[str, np.ndarray]:
        """The final norm and projection; empty where the tower's head is of another kind."""
        if self.header.encoder.head_eps is None:
            return {}
        width = self.expect("head/projection", "f", None, self.taps[EMBEDDING])
        self.expect("head/projection_bias", "f", self.taps[EMBEDDING])
        self.expect("head/norm_weight", "f", width)
        self.expect("head/norm_bias", "f", width)
        return {name: self.read(f"head/{name}") for name in HEAD_ARRAYS}

    def _known(self, tap: str) -> str:
        if tap not in self.taps:
            raise FeatcacheError(f"{self.path} has no layer {tap!r}. `featcache info` lists them.")
        return tap

    def _check_shapes(self) -> None:
        images = self.expect("images/path", "S", None)
        views = self.expect("views/image", "i", None)
        for tap, width in self.taps.items():
            self.expect(f"visual/{tap}", "f", images, width)
            if views:
                self.expect(f"views/{tap}", "f", views, width)
        if self.classes and not {"templates", "negative"} <= set(self.header.prompts):
            raise self.damaged("a required prompt set is missing")


def cache_arrays(
    taps: Mapping[str, int],
    images: ImageTable,
    skipped: list[Skipped],
    views: ViewIndex,
    prompts: Mapping[PromptSetName, EmbeddedPrompts],
    head: Mapping[str, np.ndarray],
) -> dict[str, np.ndarray | Reserved]:
    """Every array of a cache, with the features reserved."""
    arrays: dict[str, np.ndarray | Reserved] = {
        "images/path": text_array(images.path),
        "images/sha256": text_array(images.sha256),
        "images/label": images.label.astype("<i4"),
        "images/split": text_array(images.split),
        "images/group": text_array(images.group),
        "skipped/path": text_array(file.path for file in skipped),
        "skipped/reason": text_array(file.reason for file in skipped),
        "views/image": views.image.astype("<i4"),
        "views/number": views.number.astype("<i4"),
        **{f"head/{name}": values.astype("<f4") for name, values in head.items()},
    }
    for name, embedded in prompts.items():
        arrays[f"text/{name}/sentence"] = text_array(embedded.sentence)
        arrays[f"text/{name}/label"] = embedded.label.astype("<i4")
        arrays[f"text/{name}/confuser"] = embedded.confuser.astype("<i4")
        arrays[f"text/{name}/embedding"] = embedded.embedding.astype("<f4")
    for tap, width in taps.items():
        arrays[f"visual/{tap}"] = Reserved((len(images), width))
        if len(views.image):
            arrays[f"views/{tap}"] = Reserved((len(views.image), width))
    return arrays
