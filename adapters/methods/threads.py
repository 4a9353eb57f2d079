"""A fit on a few images is thousands of tiny operations, which more threads only slow."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import TypeVar

import torch

from adapters.episodes.task import Task

FEW_FEATURES = 4_000_000

Method = TypeVar("Method")


@contextmanager
def one_thread_if(small: bool) -> Iterator[None]:
    # The setting is the whole process's, so other threads would restore each other's.
    if not small or threading.current_thread() is not threading.main_thread():
        yield
        return
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def on_one_thread_if_small(
    fit: Callable[[Method, Task], Method],
) -> Callable[[Method, Task], Method]:
    """For a closed-form `fit`, whose work grows with the support's features."""

    @wraps(fit)
    def limited(adapter: Method, task: Task) -> Method:
        support = task.support
        numbers = len(support) * (1 + support.view_count) * sum(support.taps.values())
        with one_thread_if(numbers <= FEW_FEATURES):
            return fit(adapter, task)

    return limited
