"""Files that appear whole, alone or together."""

import errno
import os
import platform
import threading
import time
from pathlib import Path

import pytest

from featcache import atomic
from featcache.atomic import OvertakenError, atomic_file, together, write_text

fcntl = pytest.importorskip("fcntl")


def texts_in(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def write_three(folder, text):
    with together():
        for name in "abc":
            write_text(folder / name, text)


def test_an_interrupted_block_leaves_the_old_files_and_nothing_else(tmp_path):
    write_three(tmp_path, "old")
    with pytest.raises(KeyboardInterrupt), together():
        write_text(tmp_path / "a", "new")
        raise KeyboardInterrupt
    assert texts_in(tmp_path) == dict.fromkeys("abc", "old")


@pytest.mark.parametrize("renames", [0, 1, 2])
def test_no_old_file_stays_beside_a_new_one(renames, tmp_path, monkeypatch):
    write_three(tmp_path, "old")
    replace, allowed = Path.replace, iter(range(renames))

    def interrupted(self, target):
        if next(allowed, None) is None:
            raise KeyboardInterrupt
        return replace(self, target)

    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write_three(tmp_path, "new")
    assert set(texts_in(tmp_path).values()) == {"new" if renames else "old"}


def test_of_two_writers_who_both_want_a_new_file_one_is_refused(tmp_path):
    refused = []

    def is_free():
        free = not (tmp_path / "a").exists()
        time.sleep(0.05)  # the other writer asks now, unless it has to wait its turn
        return free

    def write():
        try:
            with atomic_file(tmp_path / "a", still_wanted=is_free) as file:
                file.write(b"x")
        except OvertakenError as error:
            refused.append(error)

    writers = [threading.Thread(target=write) for _ in range(2)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, writers))
    assert len(refused) == 1


@pytest.mark.parametrize("locks", ["none", "of each computer"])
def test_where_locks_do_not_show_only_an_old_temporary_file_goes(locks, tmp_path, monkeypatch):
    def flock(*_):
        if locks == "none":
            raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    with atomic_file(tmp_path / "a") as file:
        file.write(b"x")
        if locks == "of each computer":
            monkeypatch.setattr(platform, "node", lambda: "another")
        atomic.remove_abandoned(tmp_path)
    assert texts_in(tmp_path) == {"a": "x"}

    (left := tmp_path / f".b.{'0' * 32}.tmp").touch()
    os.utime(left, (0, time.time() - 2 * atomic.ABANDONED_AFTER_SECONDS))
    atomic.remove_abandoned(tmp_path)
    assert not left.exists()
