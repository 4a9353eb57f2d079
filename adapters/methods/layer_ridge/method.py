"""layer-ridge. docs/layer-ridge.md gives the method; the steps here are numbered as there."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from pydantic import NonNegativeInt, PositiveFloat
from torch import Tensor

from adapters.episodes.features import Features
from adapters.episodes.task import Needs, Task
from adapters.methods.base import Adapter, Saves, Scorer
from adapters.methods.class_bias import fit_class_bias, fit_temperature, imbalance, scored_sample
from adapters.methods.held_out import held_out_folds
from adapters.methods.layer_ridge.design import Design
from adapters.methods.layer_ridge.label_model import Verdict
from adapters.methods.layer_ridge.pilot import RIDGES, Pilot, pilot_images
from adapters.methods.layer_ridge.prior import TextPrior, prior_scorer
from adapters.methods.layer_ridge.readout import Readout
from adapters.methods.layer_ridge.scaling import Scaling, depth_bands, layer_lengths, unit_rows
from adapters.methods.layer_ridge.solvers import (
    Band,
    BandSolver,
    KernelSolver,
    Solver,
    cheapest_solver,
)
from adapters.methods.threads import is_small
from featcache.internal import EMBEDDING, limits, one_thread_if

MOST_ROWS_WITH_VIEWS = 4096
MOST_LABELS_TIMES_CLASSES = 100_000_000
# Leaving out needs a free intercept, or the centring gives the image away. One shot does not.
INTERCEPT, ONE_SHOT_INTERCEPT = 1.0, 0.1


@dataclass(kw_only=True, eq=False)
class LayerRidge(Adapter):
    """Ridge regression on every layer with the text as its prior, tuned in closed form.

    Options:
        ridge: the penalty lambda; by default, picked by leave-one-out.
        tune_layers: whether the bands' weights follow the support.
        tune_prior: whether the text's weights do.
        robust: whether to soften the labels that look wrong, if the support clearly has some.
        descriptions: whether the descriptions join the templates in the prior.
        views: how many views of each image to use; by default, as many as 4,096 rows hold.
    """

    needs = Needs(layers=True, views=True, text=False, all_encoders=True)
    revision = 3
    saves = Saves.of(
        "mean_",
        "gain_",
        "weights_",
        "bias_",
        "text_",
        "text_bias_",
        "zero_shot_",
        "prior_weights_",
        "band_weights_",
    )

    ridge: PositiveFloat | None = None
    tune_layers: bool = True
    tune_prior: bool = True
    robust: bool = True
    descriptions: bool = True
    views: NonNegativeInt | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._left_out: Tensor | None = None
        self._suspects: list[tuple[int, int, float]] = []

    def fit(self, task: Task) -> Self:
        with one_thread_if(is_small(task)):
            return self._fit(task)

    def _fit(self, task: Task) -> Self:
        size = len(task.labels) * task.classes
        unit = "labels x classes (`shots` draws fewer labels)"
        limits.refuse_past(MOST_LABELS_TIMES_CLASSES, size, unit, "layer-ridge")
        views = self.views
        if views is None:
            views = max(MOST_ROWS_WITH_VIEWS // len(task.labels) - 1, 0)
        support = task.support.take(slice(None), views=views)
        whole_images = task.support.take(slice(None), views=0)

        # Steps 1 to 3: the layers' scaling, the prior, and the weights of both.
        scaling = Scaling.of(whole_images, task.balance)
        lengths, ridge, bands = self._prepare(task, whole_images, scaling)
        self.notes_ = {"ridge": ridge, "views": support.view_count}

        # Step 4. A row is the standardised layers side by side, and then a constant.
        width, per_image = sum(support.taps.values()) + 1, 1 + support.view_count
        kind = cheapest_solver(len(support) * per_image, width, task.classes)
        folds, known = held_out_folds(task.labels, task.groups, kind.most_groups)
        intercept = INTERCEPT if known.any() else ONE_SHOT_INTERCEPT

        def fill(images: Tensor, rows: Tensor) -> None:
            scaling.rows(support.take(images), lengths, out=rows[:, :-1])
            rows[:, -1] = intercept

        design = Design(fill, width, per_image, task.balance, folds, support.stored_order())
        pilot_saw_every_row = len(bands[0].rows) == len(support) * per_image
        if kind is KernelSolver and pilot_saw_every_row:
            constant = Band.of(task.balance.new_ones(len(support), 1))
            weights = [*self.band_weights_, intercept**2]
            solver: Solver = BandSolver(design, ridge, [*bands, constant], weights)
        else:
            solver = kind(design, ridge)
        prior = self._prior_scorer([self])
        embeddings = (unit_rows(block, EMBEDDING) for _, block in support.blocks())
        prior_logits = torch.cat([prior(rows)[0].T for rows in embeddings])

        def residuals(beliefs: Tensor) -> Tensor:
            """Y - 1/C - m(S): [support, classes] to [rows, classes]."""
            targets = (beliefs - 1 / task.classes).repeat_interleave(design.per_image, 0)
            return targets.sub_(prior_logits)

        beliefs = task.one_hot()
        self.temperature_, self._left_out, self._suspects = None, None, []
        if known.any():
            misses = solver.left_out(residuals(beliefs))  # [support, classes]
            known &= misses[:, 0].isfinite()
            left_out = beliefs - 1 / task.classes - misses
            beliefs = self._learn_from(
                left_out.masked_fill_(~known[:, None], torch.nan), task, known
            )
        self._keep(solver.weights(residuals(beliefs)), lengths, intercept)
        return self

    def logits(self, features: Features) -> Tensor:
        return self.scorer([self])(features)[0]

    @classmethod
    def scorer(cls, fitted: Sequence[Self]) -> Scorer:
        prior = cls._prior_scorer(fitted)
        biases = torch.stack([ridge.bias_ for ridge in fitted])[:, :, None]
        readouts = {
            layer: Readout(
                means=[ridge.mean_[layer] for ridge in fitted],
                gains=[ridge.gain_[layer] for ridge in fitted],
                weights=[ridge.weights_[layer] for ridge in fitted],
            )
            for layer in fitted[0].weights_
        }

        def score(features: Features) -> Tensor:
            logits = prior(features.unit())  # [draws, classes, images]
            logits += biases
            for layer, readout in readouts.items():
                readout.add_to(logits, features.unit_once(layer))
            return logits.mT

        return score

    def suspects(self) -> list[tuple[int, int, float]]:
        return self._suspects

    def left_out_logits(self) -> Tensor | None:
        return self._left_out

    @property
    def _prior(self) -> TextPrior:
        return TextPrior(self.text_, self.text_bias_, self.zero_shot_)

    @classmethod
    def _prior_scorer(cls, fitted: Sequence[Self]) -> Callable[[Tensor], Tensor]:
        weights = fitted[0].text_.new_tensor([ridge.prior_weights_ for ridge in fitted])
        return prior_scorer([ridge._prior for ridge in fitted], weights)

    def _prepare(
        self, task: Task, support: Features, scaling: Scaling
    ) -> tuple[dict[str, float], float, list[Band]]:
        """Sets the prior, its weights and the bands'.

        Returns each layer's length, the ridge, and the bands of the images that were tuned on.
        """
        self.mean_, self.gain_ = scaling.mean, scaling.gain
        prior = TextPrior.of(task, support.unit(), self.descriptions)
        self.text_, self.text_bias_, self.zero_shot_ = prior

        chosen = pilot_images(task)
        images = support if len(chosen) == len(support) else support.take(chosen)
        classes, labels = task.labels[chosen].unique(return_inverse=True)
        layers_by_band, starting_weights = depth_bands(support.taps)

        # A band's kernel is the mean cosine over its layers.
        bands = [
            Band.of(scaling.rows(images, dict.fromkeys(layers, len(layers) ** -0.5)))
            for layers in layers_by_band
        ]
        kernels = torch.stack([band.kernel for band in bands]).double()
        terms = prior.terms(images.unit())  # [2, all classes, images]
        terms = terms.mT[:, :, classes].double()  # [2, images, the sample's classes]
        terms = terms - terms.mean(2, keepdim=True)
        pilot = Pilot(kernels, terms, labels, task.groups[chosen])

        band_weights = terms.new_tensor(starting_weights)
        if self.tune_layers:
            band_weights = pilot.band_weights(band_weights)
        ridges = (self.ridge,) if self.ridge else RIDGES
        ridge, prior_weights = pilot.ridge_and_prior(
            band_weights, ridges, self.tune_prior, self.robust
        )
        self.prior_weights_, self.band_weights_ = prior_weights.tolist(), band_weights.tolist()
        return layer_lengths(layers_by_band, self.band_weights_), ridge, bands

    def _learn_from(self, left_out: Tensor, task: Task, known: Tensor) -> Tensor:
        """Sets the temperature and the suspects. Returns the targets to fit: [support, classes]."""
        self._left_out = left_out
        self.temperature_ = fit_temperature(left_out[known], task.labels[known])
        verdict, beliefs = self._judge_labels(left_out, task, known), task.one_hot()
        if self.robust and verdict.noise:
            beliefs[known] = verdict.beliefs
        return beliefs

    def _keep(self, weights: Tensor, lengths: dict[str, float], intercept: float) -> None:
        """weights: [widths + 1, classes]. Each layer's block takes in its length and its gain."""
        self.bias_ = intercept * weights[-1]
        blocks = weights[:-1].T.split([len(self.gain_[layer]) for layer in lengths], dim=1)
        self.weights_ = {
            layer: (lengths[layer] * self.gain_[layer] * block).contiguous()
            for layer, block in zip(lengths, blocks, strict=True)
        }

    def _judge_labels(self, left_out: Tensor, task: Task, known: Tensor) -> Verdict:
        """Weighs the labels of the `known` images, and names those that look wrong."""
        logits, labels = left_out[known], task.labels[known]
        if not task.equal_classes:  # or all of a rare class's labels would look wrong
            bias = fit_class_bias(*scored_sample(left_out, task), task.counts)
            logits += imbalance(task.counts) * bias
        verdict = Verdict.of(logits, labels, task.counts)

        likeliest = verdict.likeliest
        probability = verdict.beliefs.gather(1, likeliest[:, None])[:, 0]
        doubted = likeliest != labels
        positions = known.nonzero()[:, 0]
        columns = (column[doubted].tolist() for column in (positions, likeliest, probability))
        self._suspects = sorted(zip(*columns, strict=True), key=lambda suspect: -suspect[2])
        self.notes_ |= {"label_noise": verdict.noise, "suspects": len(self._suspects)}
        return verdict
