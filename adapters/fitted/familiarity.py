"""Tells images that are unlike a model's training set, whatever its method (docs/calibration.md).

At each layer, the support's standardised features lie near a few principal axes. An image is
unfamiliar if, at some layer, it lies much further from them than held-out support images do.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from adapters.episodes.features import Features
from adapters.episodes.folds import deal_folds
from adapters.episodes.task import balanced_weights, class_sums, rank_in_class
from featcache import FeatcacheError

FEWEST_IMAGES = 4
MOST_IMAGES = 2000
FOLDS = 4
MOST_AXES = 48
IMAGES_PER_AXIS = 8  # so that the axes describe the support, and cannot give back an image
MOST_STORED_NUMBERS = 1_000_000
POWER_STEPS = 3
SHRINKAGE = 0.25
ROUNDING = 1e-3  # a smaller mean square may be float32 noise in a layer that never varies
LEAST_SPREAD = 0.05  # of the log distances, or near-copies would make every new image unfamiliar
# The limit is the higher of two: one that this share of the held-out images pass,
HELD_OUT_PAST_LIMIT = 0.03
# and one that this share of new images would pass, were their log distances normal.
NORMAL_PAST_LIMIT = 0.005
# However rare one class is, the others still show the spread. Fewer would let other modalities pass.
FEWEST_EFFECTIVE_UNITS = 12


class Subspace(NamedTuple):
    """Where the support lies at one layer."""

    mean: Tensor  # [width]
    gain: Tensor  # [width]: the inverse spread of each channel
    axes: Tensor  # [width, axes], orthonormal

    @classmethod
    def of(cls, rows: Tensor, axis_count: int) -> "Subspace":
        """rows: unit [images, width]."""
        mean, variance = rows.mean(0), rows.var(0)
        # Shrinking towards the mean variance keeps a ResNet's dead channels from blowing up.
        gain = torch.lerp(variance, variance.mean(), SHRINKAGE).clamp(min=1e-10).rsqrt()
        standardised = (rows - mean) * gain
        # Subspace iteration comes close enough to the leading axes, far sooner than an SVD.
        generator = torch.Generator().manual_seed(0)
        axes = torch.randn(rows.shape[1], axis_count, generator=generator).to(rows)
        for _ in range(POWER_STEPS):
            axes = torch.linalg.qr(standardised.T @ (standardised @ axes)).Q
        return cls(mean, gain, axes.contiguous())

    def log_distances(self, rows: Tensor) -> Tensor:
        """[images]: the log of the mean square that the axes leave unexplained."""
        standardised = (rows - self.mean) * self.gain
        unexplained = standardised - standardised @ self.axes @ self.axes.T
        return unexplained.square().mean(1).clamp(min=ROUNDING).log()


@dataclass(frozen=True)
class Familiarity:
    """A summary of a support, which holds no single image's features.

    Attributes:
        subspaces: by layer.
        limits: [layers], the log distances past which an image is unfamiliar.
    """

    subspaces: dict[str, Subspace]
    limits: Tensor

    @classmethod
    def fit(cls, support: Features, labels: Tensor, groups: Tensor) -> "Familiarity | None":
        """Summarise a support; None if it has too few images to say anything.

        Args:
            support: the training images, with every layer that is to be read.
            labels: [support], which only keep rare classes in view. They may be all the same.
            groups: [support]. A group is held out whole, so that the limit suits new patients.
        """
        if len(support) < FEWEST_IMAGES:
            return None
        _, labels = labels.to(support.device).unique(return_inverse=True)
        sample = _even_sample(labels)
        images = support.take(sample, views=0)
        labels, groups = labels[sample], groups.to(support.device)[sample]
        units = _units(groups)
        folds = units.new_tensor(deal_folds(labels.cpu().numpy(), units.cpu().numpy(), FOLDS))
        axes_that_fit = max(MOST_STORED_NUMBERS // sum(support.taps.values()) - 2, 0)
        most_axes = min(MOST_AXES, axes_that_fit, len(images) // IMAGES_PER_AXIS)

        subspaces, held_out = {}, []
        for layer, width in support.taps.items():
            rows, axis_count = images.unit(layer), min(most_axes, width // 4)
            subspaces[layer] = Subspace.of(rows, axis_count)
            distances = rows.new_empty(len(rows))
            for fold in folds.unique().tolist():
                out = folds == fold
                distances[out] = Subspace.of(rows[~out], axis_count).log_distances(rows[out])
            held_out.append(distances)
        return cls(subspaces, _limits(torch.stack(held_out, 1), labels, units))

    @property
    def layers(self) -> list[str]:
        """The layers that `unfamiliar` reads."""
        return list(self.subspaces)

    def unfamiliar(self, features: Features) -> Tensor:
        """Boolean [images]. An image's answer does not depend on the others."""
        found = torch.zeros(len(features), dtype=torch.bool, device=features.device)
        for rows, block in features.blocks():
            for (layer, subspace), limit in zip(self.subspaces.items(), self.limits, strict=True):
                found[rows] |= subspace.log_distances(block.unit(layer)) > limit
        return found

    @property
    def state(self) -> dict[str, Tensor]:
        """What a model file stores: `mean:LAYER`, `gain:LAYER`, `axes:LAYER` and `limit:LAYER`."""
        state: dict[str, Tensor] = {}
        for (layer, subspace), limit in zip(self.subspaces.items(), self.limits, strict=True):
            parts = {"mean": subspace.mean, "gain": subspace.gain, "limit": limit[None]}
            if subspace.axes.numel():
                parts["axes"] = subspace.axes
            state |= {f"{part}:{layer}": values for part, values in parts.items()}
        return state

    @classmethod
    def restore(cls, state: Mapping[str, Tensor]) -> "Familiarity":
        """The inverse of `state`, in any order of its keys."""
        layers = list(dict.fromkeys(name.partition(":")[2] for name in state))
        required = {f"{part}:{layer}" for part in ("mean", "gain", "limit") for layer in layers}
        if not layers or not required <= state.keys():
            raise FeatcacheError("The model's summary of its training images is incomplete.")
        subspaces = {}
        for layer in layers:
            mean = state[f"mean:{layer}"]
            axes = state.get(f"axes:{layer}", mean.new_empty(len(mean), 0))
            subspaces[layer] = Subspace(mean, state[f"gain:{layer}"], axes)
        return cls(subspaces, torch.cat([state[f"limit:{layer}"] for layer in layers]))


