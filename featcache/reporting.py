"""Progress goes to a callback, if the caller gives one. Messages go to the `logging` module."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple


class Progress(NamedTuple):
    """How far one step has got. The last report of a step is `over`, whether or not it succeeded."""

    title: str
    done: int
    total: int
    unit: str
    over: bool = False


_callback: ContextVar[Callable[[Progress], object]] = ContextVar("callback", default=lambda _: None)


@contextmanager
def on_progress(callback: Callable[[Progress], object]) -> Iterator[None]:
    """Within the block, call `callback` with a `Progress` whenever a long step advances."""
    token = _callback.set(callback)
    try:
        yield
    finally:
        _callback.reset(token)


@contextmanager
def progress(title: str, total: int, unit: str) -> Iterator[Callable[[int], None]]:
    """Yield a function that counts finished work."""
    callback, done = _callback.get(), 0

    def advance(count: int) -> None:
        nonlocal done
        done += count
        callback(Progress(title, done, total, unit))

    advance(0)
    try:
        yield advance
    finally:
        callback(Progress(title, done, total, unit, over=True))
