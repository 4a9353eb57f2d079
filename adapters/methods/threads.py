"""A fit on a few images is thousands of tiny operations, which more threads only slow."""

from collections.abc import Callable
from functools import wraps
from typing import TypeVar

from adapters.episodes.task import Task
from featcache import one_thread_if

FEW_FEATURES = 4_000_000

Method = TypeVar("Method")


def is_small(task: Task) -> bool:
    support = task.support
    return len(support) * (1 + support.view_count) * sum(support.taps.values()) <= FEW_FEATURES


def on_one_thread_if_small(
    fit: Callable[[Method, Task], Method],
) -> Callable[[Method, Task], Method]:
    """For a closed-form `fit`, whose work grows with the support's features."""

    @wraps(fit)
    def limited(adapter: Method, task: Task) -> Method:
        with one_thread_if(is_small(task)):
            return fit(adapter, task)

    return limited
