"""TCLA's prompt alignment, PDA (eq. 8 to 11): sentences count as far as they match the support."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.linalg import vecdot
from torch.nn.functional import normalize

from adapters.episodes.task import Task, class_sums, rows_of


def visual_prototypes(task: Task, layer: str, final_norm: bool) -> Tensor:
    """Eq. 8: each class's mean at a layer, in the text's space. Returns unit [classes, width]."""
    head = task.head
    if head and task.support.taps[layer] == len(head.projection):
        projected = normalize(head.project(task.support[layer], norm=final_norm), dim=1)
    else:  # no head can take this layer there, so the embedding stands in
        projected = task.support.unit()
    return normalize(class_sums(projected, task.labels, task.classes), dim=1)


def softmax_within_class(scores: Tensor, labels: Tensor, classes: int) -> Tensor:
    """scores: [sentences, layers]. Returns the same, summing to 1 over each class's sentences."""
    highest = scores.new_zeros(classes, scores.shape[1])
    highest.scatter_reduce_(
        0, labels[:, None].expand_as(scores), scores, "amax", include_self=False
    )
    shares = (scores - highest[labels]).exp()
    return shares / class_sums(shares, labels, classes)[labels]


def aligned_text(
    sentences: Tensor,
    labels: Tensor,
    prototypes: Sequence[Tensor],
    layer_weights: Tensor,
    beta_text: float,
) -> Tensor:
    """Eq. 9 to 11. Returns [classes, width], not normalised.

    sentences: unit [sentences, width]. labels: [sentences]. prototypes: [classes, width] for each
    layer. layer_weights: [layers].
    """
    classes = len(prototypes[0])
    similarities = [vecdot(rows_of(visual, labels), sentences) for visual in prototypes]
    shares = softmax_within_class(beta_text * torch.stack(similarities, 1), labels, classes)
    weights = shares @ layer_weights  # [sentences]
    # Eq. 10 and 11 are both linear, so one weighted sum of the sentences does for the two.
    return class_sums(sentences * weights[:, None], labels, classes)
