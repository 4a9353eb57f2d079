"""Reads a cache (docs/format.md)."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from featcache.errors import FeatcacheError
from featcache.layers import EMBEDDING
from featcache.limits import MAX_VIEWS
from featcache.notebook import html_summary
from featcache.records import (
    CacheHeader,
    ClassName,
    PromptInfo,
    PromptSetName,
    layers_of,
)
from featcache.sources.patients import one_patient_code
from featcache.store.container import Container
from featcache.table.table import NO_ROW, SPLITS, UNLABELLED, Skipped, Table, rows_of, texts
from featcache.table.twins import FINGERPRINT_BYTES

if TYPE_CHECKING:
    import pandas as pd

NO_CONFUSER = -1
HEAD_ARRAYS = ("norm_weight", "norm_bias", "projection", "projection_bias")


@dataclass(frozen=True)
class EmbeddedPrompts:
    """Sentences, the class that each is about, the class it is set against, and raw embeddings."""

    sentence: np.ndarray
    label: np.ndarray
    confuser: np.ndarray
    embedding: np.ndarray


EmbeddedSets = dict[PromptSetName, EmbeddedPrompts]


@dataclass(frozen=True)
class ClassTexts:
    """Some classes, and their prompt sets."""

    classes: list[ClassName] = field(default_factory=list)
    infos: dict[PromptSetName, PromptInfo] = field(default_factory=dict)
    sets: EmbeddedSets = field(default_factory=dict)

    @property
    def labels(self) -> list[str]:
        return [name.label for name in self.classes]


@dataclass(frozen=True)
class ViewIndex:
    """For each row under /views: the image's row, and which of its views this is."""

    image: np.ndarray
    number: np.ndarray

    @classmethod
    def of(cls, counts: np.ndarray) -> "ViewIndex":
        """counts: how many views each image has."""
        image = np.repeat(np.arange(len(counts)), counts)
        return cls(image, np.arange(len(image)) - np.searchsorted(image, image))


NO_VIEWS = ViewIndex.of(np.empty(0, np.int64))


