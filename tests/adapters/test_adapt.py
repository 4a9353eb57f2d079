import json
import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib.metadata import version
from typing import ClassVar

import numpy as np
import pytest
import torch

import adapters
import featcache
from adapters import adapt
from adapters.episodes import features as features_module
from adapters.methods.zero_shot import ZeroShot
from adapters.study import runner, sweep
from featcache import Cache, FeatcacheError
from tests.support.caches import figures, read_csv
from tests.support.pictures import colour_folders

QUICK = "zero-shot,linear-probe,tcla,scan+steps=5,layer-ridge"


def labels_file(cache, path, change):
    with Cache(cache) as opened:
        images = opened.images
        rows = [
            change(p, opened.classes[c], s)
            for p, c, s in zip(images.path, images.label, images.split, strict=True)
        ]
    path.write_text("\n".join(["path,label,split", *(",".join(row) for row in rows if row)]))
    return path


@pytest.fixture
def scores(monkeypatch):
    """The log probabilities of every run, in order."""
    seen, record = [], sweep.Sweep.record

    def watched(self, study, run):
        seen.append(run.log_probabilities.copy())
        record(self, study, run)

    monkeypatch.setattr(sweep.Sweep, "record", watched)
    return seen


def test_the_default_sweep_saves_what_is_needed_to_repeat_it(cache, tmp_path, messages):
    results = adapt(cache, seeds=2, settings={"scan": {"steps": 2}}, output=tmp_path, report=False)
    rows = read_csv(tmp_path / "results.csv")
    assert (
        results.methods == ["zero-shot", "tcla", "scan", "layer-ridge"] and len(rows) == 4 * 4 * 2
    )
    assert (
        "running 1, 2, 4, 8 shots" in messages.text and "8 shots use up the pool" in messages.text
    )
    for row in rows:
        assert int(row["labels_used"]) == 3 * int(row["shots"]) * (row["method"] != "zero-shot")
        assert all(
            0 <= float(row[name]) <= 1
            for name in ("accuracy", "balanced_accuracy", "macro_f1", "auroc", "calibration_error")
        )
        assert row["calibrated"] == str(
            row["method"] in ("tcla", "layer-ridge") and row["shots"] != "1"
        )
    assert len({(row["shots"], row["seed"], row["draw"]) for row in rows}) == 8
    intervals = {cell.shots: estimate.interval for cell, estimate in results.summary().items()}
    assert intervals[8] is None and intervals[4] is not None
    runs, draws = (
        [json.loads(line) for line in (tmp_path / n).read_text().splitlines()]
        for n in ("runs.jsonl", "draws.jsonl")
    )
    assert (
        runs[2]["options"]["steps"] == 2
        and len(draws) == 8
        and all(p.startswith("train/") for p in draws[-1]["paths"])
    )
    assert json.loads((tmp_path / "experiment.json").read_text())["versions"]["torch"] == version(
        "torch"
    )
    assert not (tmp_path / "report.html").exists()


@pytest.mark.parametrize("validation", ["none", "full"])
def test_changing_the_test_labels_changes_no_prediction(cache, tmp_path, scores, validation):
    swap = {"red": "green", "green": "blue", "blue": "red"}
    swapped = labels_file(
        cache,
        tmp_path / "l.csv",
        lambda p, label, split: (p, swap[label] if split == "test" else label, split),
    )
    short = {
        name: {"epochs": 2} for name in ("clip-adapter", "taskres", "graph-adapter", "ldc-pooled")
    }
    options = {
        "method": "all",
        "shots": 2,
        "seeds": 1,
        "validation": validation,
        "settings": short | {"scan": {"steps": 5}, "simnl": {"steps": 5}},
    }
    honest, changed = adapt(cache, **options), adapt(cache, **options, labels=swapped)
    assert len(honest.runs) == 16 and figures(honest) != figures(changed)
    assert all(np.array_equal(a, b) for a, b in zip(scores[:16], scores[16:], strict=True))


def test_block_and_batch_sizes_change_nothing(cache, scores, monkeypatch):
    count = len(adapt(cache, method=QUICK, shots=[1, 3], seeds=2).runs)
    monkeypatch.setattr(features_module, "BLOCK_ROWS", 5)
    monkeypatch.setattr(features_module, "SHARED_BYTES", 0)
    monkeypatch.setattr(runner, "BATCH_BYTES", 0)
    adapt(cache, method=QUICK, shots=[1, 3], seeds=2)
    assert all(
        np.allclose(np.exp(a), np.exp(b), atol=1e-3)
        for a, b in zip(scores[:count], scores[count:], strict=True)
    )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no cuda device")
def test_a_gpu_agrees_with_the_cpu(cache, scores):
    for device in ("cpu", "cuda"):
        count = len(
            adapt(
                cache,
                method=f"{QUICK},simnl,tip-adapter,gda,proker",
                shots=[1, 4],
                seeds=2,
                device=device,
            ).runs
        )
    assert all(
        np.allclose(np.exp(a), np.exp(b), atol=1e-2)
        for a, b in zip(scores[:count], scores[count:], strict=True)
    )


def test_it_needs_no_images_no_model_and_no_network(own_images, vit, tmp_path):
    model = shutil.copytree(vit, tmp_path / "model")
    featcache.extract(own_images, tmp_path / "c.h5", model=model)
    shutil.rmtree(model)
    shutil.rmtree(own_images)
    script = f"""
import socket, sys
socket.socket.connect = None
import adapters
results = adapters.adapt("c.h5", method={QUICK!r}, shots=4, seeds=1, output="out")
assert results.runs[-1].accuracy == 1
assert not {{"open_clip", "timm", "torchvision", "transformers"}} & set(sys.modules)
"""
    ran = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stderr


