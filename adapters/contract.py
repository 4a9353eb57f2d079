"""`check_adapter`: the contract test that every method passes, built in or your own."""

import json
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from adapters.episodes.features import Features
from adapters.episodes.synthetic import SyntheticSet
from adapters.episodes.task import Task
from adapters.methods.base import Adapter, fits_singly, scorer_of
from adapters.methods.registry import configured

if TYPE_CHECKING:
    from featcache.internal import TextTower


@dataclass(frozen=True)
class Case:
    """counts: the support images of each class."""

    counts: tuple[int, ...]
    views: int = 0
    validation: bool = False
    text: bool = True

    def suits(self, method: Adapter) -> bool:
        if method.needs.text and not self.text:
            return False
        if method.needs.labels and not any(self.counts):
            return False
        return not method.lacks(min(self.counts), self.views)


CASES = {
    "four shots with views": Case((4, 4, 4), views=3),
    "one shot": Case((1, 1, 1), views=3),
    "one shot and no views": Case((1, 1, 1)),
    "two classes and no views": Case((3, 3)),
    "unequal classes": Case((1, 7, 3, 2), views=2),
    "validation rows": Case((2, 2, 2), views=2, validation=True),
    "no text": Case((4, 2, 3), views=2, text=False),
    "one shot and no text": Case((1, 1), text=False),
    "an empty support": Case((0, 0, 0)),
}


def check_adapter(
    method: type[Adapter] | Adapter, *, device: str = "cpu", text_tower: "TextTower | None" = None
) -> None:
    """Fit a method on small made-up tasks, and check that it keeps the contract.

    Args:
        method: a class, or an instance to check other options than the defaults.
        device: where the tasks' tensors are.
        text_tower: the text encoder, for a method whose `needs` ask for one.

    Raises:
        AssertionError: naming the case, and the rule that the method breaks.
    """
    example = method() if isinstance(method, type) else method
    cases = {name: case for name, case in CASES.items() if case.suits(example)}
    _require(bool(cases), "`lacks` refuses every case")
    width = len(text_tower.embed(["a"])[0]) if text_tower else 32
    for name, case in cases.items():
        data = SyntheticSet(len(case.counts), width, torch.device(device))
        task = data.task(case.counts, example.needs, case.views, case.validation)
        task = replace(task, text_tower=text_tower)
        if not case.text:
            task = replace(task, prompts=replace(task.prompts, sets={}), head=None)
        query_views = 4 * example.needs.query_views
        query, _ = data.images([3] * task.classes, example.needs.layers, query_views)
        try:
            _check_case(example, task, query)
        except Exception as error:
            raise AssertionError(f"{type(example).__name__}, with {name}: {error}") from error


def _check_case(example: Adapter, task: Task, query: Features) -> None:
    kind = type(example)

    def fresh() -> Adapter:
        adapter = configured(kind, example.options)
        adapter.text_tower = task.text_tower
        return adapter

    def fitted(on: Task) -> Adapter:
        adapter = fresh()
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

    tasks = [replace(task, labels=(task.labels + 1) % task.classes), task]
    other, again = fresh(), fresh()
    (Adapter if fits_singly(kind) else kind).fit_many([other, again], tasks)
    _same(scores(again), logits, "fit_many must agree with fit")
    with torch.no_grad():
        together = scorer_of([other, adapter])(query)
    each_alone = torch.stack([scores(other), logits])
    _same(together, each_alone, "logits_of_many and scorer must agree with logits")

    state = {name: _as_stored(name, value, query.device) for name, value in adapter.state.items()}
    loaded = fresh()
    loaded.restore(state, kind.saved_version())
    try:
        reloaded = scores(loaded)
    except AttributeError as error:
        raise AssertionError(
            f"only the attributes in `saves`, or else those that end in _, are saved ({error})"
        ) from error
    _same(reloaded, logits, "a saved and loaded method must give the same logits")


def _as_stored(name: str, value: Any, device: torch.device) -> Any:
    """The value as it comes back from a model file, which holds arrays and JSON."""
    if isinstance(value, Tensor):
        return torch.from_numpy(value.detach().cpu().numpy().copy()).to(device)
    if isinstance(value, dict) and all(isinstance(entry, Tensor) for entry in value.values()):
        _require(all(isinstance(key, str) for key in value), f"the keys of {name} must be strings")
        return {key: _as_stored(name, entry, device) for key, entry in value.items()}
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise AssertionError(f"only tensors and JSON are stored, and {name} is neither") from error


def _inputs(task: Task) -> list[Tensor]:
    """Copies of the tensors that a method could spoil for the next one."""
    support, tensors = task.support, [task.labels]
    for layer in support.taps:
        tensors += [support[layer], support.unit(layer), support.views(layer)]
    if task.prompts.sets:
        tensors.append(task.prompts.classifier())
    return [values.clone() for values in tensors]


def _same(found: Tensor, expected: Tensor, rule: str) -> None:
    _require(found.shape == expected.shape, rule)
    scale = float(expected.abs().max())
    _require(torch.allclose(found.float(), expected.float(), rtol=0, atol=1e-4 * scale), rule)


def _require(holds: bool, rule: str) -> None:
    if not holds:
        raise AssertionError(rule)
