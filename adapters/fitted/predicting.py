"""`load` and `predict`: from a model's file to its predictions."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

import featcache
from adapters.fitted.model import Model
from adapters.fitted.model_file import read_model
from adapters.fitted.predictions import Predictions
from adapters.methods.missing_classes import AmongLabelled
from adapters.methods.registry import MethodArgument, name_of
from featcache import internal
from featcache.internal import AnyPath, limits

if TYPE_CHECKING:
    from adapters.fitted.model import Images


def load(
    path: AnyPath, *, method: MethodArgument | None = None, device: str | None = None
) -> Model:
    """Open a model that `fit` saved. It runs no code from the file.

    Args:
        path: The model's file.
        method: Your own class, or `module:Class`, if the file holds one.
        device: Where the method runs.
    """
    # The method's float64 was spent in fitting, but its saved tensors may still be of that type.
    on = featcache.pick_device(None if device == "mps" else device, float64=True)
    saved = read_model(Path(path), on, method)
    inner = saved.adapter.method if isinstance(saved.adapter, AmongLabelled) else saved.adapter
    return Model(*saved, on, name_of(type(inner)), Path(path))


def predict(
    fitted: AnyPath | Model,
    images: "Images | Sequence[Images]",
    output: AnyPath | None = None,
    *,
    coverage: float | None = None,
    prevalence: Mapping[str, float] | None = None,
    root: AnyPath | None = None,
    columns: featcache.Columns = featcache.Columns(),
    model: str | Sequence[str] | None = None,
    method: MethodArgument | None = None,
    device: str | None = None,
    precision: str | None = None,
) -> Predictions:
    """`load`, `Model.predict` and `Predictions.save` in one call.

    Args:
        fitted: A model, or its file.
        images, coverage, prevalence, root, columns, model, device, precision: As for `Model.predict`.
        output: A CSV to write.
        method: As for `load`.
    """
    given = [fitted, *([] if isinstance(images, np.ndarray) else limits.listed(images))]
    files = [path for path in given if isinstance(path, str | os.PathLike)]
    internal.check_outputs({"predictions": output}, files)
    loaded = fitted if isinstance(fitted, Model) else load(fitted, method=method, device=device)
    predictions = loaded.predict(
        images,
        coverage=coverage,
        prevalence=prevalence,
        root=root,
        columns=columns,
        model=model,
        device=device,
        precision=precision,
    )
    if output:
        predictions.save(output)
    return predictions
