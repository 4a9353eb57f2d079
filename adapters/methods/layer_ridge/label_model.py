"""How likely each support label is to be right, given the other images.

A label is taken to be the true class with probability 1 - noise, and any other class otherwise.
The true class follows a softmax of the leave-one-out logits, times some sharpness.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from adapters.episodes.task import balanced_weights, row_blocks

SHARPNESSES = torch.logspace(0, 1.6, 17)
NOISE_RATES = (0.0, 0.005, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4)
TRUSTING_RATES = NOISE_RATES[:1]
# Labels are presumed right as firmly as if this many had been checked.
CHECKED_LABELS = 8
# In nats: how much less likely each rate above zero is, beforehand, than no noise at all.
PRESUMPTION_OF_NO_NOISE = 2.0
# The evidence, in nats, on which labels may change. A few hard images look just like a few wrong
# labels, so a low rate of noise needs odds of about 150 to 1. A high rate is rarely an accident.
EVIDENCE_FOR_LOW_RATE, EVIDENCE_FOR_HIGH_RATE = 5.0, 1.0
HIGH_RATE = 0.15
# One wrong label among a few proves no noise. It is still worth checking if, supposing at least
# this rate, another class has this probability.
SUSPICIOUS_RATE, WORTH_CHECKING = 0.05, 0.8
NEGLIGIBLE = 1e-4


def label_likelihoods(logits: Tensor, labels: Tensor, rates: tuple[float, ...]) -> Tensor:
    """[rates, sharpnesses, images]: the probability of each image's label."""
    margins = logits - logits.gather(1, labels[:, None])
    sharpnesses = SHARPNESSES.to(logits)[:, None, None]
    is_true_class = logits.new_empty(len(sharpnesses), len(logits))
    for rows in row_blocks(logits, len(sharpnesses)):
        by_class = margins[rows].T.contiguous()  # which sums faster over a few classes
        is_true_class[:, rows] = 1 / (sharpnesses * by_class).exp_().sum(1)
    noise = logits.new_tensor(rates)[:, None, None]
    by_mistake = noise / (logits.shape[1] - 1) * (1 - is_true_class)
    return ((1 - noise) * is_true_class + by_mistake).clamp(min=1e-30)


def log_evidence(likelihoods: Tensor, weights: Tensor, rates: tuple[float, ...]) -> Tensor:
    """[..., rates, sharpnesses]: for all the labels, and those presumed checked. weights: [images]."""
    noise = likelihoods.new_tensor(rates)[:, None]
    return likelihoods.log() @ weights + CHECKED_LABELS * (1 - noise).log()


def best_log_evidence(logits: Tensor, labels: Tensor, rates: tuple[float, ...]) -> Tensor:
    """[fits]: how well leave-one-out logits [fits, images, classes] explain the labels, classes alike."""
    fits = len(logits)
    likelihoods = label_likelihoods(logits.flatten(0, 1), labels.repeat(fits), rates)
    by_fit = likelihoods.unflatten(2, (fits, -1)).movedim(2, 0)  # [fits, rates, ..., images]
    return log_evidence(by_fit, balanced_weights(labels), rates).amax((1, 2))


@dataclass(frozen=True)
class Verdict:
    """What the leave-one-out logits say of the labels."""

    noise: float  # the likeliest share of wrong labels, or 0 if hard images could explain it
    beliefs: Tensor  # [images, classes]: the probability of each true class, given the label too
    likeliest: Tensor  # [images]: a suspect's likelier class, and any other image's label

    @classmethod
    def of(cls, logits: Tensor, labels: Tensor, counts: Tensor) -> "Verdict":
        """logits: [images, classes], free of any lean to large classes. counts: [classes]."""
        likelihoods = label_likelihoods(logits, labels, NOISE_RATES)
        # A rare class's image is still one piece of evidence, so no weight passes 1.
        evidence = log_evidence(likelihoods, balanced_weights(labels).clamp(max=1), NOISE_RATES)
        by_rate = evidence.amax(1)
        rate = NOISE_RATES[int(by_rate.argmax())]
        needed = EVIDENCE_FOR_HIGH_RATE if rate >= HIGH_RATE else EVIDENCE_FOR_LOW_RATE
        noise = rate if by_rate.max() - by_rate[0] > needed else 0.0

        evidence[1:] -= PRESUMPTION_OF_NO_NOISE
        beliefs = _true_classes(logits, labels, counts, likelihoods, evidence)
        evidence[: NOISE_RATES.index(SUSPICIOUS_RATE)] = -torch.inf
        if_noisy, likeliest = _true_classes(logits, labels, counts, likelihoods, evidence).max(1)
        probability = beliefs.gather(1, likeliest[:, None])[:, 0]
        convincing = (probability > 0.5) | (if_noisy > WORTH_CHECKING)
        return cls(noise, beliefs, torch.where(convincing, likeliest, labels))


def _true_classes(
    logits: Tensor, labels: Tensor, counts: Tensor, likelihoods: Tensor, evidence: Tensor
) -> Tensor:
    """[images, classes]: the probability of each true class, given the image and its label.

    A few labels fit many rates and sharpnesses. The best of those alone would claim certainty, so
    all are averaged by their log `evidence`, [rates, sharpnesses].
    """
    images, classes = logits.shape
    shares = evidence.flatten().softmax(0).view_as(evidence)
    mistakes = logits.new_tensor(NOISE_RATES)[:, None] / (classes - 1)  # p(label | other class)
    # Bayes' rule, but for its factor p(class | image): [sharpnesses, images].
    factors = ((shares * mistakes)[:, :, None] / likelihoods).sum(0)
    likely = shares[1:].sum(0) > NEGLIGIBLE
    sharpnesses, factors = SHARPNESSES.to(logits)[likely, None, None], factors[likely, :, None]
    others = torch.empty_like(logits)
    for rows in row_blocks(logits, len(SHARPNESSES)):
        others[rows] = (sharpnesses * logits[rows]).softmax(2).mul_(factors[:, rows]).sum(0)
    others.scatter_(1, labels[:, None], 0.0)
    own = (1 - others.sum(1, keepdim=True)).clamp(min=0)

    # The logits take classes to be equally common, which would overrate a rarer one.
    others *= (counts / counts[labels, None]).clamp(max=1)
    others /= others.sum(1, keepdim=True) + own
    others *= (images + 1) / (images + 2)  # Laplace's rule: n labels cannot show more than this
    return others.scatter_(1, labels[:, None], 1 - others.sum(1, keepdim=True))
