"""SCAN: Not All Negatives Are Equal: Query-Adaptive Routing for Few-Shot Vision-Language Models.

SimNL's two scores, with richer text and visual branches, negatives that name each class's confusers,
and a negative score that counts only among the classes a query is torn between.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn.functional import normalize, relu

from adapters.episodes.features import Features
from adapters.episodes.task import Prompts, Task, Validation, class_means, class_sums
from adapters.methods.base import Saves
from adapters.methods.dual import DUAL_STATE, DualClassifier
from adapters.methods.dual_losses import text_losses
from adapters.methods.dual_network import (
    Cosines,
    Frozen,
    Queries,
    Residuals,
    mix_texts,
    positive_texts,
)
from adapters.methods.key_cache import support_keys
from adapters.methods.prototypes import separability
from adapters.methods.scan_network import ScanNetwork
from adapters.methods.search import best_of
from adapters.methods.training import Batch

LAMBDA_RANGE = (0.3, 0.9)
TOP_K_GRID = (1, 2, 3, 5)
TAU_GRID = (0.5, 1.0, 2.0, 5.0)


def confusion_weights(positive: Tensor, top_k: int, tau: float) -> Tensor:
    """beta_c(q) of section 3.4: a softmax over each query's top k classes, and zero elsewhere."""
    highest, classes = positive.topk(min(top_k, positive.shape[1]))  # [queries, k] each
    shares = (highest / tau).softmax(1)
    return torch.zeros_like(positive).scatter_(1, classes, shares)


def route(positive: Tensor, negative: Tensor, fusion: float, top_k: int, tau: float) -> Tensor:
    """The final score of section 3.4, from any positive and negative scores.

    Args:
        positive, negative: s+ and s-, each [queries, classes].
        fusion: lambda, the share of s+.
        top_k: among how many classes, those with the highest s+, s- counts.
        tau: the temperature of their weights.
    """
    routed = negative * confusion_weights(positive, top_k, tau)
    return torch.lerp(routed, positive, fusion)


def fisher_lambda(keys: Tensor, text: Tensor, task: Task) -> float:
    """Section 3.5: sigma_v / (sigma_v + sigma_t), where sigma_v = between / within.

    keys: [support, width]. text: [classes, width]. At one shot there is no variance within
    classes, which gives the upper end.
    """
    own_means = class_means(keys, task.labels, task.classes)[task.labels]  # [support, width]
    within = float((keys - own_means).square().sum())
    between = float((own_means - keys.mean(0)).square().sum())
    textual = float(separability(normalize(text, dim=1)))  # sigma_t
    share = between / (between + textual * within) if textual * within > 0 else 1.0
    lowest, highest = LAMBDA_RANGE
    return min(max(share, lowest), highest)


def hard_negative_loss(
    positive: Tensor, cosines: Tensor, labels: Tensor, top_k: int, margin: float
) -> Tensor:
    """L_hn: a query should resemble "not c" for the wrong classes c that score highest.

    positive: s+, [batch, classes]. cosines: with w-, [batch, classes]. labels: [batch]. All may
    have [draws] in front.
    """
    of_wrong_classes = positive.detach().scatter(-1, labels[..., None], -torch.inf)
    hardest = of_wrong_classes.topk(min(top_k, positive.shape[-1] - 1)).indices  # [batch, k]
    return relu(margin - cosines.gather(-1, hardest)).mean((-2, -1))


def contrastive_negatives(prompts: Prompts, literal: bool) -> Tensor:
    """w-: for class c, the sentences that set another class against c. They must mean "not c".

    A class that no sentence is set against takes the sentences about its own confusers, and
    failing those, the generic negative. Returns unit [classes, width].
    """
    sentences, classes = prompts.sets["contrastive"], len(prompts.wordings)
    about_each_class = prompts.classifier("contrastive")
    if literal:
        choices = [about_each_class]
    else:
        paired = sentences.confuser >= 0
        unit = normalize(sentences.embedding, dim=1)[paired]
        subject, confuser = sentences.label[paired], sentences.confuser[paired]
        set_against_it = class_sums(unit, confuser, classes)
        about_its_confusers = class_sums(about_each_class[confuser], subject, classes)
        choices = [set_against_it, about_its_confusers]
    weights, *fallbacks = (*choices, prompts.classifier("negative"))
    for fallback in fallbacks:
        weights = torch.where(weights.any(1, keepdim=True), weights, fallback)
    return normalize(weights, dim=1)


