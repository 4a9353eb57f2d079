"""layer-ridge. docs/layer-ridge.md gives the method, and how it was developed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from pydantic import NonNegativeInt, PositiveFloat
from torch import Tensor
from torch.nn.functional import pad

from adapters.episodes.features import Features
from adapters.episodes.task import Task
from adapters.methods.base import Adapter, Needs
from adapters.methods.calibration import fit_temperature, held_out_folds
from adapters.methods.layer_ridge.label_model import SUSPICIOUS_RATES, LabelModel
from adapters.methods.layer_ridge.pilot import RIDGES, Pilot, pilot_images
from adapters.methods.layer_ridge.scaling import Scaling, depth_bands, unit_rows
from adapters.methods.layer_ridge.solvers import Design, solver_for
from featcache.kernels import dot_products
from featcache.limits import refuse_past
from featcache.store.header import EMBEDDING

COSINE_SCALE = 10.0
MOST_ROWS_WITH_VIEWS = 4096
MOST_LABELS_TIMES_CLASSES = 100_000_000
# Leaving out needs a free intercept, or the centring gives the image away. One shot does not.
INTERCEPT, ONE_SHOT_INTERCEPT = 1.0, 0.1


@dataclass(kw_only=True, eq=False)
class LayerRidge(Adapter):
    """Ridge regression on every layer with the text as its prior, tuned in closed form."""

    needs = Needs(layers=True, views=True)

    ridge: PositiveFloat | None = None
    tune_layers: bool = True
    tune_prior: bool = True
    robust: bool = True
    descriptions: bool = True
    views: NonNegativeInt | None = None

    def fit(self, task: Task) -> Self:
        size = len(task.labels) * task.classes
        refuse_past(
            MOST_LABELS_TIMES_CLASSES, size, "labels x classes (use --shots)", "layer-ridge"
        )
        room = max(MOST_ROWS_WITH_VIEWS // len(task.labels) - 1, 0)
        clean = task.support.take(slice(None), views=0)
        support = task.support.take(slice(None), views=room if self.views is None else self.views)
        scaling = Scaling.of(clean, task.balance)
        self._set_text(task, clean)
        lengths, ridge = self._tune(task, clean, scaling)

        folds, known = held_out_folds(task.labels, task.groups)
        intercept = INTERCEPT if known.any() else ONE_SHOT_INTERCEPT
        design = Design(
            read=lambda images: pad(
                scaling.rows(support.take(images), lengths), (0, 1), value=intercept
            ),
            width=sum(support.taps[tap] for tap in lengths) + 1,
            per_image=1 + support.view_count,
            weights=task.balance,
            groups=folds,
        )
        solver = solver_for(design, ridge)
        embeddings = (unit_rows(block, EMBEDDING) for _, block in support.blocks())
        prior = torch.cat([_weighted_priors([self], unit)[0].T for unit in embeddings])

        def residuals(beliefs: Tensor) -> Tensor:
            return (beliefs - 1 / task.classes).repeat_interleave(design.per_image, 0).sub_(prior)

        beliefs = task.one_hot()
        self.notes_ = {"ridge": ridge, "views": support.view_count}
        self.temperature_ = None
        self._left_out: Tensor | None = None
        self._suspects: list[tuple[int, int, float]] = []
        if known.any():
            logits = beliefs - 1 / task.classes - solver.left_out(residuals(beliefs))
            self._judge_labels(logits, task.labels, known, beliefs)
        weights = solver.weights(residuals(beliefs))

        self.mean_, self.gain_, self.bias_ = scaling.mean, scaling.gain, intercept * weights[-1]
        blocks = weights[:-1].split([support.taps[tap] for tap in lengths])
        self.weights_ = {
            tap: (lengths[tap] * scaling.gain[tap][:, None] * block).T.contiguous()
            for tap, block in zip(lengths, blocks, strict=True)
        }
        return self

    def logits(self, features: Features) -> Tensor:
        return self.logits_of_many([self], features)[0]

    @classmethod
    def logits_of_many(cls, fitted: Sequence[Self], features: Features) -> Tensor:
        """The standardising is expanded into products, so that all draws share one a tap."""
        logits = _weighted_priors(fitted, features.unit())
        logits += torch.stack([ridge.bias_ for ridge in fitted])[:, :, None]
        draws, classes, _ = logits.shape
        for tap, first in fitted[0].weights_.items():
            # About one draw's mean, so that the expansion does not cancel away float32's digits.
            offsets = features.unit(tap) - fitted[0].mean_[tap]
            means = torch.stack([ridge.mean_[tap] for ridge in fitted]) - fitted[0].mean_[tap]
            squares = torch.stack([ridge.gain_[tap] for ridge in fitted]).square()
            lengths = dot_products(squares, offsets.square())
            lengths -= dot_products(2 * squares * means, offsets)
            lengths += (squares * means.square()).sum(1, keepdim=True)
            weights = (
                torch.stack([ridge.weights_[tap] for ridge in fitted]) if draws > 1 else first[None]
            )
            shift = (weights @ means[:, :, None]).flatten(0, 1)
            scores = dot_products(weights.flatten(0, 1), offsets).sub_(shift)
            logits.addcmul_(
                scores.view(draws, classes, -1), lengths.clamp_(min=1e-12).rsqrt_()[:, None]
            )
        return logits.mT

    def suspects(self) -> list[tuple[int, int, float]]:
        return self._suspects

    def left_out_logits(self) -> Tensor | None:
        return self._left_out

    def _set_text(self, task: Task, clean: Features) -> None:
        prompts = task.prompts
        described = self.descriptions and "descriptions" in prompts.sets
        templates = prompts.classifier()
        self.text_ = (
            templates + prompts.classifier("descriptions" if described else "templates")
        ) / 2
        self.text_bias_ = self.text_ @ (task.balance @ clean.unit() / task.balance.sum())
        # At half the model's own scale, the runner-up classes still carry information.
        self.zero_shot_ = prompts.logit_scale / 2 * templates

    def _tune(
        self, task: Task, clean: Features, scaling: Scaling
    ) -> tuple[dict[str, float], float]:
        """Sets the prior's weights. Returns each tap's length in the joined row, and the ridge."""
        chosen = pilot_images(task)
        images = clean if len(chosen) == len(clean) else clean.take(chosen)
        classes, labels = task.labels[chosen].unique(return_inverse=True)
        bands, start = depth_bands(clean.taps)
        rows = (scaling.rows(images, dict.fromkeys(band, len(band) ** -0.5)) for band in bands)
        priors = _priors([self], images.unit())[:, 0].mT[:, :, classes].double()
        pilot = Pilot(
            kernels=torch.stack([dot_products(own, own) for own in rows]).double(),
            priors=priors - priors.mean(2, keepdim=True),
            labels=labels,
            groups=task.groups[chosen],
            balance=(len(labels) / len(classes) / labels.bincount()[labels]).double(),
        )
        weights = priors.new_tensor(start)
        weights = pilot.band_weights(weights) if self.tune_layers else weights
        ridges = (self.ridge,) if self.ridge else RIDGES
        ridge, prior_weights = pilot.ridge_and_prior(weights, ridges, self.tune_prior, self.robust)
        self.prior_weights_, self.band_weights_ = prior_weights.tolist(), weights.tolist()
        shares = zip(bands, self.band_weights_, strict=True)
        return {
            tap: math.sqrt(weight / len(band)) for band, weight in shares for tap in band
        }, ridge

    def _judge_labels(self, logits: Tensor, labels: Tensor, known: Tensor, beliefs: Tensor) -> None:
        """Calibrates, names the doubtful labels, and softens them in `beliefs`."""
        self._left_out = logits.masked_fill_(~known[:, None], torch.nan)
        logits, labels = logits[known], labels[known]
        self.temperature_ = fit_temperature(logits, labels)
        model = LabelModel.of(logits, labels)
        suspicious = LabelModel.of(logits, labels, SUSPICIOUS_RATES)
        probability, likeliest = suspicious.posterior(logits, labels).max(1)
        doubted = (likeliest != labels) & (probability > 0.5)
        columns = known.nonzero()[:, 0], likeliest, probability
        found = zip(*(column[doubted].tolist() for column in columns), strict=True)
        self._suspects = sorted(found, key=lambda suspect: -suspect[2])
        self.notes_ = self.notes_ | {"label_noise": model.noise, "suspects": len(self._suspects)}
        if self.robust and model.noise:
            beliefs[known] = model.posterior(logits, labels)


def _priors(fitted: Sequence[LayerRidge], unit: Tensor) -> Tensor:
    """The cosines less their support mean, and the zero-shot probabilities, each centred.

    unit: [images, width]. Returns [2, draws, classes, images].
    """
    texts = torch.cat([ridge.text_ for ridge in fitted] + [ridge.zero_shot_ for ridge in fitted])
    cosines, zero_shot = dot_products(texts, unit).view(2, len(fitted), -1, len(unit))
    biases = torch.stack([ridge.text_bias_ for ridge in fitted])[:, :, None]
    priors = torch.stack([COSINE_SCALE * (cosines - biases), zero_shot.softmax(1)])
    return priors.sub_(priors.mean(2, keepdim=True))


def _weighted_priors(fitted: Sequence[LayerRidge], unit: Tensor) -> Tensor:
    """[draws, classes, images]."""
    weights = unit.new_tensor([ridge.prior_weights_ for ridge in fitted]).T
    return _priors(fitted, unit).mul_(weights[:, :, None, None]).sum(0)
