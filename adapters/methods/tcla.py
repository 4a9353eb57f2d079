"""TCLA: Training-Free Class-wise Logit Adaptation for Medical Vision-Language Models.

Class prototypes from the most separable layers give a basis, and a ridge regression maps that
basis to corrections of the zero-shot logits. Equation numbers are the paper's.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, Self

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn.functional import normalize

from adapters.episodes.features import Features, block_taps
from adapters.episodes.task import Task, class_means, class_sums
from adapters.methods.base import Adapter, Needs
from adapters.methods.calibration import fit_temperature, held_out_folds
from adapters.methods.prototypes import ClassMembers, separability
from featcache.kernels import dot_products
from featcache.store.header import EMBEDDING

CONSERVATIVE_MODALITIES = ("ct", "mri")
EPSILON = 1e-12
MOST_FOLDS = 16
ENOUGH_HELD_OUT = 2000


def residual_map(basis: Tensor, residual: Tensor, ridge: float) -> Tensor:
    """Map prototype responses to logit corrections (eq. 17 and 18).

    basis, residual: float64 [support, classes]. Returns eta W, [classes, classes].
    """
    gram = basis.T @ basis
    gram.diagonal().add_(ridge)
    mapping = torch.cholesky_solve(basis.T @ residual, torch.linalg.cholesky(gram))
    predicted = basis @ mapping
    eta = (residual * predicted).sum() / (predicted.square().sum() + EPSILON)
    return eta * mapping


@dataclass(kw_only=True, eq=False)
class Tcla(Adapter):
    """Multi-layer prototypes correct the zero-shot logits, in closed form."""

    paper = "TCLA: Training-Free Class-wise Logit Adaptation for Medical Vision-Language Models"
    needs = Needs(layers=True)

    mode: Literal["auto", "aggressive", "conservative"] = "auto"
    layers: PositiveInt = 4
    keep_last: bool = True
    beta: PositiveFloat = 10.0
    beta_text: NonNegativeFloat = 20.0
    gamma: NonNegativeFloat = 1.0
    ridge: PositiveFloat = 1.0
    token: Literal["cls", "mean"] = "cls"
    renormalise: bool = True
    final_norm: bool = True
    descriptions: bool = True
    zero_shot_scale: PositiveFloat = 1.0
    stage: Literal["a", "b", "c", "d"] = "d"

    def fit(self, task: Task) -> Self:
        mode = self.mode
        if mode == "auto":
            mode = "conservative" if task.modality in CONSERVATIVE_MODALITIES else "aggressive"
        conservative = mode == "conservative" and self.stage == "d"
        sample_weights = self._select_layers(task)
        self.reliability_ = torch.stack(
            [self._reliability(task, tap, conservative) for tap in self.layers_]
        )
        aligned = self._aligned_text(task) if self.stage in "cd" else task.prompts.classifier()
        self.text_ = self.zero_shot_scale * aligned
        self.notes_ = {"mode": mode, "layers": " ".join(self.layers_)}

        zero_shot = task.support.unit() @ self.text_.T
        residual = (task.one_hot() - zero_shot).double()  # eq. 16
        strength = task.shots / (task.shots + 1) if conservative else 1.0  # eq. 20
        features = [task.support.unit(tap) for tap in self.layers_]

        def correct(prototypes: Iterable[Tensor], rows: Tensor | slice) -> tuple[Tensor, Tensor]:
            """The whole support's basis, and the correction as fitted on `rows`."""
            basis = self._basis(list(map(dot_products, prototypes, features))).T
            if self.stage != "d":  # the ablation adds the sharp basis as it is
                return basis, torch.eye(task.classes, device=basis.device)
            return basis, strength * residual_map(
                basis[rows].double(), residual[rows], self.ridge
            ).float()

        _, self.correction_ = correct(self.prototypes_.values(), slice(None))

        # Prototypes and ridge are fitted again without each fold. Layers and text stay as they are.
        folds, known = held_out_folds(task.labels, task.groups, MOST_FOLDS)
        left_out = torch.full_like(zero_shot, torch.nan)
        for fold in folds[known].unique().tolist():
            kept, out = folds != fold, (folds == fold) & known
            weights = [sample_weights[tap] * kept for tap in self.layers_]
            basis, correction = correct(
                map(partial(self._prototypes, task), features, weights), kept
            )
            left_out[out] = zero_shot[out] + basis[out] @ correction
            if (folds[known] <= fold).sum() >= ENOUGH_HELD_OUT:
                break
        scored = left_out[:, 0].isfinite()
        self._left_out = left_out if scored.any() else None
        self.temperature_ = (
            fit_temperature(left_out[scored], task.labels[scored]) if scored.any() else None
        )
        return self

    def logits(self, features: Features) -> Tensor:
        return self.logits_of_many([self], features)[0]

    @classmethod
    def logits_of_many(cls, fitted: Sequence[Self], features: Features) -> Tensor:
        """Eq. 5 and 19, with one product a layer for all the draws that chose it."""
        classes = len(fitted[0].text_)

        def products(vectors: list[Tensor], tap: str) -> Tensor:
            return dot_products(torch.cat(vectors), features.unit(tap)).unflatten(0, (-1, classes))

        logits = products([tcla.text_ for tcla in fitted], EMBEDDING)  # [draws, classes, images]
        affinities: dict[tuple[int, str], Tensor] = {}
        for tap in {tap for tcla in fitted for tap in tcla.layers_}:
            draws = [at for at, tcla in enumerate(fitted) if tap in tcla.layers_]
            found = products([fitted[at].prototypes_[tap] for at in draws], tap)
            affinities.update(zip([(at, tap) for at in draws], found, strict=True))
        for at, tcla in enumerate(fitted):
            basis = tcla._basis([affinities[at, tap] for tap in tcla.layers_])
            logits[at].addmm_(tcla.correction_.T, basis)
        return logits.mT

    def left_out_logits(self) -> Tensor | None:
        return self._left_out

    def explain(self, features: Features) -> dict[str, Tensor]:
        chosen = torch.tensor([tap in self.layers_ for tap in self.candidates_])
        return {"layer_scores": self.layer_scores_, "layers_chosen": chosen.float()}

    def _select_layers(self, task: Task) -> dict[str, Tensor]:
        """Eq. 1 to 4. Returns each layer's sample weights."""
        self.candidates_ = block_taps(task.support.taps, self.token)
        members = ClassMembers(task.labels, task.counts)
        sample_weights, prototypes, scores = {}, {}, []
        for tap in self.candidates_:
            features = task.support.unit(tap)
            sample_weights[tap] = members.sample_weights(features)
            prototypes[tap] = self._prototypes(task, features, sample_weights[tap])
            scores.append(separability(normalize(prototypes[tap], dim=1)))
        self.layer_scores_ = torch.stack(scores)
        ranked = self.layer_scores_.argsort(descending=True, stable=True).tolist()
        if self.keep_last or self.stage == "a":
            ranked.sort(key=lambda at: at != len(scores) - 1)
        chosen = sorted(ranked[: 1 if self.stage == "a" else self.layers])
        self.layers_ = [self.candidates_[at] for at in chosen]
        self.layer_weights_ = normalize(self.layer_scores_[chosen].clamp(min=1e-9), p=1, dim=0)
        self.prototypes_ = {tap: prototypes[tap] for tap in self.layers_}
        return sample_weights

    def _prototypes(self, task: Task, features: Tensor, weights: Tensor) -> Tensor:
        """Eq. 1: [classes, width]."""
        sums = class_sums(features * weights[:, None], task.labels, task.classes)
        if self.renormalise:
            return normalize(sums, dim=1)
        return sums / class_sums(weights, task.labels, task.classes).clamp(min=EPSILON)[:, None]

    def _reliability(self, task: Task, tap: str, conservative: bool) -> Tensor:
        """r of eq. 14: [classes]. At 1, the basis is the sharp kernel alone."""
        if not conservative:
            return torch.ones(task.classes, device=task.labels.device)
        offsets = task.support.unit(tap) - self.prototypes_[tap][task.labels]
        spread = class_means(offsets.square().sum(1, keepdim=True), task.labels, task.classes)[:, 0]
        return (task.counts - 1) / task.counts * (-self.gamma * spread).exp()

    def _aligned_text(self, task: Task) -> Tensor:
        """PDA (eq. 8 to 11): [classes, width]."""
        sets = ("templates", "descriptions") if self.descriptions else ("templates",)
        sentences, labels = task.prompts.pooled(*sets)
        if len(sentences) == task.classes:  # one sentence a class leaves nothing to weigh
            return task.prompts.classifier()
        weights = sentences.new_zeros(len(sentences))
        for tap, layer_weight in zip(self.layers_, self.layer_weights_, strict=True):
            visual = normalize(
                class_sums(self._projected(task, tap), task.labels, task.classes), dim=1
            )
            scores = self.beta_text * (visual[labels] * sentences).sum(1)
            highest = scores.new_zeros(task.classes).scatter_reduce(
                0, labels, scores, "amax", include_self=False
            )
            shares = (scores - highest[labels]).exp()
            weights += layer_weight * shares / class_sums(shares, labels, task.classes)[labels]
        text = class_sums(sentences * weights[:, None], labels, task.classes)
        return normalize(text, dim=1) if self.renormalise else text

    def _projected(self, task: Task, tap: str) -> Tensor:
        """The layer in the text's space; the embedding where no head can take it there."""
        if task.head is None or task.support.taps[tap] != len(task.head.projection):
            return task.support.unit()
        return normalize(task.head.project(task.support[tap], norm=self.final_norm), dim=1)

    def _basis(self, affinities: list[Tensor]) -> Tensor:
        """Eq. 6, 7, 12 and 13. Each layer's affinities, and the result, are [classes, images]."""
        basis = torch.zeros_like(affinities[0])
        conservative = bool((self.reliability_ < 1).any())
        for affinity, weight, reliability in zip(
            affinities, self.layer_weights_, self.reliability_, strict=True
        ):
            kernel = (affinity - 1).mul_(self.beta).exp_()
            if conservative:
                kernel = torch.lerp((affinity + 1) / 2, kernel, reliability[:, None])
            basis.addcmul_(kernel, weight)
        return basis
