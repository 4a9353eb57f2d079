"""`fit`: one method on a cache's labels."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor

import featcache
from adapters.episodes.dataset import Dataset
from adapters.episodes.draws import NO_ROWS, Episode, Sampler, ValidationMode
from adapters.episodes.partition import Partition
from adapters.episodes.task import Needs, Task
from adapters.fitted.decisions import HeldOut, OwnScores, Threshold, class_number, require_share
from adapters.fitted.familiarity import Familiarity
from adapters.fitted.fit_report import report_of
from adapters.fitted.model import Model
from adapters.fitted.model_file import Description, Saved, hash_numbers
from adapters.methods.base import Adapter
from adapters.methods.calibration import fit_calibrated
from adapters.methods.held_out import refitted_logits
from adapters.methods.listing import BUILT_IN
from adapters.methods.missing_classes import fit_any_counts
from adapters.methods.registry import (
    Choice,
    MethodArgument,
    Settings,
    choose_one,
)
from adapters.scores.logits import checked_logits
from adapters.scores.needs import Suspect, unmet_need
from adapters.scores.shortcut_advice import shortcut_warnings
from featcache import Cache, FeatcacheError, internal
from featcache.internal import AnyPath, limits, name_some

log = logging.getLogger(__name__)

DEFAULT_METHOD = "layer-ridge"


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
    target: str | None = None,
    where: "internal.Where" = None,
    sensitivity: Mapping[str, float] | None = None,
    suspects: AnyPath | None = None,
    model: str | None = None,
    device: str | None = None,
) -> Model:
    """Fit one method on a cache's training labels. Classes count alike, however unequal they are.

    A class with no label is never predicted (docs/labelling.md).

    Args:
        cache: A cache or its path.
        output: A file to save the model in.
        method: A name from `list_methods()`, `name+option=value`, a class or an instance. By
            default layer-ridge, or zero-shot if there is no label at all.
        shots: Use only so many labels per class.
        seed: Which draw of them.
        settings: Options by method, such as `{"tcla": {"beta": 5}}`.
        validation: "few" or "full" gives the method validation labels to tune on.
        labels: Tables of corrected labels, splits and groups. A later one overrides an earlier.
        columns: The names of those tables' columns.
        target: The column to predict, in place of the cache's labels.
        where: The rows to use, such as `{"view": ["PA", "AP"]}` or "view=PA,AP".
        sensitivity: One class and the share of it to find, such as `{"malignant": 0.95}`. The
            model keeps a threshold for it, from held-out scores.
        suspects: A CSV to write the labels that look wrong in.
        model: Where the encoder is, for a method that needs its text tower.
        device: "cpu", "cuda" or "cuda:N".
    """
    limits.require_whole(1, None, shots=shots)
    limits.require_whole(0, None, seed=seed)
    limits.require_among(get_args(ValidationMode), validation=validation)
    corrections = list(map(Path, limits.listed(labels)))
    choice = choose_one(DEFAULT_METHOD if method is None else method, settings or {})
    if suspects and choice.kind.suspects is Adapter.suspects:
        raise FeatcacheError(
            f"{choice.label} does not look for wrong labels, so it has no `suspects`."
        )
    internal.check_outputs({"model": output, "suspects": suspects}, [cache, *corrections])
    on = featcache.pick_device(device, float64=True)
    with Cache(cache) as opened, internal.exact_float32():
        dataset = Dataset(
            opened,
            on,
            corrections,
            model,
            columns=columns,
            target=target,
            where=where,
            every_class=True,
        )
        dataset.check_settings(list(BUILT_IN))
        for finding in dataset.findings():
            log.warning(finding)
        promise = promise_of(sensitivity or {}, dataset.labels)
        episode = training_episode(dataset, choice, shots, seed, validation)
        fitted, held_out = fit_episode(dataset, choice, episode, promise)
        fitted.report = report_of(fitted, dataset, episode, held_out)
    table_options = {"labels": corrections, "columns": columns, "target": target, "where": where}
    for warning in shortcut_warnings(fitted.report.shortcuts, opened.path, table_options):
        log.warning(warning)
    with internal.together():
        if output:
            fitted.save(output)
        if suspects:
            header = ["path", internal.answer_column(target, columns), *Suspect._fields[2:]]
            table = internal.csv_text([header, *fitted.report.suspects])
            internal.write_text(Path(suspects), table)
    return fitted


def training_episode(
    dataset: Dataset,
    choice: Choice,
    shots: int | None = None,
    seed: int = 0,
    validation: ValidationMode = "none",
    barred: np.ndarray | None = None,
) -> Episode:
    """The rows to fit on: a draw of so many `shots`, or else every eligible label that is not `barred`."""
    dataset.require_classes()
    needs = choice.kind.needs
    partition = Partition(
        dataset.images, scores_own_images=False, barred=barred, with_pool=needs.pool
    )
    sampler = Sampler(partition, dataset.labels, dataset.cache.path, validation)
    if not needs.labels and not sampler.allows(shots, range(1)):
        return sampler.without_support()
    return sampler.draw(seed, shots)


class FittedMethod(NamedTuple):
    """A method with all that `fit` tunes: its settings, its calibration and any threshold."""

    adapter: Adapter
    threshold: Threshold | None
    held_out: HeldOut | None


def fit_method(
    dataset: Dataset, choice: Choice, episode: Episode, promise: tuple[int, float] | None
) -> FittedMethod:
    """promise: a class, and the share of it to find."""
    adapter = choice.create(dataset.settings(choice.name, episode))
    if need := unmet_need(adapter, dataset, episode):
        raise FeatcacheError(f"{dataset.cache.path}: {choice.label} needs {need}.")
    task = dataset.task(episode, adapter.needs)
    adapter, held_out_logits = fit_any_counts(adapter, task, _fit_and_hold_out)
    held_out = _held_out(adapter, held_out_logits, episode, task)
    threshold = _threshold(held_out, *promise, dataset.labels, choice.label) if promise else None
    return FittedMethod(adapter, threshold, held_out)


def fit_episode(
    dataset: Dataset, choice: Choice, episode: Episode, promise: tuple[int, float] | None = None
) -> tuple[Model, HeldOut | None]:
    """A whole model, and its training images' held-out scores."""
    choice = _usable(choice, dataset, episode)
    needs = choice.kind.needs
    adapter, threshold, held_out = fit_method(dataset, choice, episode, promise)
    if not needs.query_views:
        one_image = dataset.features(np.arange(1), needs)
        checked_logits(adapter, one_image, len(dataset.labels), choice.label)

    # Even zero-shot has learnt from the labels that set its threshold.
    uses_labels = needs.labels or threshold is not None
    labelled = np.concatenate([episode.support, episode.validation]) if uses_labels else NO_ROWS
    summarised = episode.support if len(episode.support) else _outside_the_test_split(dataset)
    unlabelled = episode.pool if uses_labels else summarised
    saved = Saved(
        adapter=adapter,
        description=_description(dataset, needs, len(labelled), threshold),
        familiarity=familiarity_of(dataset, summarised, needs.all_encoders),
        own_scores=OwnScores.of(held_out) if held_out else None,
        trace=internal.Trace.of_training(dataset.cache, dataset.images, labelled),
        seen_unlabelled=hash_numbers(dataset.images.sha256[unlabelled]),
    )
    return Model(*saved, dataset.device, choice.label), held_out


