"""The `predict` command."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np

from adapters.episodes.draws import NO_ROWS
from adapters.episodes.features import CacheReader, Features
from adapters.fitted.model_file import SavedModel, load_model
from adapters.methods.registry import MethodArgument
from featcache.catalogue.table import Skipped
from featcache.console import say
from featcache.devices import pick_device
from featcache.errors import FeatcacheError
from featcache.sources.listing import natural_order
from featcache.sources.tables import csv_text
from featcache.store.atomic import atomic_file, refuse_to_replace_input, require_folder
from featcache.store.cache import Cache

ROWS_WRITTEN_AT_ONCE = 1000


@dataclass(frozen=True)
class Predictions:
    """probabilities: [images, classes], in the order of `paths` and `classes`."""

    paths: list[str]
    classes: list[str]
    probabilities: np.ndarray
    calibrated: bool
    skipped: list[Skipped]

    @property
    def labels(self) -> list[str]:
        return [self.classes[at] for at in self.probabilities.argmax(1)]


def predict(
    fitted: str | Path,
    images: str | Path | Sequence[str | Path],
    output: str | Path | None = None,
    *,
    root: str | Path | None = None,
    model: str | None = None,
    method: MethodArgument | None = None,
    device: str | None = None,
) -> Predictions:
    """Label a cache, a folder, a CSV of paths or image files with a model that `fit` saved."""
    inputs = [Path(path) for path in ([images] if isinstance(images, str | Path) else images)]
    if output:
        _check_output(Path(output), [Path(fitted), *inputs])
    on_cache = len(inputs) == 1 and inputs[0].is_file() and h5py.is_hdf5(inputs[0])
    # The method's float64 was spent in fitting, but its saved tensors may still be of that type.
    saved = load_model(
        Path(fitted), pick_device(None if device == "mps" else device, float64=True), method
    )
    if on_cache:
        paths, probabilities, skipped = _from_cache(saved, Path(fitted), inputs[0], model)
    else:
        from adapters.fitted.from_images import score_images

        paths, probabilities, skipped = score_images(
            saved, Path(fitted), inputs, root, model, device
        )
    for path, reason in skipped:
        say(f"Skipped {path}: {reason}")
    order = sorted(range(len(paths)), key=lambda at: natural_order(paths[at]))
    predictions = Predictions(
        [paths[at] for at in order],
        [name.label for name in saved.description.classes],
        probabilities[order],
        saved.adapter.temperature_ is not None,
        skipped,
    )
    if output:
        with atomic_file(Path(output)) as file:
            for text in _csv(predictions):
                file.write(text.encode(errors="backslashreplace"))
    return predictions


def _check_output(output: Path, inputs: list[Path]) -> None:
    refuse_to_replace_input(output, *inputs)
    if output.is_dir() or (output.is_file() and h5py.is_hdf5(output)):
        raise FeatcacheError(f"{output} is a folder or an HDF5 file. Name a CSV to write.")
    require_folder(output.parent)


def _from_cache(
    saved: SavedModel, fitted: Path, path: Path, model: str | None
) -> tuple[list[str], np.ndarray, list[Skipped]]:
    needs, encoder = saved.adapter.needs, saved.description.encoder
    with Cache(path) as cache:
        if differences := encoder.identity.differences(cache.header.encoder.identity):
            raise FeatcacheError(f"{fitted} and {path} have different encoders: {differences}.")
        if needs.layers and not set(encoder.taps) <= set(cache.taps):
            raise FeatcacheError(f"{path} leaves out layers that {fitted} was fitted on.")
        views = int(cache.view_counts.min()) if needs.query_views else 0
        if needs.query_views and not views:
            raise FeatcacheError(f"{fitted} needs views of every image, which {path} lacks.")
        if needs.text_tower:
            from featcache.encoder.model import load_recorded_model

            saved.adapter.text_tower = load_recorded_model(
                encoder, fitted, model, saved.device
            ).text
        reader, rows = CacheReader(cache, NO_ROWS), np.arange(len(cache.images))
        features = Features(reader, rows, cache.taps, saved.device, views)
        scores = [saved.probabilities(block) for _, block in features.blocks()]
        return list(cache.images.path), np.concatenate(scores), cache.skipped


def _csv(predictions: Predictions) -> Iterator[str]:
    names = [f"p_{label}" for label in predictions.classes]
    yield csv_text([["path", "label", "confidence", *names, "calibrated"]])
    labels = predictions.labels
    for start in range(0, len(labels), ROWS_WRITTEN_AT_ONCE):
        block = slice(start, start + ROWS_WRITTEN_AT_ONCE)
        values = predictions.probabilities[block].astype(float).round(6).tolist()
        rows = zip(predictions.paths[block], labels[block], values, strict=True)
        yield csv_text(
            [[path, label, max(p), *p, predictions.calibrated] for path, label, p in rows]
        )
