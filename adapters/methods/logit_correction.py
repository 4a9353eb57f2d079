"""TCLA's basis of prototype responses, and its map to corrections of the logits (eq. 5 to 18)."""

import torch
from torch import Tensor

from featcache.internal import dot_products

EPSILON = 1e-12


def cosines(vectors: Tensor, images: Tensor) -> Tensor:
    """vectors: [..., classes, width]. images: unit [images, width]. Returns [..., classes, images]."""
    return dot_products(vectors.flatten(0, -2), images).unflatten(0, vectors.shape[:-1])


def prototype_responses(affinities: Tensor, beta: Tensor | float, reliability: Tensor) -> Tensor:
    """Eq. 13. It overwrites the affinities, [..., classes, images]. reliability: [..., classes]."""
    soft = (affinities + 1) / 2 if (reliability < 1).any() else None  # eq. 12
    sharp = affinities.sub_(1).mul_(beta).exp_()  # eq. 6
    return sharp if soft is None else torch.lerp(soft, sharp, reliability[..., None])


def residual_map(basis: Tensor, residual: Tensor, ridge: float) -> Tensor:
    """Map prototype responses to logit corrections (eq. 17 and 18).

    basis, residual: float64 [..., support, classes]. Returns eta W, [..., classes, classes].
    """
    gram = basis.mT @ basis
    gram.diagonal(dim1=-2, dim2=-1).add_(ridge)
    mapping = torch.cholesky_solve(basis.mT @ residual, torch.linalg.cholesky(gram))  # eq. 17
    predicted = basis @ mapping
    agreement = (residual * predicted).sum((-2, -1), keepdim=True)
    eta = agreement / (predicted.square().sum((-2, -1), keepdim=True) + EPSILON)  # eq. 18
    return eta * mapping
