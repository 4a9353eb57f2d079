"""The cache: its arrays by name, for reading and for writing (docs/format.md)."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from featcache.errors import FeatcacheError
from featcache.limits import MAX_VIEWS
from featcache.notebook import html_summary
from featcache.records import EMBEDDING, CacheHeader, PromptSetName, layers_of
from featcache.sources.groups import one_patient_code
from featcache.store.container import Container
from featcache.store.writer import Reserved, text_array
from featcache.table.table import SPLITS, UNLABELLED, Skipped, Table, texts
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
        """A row for each image: path, label, split, group and sha256. What it lacks is missing (NaN)."""
        import pandas as pd

        images = self.images
        columns = {"path": images.path, "label": self.label_names()}
        columns |= {"split": images.split, "group": images.group, "sha256": images.sha256}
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


def cache_arrays(
    layers: Mapping[str, int],
    images: Table,
    skipped: list[Skipped],
    views: ViewIndex,
    prompts: Mapping[PromptSetName, EmbeddedPrompts],
    head: Mapping[str, np.ndarray],
) -> dict[str, np.ndarray | Reserved]:
    """Every array of a cache, with the features reserved."""
    row_of = {sha256: row for row, sha256 in enumerate(images.sha256)}
    arrays: dict[str, np.ndarray | Reserved] = {
        "images/path": text_array(images.path),
        "images/sha256": text_array(images.sha256),
        "images/label": images.label.astype("<i4"),
        "images/split": text_array(images.split),
        "images/group": text_array(images.group),
        "images/fingerprint": images.fingerprint,
        "images/picture": np.array([row_of[picture] for picture in images.picture], "<i4"),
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
    for layer, width in layers.items():
        arrays[f"visual/{layer}"] = Reserved((len(images), width))
        if len(views.image):
            arrays[f"views/{layer}"] = Reserved((len(views.image), width))
    return arrays
