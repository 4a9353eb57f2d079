"""`fit`: one method on a cache's labels."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import get_args

import numpy as np
import torch
from torch import Tensor

import featcache
from adapters.episodes.dataset import Dataset
from adapters.episodes.draws import NO_ROWS, Episode, Sampler, ValidationMode
from adapters.episodes.partition import Partition, unlabelled_rows
from adapters.episodes.task import Needs, Task
from adapters.fitted.decisions import class_number
from adapters.fitted.estimates import add_estimates, add_test_score, add_threshold
from adapters.fitted.familiarity import Familiarity
from adapters.fitted.model import Model
from adapters.fitted.model_file import Description
from adapters.methods.base import Adapter
from adapters.methods.held_out import refitted_logits
from adapters.methods.listing import BUILT_IN
from adapters.methods.registry import (
    Choice,
    MethodArgument,
    Settings,
    choose_one,
    spelled,
)
from adapters.scores.logits import checked_logits
from adapters.scores.needs import Suspect, suspects_of, unmet_need
from adapters.unlabelled.by_text import fit_any_counts
from adapters.unlabelled.stand_ins import with_stand_ins
from featcache import Cache, FeatcacheError, internal
from featcache.internal import AnyPath, limits

log = logging.getLogger(__name__)


def fit(
    cache: AnyPath,
    output: AnyPath | None = None,
    *,
    method: MethodArgument | None = None,
    shots: int | None = None,
    seed: int = 0,
    settings: Settings | None = None,
    validation: ValidationMode = "none",
    labels: AnyPath | Sequence[AnyPath] | None = None,
    columns: featcache.Columns = featcache.Columns(),
    sensitivity: Mapping[str, float] | None = None,
    suspects: AnyPath | None = None,
    model: str | None = None,
    device: str | None = None,
) -> Model:
    """Fit one method on a cache's training labels. Classes count alike, however unequal they are.

    For a class with no label, the text stands in (docs/labelling.md).

    Args:
        cache: A cache or its path.
        output: A file to save the model in.
        method: A name from `list_methods()`, `name+option=value`, a class or an instance. By
            default layer-ridge; with the pool if there are unlabelled training images; and
            zero-shot if there is no label at all.
        shots: Use only so many labels per class.
        seed: Which draw of them.
        settings: Options by method, such as `{"tcla": {"beta": 5}}`.
        validation: "few" or "full" gives the method validation labels to tune on.
        labels: Tables of corrected labels, splits and groups. A later one overrides an earlier.
        columns: The names of those tables' columns.
        sensitivity: One class and the share of it to find, such as `{"malignant": 0.95}`. The
            model keeps a threshold for it, from held-out scores.
        suspects: A CSV to write the labels that look wrong in.
        model: Where the encoder is, for a method that needs its text tower.
        device: "cpu", "cuda" or "cuda:N".
    """
    limits.require_whole(1, None, shots=shots)
    limits.require_whole(0, None, seed=seed)
    limits.require_among(get_args(ValidationMode), validation=validation)
    corrections, settings = list(map(Path, limits.listed(labels))), settings or {}
    choice = None if method is None else choose_one(method, settings)
    internal.check_outputs({"model": output, "suspects": suspects}, [cache, *corrections])
    on = featcache.pick_device(device, float64=True)
    with Cache(cache) as opened, internal.exact_float32():
        dataset = Dataset(opened, on, corrections, model, columns=columns, every_class=True)
        dataset.check_settings(list(BUILT_IN))
        for finding in dataset.findings():
            log.warning(finding)
        choice = choice or usual_method(dataset, settings)
        promised = _promised(sensitivity or {}, dataset.labels)
        fitted = fit_dataset(dataset, choice, shots, seed, validation)
        if promised:
            add_threshold(fitted, dataset, *promised)
        add_test_score(fitted, dataset)
    if output:
        fitted.save(output)
    if suspects:
        internal.write_text(Path(suspects), internal.csv_text([Suspect._fields, *fitted.suspects]))
    return fitted


def usual_method(dataset: Dataset, settings: Settings) -> Choice:
    """Settings for plain layer-ridge ask for it."""
    has_pool = len(unlabelled_rows(dataset.images)) > 0
    is_plain = not has_pool or "layer-ridge" in map(spelled, settings)
    return choose_one("layer-ridge" if is_plain else "layer-ridge-pool", settings)


def fit_dataset(
    dataset: Dataset,
    choice: Choice,
    shots: int | None = None,
    seed: int = 0,
    validation: ValidationMode = "none",
) -> Model:
    """What `fit` does once the cache is open and its labels are settled."""
    if choice.kind.needs.images:
        raise FeatcacheError(
            f"{choice.label} reads token maps, which a model cannot be given. Use it in `adapt()`."
        )
    dataset.require_classes()
    episode = _episode(dataset, choice, shots, seed, validation)
    if choice.kind.needs.labels and len(np.unique(episode.fitted_labels)) < 2:
        choice = _zero_shot_instead(dataset, choice)
    needs = choice.kind.needs
    adapter = choice.create(dataset.settings(choice.name, episode))
    if need := unmet_need(adapter, dataset, episode):
        raise FeatcacheError(f"{dataset.cache.path}: {choice.label} needs {need}.")

    task = dataset.task(episode, needs)
    adapter, held_out = fit_any_counts(adapter, task)
    if held_out is None and task.counts.all() and not needs.text_tower:
        held_out = _held_out_the_long_way(adapter, task)
    if len(episode.stand_ins):  # they are the easiest of their kind, and may not be of it at all
        adapter.temperature_ = None
    if not needs.query_views:
        checked_logits(adapter, dataset.features(np.arange(1), needs), task.classes, choice.label)
    description = _description(dataset, episode, needs)
    familiarity = _familiarity(dataset, episode, needs)
    trace = _trace(dataset, episode, needs)
    fitted = Model(adapter, description, familiarity, None, trace, dataset.device, choice.label)
    fitted.suspects = suspects_of(adapter, dataset, episode)
    add_estimates(fitted, episode, held_out)
    return fitted


def _episode(
    dataset: Dataset, choice: Choice, shots: int | None, seed: int, validation: ValidationMode
) -> Episode:
    images, needs = dataset.images, choice.kind.needs
    lacks_a_class = len(np.unique(images.label[images.eligible_rows()])) < len(dataset.labels)
    partition = Partition(images, scores_own_images=False, with_pool=needs.pool or lacks_a_class)
    sampler = Sampler(partition, dataset.labels, dataset.cache.path, validation)
    if not needs.labels:
        has_support = sampler.allows(shots or 1, range(1))
        return sampler.draw(seed, shots) if has_support else sampler.without_support()
    return with_stand_ins(dataset, sampler.draw(seed, shots))


def _held_out_the_long_way(adapter: Adapter, task: Task) -> Tensor | None:
    if adapter.needs.labels:
        return refitted_logits(adapter, task)
    return checked_logits(adapter, task.support, task.classes)  # it has seen no label


def _promised(sensitivity: Mapping[str, float], classes: list[str]) -> tuple[int, float] | None:
    if len(sensitivity) > 1:
        raise FeatcacheError(
            "`sensitivity` takes one class. For all, use `coverage` in `predict()`."
        )
    return next(
        ((class_number(c, classes, "sensitivity"), s) for c, s in sensitivity.items()), None
    )


def _zero_shot_instead(dataset: Dataset, choice: Choice) -> Choice:
    if not dataset.prompts.sets:
        raise FeatcacheError(
            f"{dataset.cache.path} has no prompts, so {choice.label} needs training labels of two "
            "classes. `suggest()` names images to label."
        )
    log.info("There are too few training labels to learn from, so the model is zero-shot.")
    return choose_one("zero-shot", {})


def _description(dataset: Dataset, episode: Episode, needs: Needs) -> Description:
    """A model is made to be shared, so like an export it names no folder."""
    header = dataset.cache.header
    encoders = [encoder.to_share() for encoder in header.encoders]
    return Description(
        dataset=dataset.info.name if internal.is_public(dataset.info.name) else "",
        classes=dataset.classes,
        encoder=encoders[0],
        more_encoders=encoders[1:] if needs.all_encoders else [],
        views=header.views,
        labels_used=len(episode.support) + len(episode.validation) if needs.labels else 0,
    )


def _trace(dataset: Dataset, episode: Episode, needs: Needs) -> internal.Trace:
    """Of every image that the method was shown, with its label or without."""
    shown = [episode.fitted_rows, episode.validation] if needs.labels else [NO_ROWS]
    if needs.pool:
        shown.append(episode.pool)
    return internal.Trace.of_training(dataset.cache, dataset.images, np.concatenate(shown))


def _familiarity(dataset: Dataset, episode: Episode, needs: Needs) -> Familiarity | None:
    """Of the images that it was fitted on or, with none, of those outside the test split."""
    images, rows = dataset.images, episode.fitted_rows
    if not len(rows):
        rows = images.distinct_rows(~images.in_split(images.test_split))
    features = dataset.features(rows, Needs(layers=True, all_encoders=needs.all_encoders))
    labels = torch.from_numpy(images.label[rows].clip(min=0)).to(dataset.device)
    return Familiarity.fit(features, labels, dataset.groups(rows))
