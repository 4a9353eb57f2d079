"""A fitted method in one HDF5 file: tensors and JSON, never code (docs/format.md)."""

from collections import defaultdict
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from pydantic import JsonValue, ValidationError
from torch import Tensor

from adapters.fitted.decisions import OwnScores, Threshold
from adapters.fitted.familiarity import Familiarity
from adapters.fitted.fit_report import FitReport
from adapters.methods.base import Adapter
from adapters.methods.listing import BUILT_IN
from adapters.methods.missing_classes import AmongLabelled
from adapters.methods.registry import (
    MethodArgument,
    built_in,
    choose,
    configured,
    name_of,
)
from featcache import FeatcacheError, internal
from featcache.internal import first_fault, records


class TensorEntry(records.Record):
    """/state/N is what `owner` saved as `name`, or that dictionary's entry `key`."""

    name: str
    key: str | None
    shape: list[int]
    boolean: bool = False
    owner: Literal["method", "familiarity", "text", "held out", "trace", "seen"] = "method"


class Description(records.Record):
    """What a model was fitted on, and what new images must go through.

    `target` is the column that it predicts, unless that was the cache's own labels. `finding` and
    `several` say how its cells became classes, as in `Columns`. `label_column` is the column of
    a table of `labels` that was named for the fit.
    """

    dataset: str
    classes: list[records.ClassName]
    target: str | None = None
    label_column: str | None = None
    finding: str | None = None
    several: Literal["drop", "keep"] | None = None
    encoder: records.EncoderInfo
    more_encoders: list[records.EncoderInfo] = []
    views: records.ViewInfo
    labels_used: int
    threshold: Threshold | None = None

    @property
    def encoders(self) -> list[records.EncoderInfo]:
        return [self.encoder, *self.more_encoders]


class ModelHeader(records.Record):
    method: str
    state_version: int = 1
    options: dict[str, JsonValue]
    values: dict[str, JsonValue]
    tensors: list[TensorEntry]
    description: Description
    report: FitReport | None = None


class Saved(NamedTuple):
    """All that a model's file holds. A file of an older format lacks some of the later parts.

    `trace` is of the images whose labels it learnt from. `seen_unlabelled` are the `hash_numbers`
    of those that it was shown without their labels.
    """

    adapter: Adapter
    description: Description
    familiarity: Familiarity | None = None
    own_scores: OwnScores | None = None
    trace: internal.Trace | None = None
    seen_unlabelled: np.ndarray | None = None
    report: FitReport | None = None


def hash_numbers(sha256: np.ndarray) -> np.ndarray:
    """The first 60 bits of each hash, as a number."""
    return np.array([int(text[:15], 16) for text in sha256], np.int64)


def write_model(path: Path, saved: Saved) -> None:
    adapter, description, familiarity, own_scores, trace, seen_unlabelled, report = saved
    values: dict[str, Any] = {}
    tensors: list[tuple[Any, str, str | None, Tensor]] = []
    if isinstance(adapter, AmongLabelled):
        tensors += [("text", n, None, v) for n, v in adapter.state.items() if torch.is_tensor(v)]
        adapter = adapter.method
    for name, value in adapter.state.items():
        if isinstance(value, Tensor):
            tensors.append(("method", name, None, value))
        elif isinstance(value, dict) and value and all(map(torch.is_tensor, value.values())):
            tensors += [("method", name, key, tensor) for key, tensor in value.items()]
        else:
            values[name] = value
    if familiarity:
        tensors += [("familiarity", name, None, value) for name, value in familiarity.state.items()]
    for owner, arrays in (("held out", own_scores), ("trace", trace)):
        named = arrays._asdict() if arrays else {}
        tensors += [(owner, name, None, torch.tensor(array)) for name, array in named.items()]
    if seen_unlabelled is not None:
        tensors.append(("seen", "unlabelled", None, torch.tensor(seen_unlabelled)))
    entries = [
        TensorEntry(
            owner=owner, name=name, key=key, shape=list(t.shape), boolean=t.dtype == torch.bool
        )
        for owner, name, key, t in tensors
    ]
    method = name_of(type(adapter))
    try:
        header = ModelHeader(
            method=method,
            state_version=adapter.saved_version(),
            options=adapter.options,
            values=values,
            tensors=entries,
            description=description,
            report=report,
        )
    except ValidationError as error:
        raise FeatcacheError(
            f"Cannot save {method}, as only tensors and JSON are stored: {first_fault(error)}."
        ) from None
    stored = {f"state/{at}": _as_rows(tensor) for at, (*_, tensor) in enumerate(tensors)}
    internal.write_container(path, "model", header, stored)


