"""Which images to label next, by uncertainty herding.

Bae, Oliveira and Sutherland, ICLR 2025: https://arxiv.org/abs/2412.20644. An image is covered as far
as it resembles a labelled one. Each pick is the image that adds most cover where the model is unsure.
"""

import torch
from torch import Tensor

from adapters.unlabelled.sketch import Sketch
from adapters.unlabelled.stand_ins import pick_stand_ins

TEMPERATURE = 0.1  # ridge regression's scores lie about 1 apart where it is sure
SAMPLE = 1500
PICKS_PER_SAMPLE = 100
LEAST_UNCERTAINTY = 1e-3


def guesses(sketch: Sketch, labelled: Tensor, labels: Tensor, pool: Tensor, classes: int) -> Tensor:
    """Rough probabilities [the sketch's rows, classes]."""
    if sketch.text.any():
        stand_ins, their_labels = pick_stand_ins(sketch, labelled, labels, pool, classes)
        labelled, labels = torch.cat([labelled, stand_ins]), torch.cat([labels, their_labels])
    return (sketch.scores(labelled, labels, classes) / TEMPERATURE).softmax(1)


def uncertainty(probabilities: Tensor, labels: Tensor) -> Tensor:
    """[images]: 1 less the gap between the top two probabilities. Before any label, 1."""
    if not len(labels) or probabilities.shape[1] < 2:
        return probabilities.new_ones(len(probabilities))
    first, second = probabilities.topk(2).values.T
    return (1 - (first - second)).clamp(min=LEAST_UNCERTAINTY)


def herd(
    sketch: Sketch,
    covered: Tensor,
    pool: Tensor,
    unsure: Tensor,
    count: int,
    generator: torch.Generator,
) -> Tensor:
    """Up to `count` of the positions in `pool`, the most useful first.

    covered: positions of the images that are labelled or set aside. unsure: [pool].
    """
    picked = pool[:0]
    while len(picked) < count and len(pool):
        # Drawing in proportion to u puts the sum over the pool within reach, whatever its size.
        drawn = torch.multinomial(unsure.cpu(), SAMPLE, replacement=True, generator=generator)
        sample, weights = (values.to(pool.device) for values in drawn.unique(return_counts=True))
        wanted = min(count - len(picked), PICKS_PER_SAMPLE, len(sample))
        chosen = _greedy(
            sketch, torch.cat([covered, picked]), pool[sample], weights.float(), wanted
        )
        picked = torch.cat([picked, pool[sample[chosen]]])
        left = ~torch.isin(pool, picked)
        pool, unsure = pool[left], unsure[left]
    return picked


def _greedy(
    sketch: Sketch, covered: Tensor, sample: Tensor, weights: Tensor, count: int
) -> list[int]:
    """Each step takes the j with the largest sum over i of u_i max(s_ij - c_i, 0)."""
    similarity = sketch.kernel(sample, sample).sub_(1).exp_()  # s: [sample, sample]
    cover = similarity.new_zeros(len(sample))  # c
    if len(covered):
        cover = sketch.kernel(sample, covered).amax(1).sub_(1).exp_()
    gains = (similarity - cover).clamp_(min=0) @ weights
    chosen: list[int] = []
    while len(chosen) < count:
        # Gains only fall as the cover grows, so just the leaders need working out again.
        leaders = gains.topk(min(32, len(sample) - len(chosen))).indices
        gains[leaders] = (similarity[leaders] - cover).clamp_(min=0) @ weights
        best = int(gains.argmax())
        if best in leaders:
            chosen.append(best)
            cover = torch.maximum(cover, similarity[best])
            gains[best] = -1
    return chosen