def _even_sample(labels: Tensor) -> Tensor:
    """Positions of at most MOST_IMAGES images, taken from each class in turn."""
    ranks = rank_in_class(labels, torch.Generator().manual_seed(0))
    return ranks.argsort(stable=True)[:MOST_IMAGES].sort().values


def _units(groups: Tensor) -> Tensor:
    """[images]: each one's group, numbered from 0. A few cannot show how groups differ; images do."""
    distinct, numbers = groups.unique(return_inverse=True)
    return numbers if len(distinct) >= FOLDS else torch.arange(len(groups), device=groups.device)


def _limits(held_out: Tensor, labels: Tensor, units: Tensor) -> Tensor:
    """[layers], from held-out log distances [images, layers]: as many spreads above every mean."""
    from scipy.special import stdtrit

    shares = balanced_weights(labels) / len(labels)
    mean = shares @ held_out
    spread = (shares @ (held_out - mean).square()).sqrt().clamp(min=LEAST_SPREAD)
    worst, order = ((held_out - mean) / spread).amax(1).sort(descending=True)  # [images]
    observed = worst[(shares[order].cumsum(0) <= HELD_OUT_PAST_LIMIT).sum()]

    # A rare class's few images weigh as much as all of another's, so the mean and the spread are
    # only as sure as those of this many equal units (Kish's effective sample size).
    unit_shares = class_sums(shares, units, int(units.max()) + 1)
    effective = max(1 / float(unit_shares.square().sum()), FEWEST_EFFECTIVE_UNITS)
    independent = min(effective, len(unit_shares))
    # Student's prediction limit, which widens as the support shrinks. Layers largely agree, so
    # they count as fewer chances to pass it than their number.
    at_one_layer = NORMAL_PAST_LIMIT / math.sqrt(held_out.shape[1])
    student = float(stdtrit(independent - 1, 1 - at_one_layer))
    expected = student * math.sqrt((independent + 1) / (independent - 1))
    return mean + observed.clamp(min=expected) * spread