def read_model(path: Path, device: torch.device, method: MethodArgument | None = None) -> Saved:
    """A file names only built-in methods. A user's class is imported only if `method` names it."""
    with internal.Container(path, "model") as file:
        header = file.read_header(ModelHeader)
        if method is None and header.method not in BUILT_IN:
            raise FeatcacheError(
                f"{path} holds the method {header.method!r}, which is not built in. A file never "
                "imports code: if you trust that class, name it with `method`."
            )
        kind = built_in(header.method) if method is None else choose(method, {})[0].kind
        if name_of(kind).rpartition(":")[2] != header.method.rpartition(":")[2]:
            raise FeatcacheError(f"{path} holds the method {header.method}, not {name_of(kind)}.")
        states: dict[str, dict[str, Any]] = defaultdict(dict, method=dict(header.values))
        for at, entry in enumerate(header.tensors):
            array = file.read(f"state/{at}")
            if array.dtype.kind == "S" or array.shape != (tuple(entry.shape) or (1,)):
                raise file.damaged(f"/state/{at} has an unexpected type or shape")
            tensor = torch.from_numpy(array.astype(bool) if entry.boolean else array)
            tensor, state = tensor.reshape(entry.shape).to(device), states[entry.owner]
            if entry.key is None:
                state[entry.name] = tensor
            else:
                state.setdefault(entry.name, {})[entry.key] = tensor
    adapter = configured(kind, header.options)
    adapter.restore(states["method"], header.state_version)
    if states["text"]:
        if set(states["text"]) != {"labelled_", "zero_shot_"}:
            raise FeatcacheError(f"{path} is damaged: its list of labelled classes is incomplete.")
        adapter = AmongLabelled(method=adapter, **states["text"])
    familiarity = Familiarity.restore(states["familiarity"]) if states["familiarity"] else None
    if "labels" in states["held out"]:  # format 2 took each image for a unit
        states["held out"].setdefault("units", torch.arange(len(states["held out"]["labels"])))
    own_scores = _arrays(OwnScores, states["held out"], path)
    trace = _arrays(internal.Trace, states["trace"], path)
    seen = states["seen"]["unlabelled"].cpu().numpy() if "unlabelled" in states["seen"] else None
    # An uncalibrated one may have had stand-ins, which its trace lists among the labelled images.
    if trace and seen is None and adapter.needs.pool and adapter.temperature_ is not None:
        trace, seen = _parted_from_its_pool(trace, header.description.labels_used)
    return Saved(adapter, header.description, familiarity, own_scores, trace, seen, header.report)


def _arrays(kind: Any, state: dict[str, Tensor], path: Path) -> Any:
    """As the named tuple `kind`; None in a file of format 1."""
    required = set(kind._fields) - set(kind._field_defaults)
    if state and not required <= set(state) <= set(kind._fields):
        raise FeatcacheError(f"{path} is damaged: its {kind.__name__} is incomplete.")
    return kind(**{name: values.cpu().numpy() for name, values in state.items()}) if state else None


def _parted_from_its_pool(trace: internal.Trace, labels: int) -> tuple[internal.Trace, np.ndarray]:
    """The trace of a format 2 model lists so many labelled images, and then its pool."""
    pool = np.array([row.tobytes().decode() for row in trace.sha256[labels:]])
    by_image = {
        part: getattr(trace, part)[:labels] for part in ("sha256", "fingerprint", "patient")
    }
    return trace._replace(**by_image), hash_numbers(pool)


def _as_rows(tensor: Tensor) -> np.ndarray:
    values = np.atleast_1d(tensor.detach().cpu().numpy())
    return values.astype(np.uint8) if values.dtype == bool else values
