"""The command line: it starts the process, and turns errors into one line."""

import atexit
import gc
import logging
import os
import signal
import sys
import warnings
from functools import partial
from importlib.metadata import version
from typing import Annotated

import typer
from typer import Option

import featcache
from adapters.commands import cache, classify, compare, share  # noqa: F401 (each adds its commands)
from adapters.commands.advice import in_flags
from adapters.commands.app import app
from adapters.commands.console import Terminal


def _show_version(asked: bool) -> None:
    if asked:
        print(f"featcache {version('featcache')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


def _stop(*_: object) -> None:
    """A scheduler's warning before it kills a job is treated as Ctrl-C, which saves finished work."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # it may come twice: from Slurm and from torchrun
    raise KeyboardInterrupt


def main() -> None:
    signal.signal(signal.SIGTERM, _stop)
    # torch's idle threads spin by default, and on a busy machine that starves the one with work.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # The libraries are nearly a million objects, and searching them for cycles would add a second.
    gc.set_threshold(2_000_000)
    # So would Python's last search, at exit.
    atexit.register(gc.freeze)
    # featcache holds its own limit on pixels, and reports a bad file once, as skipped.
    warnings.filterwarnings("ignore", "Image size .* exceeds limit")
    logging.getLogger("tifffile").setLevel(logging.CRITICAL)
    terminal = Terminal(partial(in_flags, command="".join(sys.argv[1:2])))
    try:
        with terminal.attached():
            app(prog_name="featcache")
    except featcache.FeatcacheError as error:
        terminal.say(f"Error: {error}")
        sys.exit(1)
    except OSError as error:
        terminal.say(f"Error: {error.filename or 'the system says'}: {error.strerror or error}.")
        sys.exit(1)


if __name__ == "__main__":
    main()
