"""Scores support images as if they had not been in the support."""

from collections import Counter

import torch
from torch import Tensor

from adapters.episodes.task import Task, rank_in_class
from adapters.methods.base import Adapter

REFITS = 5
# Of a large support, a sample of each class says as much as all of it.
ENOUGH_IMAGES = 10_000
ENOUGH_PER_CLASS = 8


def held_out_folds(
    labels: Tensor, groups: Tensor, most: int | None = None
) -> tuple[Tensor, Tensor]:
    """Fold numbers [images], and whether each image's class outlives its fold [images].

    A fold is one image, or one whole group, of every class; or several, if there may be at `most`
    so many folds. Leaving out one image alone would weaken just its own class, and at two shots
    that makes any method look worse than chance.
    """
    class_of_group: dict[int, int] = {}
    for group, label in zip(groups.tolist(), labels.tolist(), strict=True):
        class_of_group.setdefault(group, label)
    groups_in_class = Counter(class_of_group.values())

    dealt, fold_of_group = Counter[int](), {}
    for group, label in class_of_group.items():
        if groups_in_class[label] > 1:
            fold_of_group[group] = dealt[label] % (most or len(labels))
        else:  # a class's only group stays in while the others go out, so its fold is its own
            fold_of_group[group] = len(labels) + label
        dealt[label] += 1
    folds = labels.new_tensor([fold_of_group[group] for group in groups.tolist()])
    _, folds = folds.unique(return_inverse=True)

    fold_and_class = folds * (int(labels.max()) + 1) + labels
    _, cells, cell_sizes = fold_and_class.unique(return_inverse=True, return_counts=True)
    return folds, cell_sizes[cells] < labels.bincount()[labels]


def enough_of_each_class(labels: Tensor, generator: torch.Generator) -> Tensor:
    """[images]: true for all of a small support, and for a sample of each class of a large one."""
    if len(labels) <= ENOUGH_IMAGES:
        return torch.ones_like(labels, dtype=torch.bool)
    per_class = max(ENOUGH_IMAGES // (int(labels.max()) + 1), ENOUGH_PER_CLASS)
    return rank_in_class(labels, generator) < per_class


def refit_and_score(adapter: Adapter, task: Task, fitted_on: Tensor, scored: Tensor) -> Tensor:
    """Fit a fresh copy of the method on some of the support, and score some more of it.

    fitted_on, scored: boolean [support]. Returns [scored, classes].
    """
    copy = type(adapter)(**adapter.options)
    copy.text_tower = task.text_tower
    copy.fit(task.take(fitted_on.nonzero()[:, 0]))
    views = None if adapter.needs.query_views else 0  # as new images would come
    images = task.support.take(scored.nonzero()[:, 0], views=views)
    with torch.no_grad():
        return torch.cat([copy.logits(block).float() for _, block in images.blocks()])


def can_fit(adapter: Adapter, task: Task, fewest_shots: int) -> bool:
    return fewest_shots > 0 and not adapter.lacks(fewest_shots, task.support.view_count)


def refitted_logits(adapter: Adapter, task: Task) -> Tensor | None:
    """[support, classes], from a few refits by group. NaN where unknown; None if all are."""
    folds, known = held_out_folds(task.labels, task.groups, REFITS)
    wanted = enough_of_each_class(task.labels, task.generator())
    logits = torch.full((len(folds), task.classes), torch.nan, device=folds.device)
    for fold in folds[known].unique().tolist():
        out = _that_can_be_spared(folds == fold, adapter, task)
        if (scored := out & wanted).any():
            logits[scored] = refit_and_score(adapter, task, ~out, scored)
    return logits if logits.isfinite().any() else None


def _that_can_be_spared(out: Tensor, adapter: Adapter, task: Task) -> Tensor:
    """`out`, less the groups without which a class would be too small for the method."""
    remaining = torch.bincount(task.labels[~out], minlength=task.classes).tolist()
    too_small = out.new_tensor([not can_fit(adapter, task, count) for count in remaining])
    needed_groups = task.groups[too_small[task.labels]]
    return out & ~torch.isin(task.groups, needed_groups)
