"""For a class with no label, the text picks unlabelled images to stand in (docs/labelling.md).

They only steer the search for that class. No fitted model learns from them.
"""

import torch
from torch import Tensor

from adapters.episodes.partition import POOL_IMAGES
from adapters.unlabelled.sketch import Sketch

PER_CLASS = 8
NEIGHBOURS = 2
MOST_LABELLED_COMPARED = 2000


def pick_stand_ins(
    sketch: Sketch, labelled: Tensor, labels: Tensor, pool: Tensor, classes: int
) -> tuple[Tensor, Tensor]:
    """The images that most suit each class with no label, and least resemble the labelled ones.

    labelled, pool: positions in the sketch. labels: the classes that have a label.
    Returns positions, and the classes that they stand for.
    """
    wanting = (torch.bincount(labels, minlength=classes) == 0).nonzero()[:, 0]
    if not len(wanting) or not len(labels) or len(pool) < max(len(wanting), 2):
        return pool[:0], labels[:0]
    pool = pool[: max(POOL_IMAGES, len(wanting))]
    compared = labelled[:: 1 + len(labelled) // MOST_LABELLED_COMPARED]
    nearest = sketch.kernel(pool, compared).topk(min(NEIGHBOURS, len(compared))).values
    suits = _standardised(sketch.prior(classes)[pool][:, wanting])  # [pool, wanting]
    suits -= _standardised(nearest.mean(1, keepdim=True))

    count = min(PER_CLASS, max(len(pool) // classes // 2, 1))
    chosen = []
    for column in range(len(wanting)):
        chosen.append(suits[:, column].topk(count).indices)
        suits[chosen[-1]] = -torch.inf
    return pool[torch.cat(chosen)], wanting.repeat_interleave(count)


def _standardised(columns: Tensor) -> Tensor:
    return (columns - columns.mean(0)) / columns.std(0).clamp(min=1e-12)
