"""A fit on a few images is thousands of tiny operations, which more threads only slow.

So such a fit takes one core, and a study uses the others by running two at a time.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import wraps
from itertools import chain, islice
from typing import TypeVar

import torch

from adapters.episodes.task import Task

FEW_FEATURES = 4_000_000
# Tiny operations hold Python's lock for about half of their time, so a third thread would only wait.
LANES = 2
MOST_RESULTS_HELD = 64

Method = TypeVar("Method")
Item = TypeVar("Item")
Result = TypeVar("Result")

_lane = threading.local()


def is_small(task: Task) -> bool:
    support = task.support
    return len(support) * (1 + support.view_count) * sum(support.taps.values()) <= FEW_FEATURES


@contextmanager
def one_thread_if(small: bool) -> Iterator[None]:
    if not (small and (_on_main_thread() or _in_a_lane())):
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
        with one_thread_if(is_small(task)):
            return fit(adapter, task)

    return limited


def side_by_side(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map`, in two threads that each have half of torch's. The results keep their order."""
    threads, items = torch.get_num_threads(), iter(items)
    first = list(islice(items, LANES))
    items = chain(first, items)
    if min(threads, len(first)) < LANES or not _on_main_thread():
        yield from map(work, items)
        return
    abandoned = threading.Event()
    lanes = ThreadPoolExecutor(
        LANES, initializer=_open_lane, initargs=(threads // LANES, abandoned)
    )
    started = deque[Future[Result]]()
    try:
        for item in items:
            started.append(lanes.submit(work, item))
            # One item waits its turn, so that a lane which finishes is never idle.
            if len(unfinished := [each for each in started if not each.done()]) > LANES:
                wait(unfinished, return_when=FIRST_COMPLETED)
            while started and (started[0].done() or len(started) > MOST_RESULTS_HELD):
                yield started.popleft().result()
        while started:
            yield started.popleft().result()
    finally:
        abandoned.set()
        lanes.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)


def stop_if_abandoned() -> None:
    """For a long loop. Ctrl-C reaches the main thread alone, which then waits for the lanes."""
    if _in_a_lane() and _lane.abandoned.is_set():
        raise CancelledError


def _open_lane(threads: int, abandoned: threading.Event) -> None:
    torch.get_num_threads()  # a thread's first use of torch would overwrite what it had set before
    torch.set_num_threads(threads)
    _lane.abandoned = abandoned


def _in_a_lane() -> bool:
    return hasattr(_lane, "abandoned")


def _on_main_thread() -> bool:
    """A count of threads is also what new threads start with, so a user's threads would mix theirs up."""
    return threading.current_thread() is threading.main_thread()
