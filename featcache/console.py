"""Messages and progress bars. Both go to stderr, which leaves stdout to results."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

LOG_EVERY_SECONDS = 30

_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def printable(text: str) -> str:
    """Names come from strangers' files, so their control characters must not reach a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "?", text)


def say(message: str) -> None:
    _console.print(printable(message))


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


@contextmanager
def progress(title: str, total: int, unit: str) -> Iterator[Callable[[int], None]]:
    """Yield a function that counts finished work. A log file gets a line now and then, no bar."""
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.fields[rate]}"),
        TimeRemainingColumn(),
        console=_console,
        transient=True,
        disable=not _console.is_terminal,
    )
    task = bar.add_task(title, total=total, rate="")
    started = logged = time.monotonic()
    done = 0

    def advance(count: int) -> None:
        nonlocal done, logged
        done += count
        now = time.monotonic()
        rate = done / max(now - started, 1e-9)
        bar.update(task, completed=done, rate=f"{rate:,.1f} {unit}/s")
        if bar.disable and done and now - logged > LOG_EVERY_SECONDS:
            logged = now
            left = duration((total - done) / rate)
            say(f"{title}: {done:,}/{total:,}, {rate:,.1f} {unit}/s, {left} left")

    if bar.disable:
        yield advance
    else:
        with bar:
            yield advance
