"""`check_adapter`: the contract test that every method passes, built in or your own."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from adapters.episodes.features import Features
from adapters.episodes.synthetic import SyntheticSet
from adapters.episodes.task import Task
from adapters.fitted.model_file import Description, load_model, save_model
from adapters.methods.base import Adapter
from adapters.methods.registry import configured
from adapters.sweep.runner import checked_logits, fit_timed
from featcache.store.header import ViewInfo

if TYPE_CHECKING:
    from featcache.encoder.text import TextTower

# name: (images in each class, views, validation rows)
CASES = {
    "four shots with views": ([4, 4, 4], 3, False),
    "one shot": ([1, 1, 1], 3, False),
    "one shot and no views": ([1, 1, 1], 0, False),
    "two classes and no views": ([3, 3], 0, False),
    "unequal classes": ([1, 7, 3, 2], 2, False),
    "validation rows": ([2, 2, 2], 2, True),
}


def check_adapter(
    method: type[Adapter] | Adapter, *, device: str = "cpu", text_tower: "TextTower | None" = None
) -> None:
    """Raise AssertionError, naming the case and the rule, if the method breaks the contract.

    Pass an instance to check other options than the defaults.
    """
    example = method() if isinstance(method, type) else method
    checked = 0
    for case, (counts, views, validation) in CASES.items():
        if not example.lacks(min(counts), views):
            width = len(text_tower.embed(["a"])[0]) if text_tower else 32
            data = SyntheticSet(len(counts), width, torch.device(device))
            task = replace(
                data.task(counts, example.needs, views, validation), text_tower=text_tower
            )
            try:
                _check_case(example, task, data)
            except Exception as error:
                raise AssertionError(f"{type(example).__name__}, with {case}: {error}") from error
            checked += 1
    _require(checked > 0, "`lacks` refuses every case")


def _check_case(example: Adapter, task: Task, data: SyntheticSet) -> None:
    kind, needs = type(example), example.needs
    query, _ = data.images([3] * task.classes, needs.layers, 4 * needs.query_views)

    def fitted(on: Task) -> Adapter:
        adapter = configured(kind, example.options)
        adapter.text_tower = on.text_tower
        _require(adapter.fit(on) is adapter, "fit must return self")
        return adapter

    def scores(adapter: Adapter, features: Features = query) -> Tensor:
        with torch.no_grad():
            return adapter.logits(features)

    before, global_state = _inputs(task), torch.get_rng_state()
    adapter = fitted(task)
    logits = scores(adapter)
    _require(logits.shape == (len(query), task.classes), "logits must be [images, classes]")
    _require(bool(logits.isfinite().all()), "logits must be finite")
    _require(logits.device == query.device, "logits must be on the device of the features")
    _require(adapter.options == example.options, "fit must not change the options")
    _require(all(map(torch.equal, before, _inputs(task))), "fit must not change the task's tensors")
    _require(torch.equal(global_state, torch.get_rng_state()), "draw from task.generator() alone")
    _same(scores(fitted(task)), logits, "a second fit on the same task must give the same logits")
    alone = [scores(adapter, query.take(slice(at, at + 1))) for at in range(len(query))]
    _same(torch.cat(alone), logits, "an image's logits must not depend on the other images")

    other = configured(kind, example.options)
    fit_timed(other, replace(task, labels=(task.labels + 1) % task.classes))
    together = checked_logits([other, adapter], query, task.classes, kind.__name__)
    _same(together, torch.stack([scores(other), logits]), "logits_of_many must agree with logits")

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.h5")
        description = Description(
            dataset="", classes=[], encoder=data.encoder, views=ViewInfo(), labels_used=0
        )
        save_model(path, adapter, description)
        loaded = load_model(path, query.device, kind).adapter
    loaded.text_tower = task.text_tower
    try:
        reloaded = scores(loaded)
    except AttributeError as error:
        raise AssertionError(f"only attributes that end in _ are saved ({error})") from error
    _same(reloaded, logits, "a saved and loaded method must give the same logits")


def _inputs(task: Task) -> list[Tensor]:
    support = task.support
    forms = [
        form(tap)
        for tap in support.taps
        for form in (support.__getitem__, support.unit, support.views)
    ]
    return [values.clone() for values in (*forms, task.labels, task.prompts.classifier())]


def _same(found: Tensor, expected: Tensor, rule: str) -> None:
    scale = float(expected.abs().max())
    _require(torch.allclose(found.float(), expected.float(), rtol=0, atol=1e-4 * scale), rule)


def _require(holds: bool, rule: str) -> None:
    if not holds:
        raise AssertionError(rule)
