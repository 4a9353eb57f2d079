"""TCLA: Training-Free Class-wise Logit Adaptation for Medical Vision-Language Models.

Class prototypes from the most separable layers give a basis, and a ridge regression maps that
basis to corrections of the zero-shot logits. Equation numbers are the paper's.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn.functional import normalize

from adapters.episodes.features import Features, block_taps
from adapters.episodes.task import Task, class_means, class_sums
from adapters.methods.base import Adapter, Needs
from adapters.methods.calibration import fit_temperature
from adapters.methods.prototypes import ClassMembers, separability
from featcache.store.header import EMBEDDING

CONSERVATIVE_MODALITIES = ("ct", "mri")
EPSILON = 1e-12


def residual_map(basis: Tensor, residual: Tensor, ridge: float) -> tuple[Tensor, float, Tensor]:
    """Map prototype responses to logit corrections (eq. 17 and 18).

    basis, residual: float64 [support, classes]. Returns W [classes, classes], eta, and the
    Cholesky factor of the ridge's matrix.
    """
    gram = basis.T @ basis
    gram.diagonal().add_(ridge)
    factor = torch.linalg.cholesky(gram)
    mapping = torch.cholesky_solve(basis.T @ residual, factor)
    predicted = basis @ mapping
    eta = (residual * predicted).sum() / (predicted.square().sum() + EPSILON)
    return mapping, float(eta), factor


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

        zero_shot = (task.support.unit() @ self.text_.T).double()
        affinities = [task.support.unit(tap) @ self.prototypes_[tap].T for tap in self.layers_]
        left_out = self._basis_left_out(task, affinities, sample_weights)
        if self.stage == "d":
            basis, residual = self._basis(affinities).double(), task.one_hot() - zero_shot  # eq. 16
            mapping, eta, factor = residual_map(basis, residual, self.ridge)
            strength = eta * (task.shots / (task.shots + 1) if conservative else 1)  # eq. 20
            self.correction_ = (strength * mapping).float()
            if left_out is not None:
                # Sherman-Morrison: the ridge's solution without each image's own row.
                solved = torch.cholesky_solve(basis.T, factor).T
                pull = (left_out * solved).sum(1) / (1 - (basis * solved).sum(1))
                left_out = strength * (
                    left_out @ mapping - pull[:, None] * (residual - basis @ mapping)
                )
        else:  # the ablation adds the sharp basis as it is
            self.correction_ = torch.eye(task.classes, device=zero_shot.device)
        self.temperature_ = (
            None if left_out is None else fit_temperature(zero_shot + left_out, task.labels)
        )
        return self

    def logits(self, features: Features) -> Tensor:
        return self.logits_of_many([self], features)[0]

    @classmethod
    def logits_of_many(cls, fitted: Sequence[Self], features: Features) -> Tensor:
        """Eq. 5 and 19, with one product a layer for all the draws that chose it."""
        classes = len(fitted[0].text_)

        def products(vectors: list[Tensor], tap: str) -> Tensor:
            return (torch.cat(vectors) @ features.unit(tap).T).unflatten(0, (-1, classes))

        logits = products([tcla.text_ for tcla in fitted], EMBEDDING)  # [draws, classes, images]
        affinities: dict[tuple[int, str], Tensor] = {}
        for tap in {tap for tcla in fitted for tap in tcla.layers_}:
            draws = [at for at, tcla in enumerate(fitted) if tap in tcla.layers_]
            found = products([fitted[at].prototypes_[tap] for at in draws], tap)
            affinities.update(zip([(at, tap) for at in draws], found, strict=True))
        for at, tcla in enumerate(fitted):
            basis = tcla._basis([affinities[at, tap].T for tap in tcla.layers_])
            logits[at].addmm_(tcla.correction_.T, basis.T)
        return logits.mT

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
            sums = class_sums(features * sample_weights[tap][:, None], task.labels, task.classes)
            unit = normalize(sums, dim=1)
            prototypes[tap] = unit if self.renormalise else sums
            scores.append(separability(unit))
        self.layer_scores_ = torch.stack(scores)
        ranked = self.layer_scores_.argsort(descending=True, stable=True).tolist()
        if self.keep_last or self.stage == "a":
            ranked.sort(key=lambda at: at != len(scores) - 1)
        chosen = sorted(ranked[: 1 if self.stage == "a" else self.layers])
        self.layers_ = [self.candidates_[at] for at in chosen]
        self.layer_weights_ = normalize(self.layer_scores_[chosen].clamp(min=1e-9), p=1, dim=0)
        self.prototypes_ = {tap: prototypes[tap] for tap in self.layers_}
        return sample_weights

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
        """Eq. 6, 7, 12 and 13. affinities: [images, classes] a layer. Returns [images, classes]."""
        stacked = torch.stack([affinity.T for affinity in affinities])
        kernels = (stacked - 1).mul_(self.beta).exp_()
        if (self.reliability_ < 1).any():
            kernels = torch.lerp((stacked + 1) / 2, kernels, self.reliability_[:, :, None])
        return torch.tensordot(self.layer_weights_, kernels, 1).T

    def _basis_left_out(
        self, task: Task, affinities: list[Tensor], sample_weights: dict[str, Tensor]
    ) -> Tensor | None:
        """Each support image's basis, with its group taken out of its class's prototype.

        None where that would leave a class with no prototype, as it does at one shot.
        """
        cells = (task.groups * task.classes + task.labels).unique(return_inverse=True)[1]
        if (torch.bincount(cells)[cells] == task.counts[task.labels]).any():
            return None
        changed = []
        for tap, affinity in zip(self.layers_, affinities, strict=True):
            features = task.support.unit(tap)

            def others(values: Tensor) -> Tensor:
                whole = class_sums(values, task.labels, task.classes).index_select(0, task.labels)
                return whole - class_sums(values, cells, len(cells)).index_select(0, cells)

            weights = sample_weights[tap][:, None]
            rest = others(features * weights)
            rest = normalize(rest, dim=1) if self.renormalise else rest / others(weights)
            changed.append(
                affinity.scatter(1, task.labels[:, None], (features * rest).sum(1, True))
            )
        return self._basis(changed).double()