def test_corrections_change_labels_splits_and_classes(cache, tmp_path):
    def change(path, label, split):
        if label == "green":
            return path.replace("/", "\\"), "", split
        return (f"/old/place/{path}", label.upper(), "Testing") if split == "val" else None

    results = adapt(
        cache,
        method="scan+steps=1,tcla",
        shots=2,
        seeds=1,
        labels=labels_file(cache, tmp_path / "l.csv", change),
    )
    assert [(run.labels_used, run.queries) for run in results.runs] == [(4, 20)] * 2


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("path,label\ntrain/red/nowhere.png,red", "holds no image 'train/red/nowhere.png'"),
        ("path,label\ntrain/red/trainred0.png,grean", "Did you mean 'green'"),
        ("path,label\ntrain/red/trainred0.png,red\ntrain/red/trainred0.png,blue", "twice"),
        (
            "path,verdict\ntrain/red/trainred0.png,red",
            "no labels are read from the columns 'verdict'",
        ),
    ],
)
def test_a_faulty_correction_is_explained(cache, tmp_path, text, says):
    (tmp_path / "l.csv").write_text(text)
    with pytest.raises(FeatcacheError, match=says):
        adapt(cache, labels=tmp_path / "l.csv")


def test_another_cache_is_scored_by_label_on_its_own_classes(
    cache, images, vit, tiny, tmp_path, scores, messages
):
    hospital = colour_folders(tmp_path / "hospital", {"": 5})
    shutil.rmtree(hospital / "blue")
    shutil.copy(images / "train/red/trainred0.png", hospital / "red")
    featcache.extract(hospital, tmp_path / "other.h5", model=vit)
    (run,) = adapt(cache, method="layer-ridge", shots=4, seeds=1, test=tmp_path / "other.h5").runs
    assert (run.accuracy, run.queries, run.test, scores[0].shape[1]) == (1, 11, "hospital", 2)
    assert "overlap the test cache, and are never drawn: 1." in messages.text
    with pytest.raises(FeatcacheError, match="labels 'blue'"):
        adapt(tmp_path / "other.h5", test=cache)
    featcache.extract(hospital, tmp_path / "other.h5", model=tiny("vit", 1), overwrite=True)
    with pytest.raises(FeatcacheError, match="different encoders: weights"):
        adapt(cache, test=tmp_path / "other.h5")


def test_zero_shot_runs_where_there_is_nothing_to_draw(cache, tmp_path):
    only_test = labels_file(cache, tmp_path / "l.csv", lambda path, label, _: (path, label, "test"))
    (run,) = adapt(cache, method="zero-shot", labels=only_test, output=tmp_path).runs
    assert (run.shots, run.queries) == (0, 54)
    with pytest.raises(FeatcacheError, match="can give only 0"):
        adapt(cache, labels=only_test)


def test_validation_labels_and_wrong_labels_are_counted(cache):
    runs = [
        adapt(cache, method="tcla", shots=2, seeds=1, validation=v).runs[0]
        for v in ("none", "few", "full")
    ]
    assert [run.labels_used for run in runs] == [6, 12, 18]
    noisy = adapt(cache, method="tcla", shots=4, seeds=1, label_noise=[0, 0.25, 0.5]).runs
    assert [run.wrong_labels for run in noisy] == [0, 3, 6]


def test_all_names_what_the_cache_cannot_serve(cache, tmp_path, messages):
    bare = featcache.export(cache, tmp_path / "bare.h5", layers=[], views=False)
    short = {name: {"steps": 1} for name in ("scan", "simnl")} | {"clip-adapter": {"epochs": 1}}
    results = adapt(bare, method="all", shots=1, seeds=1, settings=short)
    left_out = {"tcla", "layer-ridge", "ldc-pooled", "gda"}
    assert len(results.methods) == 12 and all(f"{name} needs" in messages.text for name in left_out)


@dataclass
class Impatient(ZeroShot):
    fits: ClassVar[int] = 0

    def fit(self, task):
        Impatient.fits += 1
        if Impatient.fits == 4:
            raise KeyboardInterrupt
        return super().fit(task)


def test_an_interrupted_sweep_keeps_its_finished_runs(cache, tmp_path, messages):
    adapt(cache, method="zero-shot", shots=1, seeds=1, output=tmp_path)
    with pytest.raises(KeyboardInterrupt):
        adapt(cache, method=Impatient, shots=1, seeds=9, output=tmp_path)
    assert len(read_csv(tmp_path / "results.csv")) == 1 + 3 and "3 finished runs" in messages.text
    assert (tmp_path / "tables.md").exists() and not (tmp_path / "report.html").exists()


def test_an_instance_runs_with_its_options(cache):
    mine = adapters.list_methods()["tcla"](beta=3.0)
    first, second = adapt(cache, method=[mine, "tcla+beta=3"], shots=1, seeds=1).runs
    assert first.method == "tcla+beta=3.0" and first.calibration_error == second.calibration_error


@pytest.mark.parametrize("parent", ["tcla", "layer-ridge"])
def test_a_subclass_is_scored_by_its_own_logits_and_not_by_its_parents_short_cut(
    parent, cache, scores
):
    kind = adapters.list_methods()[parent]

    class Shifted(kind):
        def logits(self, features):
            return super().logits(features).roll(1, 1)

    adapt(cache, method=[kind(), Shifted()], shots=[2], seeds=1)
    parents, own = scores
    assert np.allclose(own, np.roll(parents, 1, 1), atol=1e-5)
    assert not np.allclose(own, parents, atol=0.1)
    adapters.check_adapter(Shifted)
