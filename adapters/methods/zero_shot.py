"""Zero-shot CLIP, and the cosine classifier that several adapters end in."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from torch import Tensor
from torch.nn.functional import normalize
from torch.optim import Optimizer

from adapters.episodes.features import Features
from adapters.episodes.task import Task
from adapters.methods.base import Adapter, Needs
from adapters.methods.training import Batch, Schedule, train


@dataclass(kw_only=True, eq=False)
class CosineClassifier(Adapter):
    """A fitted method that is one scaled unit vector a class."""

    def keep(self, class_vectors: Tensor, task: Task) -> Self:
        self.weights_ = task.prompts.logit_scale * normalize(class_vectors.detach(), dim=1)
        return self

    def learn(
        self,
        task: Task,
        class_vectors: Callable[[], Tensor],
        optimiser: Optimizer,
        schedule: Schedule,
    ) -> Self:
        """Train whatever lies behind `class_vectors` by cross-entropy, and keep the last step."""
        pool = task.prompts.logit_scale * normalize(task.support.views(), dim=2)

        def loss(batch: Batch) -> Tensor:
            return batch.cross_entropy(batch.of(pool) @ normalize(class_vectors(), dim=1).T)

        train(task, optimiser, schedule, loss)
        return self.keep(class_vectors(), task)

    def logits(self, features: Features) -> Tensor:
        return features.unit() @ self.weights_.T


@dataclass(kw_only=True, eq=False)
class ZeroShot(CosineClassifier):
    """The cosine to each class's templates. Uses no label."""

    paper = "Radford et al., ICML 2021"
    needs = Needs(labels=False)

    def fit(self, task: Task) -> Self:
        return self.keep(task.prompts.classifier(), task)
