"""Files as release 0.1.1 wrote them, in format 1. They are never made again."""

import hashlib
import shutil
from pathlib import Path

import numpy as np
import pytest

import adapters
import featcache
from featcache import FeatcacheError
from tests.support.caches import assert_same_rows, contents, read_csv
from tests.support.pictures import colour_folders

STORED = Path(__file__).parent / "data" / "format-1"
CACHE, ENCODER = STORED / "cache.h5", str(STORED / "encoder")
EXPECTED = dict(np.load(STORED / "probabilities.npz"))


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    return colour_folders(tmp_path_factory.mktemp("released") / "colours", {"train": 3, "test": 2})


def test_there_is_a_model_of_each_of_that_releases_methods():
    assert len(EXPECTED) == 21 and set(EXPECTED) <= set(adapters.list_methods())


@pytest.mark.parametrize("method", EXPECTED)
def test_a_model_predicts_as_it_did(method, tmp_path):
    model = adapters.load(STORED / f"models/{method}.h5")
    found = model.predict(CACHE, model=ENCODER)
    by_path = found.probabilities[np.argsort(found.paths)]
    assert np.allclose(by_path, EXPECTED[method], atol=1e-3) and found.unfamiliar is None
    model.save(tmp_path / "m.h5")
    again = adapters.predict(tmp_path / "m.h5", CACHE, model=ENCODER)
    assert np.array_equal(again.probabilities, found.probabilities)


def test_also_from_the_images(colours):
    found = adapters.predict(STORED / "models/layer-ridge.h5", colours, model=ENCODER)
    assert np.allclose(found.probabilities, EXPECTED["layer-ridge"], atol=2e-3)


def test_a_cache_has_todays_rows_and_gains_fingerprints_with_no_encoding(colours, tmp_path):
    with featcache.Cache(CACHE) as stored:
        if set(stored.images.sha256) != set(_hashes(colours)):
            pytest.skip("this Pillow saves the images in other bytes")
    fresh = featcache.extract(colours, tmp_path / "fresh.h5", model=ENCODER, views=2, test_views=2)
    assert_same_rows(contents(fresh.output), contents(CACHE))
    updated = featcache.extract(colours, shutil.copy(CACHE, tmp_path), model=ENCODER)
    with featcache.Cache(updated.output) as cache:
        assert updated.encoded == 0 and cache.images.fingerprint.any(1).all()
        assert "descriptions" in cache.header.prompts


def _hashes(folder):
    return (hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.rglob("*.png"))


def test_a_study_is_kept_whole_and_added_to(tmp_path):
    folder = shutil.copytree(STORED / "results", tmp_path / "results")
    study = adapters.adapt(CACHE, method="zero-shot,gda", shots=[1, 2], seeds=2, output=folder)
    before = read_csv(STORED / "results/results.csv")
    kept = [{name: row[name] for name in before[0]} for row in read_csv(folder / "results.csv")]
    assert kept[:12] == before and len(study.runs) == 12 + 4
    assert "layer-ridge" in study.report.read_text()
    with pytest.raises(FeatcacheError, match="tcla from before its code changed"):
        adapters.adapt(CACHE, method="tcla", output=folder)


def test_a_study_is_reported_with_no_cache(tmp_path):
    study = adapters.load_study(STORED / "results", tmp_path)
    assert len(study.runs) == 12 and "layer-ridge" in study.report.read_text()


def test_todays_draws_and_scores_are_that_studys():
    study = adapters.adapt(CACHE, method="zero-shot,tcla,layer-ridge", shots=[1, 2], seeds=2)
    for run, row in zip(study.runs, read_csv(STORED / "results/results.csv"), strict=True):
        assert (run.method, run.draw, run.accuracy) == (
            row["method"],
            row["draw"],
            float(row["accuracy"]),
        )
        assert run.calibration_error == pytest.approx(float(row["calibration_error"]), abs=1e-3)
