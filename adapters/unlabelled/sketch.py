"""A small stand-by for layer-ridge, quick enough to refit after every label (docs/labelling.md)."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from adapters.episodes.dataset import Dataset
from adapters.episodes.task import balanced_weights
from adapters.methods.layer_ridge.design import Design
from adapters.methods.layer_ridge.pilot import RIDGES, STARTING_PRIOR_WEIGHTS
from adapters.methods.layer_ridge.prior import COSINE_SCALE, prior_text
from adapters.methods.layer_ridge.scaling import Scaling, depth_bands, layer_lengths
from adapters.methods.layer_ridge.solvers import cheapest_solver
from featcache import internal
from featcache.internal import dot_products

WIDTH = 1024
IMAGES_FOR_SCALING = 2000
MOST_IMAGES_TIMES_CLASSES = 100_000_000
# Weights alone leave ridge regression partial to the classes with most labels.
PENALTY_PER_LOG_COUNT = 0.08


@dataclass(frozen=True)
class Sketch:
    """Some rows of a cache. Its methods take and give positions among those `rows`.

    Attributes:
        vectors: [rows, at most WIDTH]. Their dot products are near layer-ridge's kernel.
        text: [rows, classes]: the cosine to each class's text, less its mean. Zero with no text.
    """

    rows: np.ndarray
    vectors: Tensor
    text: Tensor

    @classmethod
    def of(cls, dataset: Dataset, rows: np.ndarray) -> "Sketch":
        size, where = len(rows) * len(dataset.labels), dataset.cache.path
        internal.limits.refuse_past(MOST_IMAGES_TIMES_CLASSES, size, "images x classes", where)
        sample = dataset.features(np.sort(rows[:: math.ceil(len(rows) / IMAGES_FOR_SCALING)]))
        scaling = Scaling.of(sample, torch.ones(len(sample), device=dataset.device))
        lengths = layer_lengths(*depth_bands(sample.taps))
        width = sum(sample.taps.values())
        signs = 2.0 * torch.randint(2, (width,), generator=torch.Generator().manual_seed(0)) - 1
        words = prior_text(dataset.prompts) if dataset.prompts.sets else None

        vectors = torch.empty(len(rows), min(width, WIDTH), device=dataset.device)
        text = vectors.new_zeros(len(rows), len(dataset.labels))
        # In the file's order, since neighbours are read faster.
        on_disk = torch.from_numpy(np.argsort(rows)).to(dataset.device)
        with internal.progress("Reading features", len(rows), "images") as advance:
            for block, images in dataset.features(np.sort(rows)).blocks():
                signed = scaling.rows(images, lengths).mul_(signs.to(dataset.device))
                vectors[on_disk[block]] = _folded(signed, vectors.shape[1])
                if words is not None:
                    text[on_disk[block]] = images.unit() @ words.T
                advance(len(images))
        return cls(rows, vectors, text - text.mean(0))

    def positions(self, rows: np.ndarray) -> Tensor:
        order = np.argsort(self.rows)
        found = order[np.searchsorted(self.rows, rows, sorter=order)]
        return torch.from_numpy(found).to(self.vectors.device)

    def kernel(self, these: Tensor, those: Tensor) -> Tensor:
        """[these, those]: 1 for an image and itself, and about 0 for unrelated ones."""
        return dot_products(self.vectors[these], self.vectors[those])

    def prior(self, classes: int) -> Tensor:
        """[rows, classes]: the text's opinion. It has none of a class that was added since."""
        centred = self.text - self.text.mean(1, keepdim=True)
        scale = COSINE_SCALE * STARTING_PRIOR_WEIGHTS[0]
        return scale * pad(centred, (0, classes - centred.shape[1]))

    def scores(self, labelled: Tensor, labels: Tensor, classes: int) -> Tensor:
        """[rows, classes], from ridge regression at layer-ridge's starting settings."""
        prior = self.prior(classes)
        if not len(labels):
            return prior

        def fill(images: Tensor, rows: Tensor) -> None:
            rows[:, :-1], rows[:, -1] = self.vectors[labelled[images]], 1.0

        alone, width = torch.arange(len(labels), device=labels.device), self.vectors.shape[1] + 1
        design = Design(fill, width, 1, balanced_weights(labels), groups=alone, order=alone)
        solver = cheapest_solver(len(labels), width, classes)(design, RIDGES[0])
        residuals = one_hot(labels, classes) - 1 / classes - prior[labelled]
        weights = solver.weights(residuals)  # [width + 1, classes]
        counts = torch.bincount(labels, minlength=classes).clamp(min=1)
        bias = weights[-1] - PENALTY_PER_LOG_COUNT * counts.log()
        return prior + dot_products(self.vectors, weights[:-1].T) + bias


def _folded(signed: Tensor, width: int) -> Tensor:
    """Adds every `width`-th column up. With random signs, that keeps dot products on average."""
    padded = pad(signed, (0, -signed.shape[1] % width))
    return torch.nn.functional.normalize(padded.unflatten(1, (-1, width)).sum(1), dim=1)
