"""The documents' examples, run as they are printed."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
import typer

import adapters
import cli
import featcache
from adapters.methods.registry import choose
from featcache import limits
from featcache.extraction import extract as extract_module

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
    monkeypatch.setattr(extract_module, "DEFAULT_MODEL", str(shutil.copytree(vit, "model")))
    exec(example("README.md"), {})
    assert "layer-ridge" in capsys.readouterr().out and Path("predictions.csv").exists()
    exec(example("docs/adapt.md"), {})
    assert "scan" in capsys.readouterr().out
    exec(example("docs/fit-and-predict.md"), names := {})
    assert len(names["predictions"].labels) == 18


def test_the_prompt_file_and_the_manifest_are_valid(vit, images):
    for ours, theirs in (("red", "benign"), ("blue", "malignant")):
        shutil.copytree(images / "train" / ours, Path("tiles", theirs))
    Path("p.toml").write_text(example("docs/prompts.md", "toml"))
    Path("mine.toml").write_text(example("docs/datasets.md", "toml"))
    featcache.extract("mine.toml", "c.h5", model=vit, prompts="p.toml", bands=(1, 2, 3))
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
    stated = (ROOT / "docs/inputs.md").read_text()
    for name, value in vars(limits).items():
        if name.startswith("MAX_"):
            assert any(
                form in stated
                for form in (f"{value:,}", f"{value >> 20} MiB", f"{value >> 30} GiB")
            )
