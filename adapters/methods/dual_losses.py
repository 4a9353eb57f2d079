"""SimNL's two losses on the positive text w+, which SCAN keeps (its section 3.5).

Every shape may have [draws] in front. Each draw then has a loss of its own.
"""

from torch import Tensor
from torch.linalg import vecdot
from torch.nn.functional import normalize, relu

from adapters.episodes.task import rows_of
from adapters.methods.dual_network import TEXT_SHARES
from featcache.internal import dot_products

CONSISTENCY_WEIGHT = 8.0
RANKED_NEIGHBOURS = 3


def rank_loss(products: Tensor, labels: Tensor, text: Tensor) -> Tensor:
    """L_rank: the right text should be nearer than the nearest, by a margin that grows with their gap.

    products: of unit queries with the texts, [batch, classes]. labels: [batch]. text: [classes, width].
    """
    squared_distances = 1 + vecdot(text, text)[..., None, :] - 2 * products
    distances = squared_distances.clamp(min=1e-12).sqrt()  # [batch, classes]
    neighbours = min(RANKED_NEIGHBOURS, distances.shape[-1])
    to_nearest, nearest = distances.topk(neighbours, largest=False)
    likeness = rows_of(dot_products(text, text), labels)  # of the right text with each text
    margins = (1 - likeness.gather(-1, nearest)) / 4  # [batch, neighbours]
    to_right = distances.gather(-1, labels[..., None])  # [batch, 1]
    return relu(to_right + margins - to_nearest).mean((-2, -1))


def consistency_loss(text: Tensor, frozen: Tensor) -> Tensor:
    """L_consist. text: [classes, width]. frozen: unit [2, classes, width], as `mix_texts` takes them."""
    templates, descriptions = frozen.unbind(-3)
    # The shares sum to 1, so one product gives the weighted mean of the two cosines.
    anchor = TEXT_SHARES[0] * templates + TEXT_SHARES[1] * descriptions
    return (1 - vecdot(normalize(text, dim=-1), anchor)).mean(-1)


def text_losses(products: Tensor, labels: Tensor, text: Tensor, frozen: Tensor) -> Tensor:
    """L_rank + 8 L_consist."""
    consistency = consistency_loss(text, frozen)
    return rank_loss(products, labels, text) + CONSISTENCY_WEIGHT * consistency