def familiarity_of(dataset: Dataset, rows: np.ndarray, all_encoders: bool) -> Familiarity | None:
    features = dataset.features(rows, Needs(layers=True, all_encoders=all_encoders))
    labels = torch.from_numpy(dataset.images.label[rows].clip(min=0)).to(dataset.device)
    return Familiarity.fit(features, labels, dataset.groups(rows))


def promise_of(sensitivity: Mapping[str, float], classes: list[str]) -> tuple[int, float] | None:
    if len(sensitivity) > 1:
        raise FeatcacheError(
            "`sensitivity` takes one class. For all, use `coverage` in `predict()`."
        )
    for label, share in sensitivity.items():
        require_share(sensitivity=share)
        return class_number(label, classes, "sensitivity"), share
    return None


def _usable(choice: Choice, dataset: Dataset, episode: Episode) -> Choice:
    """The method that was asked for; or zero-shot, if there is no label at all."""
    needs, path = choice.kind.needs, dataset.cache.path
    if needs.images:
        raise FeatcacheError(
            f"{choice.label} reads token maps, which a model cannot be given. Use it in `adapt()`."
        )
    labelled = [dataset.labels[label] for label in np.unique(episode.labels)]
    if not needs.labels or len(labelled) > 1:
        return choice
    has_text = dataset.prompts.sets and not dataset.without_prompts
    if has_text and not labelled:
        log.info("There is no training label, so the model is zero-shot.")
        return choose_one("zero-shot", {})
    found = f"training labels only of {name_some(labelled)}" if labelled else "no training label"
    by_text = " `method=zero-shot` goes by the text alone." if has_text else ""
    raise FeatcacheError(
        f"{path} has {found}, and {choice.label} needs labels of two classes. `suggest()` names "
        f"images to label.{by_text}"
    )


def _fit_and_hold_out(adapter: Adapter, task: Task) -> Tensor | None:
    """Fit the method. Returns held-out logits [support, classes], by refits if it has no short cut."""
    held_out = fit_calibrated(adapter, task)
    if held_out is not None or adapter.needs.text_tower or not len(task.labels):
        return held_out
    if adapter.needs.labels:
        return refitted_logits(adapter, task)
    return checked_logits(adapter, task.support, task.classes)  # it has seen no label


def _held_out(
    adapter: Adapter, logits: Tensor | None, episode: Episode, task: Task
) -> HeldOut | None:
    """logits: [support, classes], with NaN where an image could not be held out."""
    if logits is None:
        return None
    known = logits.isfinite().all(1)
    scores = adapter.log_probabilities(logits[known]).cpu().numpy()
    rows = known.cpu().numpy()
    units = task.groups.cpu().numpy()
    return HeldOut(episode.support[rows], episode.labels[rows], units[rows], scores)


def _threshold(
    held_out: HeldOut | None, label: int, sensitivity: float, classes: list[str], method: str
) -> Threshold:
    if held_out is None:
        raise FeatcacheError(f"`sensitivity` needs held-out scores, and {method} gave none here.")
    (cut,) = OwnScores.of(held_out).cuts(sensitivity, [label], classes)
    return Threshold(label=classes[label], sensitivity=sensitivity, log_odds=cut)


def _outside_the_test_split(dataset: Dataset) -> np.ndarray:
    images = dataset.images
    return images.distinct_rows(~images.in_split(images.test_split))


def _description(
    dataset: Dataset,
    needs: Needs,
    labels_used: int,
    threshold: Threshold | None,
) -> Description:
    """A model is made to be shared, so like an export it names no folder."""
    header = dataset.cache.header
    encoders = [encoder.to_share() for encoder in header.encoders]
    return Description(
        dataset=dataset.info.name if internal.is_public(dataset.info.name) else "",
        classes=dataset.classes,
        target=dataset.target,
        label_column=dataset.columns.label,
        finding=dataset.columns.finding if dataset.target else None,
        several=dataset.columns.several if dataset.target else None,
        encoder=encoders[0],
        more_encoders=encoders[1:] if needs.all_encoders else [],
        views=header.views,
        labels_used=labels_used,
        threshold=threshold,
    )
