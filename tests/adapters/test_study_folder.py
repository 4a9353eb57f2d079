"""`adapt` over a folder that holds a study already."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import adapters
import featcache
from adapters import adapt
from adapters.study import jobs, runner
from featcache import FeatcacheError
from tests.support.caches import clusters, figures, read_csv


@pytest.fixture
def study(cache, tmp_path):
    def again(source=cache, **options):
        usual = {
            "method": "tcla",
            "shots": 2,
            "seeds": 2,
            "report": False,
            "output": tmp_path / "out",
        }
        return adapt(source, **usual | options)

    return again


def test_runs_that_are_done_are_kept_and_not_repeated(study, tmp_path, monkeypatch):
    first, fits, fit = study(), [], jobs._fit_together
    monkeypatch.setattr(
        jobs, "_fit_together", lambda some, **on: fits.extend(some) or fit(some, **on)
    )
    assert study().runs == first.runs and not fits
    more = study(method="tcla,zero-shot", seeds=3)
    assert more.runs[:2] == first.runs and len(fits) == 1 + 3
    assert sorted(figures(more)) == sorted(
        figures(study(method="tcla,zero-shot", seeds=3, output=None))
    )
    assert len(read_csv(tmp_path / "out/results.csv")) == 6


def test_a_new_method_joins_the_old_table_and_report(study, tmp_path):
    study()
    page = study(method="zero-shot", report=True).report.read_text()
    assert "Layers that tcla chose" in page and "zero-shot, 2 shots" in page
    assert {row["method"] for row in read_csv(tmp_path / "out/summary.csv")} == {
        "tcla",
        "zero-shot",
    }
    assert study(method="gda", overwrite=True).methods == ["gda"]
    assert not (tmp_path / "out/report.html").exists() and not list(tmp_path.glob("out/figures/*"))


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"settings": {"tcla": {"beta": 5}}}, "tcla with other settings"),
        ({"validation": "few"}, "with `validation=none`"),
        ({"labels": "path,label\ntest/red/testred0.png,blue"}, "other images, labels or splits"),
        (
            {"labels": "path,group\nval/red/valred0.png,p\nval/red/valred1.png,p"},
            "other labels, groups",
        ),
        ({"prompts": "so {}."}, "other prompts"),
        ({"test": True}, "scored with other test images"),
    ],
    ids=str,
)
def test_runs_under_other_conditions_are_never_mixed_in(study, own_cache, tmp_path, change, says):
    study()
    before, change = (tmp_path / "out/results.csv").read_bytes(), dict(change)
    if "labels" in change:
        (tmp_path / "l.csv").write_text(change["labels"])
        change["labels"] = tmp_path / "l.csv"
    if "prompts" in change:
        (tmp_path / "t.txt").write_text(change.pop("prompts"))
        featcache.add_prompts(own_cache, tmp_path / "t.txt")
    if "test" in change:
        change["test"] = own_cache
    with pytest.raises(FeatcacheError, match=f"{says}.*`overwrite`"):
        study(own_cache, seeds=3, **change)
    assert (tmp_path / "out/results.csv").read_bytes() == before
    assert len(study(own_cache, seeds=3, overwrite=True, **change).runs) == 3


def test_nor_are_those_of_your_own_method_before_an_edit(study, tmp_path, monkeypatch):
    code = "from adapters.methods.zero_shot import ZeroShot\nclass Mine(ZeroShot): pass\n"
    (tmp_path / "edited.py").write_text(code)
    monkeypatch.chdir(tmp_path)
    assert study(method="edited:Mine").runs == study(method="edited:Mine").runs
    (tmp_path / "edited.py").write_text(code + "SCALE = 2\n")
    with pytest.raises(FeatcacheError, match="before its code changed"):
        study(method="edited:Mine")


def test_two_at_once_leave_one_study_of_both(study, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "BATCH_BYTES", 0)
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda method: study(method=method, seeds=6), ["tcla", "gda"]))
    assert len(read_csv(tmp_path / "out/results.csv")) == 12
    assert {row["seeds"] for row in read_csv(tmp_path / "out/summary.csv")} == {"6"}
    assert all(name in (tmp_path / "out/tables.md").read_text() for name in ("tcla", "gda"))


def test_settings_reach_an_instance_and_each_repeated_value_runs(cache, run):
    tcla = adapters.list_methods()["tcla"]
    given = {"shots": 1, "seeds": 1}
    (ours,) = adapt(cache, method=tcla(layers=2), settings={"TCLA": {"beta": 3}}, **given).runs
    (same,) = adapt(cache, method="tcla+layers=2+beta=3", **given).runs
    assert ours.calibration_error == same.calibration_error
    repeated = "--method tcla --method gda --set tcla.beta=1 --set tcla.beta=5 --shots 1 --shots 2"
    table = run("adapt", cache, *repeated.split(), "--seeds", 1).out.splitlines()
    assert [line.split()[0] for line in table[2:]] == ["tcla+beta=1", "tcla+beta=5", "gda"]
    assert "1 shot  2 shots" in table[1]


def test_a_relabelled_image_does_not_turn_off_the_views(images, vit, tmp_path):
    featcache.extract(images, tmp_path / "c.h5", model=vit, views=2)
    (tmp_path / "l.csv").write_text("path,split\nval/red/valred0.png,train")
    runs = adapt(tmp_path / "c.h5", method="gda", shots=8, seeds=3, labels=tmp_path / "l.csv").runs
    assert len({run.draw for run in runs}) > 1 and {run.views for run in runs} == {2}


def test_a_noisy_draw_that_a_method_declines_leaves_its_clean_runs(cache, tmp_path):
    bare = featcache.export(cache, tmp_path / "bare.h5", views=False)
    runs = adapt(bare, method="gda", shots=2, seeds=2, label_noise=[0, 0.15]).runs
    assert [run.label_noise for run in runs if not run.label_noise] == [0, 0]


@pytest.mark.parametrize("from_format_2", [False, True])
def test_features_that_were_computed_again_never_join_a_study(
    from_format_2, study, cache, tmp_path
):
    def with_second_encoder(seed):
        with featcache.Cache(cache) as opened:
            paths = opened.images.path
        features = np.random.default_rng(seed).random((len(paths), 4))
        with featcache.from_arrays(tmp_path / "mine.h5", features, paths=paths) as mine:
            featcache.merge([cache, mine], tmp_path / "both.h5", overwrite=True).close()
        return tmp_path / "both.h5"

    study(with_second_encoder(0), method="layer-ridge")
    assert len(study(with_second_encoder(0), method="layer-ridge", seeds=3).runs) == 3
    if from_format_2:
        record = tmp_path / "out/experiment.json"
        record.write_text(record.read_text().replace('"features_', '"unknown_'))
    with pytest.raises(FeatcacheError, match="with other features"):
        study(with_second_encoder(1), method="layer-ridge", seeds=4)


def test_an_older_study_resumes_on_features_that_are_their_own_hashes(study, tmp_path):
    cache, record = clusters(tmp_path / "c.h5"), tmp_path / "out/experiment.json"
    study(cache, method="layer-ridge")
    record.write_text(record.read_text().replace('"features_', '"unknown_'))
    assert len(study(cache, method="layer-ridge", seeds=3).runs) == 3


def test_a_study_keeps_its_metric_until_another_is_named(study, cache, tmp_path, run):
    study(metric="auroc")
    folder = tmp_path / "out"
    added = run("adapt", cache, "--method", "gda", "--shots", 2, "-o", folder, "--no-report")
    assert "AUROC" in added.out and "AUROC" in (folder / "tables.md").read_text()
    adapters.load_study(folder, folder, metric="macro_f1")
    assert study(seeds=3).metric == "macro_f1"
    assert study(overwrite=True).metric == "balanced_accuracy"


def test_a_study_remembers_the_command_that_made_each_run(study, tmp_path):
    study()
    study(method="tcla,gda", seeds=3)
    commands = json.loads((tmp_path / "out/experiment.json").read_text())["commands"]
    runs = map(json.loads, (tmp_path / "out/runs.jsonl").read_text().splitlines())
    asked = {(r["method"], r["seed"]): commands[r["command"]]["options"]["seeds"] for r in runs}
    assert asked == {("tcla", 0): 2, ("tcla", 1): 2, ("tcla", 2): 3} | {
        ("gda", s): 3 for s in range(3)
    }


@pytest.mark.parametrize("is_format_2", [False, True])
def test_figures_keep_their_names_and_the_maps_outlive_the_cache(
    study, tmp_path, messages, is_format_2
):
    def names(folder):
        return {file.name for file in (tmp_path / folder / "figures").iterdir()}

    study(report=True)
    if is_format_2:
        experiment = json.loads((file := tmp_path / "out/experiment.json").read_text())
        del experiment["commands"], experiment["figure_numbers"]
        file.write_text(json.dumps(experiment))
    before, maps = names("out"), tmp_path / "out/figures/featcache-1-colours-tsne.pdf"
    drawn = maps.read_bytes()

    study(method="layer-ridge")
    assert names("out") == before and "those of its last report" in messages.text
    page = study(clusters(tmp_path / "more.h5"), method="layer-ridge", report=True).report
    added = {name.rsplit("-", 1)[0] for name in names("out") - before}
    assert before < names("out") and added == {"featcache-2-mean-of-all-sets", "featcache-3-more"}
    assert maps.read_bytes() == drawn
    assert "tcla chose most often. At 2 shots, over 2 seeds. It is kept from" in page.read_text()

    if not is_format_2:
        elsewhere = adapters.load_study(tmp_path / "out", tmp_path / "copy").report
        assert (tmp_path / "copy/figures/featcache-2-colours-tsne.pdf").read_bytes() == drawn
        assert "t-SNE" in elsewhere.read_text()
