"""Zero-shot CLIP, and the cosine classifier that several adapters end in."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor
from torch.nn.functional import normalize

from adapters.episodes.features import Features
from adapters.episodes.task import Needs, Task
from adapters.methods.base import Adapter, Saves


@dataclass(kw_only=True, eq=False)
class CosineClassifier(Adapter):
    """A fitted method that is one scaled unit vector per class."""

    saves = Saves.of("weights_")

    def keep(self, class_vectors: Tensor, task: Task) -> Self:
        self.weights_ = task.prompts.logit_scale * normalize(class_vectors.detach(), dim=1)
        return self

    def logits(self, features: Features) -> Tensor:
        return features.unit() @ self.weights_.T


@dataclass(kw_only=True, eq=False)
class ZeroShot(CosineClassifier):
    """The cosine to each class's templates. Uses no label."""

    paper = "Radford et al., ICML 2021"
    link = "https://arxiv.org/abs/2103.00020"
    needs = Needs(labels=False)
    saves = CosineClassifier.saves

    def fit(self, task: Task) -> Self:
        return self.keep(task.prompts.classifier(), task)
