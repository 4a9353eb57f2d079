"""The `fit` command."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, get_args

from adapters.episodes.dataset import Dataset
from adapters.episodes.draws import Episode, Sampler, ValidationMode
from adapters.fitted.model_file import Description, save_model
from adapters.methods.base import Adapter
from adapters.methods.registry import MethodArgument, Settings, choose
from adapters.sweep.metrics import Answers, Metrics, measure
from adapters.sweep.runner import checked_logits, fit_timed
from adapters.sweep.schedule import unmet_need
from featcache.catalogue.census import take_census
from featcache.console import say
from featcache.devices import pick_device
from featcache.errors import FeatcacheError
from featcache.limits import require_among, require_within
from featcache.sources.tables import csv_text
from featcache.store.atomic import refuse_to_replace_input, require_folder, write_text
from featcache.store.cache import Cache
from featcache.store.container import Container


class Suspect(NamedTuple):
    path: str
    label: str
    looks_like: str
    probability: float


@dataclass(frozen=True)
class Fit:
    """`leave_one_out` was measured on `left_out` support images; None if the method has none."""

    adapter: Adapter
    method: str
    classes: list[str]
    labels_used: int
    leave_one_out: Metrics | None
    left_out: int
    suspects: list[Suspect]


def fit(
    cache: str | Path,
    output: str | Path,
    *,
    method: MethodArgument = "layer-ridge",
    shots: int | None = None,
    seed: int = 0,
    settings: Settings | None = None,
    validation: ValidationMode = "none",
    labels: str | Path | None = None,
    suspects: str | Path | None = None,
    model: str | None = None,
    device: str | None = None,
) -> Fit:
    """Fit one method on a cache's training labels, or on a draw of `shots`, and save it."""
    require_within(1, None, shots=shots)
    require_among(get_args(ValidationMode), validation=validation)
    choice, *others = choose(method, settings or {})
    if others:
        raise FeatcacheError("fit takes one method. To compare several, use `featcache adapt`.")
    inputs = [Path(path) for path in (cache, labels) if path]
    _check_output(Path(output), inputs)
    if suspects:
        refuse_to_replace_input(Path(suspects), *inputs, Path(output))
    with Cache(cache) as opened:
        corrections = Path(labels) if labels else None
        dataset = Dataset(opened, pick_device(device, float64=True), corrections, model)
        dataset.require_classes()
        for finding in take_census(dataset.images, dataset.classes, opened.skipped).findings():
            say(finding)
        episode = Sampler(dataset.images, dataset.labels, cache, validation, scored=False).draw(
            seed, shots
        )
        if need := unmet_need(choice, dataset, episode, None):
            raise FeatcacheError(f"{cache}: {choice.label} needs {need}.")
        adapter = choice.create(dataset.settings(choice.name, episode))
        task = dataset.task(episode, adapter.needs)
        fit_timed(adapter, task)
        if not adapter.needs.query_views:
            checked_logits([adapter], task.support.take(slice(1)), task.classes, choice.label)
        description = Description(
            dataset=dataset.info.name,
            classes=dataset.classes,
            encoder=opened.header.encoder,
            views=opened.header.views,
            labels_used=(len(episode.support) + len(episode.validation)) * adapter.needs.labels,
        )
        save_model(Path(output), adapter, description)
        doubted = [Suspect(*found) for found in dataset.suspects(episode, adapter)]
    if suspects:
        write_text(Path(suspects), csv_text([Suspect._fields, *doubted]))
    estimate, count = _leave_one_out(adapter, episode)
    return Fit(
        adapter, choice.label, dataset.labels, description.labels_used, estimate, count, doubted
    )


def _check_output(output: Path, inputs: list[Path]) -> None:
    refuse_to_replace_input(output, *inputs)
    require_folder(output.parent)
    if output.exists():
        try:
            Container(output, "model").close()
        except FeatcacheError:
            raise FeatcacheError(
                f"{output} exists, and is no fitted model. Choose another output."
            ) from None


def _leave_one_out(adapter: Adapter, episode: Episode) -> tuple[Metrics | None, int]:
    logits = adapter.left_out_logits()
    if logits is None:
        return None, 0
    known = logits.isfinite().all(1).cpu().numpy()
    labels = episode.labels[known]
    if len(set(labels)) < 2:
        return None, 0
    scores = adapter.log_probabilities(logits).cpu().numpy()[known]
    return measure(scores, Answers.of(scores, labels)), int(known.sum())
