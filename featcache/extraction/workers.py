"""Reads and decodes files in parallel: on threads, or each thread through a process of its own.

A worker process is a new interpreter that talks over pipes. So it inherits no lock, as a fork would;
it does not run the caller's script again, as multiprocessing would; and it needs no /dev/shm.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from featcache.errors import FeatcacheError
from featcache.limits import MAX_WORKERS
from featcache.pixels.reader import Reader, Reading, Request

ROWS_PER_TASK = 8
PIPE_BYTES = 1024**2


def usual_workers() -> int:
    """The cores that this process may use, shared among the ranks of its node."""
    from joblib import cpu_count  # it knows a container's quota, as well as the affinity

    return max(1, min(cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), MAX_WORKERS))


def read_all(
    reader: Reader,
    requests: Iterable[Request],
    workers: int,
    *,
    processes: bool,
    rows_ahead: int = 0,
) -> Generator[Reading, None, None]:
    """The readings, in the order of the requests."""
    pool = _Processes(reader) if processes else None
    read: Callable[[list[Request]], list[Reading]]
    read = pool.read if pool else lambda task: list(map(reader.read, task))
    threads = ThreadPoolExecutor(workers)
    ahead: deque[Future[list[Reading]]] = deque()
    try:
        for task in _tasks(requests):
            ahead.append(threads.submit(read, task))
            if len(ahead) > 2 * workers + rows_ahead // ROWS_PER_TASK:
                yield from ahead.popleft().result()
        while ahead:
            yield from ahead.popleft().result()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        if pool:
            pool.kill()
            threads.shutdown()
            pool.close()


def _tasks(requests: Iterable[Request]) -> Iterator[list[Request]]:
    task: list[Request] = []
    rows = 0
    for request in requests:
        task.append(request)
        rows += max(1, len(request.views))
        if rows >= ROWS_PER_TASK:
            yield task
            task, rows = [], 0
    if task:
        yield task


class _Processes:
    """Each thread starts its process when it first needs one."""

    def __init__(self, reader: Reader) -> None:
        self._reader = pickle.dumps(reader)
        self._children: dict[int, subprocess.Popen[bytes]] = {}
        self._errors = tempfile.TemporaryFile("a+b")  # noqa: SIM115 (closed by `close`)
        self._lock, self._killed = threading.Lock(), False

    def read(self, task: list[Request]) -> list[Reading]:
        is_new = threading.get_ident() not in self._children
        child = self._start() if is_new else self._children[threading.get_ident()]
        assert child.stdin
        assert child.stdout
        readings: list[Reading] = []
        try:
            child.stdin.write((self._reader if is_new else b"") + pickle.dumps(task))
            child.stdin.flush()
            for _ in task:  # an answer for each file, so that a death names its file
                answer = pickle.load(child.stdout)
                if isinstance(answer, FeatcacheError):
                    raise answer
                readings.append(answer)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise self._death(child, task[len(readings)].path) from None
        return readings

    def kill(self) -> None:
        with self._lock:
            self._killed = True
            for child in self._children.values():
                child.kill()

    def close(self) -> None:
        for child in self._children.values():
            with suppress(OSError), child:  # closes its pipes, and waits for it
                pass
        self._errors.close()

    def _start(self) -> "subprocess.Popen[bytes]":
        import_paths = os.pathsep.join(map(os.path.abspath, sys.path))
        one_thread = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
        with self._lock:
            if self._killed:
                raise FeatcacheError("The run has ended.")
            self._children[threading.get_ident()] = child = subprocess.Popen(
                [sys.executable, "-P", "-W", "ignore", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                env=os.environ | one_thread | {"PYTHONPATH": import_paths},
                start_new_session=True,  # Ctrl-C is for the main process to handle
            )
        return child

    def _death(self, child: "subprocess.Popen[bytes]", path: str) -> FeatcacheError:
        with suppress(subprocess.TimeoutExpired):
            child.wait(5)  # its pipe closes just before it ends
        child.kill()
        if (code := child.wait()) < 0:
            cause = signal.strsignal(-code) or f"signal {-code}"
        else:
            self._errors.seek(0)
            said = self._errors.read().decode(errors="replace").strip().rpartition("\n")[2]
            cause = said[:200] or f"exit code {code}"
        return FeatcacheError(
            f"A worker died while reading {path} ({cause}). If memory ran out, lower `workers`; "
            "otherwise leave that file out."
        )


def _serve() -> None:
    """A worker's life. It ends when its pipe closes, so it never outlives the main process."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm signals every process of the job
    questions, answers = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a decoder prints must stay out of the answers
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError):  # past the user's allowance, a small pipe is only slower
            fcntl.fcntl(answers, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
    with suppress(EOFError, BrokenPipeError):
        reader = pickle.load(questions)
        while True:
            for request in pickle.load(questions):
                pickle.dump(_answer(reader, request), answers, protocol=5)
                answers.flush()


def _answer(reader: Reader, request: Request) -> Reading | FeatcacheError:
    """An error that stops the run, such as a damaged archive, is for the main process to raise."""
    try:
        return reader.read(request)
    except FeatcacheError as error:
        return error


if __name__ == "__main__":
    _serve()