class Cache(Container):
    """An open cache: the images' features, labels and prompts. Every read is checked.

    It can stand for its path in any call, and pickles as that path, so it crosses to workers.

    Args:
        path: A file that `extract` or `from_arrays` wrote.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(path, "cache")
        try:
            self.header = self.read_header(CacheHeader)
            self._check_shapes()
        except FeatcacheError:
            self.close()
            raise

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, (os.fspath(self),)

    def __repr__(self) -> str:
        return f"Cache({str(self.path)!r})"

    def _repr_html_(self) -> str:
        table = self.table().fillna({"label": "(no label)", "split": "all"})
        counts = table.groupby(["label", "split"]).size().unstack(fill_value=0)
        encoders = ", ".join(encoder.name for encoder in self.header.encoders)
        title = f"{self.path.name}: {len(table):,} images, {len(self.taps)} layers of {encoders}"
        return html_summary(title, counts)

    def table(self) -> "pd.DataFrame":
        """A row for each image: path, label, split, group, sha256, and the descriptive columns.

        Every cell is text, as it was typed. An empty one is missing (NaN).
        """
        import pandas as pd

        images = self.images
        columns = {"path": images.path, "label": self.label_names()}
        columns |= {"split": images.split, "group": images.group, "sha256": images.sha256}
        columns |= {name: images.column(name) for name in images.columns}
        return pd.DataFrame(columns).replace("", np.nan)

    def arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The labelled images of every split, in the order of `table`, for scikit-learn.

        Returns:
            X: float32 [images, widths], with the layers side by side in the order of `taps`.
            y: Each image's label, as text.
            groups: A number for each image. Images of one patient share it, and so do copies, so
                that `GroupKFold` keeps them on one side.
        """
        rows = np.flatnonzero(self.images.labelled)
        features = np.empty((len(rows), sum(self.taps.values())), np.float32)
        for layer, columns in split_layers(features, self.taps):
            columns[:] = self.features(layer, rows)
        return features, self.label_names()[rows], self.images.units()[rows]

    def label_names(self) -> np.ndarray:
        """Each image's label as text; empty where it has none."""
        return self.images.label_names

    @property
    def classes(self) -> list[str]:
        return self.header.dataset.labels

    @cached_property
    def taps(self) -> dict[str, int]:
        """The stored layers and their widths: `embedding`, `block01/cls`, `block01/mean`, ..."""
        return layers_of(self.header.encoders)

    @cached_property
    def images(self) -> Table:
        paths = self.strings("images/path")
        count = len(paths)
        hashes, groups = self.strings("images/sha256", count), self.strings("images/group", count)
        labels = self.indices("images/label", count, UNLABELLED, len(self.classes))
        table = Table.of(
            paths,
            label=texts([*self.classes, ""])[labels],
            split=self.strings("images/split", count),
            group=[""] * count if one_patient_code(groups) else groups,
            columns={name: self._column(at, count) for at, name in enumerate(self.header.columns)},
            classes=self.classes,
        ).with_hashes(hashes)
        if self.format_version > 1:
            self.expect("images/fingerprint", "u", count, FINGERPRINT_BYTES)
            table = replace(
                table,
                fingerprint=self.read("images/fingerprint").astype(np.uint8),
                picture=hashes[self.indices("images/picture", count, 0, count)],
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

    def features(self, layer: str = EMBEDDING, rows: np.ndarray | None = None) -> np.ndarray:
        """float16 [rows, width], not normalised."""
        return self.read(f"visual/{self._known(layer)}", rows)

    def views(self, layer: str, rows: np.ndarray, count: int) -> np.ndarray:
        """The first `count` views of those images: float16 [rows, count, width]."""
        if (self.view_counts[rows] < count).any():
            raise FeatcacheError(f"{self.path} holds fewer than {count} views of some images.")
        wanted = np.searchsorted(self.view_index.image, rows)[:, None] + np.arange(count)
        values = self.read(f"views/{self._known(layer)}", wanted.ravel())
        return values.reshape(len(rows), count, self.taps[layer])

    def prompts(self, name: PromptSetName) -> EmbeddedPrompts:
        return self._prompts(f"text/{name}", len(self.classes))

    def all_prompts(self) -> EmbeddedSets:
        return {name: self.prompts(name) for name in self.header.prompts}

    @property
    def texts(self) -> ClassTexts:
        """The cache's own classes, with their prompts."""
        return ClassTexts(self.header.dataset.classes, self.header.prompts, self.all_prompts())

    @cached_property
    def targets(self) -> dict[str, ClassTexts]:
        """The same for each other column that `add_prompts` was given as a `target`."""
        found = {}
        for at, target in enumerate(self.header.targets):
            count = len(target.classes)
            sets = {name: self._prompts(f"targets/{at}/{name}", count) for name in target.prompts}
            found[target.column] = ClassTexts(target.classes, target.prompts, sets)
        return found

    def features_digest(self) -> str:
        """Stands for the stored features, whatever the rows' order and names. It reads only checksums."""
        hashes, views = self.images.sha256, self.view_index
        rows = rows_of(sorted(set(hashes)), hashes)
        place = np.full(len(hashes), NO_ROW)
        place[rows] = np.arange(len(rows))
        view_rows = np.flatnonzero(place[views.image] != NO_ROW)
        view_rows = view_rows[np.argsort(place[views.image[view_rows]], kind="stable")]
        digest = hashlib.sha256()
        for layer in self.taps:
            digest.update(self.checksums(f"visual/{layer}")[rows].tobytes())
            if len(view_rows):
                digest.update(self.checksums(f"views/{layer}")[view_rows].tobytes())
        return digest.hexdigest()

    def head(self) -> dict[str, np.ndarray]:
        """The final norm and projection; empty where the tower's head is of another kind."""
        if self.header.encoder.head_eps is None:
            return {}
        width = self.expect("head/projection", "f", None, self.taps[EMBEDDING])
        self.expect("head/projection_bias", "f", self.taps[EMBEDDING])
        self.expect("head/norm_weight", "f", width)
        self.expect("head/norm_bias", "f", width)
        return {name: self.read(f"head/{name}") for name in HEAD_ARRAYS}

    def _column(self, at: int, count: int) -> np.ndarray:
        values = self.strings(f"columns/{at}/value")
        return np.asarray(values[self.indices(f"columns/{at}/index", count, 0, len(values))])

    def _prompts(self, folder: str, classes: int) -> EmbeddedPrompts:
        sentences = self.strings(f"{folder}/sentence")
        count = len(sentences)
        self.expect(f"{folder}/embedding", "f", count, self.taps[EMBEDDING])
        labels = self.indices(f"{folder}/label", count, 0, classes)
        if len(set(labels)) != classes:
            raise self.damaged(f"/{folder} lacks a class")
        confusers = self.indices(f"{folder}/confuser", count, NO_CONFUSER, classes)
        return EmbeddedPrompts(sentences, labels, confusers, self.read(f"{folder}/embedding"))

    def _known(self, layer: str) -> str:
        if layer not in self.taps:
            raise FeatcacheError(f"{self.path} has no layer {layer!r}. `info()` lists them.")
        return layer

    def _check_shapes(self) -> None:
        images = self.expect("images/path", "S", None)
        views = self.expect("views/image", "i", None)
        for layer, width in self.taps.items():
            self.expect(f"visual/{layer}", "f", images, width)
            if views:
                self.expect(f"views/{layer}", "f", views, width)
        needs_prompts = self.classes and self.header.encoder.has_text
        if needs_prompts and not {"templates", "negative"} <= set(self.header.prompts):
            raise self.damaged("a required prompt set is missing")


def split_layers(
    features: np.ndarray, widths: Mapping[str, int]
) -> Iterator[tuple[str, np.ndarray]]:
    """features: [rows, widths]. Yields each layer's columns, which are views of it."""
    return zip(
        widths, np.split(features, np.cumsum(list(widths.values()))[:-1], axis=1), strict=True
    )
