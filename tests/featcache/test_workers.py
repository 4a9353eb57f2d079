"""The GPU's feeding path: worker processes, queued batches and the part writer."""

import os
import pty
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest

import featcache
from featcache import Cache, FeatcacheError
from featcache.extraction import encoding
from featcache.extraction.workers import read_all
from featcache.pixels.reader import Reader, Request
from featcache.rules import CLEAN, PixelRules, ViewRecipe
from featcache.sources.storage.base import Folder
from featcache.store import parts
from tests.support.dicoms import STORED, dataset_of, written
from tests.support.stand_in import StandIn
from tests.support.storages import Deadly, Telling

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


def test_every_row_reaches_its_place_and_the_encoder_never_waits_for_a_fetch(
    own_images, cache, vit, tmp_path, monkeypatch
):
    shutil.copy(own_images / "train/red/trainred0.png", own_images / "train/red/copy.png")
    with Cache(cache) as opened:
        encoder = StandIn(sum(opened.taps.values()), batch_size=7, images_a_second=2000)
        preprocessing = opened.header.encoder.identity.preprocessing
    monkeypatch.setattr(encoding, "TowerRunner", lambda *_: encoder)
    monkeypatch.setattr(parts, "PART_BYTES", 4000)
    with monkeypatch.context() as here:
        here.setattr(Folder, "read", None)  # so the files are read by other processes
        assert (
            featcache.extract(own_images, tmp_path / "c.h5", model=vit, views=2).encoded == 54 + 48
        )
    assert encoder.events[:5] == ["start", "start", "fetch", "start", "fetch"]
    reader = Reader(Folder(own_images), PixelRules(), [preprocessing], ViewRecipe())
    with Cache(tmp_path / "c.h5") as made:
        for row, path in enumerate(made.images.path):
            views = range(CLEAN, made.view_counts[row])
            expected = [
                each[0].ravel()[:8] for each in reader.read(Request(path, views)).inputs.values()
            ]
            crops = (
                made.views("embedding", np.array([row]), len(views) - 1)[0]
                if len(views) > 1
                else []
            )
            assert (np.array([made.features()[row], *crops])[:, :8] == expected).all()


def reader_of(storage):
    return Reader(storage, PixelRules(), [], ViewRecipe())


@pytest.mark.parametrize(
    ("death", "says"), [(signal.SIGKILL, "Killed"), (None, "no decoder today")]
)
def test_a_worker_that_dies_is_an_error_that_names_the_image(images, death, says):
    requests = [Request(f"train/red/trainred{n}.png") for n in range(8)] * 4
    reader = reader_of(Deadly(images, "train/red/trainred5.png", death))
    with pytest.raises(
        FeatcacheError, match=rf"died while reading train/red/trainred5\.png \(.*{says}"
    ):
        list(read_all(reader, requests, 2, processes=True))


def test_workers_share_no_memory_import_no_torch_and_end_with_the_run(images):
    requests = [Request("train/red/trainred0.png")] * 32
    readings = list(read_all(reader_of(Telling(images)), requests, 2, processes=True))
    workers = {tuple(reading.facts.stamp.split()) for reading in readings}
    assert {told[1:] for told in workers} == {("torch=False", "shm=False")}
    for pid, *_ in workers:
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid), 0)


def test_warnings_in_workers_do_not_hang_a_terminal(vit, tmp_path):
    (tmp_path / "scans").mkdir()
    for number in range(48):
        dataset = dataset_of(STORED + number)
        dataset.PixelData += bytes(6)  # pydicom warns of the excess padding
        (tmp_path / f"scans/{number}.dcm").write_bytes(written(dataset))
    ours, theirs = pty.openpty()
    line = [
        sys.executable,
        "-m",
        "cli",
        "extract",
        "scans",
        "-o",
        "c.h5",
        "--model",
        vit,
        "--workers",
        "4",
    ]
    with subprocess.Popen(line, cwd=tmp_path, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while more := os.read(ours, 4096):
                shown += more
    assert process.returncode == 0 and b"48 images" in shown and b"Warning" not in shown
