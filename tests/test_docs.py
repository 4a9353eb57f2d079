"""The documents' examples, run as they are printed."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import typer

import adapters
import cli
import featcache
from adapters import digits
from adapters.comparison import MOST_SEEDS
from adapters.evaluation.design import MOST_IMAGES_TIMES_CLASSES
from adapters.methods.layer_ridge.method import MOST_LABELS_TIMES_CLASSES
from adapters.methods.ldc import MOST_MAP_MEGABYTES
from adapters.methods.proker import MOST_ROWS
from adapters.methods.registry import choose
from adapters.scores.levels import MOST_LEVELS
from featcache.extraction import options
from featcache.internal import limits
from tests.support.caches import read_csv

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def example(page, language="python"):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_plain_h5py_reads_a_cache(cache, capsys):
    shutil.copy(cache, "cache.h5")
    exec(example("docs/format.md"), {})
    printed = dict(line.split() for line in capsys.readouterr().out.splitlines())
    adapters.fit(cache, "m.h5", method="zero-shot")
    expected = adapters.predict("m.h5", cache)
    assert printed == dict(zip(expected.paths, expected.labels, strict=True))


def test_your_own_method_passes_the_check_and_runs_on_the_same_draws(cache, run, monkeypatch):
    code = example("docs/own-method.md")
    assert len(code.splitlines()) <= 30
    Path("my_method.py").write_text(code)
    runpy.run_path("my_method.py", run_name="__main__")
    monkeypatch.syspath_prepend(".")
    shutil.copy(cache, "scans.h5")
    ran = run(*shlex.split(example("docs/own-method.md", "sh").splitlines()[1])[1:])
    assert ran.code == 0 and re.search(r"\nmy_method:MiddleMeans .* 100\.0\n", ran.out)


def test_the_python_examples_run_on_their_own(images, vit, monkeypatch, capsys):
    shutil.copytree(images, "scans")
    shutil.copytree(images / "test", "new-scans")
    monkeypatch.setattr(options, "DEFAULT_MODEL", str(shutil.copytree(vit, "model")))
    exec(example("README.md"), {})
    assert "layer-ridge" in capsys.readouterr().out and Path("predictions.csv").exists()
    exec(example("docs/adapt.md"), {})
    assert re.search(r"\nscan +\d+\.\d ± ", capsys.readouterr().out)
    exec(example("docs/fit-and-predict.md"), names := {})
    assert len(names["predictions"].labels) == 18
    exec(example("docs/cross-validation.md"), names := {})
    assert names["predictions"].fold.nunique() == 5


def test_the_walk_through_and_the_python_page_run_as_printed(run, monkeypatch):
    """On real weights. With fewer digits the figures differ, so each line must only keep its shape."""
    monkeypatch.setattr(digits, "IMAGES_PER_DIGIT", 20)
    steps = re.findall(
        r"```console\n\$ (.*?)\n(.*?)```", (ROOT / "docs/walk-through.md").read_text(), re.DOTALL
    )
    assert len(steps) >= 5
    for command, printed in steps:
        ran = run(*shlex.split(command)[1:])
        assert ran.code == 0, ran.err
        assert shapes(printed) - {"..."} <= shapes(ran.out + ran.err), command
    rows = [row for row in read_csv("featcache-demo/results.csv") if row["shots"] == "16"]
    means = {
        m: np.mean([float(r["accuracy"]) for r in rows if r["method"] == m])
        for m in {r["method"] for r in rows}
    }
    assert (
        means["layer-ridge"] > 0.9 and min(means["tcla"], means["scan"]) > means["zero-shot"] + 0.3
    )

    names = {}
    for block in re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL
    ):
        exec(block, names)
    assert names["scores"].min() > 0.6 and names["search"].best_score_ > 0.9
    assert names["probabilities"].shape == (100, 10) and len(names["runs"]) == 3 * 2 * 5
    assert set(names["predictions"]["label"]) == {names["table"]["label"][0]}
    assert Path("shots.pdf").read_bytes().startswith(b"%PDF")


def shapes(text):
    return {" ".join(re.sub(r"[\d.,]*\d", "0", line).split()) for line in text.splitlines()}


def test_the_prompt_file_and_the_manifest_are_valid(vit, images):
    for ours, theirs in (("red", "benign"), ("blue", "malignant")):
        shutil.copytree(images / "train" / ours, Path("tiles", theirs))
    Path("p.toml").write_text(example("docs/prompts.md", "toml"))
    shutil.copytree(images / "train/green", "tiles/SeaLake")
    Path("mine.toml").write_text(example("docs/datasets.md", "toml"))
    featcache.extract("mine.toml", "m.h5", model=vit, bands=(1, 2, 3))
    assert featcache.info("m.h5")["wording"]["SeaLake"] == "a sea or a lake"
    featcache.extract("tiles", "c.h5", model=vit, prompts="p.toml", exclude="SeaLake")
    assert featcache.info("c.h5")["prompts"]["contrastive"]["sentences"] == 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_flags_and_methods_exist(page):
    text, commands = page.read_text(), typer.main.get_command(cli.app).commands
    for link in re.findall(r"\]\(([^)#:]+)[)#]", text):
        assert (page.parent / link).exists(), link
    for name, rest in re.findall(r"\bfeatcache ([a-z]+) ([^`\n#]*--[^`\n#]*)", text):
        known = {flag for p in commands[name].params for flag in (*p.opts, *p.secondary_opts)}
        assert set(re.findall(r"(?<!\S)--[a-z-]+", rest)) <= known, rest
        for methods in re.findall(r"--method ([^\s:]+)(?!\S)", rest):
            choose(methods, {})


def test_the_stated_limits_are_the_real_ones():
    section = (ROOT / "docs/inputs.md").read_text().partition("## Limits")[2]
    stated = dict(re.findall(r"\| (.*) \| (.*) \|", section)[2:])
    real = {
        "pixels in an image, read from its header": f"{limits.MAX_PIXELS:,}",
        "an image file": f"{limits.MAX_IMAGE_BYTES / 2**30:g} GiB",
        "a table, or another text file": f"{limits.MAX_TABLE_BYTES / 2**30:g} GiB",
        "parts of a TOML key": f"{limits.MAX_KEY_PARTS:,}",
        "images": f"{limits.MAX_IMAGES:,}",
        "classes": f"{limits.MAX_CLASSES:,}",
        "characters in a path, label or group": f"{limits.MAX_NAME_CHARACTERS:,}",
        "views of an image": f"{limits.MAX_VIEWS:,}",
        "a prompt file": f"{limits.MAX_PROMPT_FILE_BYTES / 2**20:g} MiB",
        "sentences in a set": f"{limits.MAX_SENTENCES:,}",
        "characters in a sentence": f"{limits.MAX_SENTENCE_CHARACTERS:,}",
        "workers": f"{limits.MAX_WORKERS:,}",
    }
    assert len(real) == sum(name.startswith("MAX_") for name in vars(limits))
    real["seeds"] = f"{MOST_SEEDS:,}"
    real["`layer-ridge`: labels \N{MULTIPLICATION SIGN} classes"] = f"{MOST_LABELS_TIMES_CLASSES:,}"
    real["`evaluate`: images \N{MULTIPLICATION SIGN} classes"] = f"{MOST_IMAGES_TIMES_CLASSES:,}"
    real["`evaluate`: folds, or levels of a column"] = f"{MOST_LEVELS:,}"
    real["`proker`: support images"] = f"{MOST_ROWS:,}"
    real["`ldc`: the support's token maps, in MB"] = f"{MOST_MAP_MEGABYTES:,}"
    assert stated == real
