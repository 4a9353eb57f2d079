"""Two pieces of work at once, each on half of the cores.

torch shares each operation among all of its threads, which then wait for each other and have to be
woken for the next. When the operations are short, whole pieces of work keep the cores busier.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from itertools import chain, islice
from typing import TypeVar

import torch

# Tiny operations hold Python's lock for much of their time, so further lanes would queue for it.
LANES = 2
MOST_RESULTS_HELD = 64

Item = TypeVar("Item")
Result = TypeVar("Result")

_lane = threading.local()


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


def lanes_available() -> int:
    """Threads that cannot be shared out evenly stay together, or one would stand idle."""
    return LANES if torch.get_num_threads() % LANES == 0 and _on_main_thread() else 1


def side_by_side(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map`, in two threads that each have half of torch's. The results keep their order."""
    threads, items = torch.get_num_threads(), iter(items)
    first = list(islice(items, LANES))
    items = chain(first, items)
    if min(lanes_available(), len(first)) < LANES:
        yield from map(work, items)
        return
    # Whether torch tracks gradients is each thread's own setting.
    work = torch.set_grad_enabled(torch.is_grad_enabled())(work)
    work = torch.inference_mode()(work) if torch.is_inference_mode_enabled() else work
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
