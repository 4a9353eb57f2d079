"""The one training loop."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from adapters.episodes.features import Features
from adapters.episodes.task import Task
from adapters.methods.search import validation_score

WARM_UP_RATE = 1e-5
CHECKPOINTS = 50

# The first optimiser imports seconds' worth of torch, which must not count in a run's fit time.
torch.optim.SGD([torch.zeros(1)])


@dataclass(frozen=True)
class Batch:
    """Support images by position, and a view of each."""

    images: Tensor
    views: Tensor
    labels: Tensor
    balance: Tensor

    def of(self, pool: Tensor) -> Tensor:
        """pool: [support, views, width]. Returns [batch, width]."""
        return pool[self.images, self.views]

    def cross_entropy(self, logits: Tensor) -> Tensor:
        """Weighted so that unequal classes count alike."""
        losses = torch.nn.functional.cross_entropy(logits, self.labels, reduction="none")
        return (losses * self.balance).mean()


@dataclass(frozen=True)
class Schedule:
    """A cosine decay over `steps`, after `warm_up` steps at a tiny rate."""

    steps: int
    batch_size: int
    warm_up: int = 0

    @classmethod
    def of_epochs(
        cls, task: Task, epochs: int, batch_size: int, *, warm_up: bool = False
    ) -> "Schedule":
        per_epoch = math.ceil(len(task.labels) / batch_size)
        warm_up_steps = per_epoch if warm_up and epochs > 1 else 0
        return cls(epochs * per_epoch, batch_size, warm_up_steps)

    def rate(self, base: float, step: int) -> float:
        if step < self.warm_up:
            return WARM_UP_RATE
        return base * (1 + math.cos(math.pi * step / self.steps)) / 2


def learnt(initial: Tensor) -> nn.Parameter:
    """A parameter that starts as a copy of `initial`."""
    return nn.Parameter(initial.detach().clone())


def random_weights(
    shape: tuple[int, ...], fan_in: int, generator: torch.Generator, device: torch.device
) -> nn.Parameter:
    """Uniform within 1/sqrt(fan_in), as torch.nn.Linear starts, but from the task's generator."""
    values = (2 * torch.rand(shape, generator=generator) - 1) / math.sqrt(fan_in)
    return nn.Parameter(values.to(device))


def adamw(
    groups: Iterable[Tensor] | Iterable[dict], rate: float, eps: float, decay: float
) -> torch.optim.AdamW:
    return torch.optim.AdamW(groups, rate, eps=eps, weight_decay=decay, fused=True)


def coop_sgd(parameters: Iterable[Tensor], rate: float) -> torch.optim.SGD:
    """The optimiser of CoOp, and of the papers that build on its code."""
    return torch.optim.SGD(parameters, rate, momentum=0.9, weight_decay=5e-4)


def train(
    task: Task,
    optimiser: torch.optim.Optimizer,
    schedule: Schedule,
    loss: Callable[[Batch], Tensor],
    *,
    checkpoint_by: Callable[[Features], Tensor] | None = None,
) -> None:
    """Minimise `loss`, and leave the parameters detached.

    With validation rows, `checkpoint_by` scores them, and the best checkpoint is kept.
    """
    groups = optimiser.param_groups
    parameters = [parameter for group in groups for parameter in group["params"]]
    base_rates = [group["lr"] for group in groups]
    steps_per_epoch = len(task.labels) / schedule.batch_size
    steps_per_checkpoint = math.ceil(max(steps_per_epoch, schedule.steps / CHECKPOINTS))
    best: list[Tensor] = parameters
    best_score = -1.0
    for step, batch in enumerate(islice(_batches(task, schedule.batch_size), schedule.steps)):
        for group, base in zip(groups, base_rates, strict=True):
            group["lr"] = schedule.rate(base, step)
        optimiser.zero_grad()
        with torch.enable_grad():
            loss(batch).backward()
        optimiser.step()
        steps_left = schedule.steps - 1 - step  # counted from the end, so that the last is scored
        if checkpoint_by and task.validation and steps_left % steps_per_checkpoint == 0:
            with torch.no_grad():
                score = validation_score(task.validation, checkpoint_by)
            if score >= best_score:
                best = [parameter.detach().clone() for parameter in parameters]
                best_score = score
    for parameter, kept in zip(parameters, best, strict=True):
        parameter.requires_grad_(False)
        parameter.grad = None
        parameter.copy_(kept)


def learn_class_vectors(
    task: Task,
    class_vectors: Callable[[], Tensor],
    optimiser: torch.optim.Optimizer,
    schedule: Schedule,
) -> Tensor:
    """Train whatever lies behind a cosine classifier by cross-entropy. Returns its last vectors."""
    pool = task.prompts.logit_scale * normalize(task.support.views(), dim=2)

    def loss(batch: Batch) -> Tensor:
        return batch.cross_entropy(batch.of(pool) @ normalize(class_vectors(), dim=1).T)

    train(task, optimiser, schedule, loss)
    return class_vectors()


def _batches(task: Task, size: int) -> Iterator[Batch]:
    """Epoch after epoch, each image once, in a view drawn afresh."""
    generator, device, count = task.generator(), task.labels.device, len(task.labels)
    while True:
        order = torch.randperm(count, generator=generator).to(device)
        views = torch.randint(max(task.support.view_count, 1), (count,), generator=generator)
        views = views.to(device)
        # Even batches: a last one of a single image would break a batch norm.
        for images in order.tensor_split(math.ceil(count / size)):
            yield Batch(images, views[images], task.labels[images], task.balance[images])
