"""Leave-one-out on the support, and the temperature fitted to it."""

import math
from collections import Counter

import torch
from torch import Tensor

SHARPNESS_RANGE = (1e-2, 1e4)
BISECTIONS = 16


def held_out_folds(
    labels: Tensor, groups: Tensor, most: int | None = None
) -> tuple[Tensor, Tensor]:
    """Fold numbers [images], and whether each image's class outlives its fold.

    A fold is one image, or one whole group, of every class. Leaving out one image alone would
    weaken just its own class, and at two shots that makes any method look worse than chance.
    """
    first_label: dict[int, int] = {}
    for group, label in zip(groups.tolist(), labels.tolist(), strict=True):
        first_label.setdefault(group, label)
    sizes, seen, fold_of = Counter(first_label.values()), Counter[int](), {}
    for group, label in first_label.items():
        # A class's only group stays in while the others go out, in a fold that it has to itself.
        fold_of[group] = (
            seen[label] % (most or len(labels)) if sizes[label] > 1 else len(labels) + label
        )
        seen[label] += 1
    folds = labels.new_tensor([fold_of[group] for group in groups.tolist()]).unique(
        return_inverse=True
    )[1]
    cells = (folds * (int(labels.max()) + 1) + labels).unique(return_inverse=True)[1]
    return folds, cells.bincount()[cells] < labels.bincount()[labels]


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """Minimises the log loss, with classes counting alike. logits: [rows, classes].

    As in Platt's scaling, each label is trusted (n + 1) / (n + 2): a support with no
    leave-one-out mistake would otherwise claim certainty.
    """
    logits = logits.float()
    rows, classes = logits.shape
    weights = 1 / torch.bincount(labels)[labels]
    own = logits.gather(1, labels[:, None])[:, 0]
    doubt = 1 / (rows + 2)
    target = weights @ ((1 - doubt) * own + doubt * (logits.sum(1) - own) / (classes - 1))
    low, high = map(math.log, SHARPNESS_RANGE)
    # The loss is convex in 1 / temperature, with the slope E[logit] - target.
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        expected = weights @ ((math.exp(middle) * logits).softmax(1) * logits).sum(1)
        low, high = (low, middle) if expected > target else (middle, high)
    return math.exp(-(low + high) / 2)
