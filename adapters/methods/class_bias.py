"""A temperature, and a bias for each class, fitted to held-out logits."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from adapters.episodes.task import Task, balanced_weights, row_blocks
from adapters.methods.held_out import enough_of_each_class

SHARPNESS_RANGE = (1e-2, 1e4)
BISECTIONS = 16
LABEL_SMOOTHING = 0.02  # keeps the fit finite when no held-out image is wrong
BIAS_PENALTY = 0.003  # keeps it finite when the logits say nothing
DEVIATION_SPREAD = 1.0  # in log odds: how far a class is expected to be from the trend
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
    target = float(weights @ ((1 - doubt) * own + doubt * mean_of_others))
    blocks = [(weights[some], logits[some]) for some in row_blocks(logits)]
    low, high = map(math.log, SHARPNESS_RANGE)
    # The loss is convex in 1 / temperature, with the slope E[logit] - target.
    for _ in range(BISECTIONS):
        middle, expected = (low + high) / 2, 0.0
        for their_weights, some in blocks:
            probabilities = (math.exp(middle) * some).softmax(1)
            expected += float(their_weights @ probabilities.mul_(some).sum(1))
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


def fit_class_bias(logits: Tensor, labels: Tensor, counts: Tensor) -> Tensor:
    """What to add to held-out logits [rows, classes] for the least log loss with classes alike.

    The bias is a trend in the log of the support's `counts` [classes], which all classes share,
    plus each class's own deviation, which is trusted more the more rows it has.
    Returns [classes], summing to zero. A class with no rows takes no part, and gets zero.
    """
    bias = logits.new_zeros(logits.shape[1])
    present, labels, rows_per_class = labels.unique(return_inverse=True, return_counts=True)
    if len(present) < 2:
        return bias
    shares = balanced_weights(labels) / len(labels)
    log_counts = counts[present].log()
    rarity = log_counts.mean() - log_counts  # [classes]

    # Methods' logits differ a thousandfold in scale, so the fit works on standardised ones.
    logits = logits[:, present] - logits[:, present].mean(1, keepdim=True)
    class_means = shares @ logits  # [classes]
    centred = logits - class_means
    spread = (shares @ centred.square()).mean().sqrt().clamp(min=1e-12)
    standardised = centred / spread

    def offsets_of(values: Tensor) -> Tensor:
        """values: the log of the sharpness, the trend's slope, and then the deviations."""
        return values[1] * rarity + values[2:]

    def loss(values: Tensor) -> Tensor:
        sharpness = values[0].clamp(max=math.log(SHARPNESS_RANGE[1])).exp()
        offsets, deviations = offsets_of(values), sharpness * values[2:]
        calibrated = sharpness * (standardised + offsets)
        losses = cross_entropy(
            calibrated, labels, reduction="none", label_smoothing=LABEL_SMOOTHING
        )
        # A normal prior. The losses are means over each class's rows, so it is divided by those.
        of_deviations = (deviations / DEVIATION_SPREAD).square() / 2 / rows_per_class
        return shares @ losses + of_deviations.mean() + BIAS_PENALTY * offsets.square().mean()

    best = _minimum(loss, start=logits.new_zeros(2 + len(present)))
    fitted = spread * offsets_of(best) - class_means
    bias[present] = fitted - fitted.mean()
    return bias


def _minimum(loss: Callable[[Tensor], Tensor], start: Tensor) -> Tensor:
    """By SciPy's L-BFGS, since the first use of any of torch's optimisers takes seconds."""
    from scipy.optimize import minimize

    def loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        values = torch.tensor(point).to(start).requires_grad_()
        with torch.enable_grad():
            found = loss(values)
        (gradient,) = torch.autograd.grad(found, values)
        return float(found.detach()), gradient.cpu().double().numpy()

    first, options = start.cpu().double().numpy(), {"maxfun": MOST_STEPS}
    result = minimize(loss_and_gradient, first, jac=True, method="L-BFGS-B", options=options)
    return torch.tensor(result.x).to(start)
