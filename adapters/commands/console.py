"""Text on a terminal. Messages and progress bars go to stderr, which leaves stdout to results."""

import logging
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

from rich import progress as bars
from rich.console import Console

from featcache import Progress, on_progress

LOG_EVERY_SECONDS = 30
REDRAW_EVERY_SECONDS = 0.1
LOGGERS = ("featcache", "adapters")


def printable(text: str) -> str:
    """Names come from strangers' files, so their control characters must not reach a terminal.

    Letters that the terminal lacks are written as escapes, which still tell two names apart.
    """
    harmless = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "?", text)
    encoding = sys.stdout.encoding or "utf-8"
    return harmless.encode(encoding, "backslashreplace").decode(encoding)


def aligned(rows: Sequence[Sequence[object]]) -> str:
    """Plain columns: text to the left, numbers to the right."""
    cells = [[f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    pads = [str.rjust if isinstance(cell, int) else str.ljust for cell in rows[-1]]
    lines = ("  ".join(p(c, w) for p, c, w in zip(pads, row, widths, strict=True)) for row in cells)
    return "\n".join(line.rstrip() for line in lines)


class Terminal(logging.Handler):
    """Shows the library's messages, after `reword`, and its progress.

    The bar is drawn by whoever reports, and has no thread of its own. A log file gets a line now and
    then instead.
    """

    def __init__(self, reword: Callable[[str], str]) -> None:
        super().__init__()
        self._reword = reword
        self._console = Console(
            stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True
        )
        self._bar: bars.Progress | None = None
        self._started: dict[str, float] = {}
        self._shown_at = 0.0

    @contextmanager
    def attached(self) -> Iterator[None]:
        for name in LOGGERS:
            logging.getLogger(name).setLevel(logging.INFO)
            logging.getLogger(name).addHandler(self)
        try:
            with on_progress(self._show):
                yield
        finally:
            self._clear_bar()
            for name in LOGGERS:
                logging.getLogger(name).setLevel(logging.NOTSET)
                logging.getLogger(name).removeHandler(self)

    def say(self, message: str) -> None:
        self._console.print(printable(self._reword(message)))

    def emit(self, record: logging.LogRecord) -> None:
        self.say(record.getMessage())

    def _show(self, step: Progress) -> None:
        now = time.monotonic()
        if step.title not in self._started:
            self._started[step.title] = self._shown_at = now
        if step.over:
            del self._started[step.title]
            self._clear_bar()
            return
        on_terminal = self._console.is_terminal
        pause = REDRAW_EVERY_SECONDS if on_terminal else LOG_EVERY_SECONDS
        if not step.done or now - self._shown_at < pause:
            return
        self._shown_at = now
        rate = step.done / (now - self._started[step.title])
        left = timedelta(seconds=round((step.total - step.done) / rate))
        figures = f"{step.done:,}/{step.total:,}, {rate:,.1f} {step.unit}/s, {left} left"
        if on_terminal:
            self._draw_bar(step, figures)
        else:
            self.say(f"{step.title}: {figures}")

    def _draw_bar(self, step: Progress, figures: str) -> None:
        if self._bar is None:
            columns = "{task.description}", bars.BarColumn(), "{task.fields[figures]}"
            self._bar = bars.Progress(
                *columns, console=self._console, transient=True, auto_refresh=False
            )
            self._bar.add_task("", figures="")
            self._bar.start()
        self._bar.update(
            self._bar.task_ids[0],
            description=step.title,
            completed=step.done,
            total=step.total,
            figures=figures,
            refresh=True,
        )

    def _clear_bar(self) -> None:
        if self._bar:
            self._bar.stop()
        self._bar = None
