"""TCLA's Mahalanobis-weighted prototypes and its layer score (eq. 1 to 3)."""

import torch
from torch import Tensor

from adapters.episodes.task import members_by_size

RANK_TOLERANCE = 1e-10


def mahalanobis_distances(points: Tensor) -> Tensor:
    """Each point's distance to the mean, under the pseudo-inverse of their covariance.

    points: [classes, shots, width]. Returns [classes, shots]. The squared distance is shots - 1
    times the point's leverage, which the smaller of the two Gram matrices gives.
    """
    shots, width = points.shape[1:]
    points = points.double()
    centred = points - points.mean(1, keepdim=True)
    gram = centred @ centred.mT if shots <= width else centred.mT @ centred
    spread, axes = torch.linalg.eigh(gram)  # [classes, rank], [classes, rank, rank]
    # The points are unit vectors, so the floor can be absolute where they all coincide.
    real = spread > RANK_TOLERANCE * spread[:, -1:].clamp(min=1e-8)
    if shots > width:  # from axes among the channels to axes among the points
        axes = centred @ axes / spread.clamp(min=1e-30).sqrt()[:, None]
    leverage = (axes.square() * real[:, None]).sum(2)  # [classes, shots]
    return ((shots - 1) * leverage).sqrt()


class ClassMembers:
    """The support's rows as [classes, shots] blocks, one block for each class size."""

    def __init__(self, labels: Tensor) -> None:
        self.blocks = list(members_by_size(labels))

    def sample_weights(self, features: Tensor) -> Tensor:
        """pi of eq. 1. features: [support, width]. Returns [support], summing to 1 in each class."""
        weights = features.new_empty(len(features))
        for rows in self.blocks:
            if rows.shape[1] <= 2:  # one point, or two that mirror each other
                weights[rows] = 1 / rows.shape[1]
            else:
                points = features.index_select(0, rows.flatten()).unflatten(0, rows.shape)
                weights[rows] = (-mahalanobis_distances(points)).softmax(1).float()
        return weights


def separability(prototypes: Tensor) -> Tensor:
    """1 minus the mean cosine between different rows (eq. 2 and 3). prototypes: unit [classes, width]."""
    classes, vectors = len(prototypes), prototypes.double()
    # The sum over all pairs, less each row with itself, without a [classes, classes] matrix.
    between = vectors.sum(0).square().sum() - vectors.square().sum()
    return (1 - between / (classes * (classes - 1))).float()
