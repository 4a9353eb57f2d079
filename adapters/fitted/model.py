"""A fitted model, which labels images."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import h5py
import numpy as np
import torch

import featcache
from adapters.episodes.draws import NO_ROWS
from adapters.episodes.features import CacheReader, Features
from adapters.fitted.decisions import (
    OwnScores,
    Rule,
    log_odds,
    require_share,
)
from adapters.fitted.familiarity import Familiarity
from adapters.fitted.fit_report import FitReport
from adapters.fitted.model_file import Description, Saved, write_model
from adapters.fitted.predictions import Predictions
from adapters.methods.base import Adapter
from adapters.scores.logits import checked_scorer
from featcache import Cache, FeatcacheError, internal
from featcache.internal import AnyPath, Skipped, limits, records

if TYPE_CHECKING:
    import pandas as pd
    from PIL.Image import Image

    Images = str | os.PathLike[str] | Image | np.ndarray

log = logging.getLogger(__name__)


@dataclass(repr=False, eq=False)
class Model:
    """A fitted method, its calibration and its decision rule. It comes from `fit` or `load`.

    Attributes:
        adapter: The method, with what it has learnt.
        description: Its classes, its encoders and any threshold.
        report: What `fit` found out about it. None in a file from before featcache 0.3.
        method: The method's name.
    """

    adapter: Adapter
    description: Description
    familiarity: Familiarity | None
    own_scores: OwnScores | None
    trace: "internal.Trace | None"
    seen_unlabelled: np.ndarray | None
    report: FitReport | None
    device: torch.device
    method: str
    file: Path | None = None
    _encoder: tuple[object, "internal.ImageEncoder"] | None = None

    @property
    def classes(self) -> list[str]:
        return [name.label for name in self.description.classes]

    @property
    def labels_used(self) -> int:
        return self.description.labels_used

    @property
    def rule(self) -> Rule:
        return Rule.of(self.adapter, self.classes, self.description.threshold)

    def predict(
        self,
        images: "Images | Sequence[Images]",
        *,
        coverage: float | None = None,
        prevalence: Mapping[str, float] | None = None,
        root: AnyPath | None = None,
        columns: featcache.Columns = featcache.Columns(),
        model: str | Sequence[str] | None = None,
        device: str | None = None,
        precision: str | None = None,
    ) -> Predictions:
        """Label images. The encoder is loaded when first needed, and then kept.

        The predictions for a cache are in the order of its `table()`.

        Args:
            images: A cache; or one or a list of: a folder, a table of paths, an image file, a PIL
                image, an array [height, width] or [height, width, bands].
            coverage: Also give each image a set of labels, which holds the true one for this
                share of each class's images.
            prevalence: How common classes are among these images, such as `{"malignant": 0.05}`.
            root: The folder that a table's paths start from.
            columns: The name of that table's column of paths.
            model: Where the encoder is, if not where the model says. A list, if it has several.
            device, precision: For the encoder, as in `extract`.
        """
        require_share(coverage=coverage)
        if self.report is None and (coverage or self.description.threshold):
            log.warning(
                f"{self._name} is from featcache 0.2, which took each image for another patient. If "
                "patients had several, its threshold and its sets find too few: fit it again."
            )
        # First on no images, so that a request that cannot be met is refused before any encoding.
        nothing = self._predictions([], [], [], np.empty((0, len(self.classes))), None)
        self._decided(nothing, coverage, prevalence)
        is_one_array = (
            isinstance(images, np.ndarray) and images.dtype.kind in "buif" and images.ndim < 4
        )
        inputs: list[Any] = [images] if is_one_array else limits.listed(images)
        copies = [str(place) for place in limits.listed(model)]
        _require_a_use_for(root, columns, inputs)
        with internal.exact_float32():
            if len(inputs) == 1 and _is_hdf5(inputs[0]):
                with Cache(inputs[0]) as cache:
                    predictions = self._predict_cache(cache, copies)
            else:
                queries = internal.QueryImages(inputs, root, columns)
                predictions = self._predict_images(queries, self._loaded(copies, device, precision))
        for path, reason in predictions.skipped[:20]:
            log.warning(f"No prediction for {path}: {reason}")
        return self._decided(predictions, coverage, prevalence)

    def score_rows(
        self, cache: Cache, rows: np.ndarray, copies: Sequence[str] = ()
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Log probabilities [rows, classes] for some rows of a cache, and which are unfamiliar."""
        needs, encoders = self.adapter.needs, self.description.encoders
        whose = f"{self._name} and {cache.path}"
        records.require_same_encoders(encoders, cache.header.encoders, whose)
        if needs.layers and not set(records.layers_of(encoders)) <= set(cache.taps):
            raise FeatcacheError(f"{cache.path} leaves out layers that the model was fitted on.")
        views = int(cache.view_counts[rows].min()) if needs.query_views else 0
        if needs.query_views and not views:
            raise FeatcacheError(f"The model needs views of every image, which {cache.path} lacks.")
        if needs.text_tower and not self.adapter.text_tower:
            copy = copies[0] if copies else None
            self.adapter.text_tower = internal.load_text_tower(
                encoders[0], self._name, copy, self.device
            )

        features = Features(CacheReader(cache, NO_ROWS), rows, cache.taps, self.device, views)
        return self._score(block for _, block in features.blocks())

    def save(self, output: AnyPath) -> None:
        """Write one HDF5 file that `load` and `predict` read. It replaces only an earlier model."""
        internal.check_outputs({"model": output}, [])
        write_model(Path(output), Saved(*(getattr(self, part) for part in Saved._fields)))

    def to_frame(self) -> "pd.DataFrame":
        """A row for each class: its wording, its training labels and its held-out recall."""
        import pandas as pd

        frame = pd.DataFrame(name.model_dump() for name in self.description.classes)
        if self.report:
            frame["labels"] = frame["label"].map(self.report.label_counts)
            frame["recall"] = frame["label"].map(self.report.recalls).astype(float)
        return frame

    def __repr__(self) -> str:
        return f"Model({self._title()})"

    def _repr_html_(self) -> str:
        return internal.html_summary(self._title(), self.to_frame())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_encoder": None}

    def _title(self) -> str:
        return f"{self.method} on {self.labels_used:,} labels in {len(self.classes):,} classes"

    @property
    def _name(self) -> str:
        return str(self.file or "The model")

    def _loaded(
        self, copies: list[str], device: str | None, precision: str | None
    ) -> "internal.ImageEncoder":
        how = device, precision
        if self._encoder is None or self._encoder[0] != how:
            encoder = internal.ImageEncoder.shared(
                self.description.encoders, self._name, copies, *how
            )
            self._encoder = how, encoder
        return self._encoder[1]

    def _predict_cache(self, cache: Cache, copies: list[str]) -> Predictions:
        paths = list(cache.images.path)
        scores, unfamiliar = self.score_rows(cache, np.arange(len(paths)), copies)
        inputs = [*paths, *dict(cache.skipped)]
        found = self._predictions(inputs, cache.skipped, range(len(paths)), scores, unfamiliar)
        return replace(found, of_a_cache=True)

    def _predict_images(
        self, queries: "internal.QueryImages", encoder: "internal.ImageEncoder"
    ) -> Predictions:
        needs, view_info = self.adapter.needs, self.description.views
        views = view_info.per_test_image if needs.query_views else 0
        if needs.query_views and not views:
            raise FeatcacheError(
                f"{self._name} needs views of test images. Fit it on a cache with `test_views`."
            )
        if needs.text_tower and encoder.text_tower:
            self.adapter.text_tower = encoder.text_tower.to(self.device)
        row_of: dict[str, int] = {}

        def blocks() -> Iterator[Features]:
            for hashes, layers in encoder.encode(queries, views, view_info.recipe):
                row_of.update((sha256, len(row_of)) for sha256 in hashes)
                tensors = {name: torch.tensor(values) for name, values in layers.items()}
                clean = {name: values[:, 0].to(self.device) for name, values in tensors.items()}
                crops = {name: values[:, 1:].to(self.device) for name, values in tensors.items()}
                yield Features.of(clean, crops if views else None)

        scores, unfamiliar = self._score(blocks())
        order = [row_of[queries.hashes[path]] for path in queries.paths if path in queries.hashes]
        skipped = [Skipped(*fault) for fault in queries.faults.items()]
        return self._predictions(queries.paths, skipped, order, scores, unfamiliar)

    def _score(self, blocks: Iterable[Features]) -> tuple[np.ndarray, np.ndarray | None]:
        """Log probabilities [images, classes], and which images are unfamiliar, if that can be told."""
        classes, judge = len(self.classes), self.familiarity
        scores, flags = [torch.empty(0, classes)], [torch.empty(0, dtype=torch.bool)]
        score = checked_scorer([self.adapter], classes, type(self.adapter).__name__)
        for features in blocks:
            # Check familiarity first, so that scoring reuses the layers it has read.
            if judge and set(judge.layers) <= set(features.taps):
                flags.append(judge.unfamiliar(features).cpu())
            else:
                judge = None
            scores.append(self.adapter.log_probabilities(score(features)[0]).cpu())
        return torch.cat(scores).numpy(), torch.cat(flags).numpy() if judge else None

    def _decided(
        self, found: Predictions, coverage: float | None, prevalence: Mapping[str, float] | None
    ) -> Predictions:
        """The predictions with their labels and, for a `coverage`, their sets."""
        scores = found.log_probabilities
        adjusted, chosen = self.rule.decide(scores, prevalence)
        sets = None
        if coverage is not None:
            if self.own_scores is None:
                raise FeatcacheError(
                    f"{self._name} has no held-out scores for `coverage`. Fit it again, with labels of "
                    "several patients in each class."
                )
            predicted = np.flatnonzero(~np.isin(self.classes, self.rule.never_predicted))
            cuts = np.full(len(self.classes), np.inf)
            cuts[predicted] = self.own_scores.cuts(coverage, predicted.tolist(), self.classes)
            sets = log_odds(scores) >= cuts
            sets[np.arange(len(sets)), chosen] = True
        return replace(found, log_probabilities=adjusted, chosen=chosen, sets=sets)

    def _predictions(
        self,
        inputs: list[str],
        skipped: list[Skipped],
        order: Sequence[int],
        scores: np.ndarray,
        unfamiliar: np.ndarray | None,
    ) -> Predictions:
        rows, faults = np.array(order, np.int64), dict(skipped)
        return Predictions(
            paths=[path for path in inputs if path not in faults],
            classes=self.classes,
            log_probabilities=scores[rows],
            chosen=scores[rows].argmax(1),
            unfamiliar=None if unfamiliar is None else unfamiliar[rows],
            calibrated=self.rule.calibrated,
            skipped=skipped,
            inputs=inputs,
        )


def _require_a_use_for(root: AnyPath | None, columns: featcache.Columns, inputs: list[Any]) -> None:
    """`predict` reads only the paths of a table, and only if it is given one."""
    if idle := [name for name, value in vars(columns).items() if value and name != "path"]:
        raise FeatcacheError(f"Predicting reads no labels, so `columns.{idle[0]}` does nothing.")
    files = (os.fspath(given) for given in inputs if isinstance(given, str | os.PathLike))
    has_table = any(name.lower().endswith(internal.TABLE_SUFFIXES) for name in files)
    if (root or columns.path) and not has_table:
        option = "root" if root else "columns.path"
        raise FeatcacheError(f"`{option}` is for a table of paths, and none is given.")


def _is_hdf5(given: object) -> bool:
    return isinstance(given, str | os.PathLike) and os.path.isfile(given) and h5py.is_hdf5(given)
