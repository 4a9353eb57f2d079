"""A fitted method in one HDF5 file: tensors and JSON, never code (docs/format.md)."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import JsonValue, ValidationError
from torch import Tensor

from adapters.episodes.features import Features
from adapters.methods.base import Adapter, is_learnt
from adapters.methods.registry import (
    BUILT_IN,
    MethodArgument,
    built_in,
    choose,
    configured,
    name_of,
)
from adapters.sweep.runner import checked_logits
from featcache.errors import FeatcacheError, first_fault
from featcache.store.container import Container
from featcache.store.header import ClassName, EncoderInfo, Record, ViewInfo
from featcache.store.writer import write_container


class TensorEntry(Record):
    """/state/N is the attribute `name`, or that dictionary's entry `key`."""

    name: str
    key: str | None
    shape: list[int]
    boolean: bool = False


class Description(Record):
    """What a model was fitted on, and what new images must go through."""

    dataset: str
    classes: list[ClassName]
    encoder: EncoderInfo
    views: ViewInfo
    labels_used: int


class ModelHeader(Record):
    method: str
    options: dict[str, JsonValue]
    values: dict[str, JsonValue]
    tensors: list[TensorEntry]
    description: Description


@dataclass(frozen=True)
class SavedModel:
    adapter: Adapter
    description: Description
    device: torch.device

    def probabilities(self, features: Features) -> np.ndarray:
        """[images, classes]."""
        classes, name = len(self.description.classes), name_of(type(self.adapter))
        logits = checked_logits([self.adapter], features, classes, name)[0]
        return self.adapter.log_probabilities(logits).exp().cpu().numpy()


def save_model(path: Path, adapter: Adapter, description: Description) -> None:
    values: dict[str, Any] = {}
    tensors: list[tuple[str, str | None, Tensor]] = []
    for name, value in adapter.state.items():
        if isinstance(value, Tensor):
            tensors.append((name, None, value))
        elif (
            isinstance(value, dict) and value and all(isinstance(v, Tensor) for v in value.values())
        ):
            tensors += [(name, key, tensor) for key, tensor in value.items()]
        else:
            values[name] = value
    method = name_of(type(adapter))
    try:
        header = ModelHeader(
            method=method,
            options=adapter.options,
            values=values,
            tensors=[
                TensorEntry(name=name, key=key, shape=list(t.shape), boolean=t.dtype == torch.bool)
                for name, key, t in tensors
            ],
            description=description,
        )
    except ValidationError as error:
        raise FeatcacheError(
            f"Cannot save {method}, as only tensors and JSON are stored: {first_fault(error)}."
        ) from None
    arrays = {f"state/{at}": _as_rows(tensor) for at, (_, _, tensor) in enumerate(tensors)}
    write_container(path, "model", header, arrays)


def load_model(
    path: Path, device: torch.device, method: MethodArgument | None = None
) -> SavedModel:
    """A file names only built-in methods. A user's class is imported only if `method` names it."""
    with Container(path, "model") as file:
        header = file.read_header(ModelHeader)
        if method is None and header.method not in BUILT_IN:
            raise FeatcacheError(
                f"{path} holds the method {header.method!r}, which is not built in. A file never "
                "imports code: if you trust that class, name it with --method."
            )
        kind = built_in(header.method) if method is None else choose(method, {})[0].kind
        if name_of(kind).rpartition(":")[2] != header.method.rpartition(":")[2]:
            raise FeatcacheError(f"{path} holds the method {header.method}, not {name_of(kind)}.")
        adapter = configured(kind, header.options)
        state: dict[str, Any] = dict(header.values)
        for at, entry in enumerate(header.tensors):
            array = file.read(f"state/{at}")
            if array.dtype.kind == "S" or array.shape != (tuple(entry.shape) or (1,)):
                raise file.damaged(f"/state/{at} has an unexpected type or shape")
            tensor = torch.from_numpy(array.astype(bool) if entry.boolean else array)
            tensor = tensor.reshape(entry.shape).to(device)
            state[entry.name] = (
                tensor if entry.key is None else {**state.get(entry.name, {}), entry.key: tensor}
            )
        if not all(map(is_learnt, state)):
            raise file.damaged("its state sets something that is not a learnt value")
    vars(adapter).update(state)
    return SavedModel(adapter, header.description, device)


def _as_rows(tensor: Tensor) -> np.ndarray:
    values = np.atleast_1d(tensor.detach().cpu().numpy())
    return values.astype(np.uint8) if values.dtype == bool else values
