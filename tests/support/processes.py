"""Extractions in processes of their own, forked from a server that has the imports loaded."""

import multiprocessing
import os
import shutil
import sys
import time

BROWSER = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)


def _context():
    context = multiprocessing.get_context("forkserver")
    preloaded = ["featcache.extraction.encoding", "featcache.encoder.open_clip.encoder", "cli"]
    context.set_forkserver_preload(preloaded)
    return context


def in_a_new_process(work, *arguments):
    process = _context().Process(target=work, args=arguments)
    process.start()
    return finish(process)


def encode_after(statement, model, images, output):
    """Fails unless the tower runs with no rounding, and the caller's settings come back."""
    import torch

    import featcache
    from featcache.encoder.tower import Tower

    backends, layers, seen = torch.backends, Tower.layers, set()
    operators = (
        backends.cuda.matmul,
        backends.cudnn.conv,
        backends.mkldnn.matmul,
        backends.mkldnn.conv,
    )

    def settings():
        return [operator.fp32_precision for operator in operators]

    exec(statement)
    before = settings()
    Tower.layers = lambda *arguments: seen.update(settings()) or layers(*arguments)
    featcache.extract(images, output, model=model)
    assert seen and seen <= {"ieee", "none"} and settings() == before


def start(arguments, log, *, seconds_an_image=0.0, file_size_limit=None):
    settings = [str(argument) for argument in arguments], log, seconds_an_image, file_size_limit
    process = _context().Process(target=_run, args=settings)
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
    from featcache.pixels import reader
    from featcache.store import parts

    parts.PART_SECONDS = 0.02
    decode = reader.decode

    def slowly(*arguments):
        time.sleep(seconds_an_image)
        return decode(*arguments)

    reader.decode = slowly


def _run(arguments, log, seconds_an_image, file_size_limit):
    import resource
    import signal

    import torch

    import cli

    os.setsid()  # so that a test can signal its whole group
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    if seconds_an_image:
        slow_down(seconds_an_image)
    if file_size_limit:
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_size_limit, file_size_limit))
    sys.argv = ["featcache", *arguments]
    cli.main()
