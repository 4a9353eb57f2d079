"""Extractions in processes of their own, forked from a server that has the imports loaded."""

import multiprocessing
import os
import sys
import time


def start(arguments, log, *, seconds_an_image=0.0, file_size_limit=None):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["featcache.extraction.extract", "cli"])
    settings = [str(argument) for argument in arguments], log, seconds_an_image, file_size_limit
    process = context.Process(target=_run, args=settings)
    process.start()
    return process


def finish(process, seconds=120):
    process.join(seconds)
    process.kill()
    return process.exitcode


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.002)


def slow_down(seconds_an_image):
    """Small parts and slow decoding, so that a tiny run has many moments to be stopped at."""
    from featcache.pixels.loader import PixelLoader
    from featcache.store import parts

    parts.PART_SECONDS = 0.02
    picture = PixelLoader.picture

    def slowly(*arguments):
        time.sleep(seconds_an_image)
        return picture(*arguments)

    PixelLoader.picture = slowly


def _run(arguments, log, seconds_an_image, file_size_limit):
    import resource
    import signal

    import torch

    import cli

    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    if seconds_an_image:
        slow_down(seconds_an_image)
    if file_size_limit:
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_size_limit, file_size_limit))
    sys.argv = ["featcache", *arguments]
    cli.main()
