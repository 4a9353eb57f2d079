"""SCAN: Not All Negatives Are Equal: Query-Adaptive Routing for Few-Shot Vision-Language Models.

SimNL's two scores, with richer text and visual branches, negatives that name each class's confusers,
and a negative score that counts only among the classes a query is torn between.
"""

from dataclasses import dataclass
from typing import Annotated, Self

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn.functional import normalize, relu

from adapters.episodes.features import Features
from adapters.episodes.task import Prompts, Task, class_means, class_sums
from adapters.methods.dual import (
    Classifiers,
    Cosines,
    DualClassifier,
    Residuals,
    mix_texts,
    text_losses,
)
from adapters.methods.prototypes import separability
from adapters.methods.scan_network import ScanNetwork
from adapters.methods.search import best_of
from adapters.methods.training import Batch

LAMBDA_RANGE = (0.3, 0.9)
TOP_K_GRID = (1, 2, 3, 5)
TAU_GRID = (0.5, 1.0, 2.0, 5.0)


def confusion_weights(positive: Tensor, top_k: int, tau: float) -> Tensor:
    """beta_c(q) of section 3.4: a softmax over each query's top k classes, and zero elsewhere."""
    highest, classes = positive.topk(min(top_k, positive.shape[1]))
    return torch.zeros_like(positive).scatter_(1, classes, (highest / tau).softmax(1))


def route(positive: Tensor, negative: Tensor, fusion: float, top_k: int, tau: float) -> Tensor:
    """The final score from any s+ and s-, each [queries, classes]."""
    return torch.lerp(negative * confusion_weights(positive, top_k, tau), positive, fusion)


def fisher_lambda(keys: Tensor, text: Tensor, task: Task) -> float:
    """Section 3.5. At one shot there is no variance within classes, which gives the upper end."""
    means = class_means(keys, task.labels, task.classes)[task.labels]
    within = float((keys - means).square().sum())
    between = float((means - keys.mean(0)).square().sum())
    textual = float(separability(normalize(text, dim=1)))
    share = between / (between + textual * within) if textual * within > 0 else 1.0
    return min(max(share, LAMBDA_RANGE[0]), LAMBDA_RANGE[1])


def hard_negative_loss(
    positive: Tensor, cosines: Tensor, labels: Tensor, top_k: int, margin: float
) -> Tensor:
    """L_hn: a query should resemble "not c" for the wrong classes c that score highest."""
    wrong = positive.detach().scatter(1, labels[:, None], -torch.inf)
    hardest = wrong.topk(min(top_k, positive.shape[1] - 1)).indices
    return relu(margin - cosines.gather(1, hardest)).mean()


def contrastive_negatives(prompts: Prompts, literal: bool) -> Tensor:
    """w-: for class c, the sentences that set another class against c. They must mean "not c".

    A class that no sentence is set against takes the sentences about its own confusers, and
    failing those, the generic negative.
    """
    if literal:
        return prompts.classifier("contrastive")
    sentences, classes = prompts.sets["contrastive"], len(prompts.wordings)
    paired = sentences.confuser >= 0
    unit, subject, confuser = (
        values[paired]
        for values in (normalize(sentences.embedding, dim=1), sentences.label, sentences.confuser)
    )
    weights = class_sums(unit, confuser, classes)
    of_confusers = class_sums(prompts.classifier("contrastive")[confuser], subject, classes)
    for fallback in (of_confusers, prompts.classifier("negative")):
        weights = torch.where(weights.any(1, keepdim=True), weights, fallback)
    return normalize(weights, dim=1)


@dataclass(kw_only=True, eq=False)
class Scan(DualClassifier):
    """SimNL with confusion-aware negatives, routed for each query."""

    paper = (
        "Not All Negatives Are Equal: Query-Adaptive Routing for Few-Shot Vision-Language Models"
    )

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

    def fit(self, task: Task) -> Self:
        prompts = task.prompts
        contrastive = self.contrastive and "contrastive" in prompts.sets
        negative_text = (
            contrastive_negatives(prompts, self.literal)
            if contrastive
            else prompts.classifier("negative")
        )
        network = ScanNetwork(
            self._frozen(task, negative_text),
            task,
            styles=self.styles,
            attention=self.attention,
            visual=self.visual_branch,
            literal=self.literal,
        )
        self.lambda_, self.top_k_, self.tau_ = self.fusion, self.top_k, self.tau
        if self.adaptive_lambda:
            self.lambda_ = fisher_lambda(network.keys, mix_texts(network.texts), task)
        self._train(task, network, lambda: self._add_attention_penalty(network))
        if task.validation:
            routes = [(self.top_k, self.tau)]
            routes += [(k, tau) for k in TOP_K_GRID for tau in TAU_GRID if self.routing]
            candidates = (
                ((beta, alpha, top_k, tau), self._fuse(positive, negative, top_k, tau))
                for beta, alpha, positive, negative in self._grid(task.validation)
                for top_k, tau in routes
            )
            self.beta_, self.alpha_, self.top_k_, self.tau_ = best_of(
                candidates, task.validation.labels
            )
        self.notes_ = self.notes_ | {
            "negatives": "contrastive" if contrastive else "generic",
            **{
                name: getattr(self, f"{name}_")
                for name in ("alpha", "beta", "lambda", "top_k", "tau")
            },
        }
        return self

    def explain(self, features: Features) -> dict[str, Tensor]:
        """routes[a, b]: the routing weight on b, summed over queries whose best class is a."""
        if not self.routing:
            return {}
        positive, _ = self.scores(Cosines.of(features.unit(), Classifiers(**self.classifiers_)))
        weights = confusion_weights(positive, self.top_k_, self.tau_)
        return {
            "routes": class_sums(weights, positive.argmax(1), positive.shape[1]) / len(positive)
        }

    def _predict(self, cosines: Cosines) -> Tensor:
        return self._fuse(*self.scores(cosines), self.top_k_, self.tau_)

    def _fuse(self, positive: Tensor, negative: Tensor, top_k: int, tau: float) -> Tensor:
        if self.routing:
            return route(positive, negative, self.lambda_, top_k, tau)
        return torch.lerp(negative, positive, self.lambda_)

    def _add_attention_penalty(self, network: ScanNetwork) -> None:
        """The gradient of the fifth loss, gamma |theta|^2. Through autograd it is a third of a fit."""
        for weights in network.attention:
            assert weights.grad is not None
            weights.grad.add_(weights.detach(), alpha=2 * self.attention_penalty)

    def _loss(self, batch: Batch, queries: Tensor, network: Residuals) -> Tensor:
        text, cosines = network.text_and_cosines(queries)
        positive, negative = self.scores(cosines)
        loss = batch.cross_entropy(
            positive if self.literal else torch.lerp(negative, positive, self.lambda_)
        )
        if self.text_losses:
            loss = loss + text_losses(batch, queries, text, network)
        if self.hard_negatives:
            loss = loss + hard_negative_loss(
                positive, cosines.negative_text, batch.labels, self.top_k, self.margin
            )
        return loss
