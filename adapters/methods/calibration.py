"""Fits any method so that unequal classes count alike (docs/calibration.md)."""

from dataclasses import replace

import torch
from torch import Tensor

from adapters.episodes.task import Task, balanced_weights, rank_in_class
from adapters.methods.base import Adapter
from adapters.methods.class_bias import fit_class_bias, fit_temperature, imbalance, scored_sample
from adapters.methods.held_out import (
    REFITS,
    can_fit,
    enough_of_each_class,
    refit_and_score,
    refitted_logits,
)


def fit_calibrated(adapter: Adapter, task: Task) -> Tensor | None:
    """Fit a method, and for unequal classes also its `class_bias_` and its `temperature_`.

    With equal classes this is the method's own `fit`, at no further cost.

    Args:
        adapter: the method, which is fitted in place.
        task: what it is fitted on.

    Returns:
        The support's held-out logits [support, classes], before the bias and the temperature.
        A row is NaN where it is unknown. None if there are none.
    """
    if adapter.class_bias_ is not None:  # from an earlier task
        adapter.class_bias_, adapter.temperature_ = None, None
    adapter.text_tower = task.text_tower
    adapter.fit(task)
    if not adapter.needs.labels:
        return None
    held_out = adapter.left_out_logits()
    if task.equal_classes:
        return held_out
    if held_out is None:
        held_out = refitted_logits(adapter, task)

    if held_out is not None:
        logits, labels = scored_sample(held_out, task)
        adapter.class_bias_ = _class_bias(adapter, task, logits, labels)
        # Images of one class alone cannot show how sure a prediction should be.
        several = len(labels.unique()) > 1
        calibrated = logits + adapter.class_bias_
        adapter.temperature_ = fit_temperature(calibrated, labels) if several else None
    else:
        # No class can spare a whole group. Holding out single images flatters every class, so it
        # gives no temperature and no estimate, but it does show how the classes compare.
        by_image = replace(task, groups=torch.arange(len(task.labels), device=task.labels.device))
        if (flattering := refitted_logits(adapter, by_image)) is not None:
            logits, labels = scored_sample(flattering, by_image)
            adapter.class_bias_ = _class_bias(adapter, by_image, logits, labels)
    return held_out


def _class_bias(adapter: Adapter, task: Task, logits: Tensor, labels: Tensor) -> Tensor:
    """[classes], from held-out logits [rows, classes] and their labels.

    A class with one label, or one group, has no held-out image of its own. Its bias lets it claim
    the other classes' images as readily as it does when the method is fitted on equal classes.
    """
    bias = fit_class_bias(logits, labels, task.counts)
    scored = torch.bincount(labels, minlength=task.classes) > 0
    if not scored.all() and (equal := _on_equal_draws(adapter, task, scored)):
        equal_mean, equal_spread = _margins(*equal, scored)
        mean, spread = _margins(logits + bias, labels, scored)
        wanted_mean = equal_mean / equal_spread * spread
        lift = (wanted_mean - mean).clamp(min=0)  # having few labels is no reason to be held back
        bias = torch.where(scored, bias, lift)
    return imbalance(task.counts) * bias


def _margins(logits: Tensor, labels: Tensor, scored: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the spread [classes] of each logit's lead over the best of the scored classes."""
    margins = logits - logits[:, scored].amax(1, keepdim=True)  # [rows, classes]
    shares = balanced_weights(labels) / len(labels)
    mean = shares @ margins
    variance = shares @ (margins - mean).square()
    return mean, variance.sqrt().clamp(min=1e-12)


def _on_equal_draws(adapter: Adapter, task: Task, scored: Tensor) -> tuple[Tensor, Tensor] | None:
    """Logits and labels of the scored classes' images, from a few fits on equal draws without them."""
    half_of_smallest_scored = max(int(task.counts[scored].min()) // 2, 1)
    sizes = range(min(half_of_smallest_scored, int(task.counts.min())), int(task.counts.min()) + 1)
    shots = next((size for size in sizes if can_fit(adapter, task, size)), None)
    if shots is None:
        return None
    generator = task.generator()
    wanted = scored[task.labels] & enough_of_each_class(task.labels, generator)
    logits, labels = [], []
    for _ in range(REFITS):
        drawn = rank_in_class(task.labels, generator, task.groups) < shots
        unseen = wanted & ~torch.isin(task.groups, task.groups[drawn])
        if unseen.any():
            logits.append(refit_and_score(adapter, task, drawn, unseen))
            labels.append(task.labels[unseen])
    if sum(map(len, labels)) < REFITS:  # too few to show a spread
        return None
    return torch.cat(logits), torch.cat(labels)
