"""TCLA: Training-Free Class-wise Logit Adaptation for Medical Vision-Language Models.

Class prototypes from the most separable layers give a basis, and a ridge regression maps that
basis to corrections of the zero-shot logits. Equation numbers are the paper's.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from adapters.episodes.features import Features, block_layers
from adapters.episodes.task import Needs, Task, across, balanced_weights, class_means
from adapters.methods.base import Adapter, Saves, Scorer
from adapters.methods.class_bias import fit_temperature
from adapters.methods.held_out import ENOUGH_PER_CLASS, held_out_folds
from adapters.methods.logit_correction import EPSILON, cosines, prototype_responses, residual_map
from adapters.methods.prototypes import ClassMembers, separability
from adapters.methods.search import validation_score
from adapters.methods.text_alignment import aligned_text, visual_prototypes
from adapters.methods.threads import is_small
from featcache.internal import EMBEDDING, one_thread_if

CONSERVATIVE_MODALITIES = ("ct", "mri")
MOST_FOLDS = 16
ENOUGH_HELD_OUT = 2000
LOGITS_AT_ONCE = 1_000_000
# Draws whose layers are scored together share each step's overhead, but should fit in the cache.
SUPPORT_AT_ONCE = 640
RIDGES = (1.0, 0.3, 0.1, 0.03, 0.01, 0.003, 3.0)  # the paper's comes first, and wins a tie


class ScoredLayer(NamedTuple):
    """Eq. 1 to 3, for one draw."""

    sample_weights: Tensor  # pi, [support]
    prototypes: Tensor  # [classes, width]
    score: Tensor


class ChosenLayer(NamedTuple):
    """One layer, for those of several fitted draws that chose it."""

    draws: Tensor  # their positions
    prototypes: Tensor  # [draws, classes, width]
    reliability: Tensor  # [draws, classes]
    weight: Tensor  # omega, [draws, 1, 1]
    beta: Tensor  # [draws, 1, 1]

    @classmethod
    def of(cls, fitted: Sequence["Tcla"], layer: str) -> "ChosenLayer":
        draws = [draw for draw, tcla in enumerate(fitted) if layer in tcla.layers_]
        choosers = [(fitted[draw], fitted[draw].layers_.index(layer)) for draw in draws]
        prototypes = torch.stack([tcla.prototypes_[layer] for tcla, _ in choosers])
        return cls(
            draws=torch.tensor(draws, device=prototypes.device),
            prototypes=prototypes,
            reliability=torch.stack([tcla.reliability_[at] for tcla, at in choosers]),
            weight=torch.stack([tcla.layer_weights_[at] for tcla, at in choosers])[:, None, None],
            beta=prototypes.new_tensor([tcla.beta for tcla, _ in choosers])[:, None, None],
        )


@dataclass(kw_only=True, eq=False)
class Tcla(Adapter):
    """Multi-layer prototypes correct the zero-shot logits, in closed form.

    Options:
        mode: `conservative` softens the basis and damps the correction (eq. 13, 14 and 20).
            `auto` is conservative for CT and MRI, and aggressive otherwise.
        layers: K, how many layers are chosen.
        keep_last: whether the last block is always among them.
        beta: the sharpness of the prototype kernel (eq. 6).
        beta_text: the sharpness of the sentences' weights (eq. 9).
        gamma: how fast a class's spread lowers its reliability (eq. 14).
        ridge: lambda of eq. 17. `paper` is 1, and `auto` is picked on the held-out support. Given
            validation images, both are picked on those instead; a number never is.
        token: a layer's feature: its class token, or the mean of its patches.
        renormalise: whether prototypes and texts are normalised again after averaging.
        final_norm: whether a layer passes the encoder's last norm before its projection (eq. 8).
        descriptions: whether the descriptions join the templates in eq. 9.
        zero_shot_scale: the zero-shot logits are this times the cosines.
        stage: the paper's ablation: (a) the last layer's prototypes, (b) several layers,
            (c) also the aligned text, (d) the whole method.
    """

    paper = "TCLA: Training-Free Class-wise Logit Adaptation for Medical Vision-Language Models"
    needs = Needs(layers=True)
    revision = 2
    saves = Saves.of(
        "candidates_",
        "layer_scores_",
        "layers_",
        "layer_weights_",
        "prototypes_",
        "reliability_",
        "text_",
        "correction_",
    )

    mode: Literal["auto", "aggressive", "conservative"] = "auto"
    layers: PositiveInt = 4
    keep_last: bool = True
    beta: PositiveFloat = 10.0
    beta_text: NonNegativeFloat = 20.0
    gamma: NonNegativeFloat = 1.0
    ridge: PositiveFloat | Literal["paper", "auto"] = "paper"
    token: Literal["cls", "mean"] = "cls"
    renormalise: bool = True
    final_norm: bool = True
    descriptions: bool = True
    zero_shot_scale: PositiveFloat = 1.0
    stage: Literal["a", "b", "c", "d"] = "d"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._left_out: Tensor | None = None

    def fit(self, task: Task) -> Self:
        self.fit_many([self], [task])
        return self

    def draws_at_once(self, task: Task) -> int:
        return max(SUPPORT_AT_ONCE // len(task.labels), 1)

    @classmethod
    def fit_many(cls, adapters: Sequence[Self], tasks: Sequence[Task]) -> None:
        with one_thread_if(is_small(tasks[0])):
            scored = adapters[0]._score_layers(tasks)  # eq. 1 to 3
            for adapter, task, layers in zip(adapters, tasks, scored, strict=True):
                adapter._choose_layers(layers)  # eq. 4
                adapter._fit_on_layers(task, [layers[name] for name in adapter.layers_])

    def _fit_on_layers(self, task: Task, chosen: list[ScoredLayer]) -> None:
        mode = self.mode
        if mode == "auto":
            mode = "conservative" if task.modality in CONSERVATIVE_MODALITIES else "aggressive"
        conservative = mode == "conservative" and self.stage == "d"

        members = ClassMembers(task.labels)
        self.text_ = self.zero_shot_scale * self._class_texts(task)  # eq. 8 to 11
        reliabilities = [self._reliability(task, layer, conservative) for layer in self.layers_]
        self.reliability_ = torch.stack(reliabilities)  # [layers, classes]

        features = [task.support.unit(layer) for layer in self.layers_]
        zero_shot = task.support.unit() @ self.text_.T  # [support, classes]
        residual = (task.one_hot() - zero_shot).double()  # eq. 16
        strength = task.shots / (task.shots + 1) if conservative else 1.0  # mu of eq. 20
        basis = self._support_basis(list(self.prototypes_.values()), features)
        ridges = self._ridges(task)
        corrections = self._corrections(basis, residual, task.balance, strength, ridges)

        # For the temperature, the prototypes and the ridge are fitted again without each fold.
        # The layers, the sample weights and the text stay as they are.
        folds, known = held_out_folds(task.labels, task.groups, MOST_FOLDS)
        left_out = zero_shot.new_full((len(ridges), *zero_shot.shape), torch.nan)
        at_once = max(LOGITS_AT_ONCE // zero_shot.numel(), 1)
        for numbers in _enough_folds(folds[known], task).split(at_once) if known.any() else ():
            kept = folds != numbers[:, None]  # [folds, support]
            prototypes = [
                self._prototypes(members, rows, layer.sample_weights * kept)
                for layer, rows in zip(chosen, features, strict=True)
            ]
            basis = self._support_basis(prototypes, features)  # [folds, support, classes]
            balance = _balance_of_folds(task, kept)
            refitted = self._corrections(basis, residual, balance, strength, ridges)
            fold, image = (~kept & known).nonzero().T
            left_out[:, image] = zero_shot[image] + (basis @ refitted)[:, fold, image]  # eq. 19

        scored = left_out[0, :, 0].isfinite()
        best = self._best_ridge(task, corrections, left_out[:, scored], task.labels[scored])
        self.correction_: Tensor = corrections[best]
        self._left_out, self.temperature_ = None, None
        if scored.any():
            self._left_out = left_out[best]
            self.temperature_ = fit_temperature(left_out[best, scored], task.labels[scored])
        self.notes_ = {"mode": mode, "layers": " ".join(self.layers_)}
        if len(ridges) > 1:
            self.notes_["ridge"] = ridges[best]

    def logits(self, features: Features) -> Tensor:
        return self.scorer([self])(features)[0]

    @classmethod
    def scorer(cls, fitted: Sequence[Self]) -> Scorer:
        """Eq. 5 and 19, with one product per layer for all the draws that chose it."""
        texts = torch.stack([tcla.text_ for tcla in fitted])  # [draws, classes, width]
        corrections = torch.stack([tcla.correction_ for tcla in fitted])
        layers = sorted({layer for tcla in fitted for layer in tcla.layers_})
        by_layer = {layer: ChosenLayer.of(fitted, layer) for layer in layers}

        def score(features: Features) -> Tensor:
            # One draw may score the same images again, as it tries each ridge on the validation rows.
            unit = features.unit if len(fitted) == 1 else features.unit_once
            logits = cosines(texts, unit(EMBEDDING))  # [draws, classes, images]
            basis = torch.zeros_like(logits)
            for layer, chosen in by_layer.items():
                affinities = cosines(chosen.prototypes, unit(layer))  # eq. 5
                responses = prototype_responses(affinities, chosen.beta, chosen.reliability)
                basis.index_add_(0, chosen.draws, responses.mul_(chosen.weight))  # eq. 7
            return logits.baddbmm_(corrections.mT, basis).mT  # eq. 19

        return score

    def left_out_logits(self) -> Tensor | None:
        return self._left_out

    def explain(self, features: Features) -> dict[str, Tensor]:
        chosen = self.layer_scores_.new_tensor([name in self.layers_ for name in self.candidates_])
        return {"layer_scores": self.layer_scores_, "layers_chosen": chosen}

    def _score_layers(self, tasks: Sequence[Task]) -> list[dict[str, ScoredLayer]]:
        """Eq. 1 to 3, for each draw. The draws' classes stand side by side, as if of one support."""
        draws, classes = len(tasks), tasks[0].classes
        supports = Features.read_together([task.support for task in tasks])
        members = ClassMembers(across(torch.stack([task.labels for task in tasks]), classes))
        scored: list[dict[str, ScoredLayer]] = [{} for _ in tasks]
        for layer in block_layers(supports.taps, self.token):
            features = supports.unit_once(layer)  # [draws x support, width]
            weights = members.sample_weights(features)
            prototypes = self._prototypes(members, features, weights).view(draws, classes, -1)
            scores = separability(prototypes if self.renormalise else normalize(prototypes, dim=2))
            for own, *parts in zip(
                scored, weights.view(draws, -1), prototypes, scores, strict=True
            ):
                own[layer] = ScoredLayer(*parts)
        return scored

    def _choose_layers(self, scored: dict[str, ScoredLayer]) -> None:
        self.candidates_ = list(scored)
        self.layer_scores_ = torch.stack([layer.score for layer in scored.values()])
        ranked = self.layer_scores_.argsort(descending=True, stable=True).tolist()
        if self.keep_last or self.stage == "a":
            last = len(ranked) - 1
            ranked.remove(last)
            ranked.insert(0, last)
        count = 1 if self.stage == "a" else self.layers
        chosen = sorted(ranked[:count])

        self.layers_ = [self.candidates_[at] for at in chosen]
        self.prototypes_ = {layer: scored[layer].prototypes.clone() for layer in self.layers_}
        chosen_scores = self.layer_scores_[chosen].clamp(min=1e-9)
        self.layer_weights_ = normalize(chosen_scores, p=1, dim=0)  # omega of eq. 4

    def _prototypes(self, members: ClassMembers, features: Tensor, weights: Tensor) -> Tensor:
        """Eq. 1. features: [support, width]. weights: [..., support]. Returns [..., classes, width]."""
        sums = members.weighted_sums(features, weights)
        if self.renormalise:
            return normalize(sums, dim=-1)
        totals = members.weighted_sums(torch.ones_like(features[:, :1]), weights)
        return sums / totals.clamp(min=EPSILON)

    def _class_texts(self, task: Task) -> Tensor:
        """t_c of eq. 11: [classes, width]."""
        sets = ("templates", "descriptions") if self.descriptions else ("templates",)
        sentences, labels = task.prompts.pooled(*sets)
        nothing_to_weigh = len(sentences) == task.classes
        if self.stage in ("a", "b") or nothing_to_weigh:
            return task.prompts.classifier()
        prototypes = [visual_prototypes(task, layer, self.final_norm) for layer in self.layers_]
        text = aligned_text(sentences, labels, prototypes, self.layer_weights_, self.beta_text)
        return normalize(text, dim=1) if self.renormalise else text

    def _reliability(self, task: Task, layer: str, conservative: bool) -> Tensor:
        """r of eq. 14: [classes]. At 1, the basis is the sharp kernel alone."""
        if not conservative:
            return torch.ones(task.classes, device=task.labels.device)
        offsets = task.support.unit(layer) - self.prototypes_[layer][task.labels]
        squared_distances = offsets.square().sum(1, keepdim=True)  # [support, 1]
        spread = class_means(squared_distances, task.labels, task.classes)[:, 0]  # v
        return (task.counts - 1) / task.counts * (-self.gamma * spread).exp()

    def _support_basis(self, prototypes: list[Tensor], features: list[Tensor]) -> Tensor:
        """K_S of eq. 15: [..., support, classes], from each chosen layer's prototypes and features."""
        by_layer = list(map(cosines, prototypes, features))
        affinities = torch.stack(by_layer, dim=-3)  # [..., layers, classes, support]
        responses = prototype_responses(affinities, self.beta, self.reliability_)
        return responses.mul_(self.layer_weights_[:, None, None]).sum(-3).mT  # eq. 7

    def _corrections(
        self,
        basis: Tensor,
        residual: Tensor,
        balance: Tensor,
        strength: float,
        ridges: Sequence[float],
    ) -> Tensor:
        """mu eta W of eq. 19, for each lambda: [ridges, ..., classes, classes]."""
        if self.stage != "d":  # the ablation adds the sharp basis as it is
            identity = torch.eye(basis.shape[-1], device=basis.device)
            return identity.repeat(len(ridges), *basis.shape[:-2], 1, 1)
        # Weighted least squares, or the ridge would all but ignore a rare class. The weights are
        # all 1 for equal classes, which is the paper's case.
        roots = balance.double().sqrt()[..., None]
        mappings = [residual_map(roots * basis, roots * residual, ridge) for ridge in ridges]
        return strength * torch.stack(mappings).float()

    def _ridges(self, task: Task) -> Sequence[float]:
        if not isinstance(self.ridge, str):
            return [self.ridge]
        return RIDGES if self.ridge == "auto" or task.validation else RIDGES[:1]

    def _best_ridge(self, task: Task, corrections: Tensor, left_out: Tensor, labels: Tensor) -> int:
        """left_out: logits [ridges, images, classes] of the held-out images, which have `labels`."""
        if len(corrections) == 1:
            return 0
        if task.validation:
            scores = []
            for correction in corrections:
                self.correction_ = correction
                scores.append(validation_score(task.validation, self.logits))
            return scores.index(max(scores))
        if not len(labels):  # at one shot nothing can be held out
            return 0
        # The log loss, since accuracy on a few images would mostly tie.
        tempered = (logits / fit_temperature(logits, labels) for logits in left_out)
        losses = [cross_entropy(logits, labels, reduction="none") for logits in tempered]
        return int((torch.stack(losses) @ balanced_weights(labels)).argmin())


def _enough_folds(folds: Tensor, task: Task) -> Tensor:
    """The first folds, until they hold enough images. folds: of those that can be held out."""
    numbers, sizes = folds.unique(return_counts=True)
    count = int((sizes.cumsum(0) < ENOUGH_HELD_OUT).sum()) + 1
    if not task.equal_classes:  # a rare class has one image in a fold, and its bias needs several
        count = max(count, ENOUGH_PER_CLASS)
    return numbers[:count]


def _balance_of_folds(task: Task, kept: Tensor) -> Tensor:
    """[folds, support]. A fold can take half of a rare class, whose other half must then weigh double."""
    balance = task.balance * kept
    for weights, own in () if task.equal_classes else zip(balance, kept, strict=True):
        weights[own] = balanced_weights(task.labels[own])
    return balance
