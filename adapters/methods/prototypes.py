"""TCLA's Mahalanobis-weighted prototypes and its layer score (eq. 1 to 3)."""

import math

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from adapters.episodes.task import members_by_size

RANK_TOLERANCE = 1e-10
CLEARLY_INDEPENDENT = 1e-5  # well above float32's rounding
CHANNELS_PER_POINT = 16


def mahalanobis_distances(points: Tensor) -> Tensor:
    """Each point's distance to the mean, under the pseudo-inverse of their covariance.

    points: [classes, shots, width]. Returns [classes, shots].
    """
    shots = points.shape[1]
    distances = points.new_full(points.shape[:2], (shots - 1) / math.sqrt(shots))
    dependent = ~_are_independent(points)
    if dependent.any():
        distances[dependent] = _by_leverage(points[dependent].double()).to(distances)
    return distances


def _by_leverage(points: Tensor) -> Tensor:
    """The squared distance is shots - 1 times the leverage, which the smaller Gram matrix gives."""
    shots, width = points.shape[1:]
    centred = points - points.mean(1, keepdim=True)
    gram = centred @ centred.mT if shots <= width else centred.mT @ centred
    spread, axes = torch.linalg.eigh(gram)  # [classes, rank], [classes, rank, rank]
    # The points are unit vectors, so the floor can be absolute where they all coincide.
    real = spread > RANK_TOLERANCE * spread[:, -1:].clamp(min=1e-8)
    if shots > width:  # from axes among the channels to axes among the points
        axes = centred @ axes / spread.clamp(min=1e-30).sqrt()[:, None]
    leverage = (axes.square() * real[:, None]).sum(2)  # [classes, shots]
    return ((shots - 1) * leverage).sqrt()


def _are_independent(points: Tensor) -> Tensor:
    """[classes]: whether no point is near the flat that its class-mates span. All are then equally far.

    That is the usual case, and far cheaper to test than to solve. Points that are independent in
    some of the channels are so in all, so the first few will do.
    """
    classes, shots, width = points.shape
    if shots > width:
        return points.new_zeros(classes, dtype=torch.bool)
    points = points[:, :, : CHANNELS_PER_POINT * shots]
    edges = points[:, 1:] - points[:, :1]
    gram = edges @ edges.mT  # [classes, shots - 1, shots - 1]
    squared_lengths = gram.diagonal(dim1=1, dim2=2)
    margin = CLEARLY_INDEPENDENT * squared_lengths.sum(1, keepdim=True)
    squared_lengths -= margin.clamp(min=RANK_TOLERANCE * shots**2)
    return torch.linalg.cholesky_ex(gram).info == 0


class ClassMembers:
    """The support's rows as [classes, shots] blocks, one block for each class size."""

    def __init__(self, labels: Tensor) -> None:
        self.blocks = list(members_by_size(labels))
        self._by_class, counts = labels.argsort(stable=True), labels.bincount()
        self._starts = counts.cumsum(0) - counts
        self._in_order = len(self.blocks) == 1 and bool((labels.diff() >= 0).all())

    def weighted_sums(self, features: Tensor, weights: Tensor) -> Tensor:
        """features: [support, width]. weights: [..., support]. Returns [..., classes, width]."""
        support = len(features)
        each = weights[..., self._by_class].flatten()
        offsets = torch.arange(0, len(each), support, device=features.device)
        rows, starts = self._by_class.repeat(len(offsets)), offsets[:, None] + self._starts
        sums = embedding_bag(rows, features, starts.flatten(), mode="sum", per_sample_weights=each)
        return sums.view(*weights.shape[:-1], len(self._starts), -1)

    def sample_weights(self, features: Tensor) -> Tensor:
        """pi of eq. 1. features: [support, width]. Returns [support], summing to 1 in each class."""
        weights = features.new_empty(len(features))
        for rows in self.blocks:
            if rows.shape[1] <= 2:  # one point, or two that mirror each other
                weights[rows] = 1 / rows.shape[1]
            else:
                points = features if self._in_order else features.index_select(0, rows.flatten())
                weights[rows] = (-mahalanobis_distances(points.unflatten(0, rows.shape))).softmax(1)
        return weights


def separability(prototypes: Tensor) -> Tensor:
    """1 minus the mean cosine between different rows (eq. 2 and 3): unit [..., classes, width] to [...]."""
    classes, vectors = prototypes.shape[-2], prototypes.double()
    # The sum over all pairs, less each row with itself, without a [classes, classes] matrix.
    all_pairs = torch.linalg.vector_norm(vectors.sum(-2), dim=-1).square()
    with_itself = torch.linalg.vector_norm(vectors, dim=(-2, -1)).square()
    return (1 - (all_pairs - with_itself) / (classes * (classes - 1))).float()
