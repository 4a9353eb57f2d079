"""`fit`: one method on a cache's labels."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

import numpy as np
import torch
from torch import Tensor

import featcache
from adapters.episodes.dataset import Dataset
from adapters.episodes.draws import Episode, Sampler, ValidationMode
from adapters.episodes.partition import Partition
from adapters.episodes.task import Needs
from adapters.fitted.familiarity import Familiarity
from adapters.fitted.model import Model
from adapters.fitted.model_file import Description
from adapters.methods.calibration import fit_calibrated
from adapters.methods.registry import BUILT_IN, MethodArgument, Settings, choose_one
from adapters.scores.logits import checked_logits
from adapters.scores.metrics import Answers, measure
from adapters.scores.needs import Suspect, suspects_of, unmet_need
from featcache import Cache, FeatcacheError, limits

log = logging.getLogger(__name__)

AnyPath = str | os.PathLike[str]


def fit(
    cache: AnyPath,
    output: AnyPath | None = None,
    *,
    method: MethodArgument = "layer-ridge",
    shots: int | None = None,
    seed: int = 0,
    settings: Settings | None = None,
    validation: ValidationMode = "none",
    labels: AnyPath | Sequence[AnyPath] | None = None,
    suspects: AnyPath | None = None,
    model: str | None = None,
    device: str | None = None,
) -> Model:
    """Fit one method on a cache's training labels. Classes count alike, however unequal they are.

    Args:
        cache: A cache or its path.
        output: A file to save the model in.
        method: A name from `list_methods()`, `name+option=value`, a class or an instance.
        shots: Use only so many labels per class.
        seed: Which draw of them.
        settings: Options by method, such as `{"tcla": {"beta": 5}}`.
        validation: "few" or "full" gives the method validation labels to tune on.
        labels: Tables of corrected labels, splits and groups. A later one overrides an earlier.
        suspects: A CSV to write the labels that look wrong in.
        model: Where the encoder is, for a method that needs its text tower.
        device: "cpu", "cuda" or "cuda:N".
    """
    limits.require_within(1, None, shots=shots)
    limits.require_among(get_args(ValidationMode), validation=validation)
    choice, corrections = choose_one(method, settings or {}), list(map(Path, limits.listed(labels)))
    featcache.check_outputs({"model": output, "suspects": suspects}, [cache, *corrections])
    on = featcache.pick_device(device, float64=True)
    with Cache(cache) as opened, featcache.exact_float32():
        dataset = Dataset(opened, on, corrections, model)
        dataset.require_classes()
        dataset.check_settings(list(BUILT_IN))
        for finding in dataset.findings():
            log.warning(finding)

        needs = choice.kind.needs
        partition = Partition(dataset.images, scores_own_images=False)
        sampler = Sampler(partition, dataset.labels, opened.path, validation)
        has_support = needs.labels or sampler.allows(shots or 1, range(1))
        episode = sampler.draw(seed, shots) if has_support else sampler.without_support()
        adapter = choice.create(dataset.settings(choice.name, episode))
        if need := unmet_need(adapter, dataset, episode):
            raise FeatcacheError(f"{opened.path}: {choice.label} needs {need}.")

        task = dataset.task(episode, needs)
        held_out = fit_calibrated(adapter, task)
        if not needs.query_views:
            one_image = dataset.features(np.arange(1), needs)
            checked_logits([adapter], one_image, task.classes, choice.label)
        description = _description(dataset, episode, needs)
        fitted = Model(
            adapter, description, _familiarity(dataset, episode, needs), on, choice.label
        )
        fitted.suspects = suspects_of(adapter, dataset, episode)
    _add_estimates(fitted, episode.labels, held_out)
    if output:
        fitted.save(output)
    if suspects:
        featcache.write_text(
            Path(suspects), featcache.csv_text([Suspect._fields, *fitted.suspects])
        )
    return fitted


def _description(dataset: Dataset, episode: Episode, needs: Needs) -> Description:
    """A model is made to be shared, so like an export it names no folder."""
    header = dataset.cache.header
    encoders = [encoder.to_share() for encoder in header.encoders]
    return Description(
        dataset=dataset.info.name if featcache.is_public(dataset.info.name) else "",
        classes=dataset.classes,
        encoder=encoders[0],
        more_encoders=encoders[1:] if needs.all_encoders else [],
        views=header.views,
        labels_used=len(episode.support) + len(episode.validation) if needs.labels else 0,
    )


def _familiarity(dataset: Dataset, episode: Episode, needs: Needs) -> Familiarity | None:
    """Of the support set or, with no labels, of the images outside the test split."""
    images, rows = dataset.images, episode.support
    if not len(rows):
        rows = images.distinct_rows(~images.in_split(images.test_split))
    features = dataset.features(rows, Needs(layers=True, all_encoders=needs.all_encoders))
    labels = torch.from_numpy(images.label[rows].clip(min=0)).to(dataset.device)
    return Familiarity.fit(features, labels, dataset.groups(rows))


def _add_estimates(model: Model, labels: np.ndarray, held_out: Tensor | None) -> None:
    """held_out: logits [support, classes], NaN for an image that could not be held out."""
    counts = np.bincount(labels, minlength=len(model.classes))
    model.label_counts = dict(zip(model.classes, counts.tolist(), strict=True))
    model.recalls = dict.fromkeys(model.classes)
    if held_out is None:
        return
    known = held_out.isfinite().all(1)
    scores = model.adapter.log_probabilities(held_out[known]).cpu().numpy()
    answers = Answers.of(scores, labels[known.cpu().numpy()])
    for label in np.unique(answers.labels):
        own = answers.predicted[answers.labels == label]
        model.recalls[model.classes[label]] = float((own == label).mean())
    model.left_out = len(scores)
    # A class that cannot be held out is the likeliest to be missed, so a mean without it misleads.
    if None not in model.recalls.values():
        model.leave_one_out = measure(scores, answers)
