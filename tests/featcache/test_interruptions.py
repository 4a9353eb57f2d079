"""Kills, full disks, Ctrl-C, rival runs and torchrun, each with real processes."""

import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import time

import pytest

import featcache
from tests.support.caches import assert_same_rows, contents
from tests.support.pictures import colour_folders
from tests.support.processes import finish, start, wait_until

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


@pytest.fixture(scope="module")
def many(tmp_path_factory, vit):
    """The images, the cache of a clean run, and an earlier cache of fewer images."""
    folder = tmp_path_factory.mktemp("many")
    for name, count in (("earlier.h5", 2), ("clean.h5", 40)):
        colour_folders(folder / "images", {"train": count, "test": 2})
        featcache.extract(folder / "images", folder / name, model=vit, views=2, device="cpu")
    return folder


@pytest.fixture
def job(many, vit, tmp_path):
    class Job:
        output, parts, log = tmp_path / "out.h5", tmp_path / "out.h5.parts", tmp_path / "log"
        without_views = "extract", many / "images", "-o", output, "--model", vit, "--device", "cpu"
        arguments = *without_views, "--views", 2
        earlier, clean = (many / "earlier.h5").read_bytes(), contents(many / "clean.h5")

        def start(self, **conditions):
            return start(self.arguments, self.log, **conditions)

        def part_names(self):
            return set(os.listdir(self.parts)) if self.parts.exists() else set()

        def assert_whole(self):
            if self.output.read_bytes() != self.earlier:
                assert_same_rows(contents(self.output), self.clean)

        def assert_finished(self):
            assert_same_rows(contents(self.output), self.clean)
            assert not self.parts.exists()

    shutil.copy(many / "earlier.h5", Job.output)
    return Job()


def test_twenty_kills_lose_nothing(job):
    moments, killed = random.Random(0), 0
    while killed < 20:
        before = job.part_names()
        process = job.start(seconds_an_image=0.02)
        wait_until(lambda: not process.is_alive() or job.part_names() - before)  # noqa: B023
        time.sleep(moments.uniform(0, 0.25))
        process.kill()
        killed += finish(process) == -signal.SIGKILL
        job.assert_whole()
        if job.output.read_bytes() != job.earlier:  # it got to the end; begin again
            job.output.write_bytes(job.earlier)
    assert finish(job.start()) == 0
    job.assert_finished()


def test_a_kill_during_assembly_leaves_the_earlier_cache(job):
    assert finish(start([*job.arguments, "--shard", "0/1"], job.log)) == 0
    process = job.start()
    wait_until(
        lambda: not process.is_alive() or any(n.startswith(".out") for n in job.part_names())
    )
    process.kill()
    finish(process)
    job.assert_whole()
    assert finish(job.start()) == 0
    job.assert_finished()
    assert job.log.read_text().rsplit("Encoded ", 1)[1].startswith("0 images")


@pytest.mark.parametrize(
    "room", [3_000, 100_000], ids=["no room for a part", "no room for the cache"]
)
def test_a_full_disk_is_one_line_and_the_same_command_finishes(job, room):
    assert finish(job.start(seconds_an_image=0.005, file_size_limit=room)) == 1
    said = job.log.read_text()
    assert "Cannot write" in said and "Traceback" not in said
    assert ("Finished work is kept" in said) == bool(job.part_names()) == (room > 3_000)
    assert job.output.read_bytes() == job.earlier
    assert finish(job.start()) == 0
    job.assert_finished()


@pytest.mark.parametrize("pace", [0, 0.002, 0.01])
def test_rival_runs_on_one_output_all_finish(job, pace):
    rivals = [job.start(seconds_an_image=pace * factor) for factor in (1, 1, 2)]
    assert [finish(process) for process in rivals] == [0, 0, 0], job.log.read_text()
    assert_same_rows(contents(job.output), job.clean)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_every_process_of_the_job_gives_no_traceback(job, stop):
    process = start(
        [*job.without_views, "--workers", 2, "--views", 400], job.log, seconds_an_image=0.1
    )
    wait_until(job.part_names)
    workers = subprocess.check_output(["pgrep", "-P", str(process.pid)]).split()
    for worker in workers if stop == signal.SIGTERM else ():  # as Slurm does
        os.kill(int(worker), stop)
    os.killpg(process.pid, stop)
    assert finish(process) == 130 and workers
    assert job.log.read_text().splitlines()[2:] == [
        "Stopped. Finished work is kept, and the same command resumes."
    ]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_says_how_to_resume_and_keeps_the_work(job, many, vit, stop):
    process = job.start(seconds_an_image=0.1)
    wait_until(job.part_names)
    os.kill(process.pid, stop)
    assert finish(process) == 130
    assert "the same command resumes" in job.log.read_text()
    resumed = featcache.extract(many / "images", job.output, model=vit, views=2, device="cpu")
    assert 0 < resumed.encoded < (40 - 2) * 3 * 3
    job.assert_finished()


# Rank 1 is killed when it has written a part; or rank 0, as it begins to assemble.
RANK_THAT_DIES_ONCE = """
import os, signal, sys, time
from pathlib import Path
import cli
from featcache.extraction.build import Builder
from featcache.store.parts import PartWriter
from tests.support.processes import slow_down

slow_down(0.02)
rank, died = sys.argv.pop(1), Path(__file__).with_name("died")
write, assemble = PartWriter._write, Builder._assemble

def die_once(after):
    if os.environ["RANK"] == rank and not died.exists():
        died.touch()
        time.sleep(after)
        os.kill(os.getpid(), signal.SIGKILL)

if rank == "1":
    PartWriter._write = lambda *arguments: (write(*arguments), die_once(0))
else:
    Builder._assemble = lambda *arguments: (die_once(3), assemble(*arguments))
cli.main()
"""


@pytest.fixture
def torchrun(job, tmp_path, pytestconfig):
    """Runs one launcher a node, with the given options, and returns what they printed."""
    (tmp_path / "rank.py").write_text(RANK_THAT_DIES_ONCE)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def launch(options, nodes, dying_rank=None):
        program = [tmp_path / "rank.py", dying_rank]
        if dying_rank is None:
            program = ["--no-python", os.path.join(os.path.dirname(sys.executable), "featcache")]
        line = [sys.executable, "-m", "torch.distributed.run", "--max-restarts=1"]
        line += [*options.format(port=port).split(), *map(str, [*program, *job.arguments])]
        env = os.environ | {"PYTHONPATH": str(pytestconfig.rootpath), "OMP_NUM_THREADS": "1"}
        with job.log.open("a") as log:
            launchers = [subprocess.Popen(line, env=env, stderr=log) for _ in range(nodes)]
        try:
            assert [each.wait(240) for each in launchers] == [0] * nodes, job.log.read_text()
        finally:
            for launcher in launchers:
                launcher.terminate()
        return job.log.read_text()

    return launch


@pytest.mark.parametrize("dying_rank", [None, 1], ids=["calm", "a rank is killed"])
def test_two_torchrun_ranks_give_a_single_processs_rows(job, torchrun, dying_rank):
    options = "--nproc-per-node=2 --master-addr=127.0.0.1 --master-port={port}"
    printed = torchrun(options, nodes=1, dying_rank=dying_rank)
    assert ("exitcode: -9" in printed) == (dying_rank is not None)
    job.assert_finished()


def test_two_nodes_finish_after_a_kill_during_assembly(job, torchrun):
    options = (
        "--nnodes=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:{port} --local-addr=127.0.0.1"
    )
    assert "exitcode: -9" in torchrun(options, nodes=2, dying_rank=0)
    job.assert_finished()