@dataclass(kw_only=True, eq=False)
class Scan(DualClassifier):
    """SimNL with confusion-aware negatives, routed for each query.

    Options, beyond `DualClassifier`'s:
        top_k, tau: k and the temperature of the routing (section 3.4).
        styles: vectors in the style bank; 0 turns it off.
        margin: m of the hard-negative loss.
        attention_penalty: gamma, on the attention's squared weights.
        fusion: lambda, when `adaptive_lambda` is off.
        routing: whether s- counts only among a query's top classes.
        contrastive: whether w- comes from the contrastive prompts or the generic negatives.
        adaptive_lambda: whether lambda comes from the support's Fisher ratio (section 3.5).
        attention, visual_branch: whether to learn those parts (section 3.3).
        hard_negatives: whether to train with L_hn.
        text_losses: whether to train with L_rank and L_consist.
        literal: read the paper literally where docs/methods.md says that we do not.
    """

    paper = (
        "Not All Negatives Are Equal: Query-Adaptive Routing for Few-Shot Vision-Language Models"
    )
    saves = Saves.of(*DUAL_STATE, "top_k_", "tau_")
    revision = 2

    top_k: PositiveInt = 3
    tau: PositiveFloat = 1.0
    styles: NonNegativeInt = 8
    margin: NonNegativeFloat = 0.2
    attention_penalty: NonNegativeFloat = 1e-4
    fusion: Annotated[float, Field(ge=0, le=1)] = 0.75
    routing: bool = True
    contrastive: bool = True
    adaptive_lambda: bool = True
    attention: bool = True
    visual_branch: bool = True
    hard_negatives: bool = True
    text_losses: bool = True
    literal: bool = False

    def explain(self, features: Features) -> dict[str, Tensor]:
        """routes[a, b]: the routing weight on b, summed over queries whose best class is a."""
        if not self.routing:
            return {}
        positive, _ = self.scores(self._cosines(features))
        queries, classes = positive.shape
        weights = confusion_weights(positive, self.top_k_, self.tau_)
        return {"routes": class_sums(weights, positive.argmax(1), classes) / queries}

    def _start(self, task: Task) -> Frozen:
        contrastive = self.contrastive and "contrastive" in task.prompts.sets
        if contrastive:
            negative_text = contrastive_negatives(task.prompts, self.literal)
        else:
            negative_text = task.prompts.classifier("negative")
        fusion = self.fusion
        if self.adaptive_lambda:
            fusion = fisher_lambda(
                support_keys(task), mix_texts(positive_texts(task.prompts)), task
            )
        frozen = self._frozen(task, negative_text, fusion)
        self.top_k_, self.tau_ = self.top_k, self.tau
        self.notes_["negatives"] = "contrastive" if contrastive else "generic"
        return frozen

    def _network(self, frozen: Frozen, tasks: Sequence[Task]) -> ScanNetwork:
        return ScanNetwork(
            frozen,
            tasks,
            styles=self.styles,
            attention=self.attention,
            attention_penalty=self.attention_penalty,
            visual=self.visual_branch,
            literal=self.literal,
        )

    def _finish(self, validation: Validation | None) -> None:
        if validation:
            self._search(validation)
        self.notes_ |= {
            "alpha": self.alpha_,
            "beta": self.beta_,
            "lambda": self.lambda_,
            "top_k": self.top_k_,
            "tau": self.tau_,
        }

    def _predict(self, cosines: Cosines) -> Tensor:
        positive, negative = self.scores(cosines)
        return self._fuse(positive, negative, self.top_k_, self.tau_)

    def _fuse(self, positive: Tensor, negative: Tensor, top_k: int, tau: float) -> Tensor:
        if self.routing:
            return route(positive, negative, self.lambda_, top_k, tau)
        return torch.lerp(negative, positive, self.lambda_)

    def _loss(self, batch: Batch, queries: Queries, network: Residuals) -> Tensor:
        """Section 3.5: L_pos + L_rank + 8 L_consist + L_hn. The attention adds its own penalty."""
        frozen = network.frozen
        text, cosines = network(queries)
        positive, negative = self._scores_in_training(cosines, frozen)
        trained_on = positive if self.literal else torch.lerp(negative, positive, frozen.fusion)
        loss = batch.cross_entropy(trained_on)
        if self.text_losses:
            loss = loss + text_losses(cosines.text, batch.labels, text, frozen.texts)
        if self.hard_negatives:
            loss = loss + hard_negative_loss(
                positive, cosines.negative_text, batch.labels, self.top_k, self.margin
            )
        return loss

    def _search(self, validation: Validation) -> None:
        """Picks alpha, beta, k and tau. The paper estimates lambda, so that is never searched."""
        routes = [(self.top_k, self.tau)]
        if self.routing:
            routes += [(top_k, tau) for top_k in TOP_K_GRID for tau in TAU_GRID]
        candidates = (
            ((beta, alpha, top_k, tau), self._fuse(positive, negative, top_k, tau))
            for beta, alpha, positive, negative in self._grid(validation)
            for top_k, tau in routes
        )
        self.beta_, self.alpha_, self.top_k_, self.tau_ = best_of(candidates, validation.labels)
