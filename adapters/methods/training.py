"""The one training loop."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from adapters.episodes.features import Features
from adapters.episodes.task import Task, rows_of
from adapters.methods.optimisers import Optimiser
from adapters.methods.search import validation_score
from featcache.internal import stop_if_abandoned

WARM_UP_RATE = 1e-5
CHECKPOINTS = 50


class Batch(NamedTuple):
    """Support images by position, and a view of each: [batch], or [draws, batch] for several."""

    images: Tensor
    views: Tensor
    labels: Tensor
    balance: Tensor

    def of(self, pool: Tensor) -> Tensor:
        """pool: [..., support, views, width]. Returns [..., batch, width]."""
        rows = self.images * pool.shape[-2] + self.views
        return rows_of(pool.flatten(-3, -2), rows)

    def cross_entropy(self, logits: Tensor) -> Tensor:
        """[..., batch, classes] to [...], weighted so that unequal classes count alike."""
        of_own_class = logits.log_softmax(-1).gather(-1, self.labels[..., None])[..., 0]
        return -(of_own_class * self.balance).mean(-1)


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

    def checkpoints(self, task: Task) -> range:
        """The steps after which the validation rows are scored, if there are any. The last is one."""
        steps_per_epoch = len(task.labels) / self.batch_size
        interval = math.ceil(max(steps_per_epoch, self.steps / CHECKPOINTS))
        return range(self.steps - 1, -1, -interval) if task.validation else range(0)


def learnt(initial: Tensor) -> nn.Parameter:
    """A parameter that starts as a copy of `initial`."""
    return nn.Parameter(initial.detach().clone())


def random_weights(
    shape: tuple[int, ...], fan_in: int, generator: torch.Generator, device: torch.device
) -> nn.Parameter:
    """Uniform within 1/sqrt(fan_in), as torch.nn.Linear starts, but from the task's generator."""
    values = (2 * torch.rand(shape, generator=generator) - 1) / math.sqrt(fan_in)
    return nn.Parameter(values.to(device))


def descend(
    optimisers: Sequence[Optimiser],
    schedule: Schedule,
    batches: Iterable[Batch],
    loss: Callable[[Batch], Tensor],
) -> Iterator[int]:
    """Minimise `loss`, yielding each step's number after it. The parameters end detached."""
    for step, batch in zip(range(schedule.steps), batches, strict=False):
        stop_if_abandoned()
        with torch.enable_grad():
            loss(batch).backward()
        for optimiser in optimisers:
            optimiser.step(schedule.rate(optimiser.rate, step))
        yield step
    for optimiser in optimisers:
        for parameter in optimiser.parameters:
            parameter.requires_grad_(False)


def train(
    task: Task,
    optimiser: Optimiser,
    schedule: Schedule,
    loss: Callable[[Batch], Tensor],
    *,
    checkpoint_by: Callable[[Features], Tensor] | None = None,
) -> None:
    """With validation rows, `checkpoint_by` scores them, and the best checkpoint is kept."""
    best, best_score = optimiser.parameters, -1.0
    for step in descend([optimiser], schedule, batches_of(task, schedule.batch_size), loss):
        if checkpoint_by and task.validation and step in schedule.checkpoints(task):
            with torch.no_grad():
                score = validation_score(task.validation, checkpoint_by)
            if score >= best_score:
                best = [parameter.detach().clone() for parameter in optimiser.parameters]
                best_score = score
    for parameter, kept in zip(optimiser.parameters, best, strict=True):
        parameter.copy_(kept)


def learn_class_vectors(
    task: Task,
    class_vectors: Callable[[], Tensor],
    optimiser: Optimiser,
    schedule: Schedule,
) -> Tensor:
    """Train whatever lies behind a cosine classifier by cross-entropy. Returns its last vectors."""
    pool = task.prompts.logit_scale * normalize(task.support.views(), dim=2)

    def loss(batch: Batch) -> Tensor:
        return batch.cross_entropy(batch.of(pool) @ normalize(class_vectors(), dim=1).T)

    train(task, optimiser, schedule, loss)
    return class_vectors()


def batches_of(task: Task, size: int) -> Iterator[Batch]:
    return (Batch(*(part[0] for part in batch)) for batch in batches_of_many([task], size))


def batches_of_many(tasks: Sequence[Task], size: int) -> Iterator[Batch]:
    """Epoch after epoch, each image once, in a view drawn afresh. The supports must be equally large."""
    labels = torch.stack([task.labels for task in tasks])  # [draws, support]
    balance = torch.stack([task.balance for task in tasks])
    count, view_count = labels.shape[1], max(tasks[0].support.view_count, 1)
    generators = [task.generator() for task in tasks]
    while True:
        order = torch.stack([torch.randperm(count, generator=g) for g in generators])
        views = torch.stack([torch.randint(view_count, (count,), generator=g) for g in generators])
        order, views = order.to(labels.device), views.to(labels.device)
        # Even batches: a last one of a single image would break a batch norm.
        for images in order.tensor_split(math.ceil(count / size), dim=1):
            yield Batch(images, *(each.gather(1, images) for each in (views, labels, balance)))
