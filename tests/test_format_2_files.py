"""Files as release 0.2.0 wrote them, in format 2. They are never made again."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import adapters
import featcache
from tests.support.caches import read_csv

STORED = Path(__file__).parent / "data" / "format-2"
CACHE, ENCODER = STORED / "cache.h5", str(STORED.parent / "format-1" / "encoder")
EXPECTED = dict(np.load(STORED / "predictions.npz"))
MODELS = sorted(path.stem for path in STORED.glob("models/*.h5"))


def predicted(model, **options):
    """The predictions for the cache, and where each of that release's rows is among them."""
    found = adapters.predict(model, CACHE, model=ENCODER, **options)
    return found, [found.paths.index(path) for path in EXPECTED["paths"]]


def test_there_is_a_model_of_each_method_and_of_each_kind_of_fit():
    assert len(set(MODELS) & set(adapters.list_methods())) == 22
    assert {"threshold", "stand-ins", "class-by-text"} < set(MODELS)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_predicts_as_it_did_and_again_once_saved(name, tmp_path):
    stored = STORED / f"models/{name}.h5"
    adapters.load(stored).save(tmp_path / "m.h5")
    for model in (stored, tmp_path / "m.h5"):
        found, rows = predicted(model)
        assert np.allclose(found.probabilities[rows], EXPECTED[name], atol=1e-3)
        assert np.array_equal(found.chosen[rows], EXPECTED[f"{name}/chosen"])
        assert np.array_equal(found.unfamiliar[rows], EXPECTED[f"{name}/unfamiliar"])


def test_a_model_is_evaluated_on_its_test_split():
    for cache in (CACHE, STORED / "export.h5"):
        found = adapters.evaluate(STORED / "models/threshold.h5", cache)
        assert len(found.names) == 6 and found.positive == "red"


def test_the_cache_and_its_export_are_whole():
    assert featcache.verify(CACHE) and featcache.verify(STORED / "export.h5")
    with featcache.Cache(CACHE) as cache, featcache.Cache(STORED / "export.h5") as export:
        ours, theirs = cache.table().set_index("path"), export.table().set_index("path")
        assert np.array_equal(cache.features(), export.features())
    assert len(ours) == 36 and ours.group.nunique() == theirs.group.nunique() == 18
    for row in read_csv(STORED / "key.csv"):
        assert ours.label[row["path"]] == theirs.label[row["code"]] == row["path"].split("/")[1]


def test_a_study_is_kept_whole_and_added_to(tmp_path):
    folder = shutil.copytree(STORED / "results", tmp_path / "results")
    options = {"shots": [1, 2], "seeds": 3, "output": folder, "report": False}
    study = adapters.adapt(CACHE, method="zero-shot,tcla,layer-ridge", **options)
    assert read_csv(folder / "results.csv")[:12] == read_csv(STORED / "results/results.csv")
    assert len(study.runs) == 18


def test_todays_draws_and_scores_are_that_studys():
    study = adapters.adapt(CACHE, method="zero-shot,tcla,layer-ridge", shots=[1, 2], seeds=2)
    for run, row in zip(study.runs, read_csv(STORED / "results/results.csv"), strict=True):
        assert (run.method, run.draw) == (row["method"], row["draw"])
        assert run.accuracy == float(row["accuracy"])
        assert run.calibration_error == pytest.approx(float(row["calibration_error"]), abs=1e-3)


def test_a_model_gives_the_sets_that_it_gave(messages):
    found, rows = predicted(STORED / "models/threshold.h5", coverage=0.9)
    assert np.array_equal(found.sets[rows], EXPECTED["threshold/sets"])
    assert "fit it again" in messages.text


def test_the_pool_of_a_model_can_be_scored_and_its_training_patients_cannot(tmp_path):
    (tmp_path / "l.csv").write_text(
        "path,split\n" + "".join(f"{path},train\n" for path in EXPECTED["paths"])
    )
    pooled, plain = (
        adapters.evaluate(STORED / f"models/{name}.h5", CACHE, labels=tmp_path / "l.csv")
        for name in ("layer-ridge-pool", "layer-ridge")
    )
    assert list(pooled.names) == list(plain.names) and 6 < len(pooled.names) <= 36 - 6
    assert pooled.selection.in_pool == len(pooled.names) - 6
