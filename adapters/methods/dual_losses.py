"""SimNL's two losses on the positive text w+, which SCAN keeps (its section 3.5)."""

from torch import Tensor
from torch.nn.functional import cosine_similarity, relu

from adapters.methods.dual_network import TEXT_SHARES
from featcache import dot_products

CONSISTENCY_WEIGHT = 8.0
RANKED_NEIGHBOURS = 3


def rank_loss(queries: Tensor, labels: Tensor, text: Tensor) -> Tensor:
    """L_rank: the right text should be nearer than the nearest, by a margin that grows with their gap.

    queries: unit [batch, width]. labels: [batch]. text: [classes, width].
    """
    products = dot_products(text, queries).T  # [batch, classes]
    squared_distances = 1 + text.square().sum(1) - 2 * products
    distances = squared_distances.clamp(min=1e-12).sqrt()
    to_nearest, nearest = distances.topk(min(RANKED_NEIGHBOURS, len(text)), largest=False)
    likeness = dot_products(text.index_select(0, labels), text)  # of the right text with each text
    margins = (1 - likeness.gather(1, nearest)) / 4  # [batch, neighbours]
    to_right = distances.gather(1, labels[:, None])  # [batch, 1]
    return relu(to_right + margins - to_nearest).mean()


def consistency_loss(text: Tensor, frozen: Tensor) -> Tensor:
    """L_consist. text: [classes, width]. frozen: [2, classes, width], templates and descriptions."""
    drift = (1 - cosine_similarity(text, frozen, dim=2)).mean(1)  # [2]
    return text.new_tensor(TEXT_SHARES) @ drift


def text_losses(queries: Tensor, labels: Tensor, text: Tensor, frozen: Tensor) -> Tensor:
    """L_rank + 8 L_consist."""
    consistency = consistency_loss(text, frozen)
    return rank_loss(queries, labels, text) + CONSISTENCY_WEIGHT * consistency
