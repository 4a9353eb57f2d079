"""A temperature, and a bias for each class, fitted to held-out logits."""

import math

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from adapters.episodes.task import Task, balanced_weights
from adapters.methods.held_out import enough_of_each_class

SHARPNESS_RANGE = (1e-2, 1e4)
BISECTIONS = 16
LABEL_SMOOTHING = 0.02  # keeps the fit finite when no held-out image is wrong
BIAS_PENALTY = 0.003
MOST_STEPS = 50
# Of the largest class to the smallest. At this ratio, 63% of the bias is applied; at 2, 95%.
FADING_RATIO = 1.5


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


def imbalance(counts: Tensor) -> float:
    """The share of the bias to apply: 0 for equal classes, where it is only noise, rising to 1."""
    log_ratio = math.log(int(counts.max()) / int(counts.min()))
    return 1 - math.exp(-((log_ratio / math.log(FADING_RATIO)) ** 2))


def scored_sample(held_out: Tensor, task: Task) -> tuple[Tensor, Tensor]:
    """The logits and labels of the images that have held-out logits; a sample, if they are many."""
    rows = held_out.isfinite().all(1).nonzero()[:, 0]
    rows = rows[enough_of_each_class(task.labels[rows], task.generator())]
    return held_out[rows].float(), task.labels[rows]


def fit_class_bias(logits: Tensor, labels: Tensor) -> Tensor:
    """What to add to held-out logits [rows, classes] for the least log loss with classes alike.

    Returns [classes], summing to zero. A class with no rows takes no part, and gets zero.
    """
    bias = logits.new_zeros(logits.shape[1])
    present, labels = labels.unique(return_inverse=True)
    if len(present) < 2:
        return bias
    shares = balanced_weights(labels) / len(labels)

    # Methods' logits differ a thousandfold in scale, so the fit works on standardised ones.
    logits = logits[:, present] - logits[:, present].mean(1, keepdim=True)
    class_means = shares @ logits  # [classes]
    centred = logits - class_means
    spread = (shares @ centred.square()).mean().sqrt().clamp(min=1e-12)
    standardised = centred / spread

    offsets = torch.zeros_like(class_means, requires_grad=True)
    log_sharpness = logits.new_zeros((), requires_grad=True)
    optimiser = torch.optim.LBFGS(
        [offsets, log_sharpness], max_iter=MOST_STEPS, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        optimiser.zero_grad()
        sharpness = log_sharpness.clamp(max=math.log(SHARPNESS_RANGE[1])).exp()
        calibrated = sharpness * (standardised + offsets)
        losses = cross_entropy(
            calibrated, labels, reduction="none", label_smoothing=LABEL_SMOOTHING
        )
        total = shares @ losses + BIAS_PENALTY * offsets.square().mean()
        total.backward()
        return total.detach()

    optimiser.step(loss)
    fitted = spread * offsets.detach() - class_means
    bias[present] = fitted - fitted.mean()
    return bias
