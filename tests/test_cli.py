import json
import shutil
import subprocess
import sys

import pytest

from adapters import list_methods


@pytest.mark.parametrize(
    "arguments",
    [
        ["--help"],
        ["--version"],
        ["extract", "--help"],
        ["info", "CACHE"],
        ["verify", "CACHE"],
        ["datasets"],
        ["methods"],
    ],
)
def test_light_commands_import_no_torch(arguments, cache, pytestconfig):
    script = "import sys; sys.modules['torch'] = None; import cli; cli.main()"
    arguments = [str(cache) if argument == "CACHE" else argument for argument in arguments]
    ran = subprocess.run(
        [sys.executable, "-c", script, *arguments],
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0 and ran.stdout, ran.stderr


def test_results_go_to_stdout_and_messages_to_stderr(run, images, vit, tmp_path):
    extracted = run(
        "extract",
        images,
        "-o",
        tmp_path / "c.h5",
        "--model",
        vit,
        "--wording",
        "red=scarlet",
        "--modality",
        "X Ray",
    )
    assert "Wrote" in extracted.out and "The limit was" in extracted.err
    assert "on cpu, in float32." in extracted.err
    info = json.loads(run("info", tmp_path / "c.h5", "--json").out)
    assert (info["images"], info["classes"], info["skipped"]) == (54, ["blue", "green", "red"], [])
    assert (info["wording"]["red"], info["modality"]) == ("scarlet", "x-ray")
    adapted = run(
        "adapt",
        tmp_path / "c.h5",
        "--method",
        "TCLA,zero_shot",
        "--shots",
        "1, 2",
        "--label-noise",
        "0,50%",
        "--set",
        "tcla.beta-text=5",
    )
    assert adapted.out.count("\ntcla ") == 2 and "50% of the labels wrong" in adapted.out


def test_fit_and_predict_say_what_they_wrote_and_name_only_their_own_options(
    run, cache, own_images, tmp_path
):
    assert run("fit", cache, "-o", tmp_path / "m.h5").out.endswith(f"Wrote {tmp_path / 'm.h5'}.\n")
    shutil.copy(own_images / "test/red/testred0.png", own_images / "test/red/testred0_mask.png")
    ran = run("predict", tmp_path / "m.h5", own_images / "test", "-o", tmp_path / "p.csv")
    assert ran.out.endswith(f"Wrote {tmp_path / 'p.csv'}.\n")
    assert "Left out 1 masks" in ran.err and "--keep-masks" not in ran.err


def test_methods_and_data_sets_are_listed(run):
    listed = run("methods").out
    assert all(f"\n{name} " in listed for name in list_methods())
    assert "--set scan.top_k=3" in run("methods", "scan").out
    assert "one of auto, aggressive, conservative" in run("methods", "tcla").out
    lines = {line.split()[0]: line for line in run("datasets").out.splitlines()}
    assert "mock" in lines["imagenet"] and "real images" in lines["eurosat"]
    assert "Helber" in run("datasets", "eurosat").out


@pytest.mark.parametrize(
    ("command", "says"),
    [
        ("info missing.h5", "missing.h5 does not exist"),
        ("info IMAGES", "not a file"),
        ("adapt CACHE --method tlca", "Did you mean 'tcla'"),
        ("adapt CACHE --method nowhere:Thing", "No module named 'nowhere'"),
        ("adapt CACHE --set tcla.bta=1", "no option tcla.bta"),
        ("adapt CACHE --set tcla.beta=-1", "greater than 0"),
        ("adapt CACHE --set tcla.beta=nan", "tcla.beta=nan"),
        ("adapt CACHE --set gda.alpha=1", "does not run"),
        ("adapt CACHE --shots 9", "can give only 8"),
        ("adapt CACHE --shots 0", "--shots must be at least 1"),
        ("adapt CACHE --label-noise 25", "--label-noise must be from 0 to 1"),
        ("adapt CACHE --device cuda:99", "no such device"),
        ("adapt CACHE -o CACHE", "Cannot make the folder"),
        ("extract nowhere -o c.h5", "no folder, no file"),
        ("extract IMAGES", "to write, with -o"),
        ("extract IMAGES -o c.h5 --shard 2/2", "I from 0 to N-1"),
        ("extract IMAGES -o c.h5 --range 9,1", "LO below HI"),
        ("extract IMAGES -o c.h5 --prompts tmpl=x.txt", "the set is one of"),
        ("extract IMAGES -o c.h5 --precision int8", "--precision int8"),
        ("fit CACHE -o m.h5 --method tcla,scan", "has one method"),
        ("prompts CACHE", "nothing to add"),
        ("export CACHE -o s.h5 --layers 99", "no block '99'"),
    ],
)
def test_an_expected_failure_is_one_line_that_names_the_cause(
    run, cache, images, tmp_path, monkeypatch, command, says
):
    monkeypatch.chdir(tmp_path)
    ran = run(*({"CACHE": cache, "IMAGES": images}.get(word, word) for word in command.split()))
    assert ran.code == 1 and not ran.out
    (error,) = (line for line in ran.err.splitlines() if not line.startswith("Layout: "))
    assert error.startswith("Error: ") and says in error
