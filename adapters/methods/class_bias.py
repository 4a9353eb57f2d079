"""A temperature, and a bias for each class, fitted to held-out logits."""

import math

from torch import Tensor

from adapters.episodes.task import balanced_weights

SHARPNESS_RANGE = (1e-2, 1e4)
BISECTIONS = 16


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """Minimises the log loss, with classes counting alike. logits: [rows, classes].

    As in Platt's scaling, each label is trusted (n + 1) / (n + 2): a support with no
    leave-one-out mistake would otherwise claim certainty.
    """
    logits = logits.float()
    rows, classes = logits.shape
    weights = balanced_weights(labels)
    own = logits.gather(1, labels[:, None])[:, 0]
    mean_of_others = (logits.sum(1) - own) / (classes - 1)
    doubt = 1 / (rows + 2)
    target = weights @ ((1 - doubt) * own + doubt * mean_of_others)
    low, high = map(math.log, SHARPNESS_RANGE)
    # The loss is convex in 1 / temperature, with the slope E[logit] - target.
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        probabilities = (math.exp(middle) * logits).softmax(1)
        expected = weights @ (probabilities * logits).sum(1)
        low, high = (low, middle) if expected > target else (middle, high)
    return math.exp(-(low + high) / 2)
