import os
import shutil
import sys
from functools import cache as remembered
from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings

import cli
import featcache
import tests.support.accelerator  # noqa: F401 (torch must know it before the first backward pass)
from tests.support.pictures import COLOURS, colour_folders, save
from tests.support.towers import save_tiny_model

settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("quick")
os.environ["OMP_NUM_THREADS"] = "1"  # for the processes that tests start
torch.set_num_threads(1)  # the tensors are tiny, and threads only wait for each other


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory):
    """Keeps the tests' models out of the user's own list of places."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEATCACHE_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny model of some kind."""
    models = tmp_path_factory.mktemp("models")
    return remembered(lambda kind, seed=0: save_tiny_model(kind, models / f"{kind}{seed}", seed))


@pytest.fixture(scope="session")
def vit(tiny):
    return tiny("vit")


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images") / "colours"
    return colour_folders(folder, {"train": 8, "val": 4, "test": 6})


@pytest.fixture(scope="session")
def cache(tmp_path_factory, images, vit):
    """Three classes with splits, views and every prompt set. Tests must not change it."""
    folder = tmp_path_factory.mktemp("cache")
    lines = ["[descriptions]", *(f'{c} = ["all {c}.", "a {c} wash."]' for c in COLOURS)]
    for colour in COLOURS:
        others = (f'{o} = "{colour}, and not {o}."' for o in COLOURS if o != colour)
        lines += [f"[contrastive.{colour}]", *others]
    (folder / "prompts.toml").write_text("\n".join(lines))
    options = {"model": vit, "prompts": folder / "prompts.toml", "views": 2, "test_views": 3}
    return featcache.extract(images, folder / "colours.h5", device="cpu", **options).output


@pytest.fixture(scope="session")
def flat_images(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flat")
    for label, colour in COLOURS.items():
        for number in range(12):
            save(folder / f"{label}-{number}.png", colour=colour)
    return folder


@pytest.fixture(scope="session")
def flat(flat_images, vit):
    """Three classes, and no label. It lies beside its images."""
    return featcache.extract(
        flat_images, flat_images / "flat.h5", model=vit, classes=list(COLOURS)
    ).output


@pytest.fixture
def own_cache(cache, tmp_path):
    return shutil.copy(cache, tmp_path / "own.h5")


@pytest.fixture
def own_images(images, tmp_path):
    return shutil.copytree(images, tmp_path / "colours")


@pytest.fixture(autouse=True)
def messages(caplog):
    """What the library has logged."""
    for name in ("featcache", "adapters"):
        caplog.set_level("INFO", name)
    return caplog


@pytest.fixture
def run(monkeypatch, capsys):
    """The command line, in this process."""

    def command(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["featcache", *map(str, arguments)])
        monkeypatch.setattr(cli.signal, "signal", lambda *_: None)
        with pytest.raises(SystemExit) as stop:
            cli.main()
        out, err = capsys.readouterr()
        return SimpleNamespace(code=stop.value.code, out=out, err=err)

    return command
