import shutil
import sys

import numpy as np
import pytest

import adapters
import featcache
from adapters import fit, predict
from featcache import FeatcacheError
from tests.support.caches import read_csv
from tests.support.pictures import COLOURS, save


@pytest.mark.parametrize("method", ["layer-ridge", "tcla", "scan+steps=5", "ldc-pooled+epochs=2"])
def test_images_get_the_probabilities_that_their_cache_gets(method, images, tiny, tmp_path):
    model = tiny("resnet")
    featcache.extract(images, tmp_path / "c.h5", model=model, resize="pad")
    fit(tmp_path / "c.h5", tmp_path / "m.h5", method=method)
    cached, direct = (predict(tmp_path / "m.h5", source) for source in (tmp_path / "c.h5", images))
    assert sorted(cached.paths) == sorted(direct.paths)
    rows = [cached.paths.index(path) for path in direct.paths]
    assert np.allclose(cached.probabilities[rows], direct.probabilities, atol=2e-3)


def test_the_predictions_for_a_cache_line_up_with_its_table(cache, tmp_path):
    found, table = predict(fit(cache), cache, tmp_path / "p.csv"), featcache.Cache(cache).table()
    assert found.paths == list(table.path) == list(found.to_frame().path)
    assert found.labels == list(table.label)
    saved = [(row["path"], row["label"]) for row in read_csv(tmp_path / "p.csv")]
    assert saved == sorted(zip(table.path, table.label, strict=True))


def test_what_fit_found_out_is_saved_but_for_the_names_of_files(cache, tmp_path):
    (tmp_path / "l.csv").write_text("path,label\ntrain/red/trainred3.png,blue")
    report = fit(cache, tmp_path / "m.h5", labels=tmp_path / "l.csv").report
    assert report.suspects and b"trainred3" not in (tmp_path / "m.h5").read_bytes()
    assert adapters.load(tmp_path / "m.h5").report == report.model_copy(update={"suspects": []})


def test_a_saved_model_scores_as_the_sweep_did(cache, tmp_path):
    (run,) = adapters.adapt(cache, method="tip-adapter", shots=1, seeds=1).runs
    fit(cache, tmp_path / "m.h5", method="tip-adapter", shots=1)
    found = predict(tmp_path / "m.h5", cache)
    right = [
        f"/{label}/" in path
        for path, label in zip(found.paths, found.labels, strict=True)
        if path.startswith("test")
    ]
    assert np.mean(right) == run.accuracy and not found.calibrated


def test_fit_uses_all_training_labels_and_names_a_wrong_one(cache, tmp_path, run):
    (tmp_path / "l.csv").write_text("path,label\ntrain/red/trainred3.png,blue")
    fitted = run(
        "fit",
        cache,
        "-o",
        tmp_path / "m.h5",
        "--labels",
        tmp_path / "l.csv",
        "--suspects",
        tmp_path / "s.csv",
    )
    assert "layer-ridge on 24 labels" in fitted.out and "accuracy 95.8%" in fitted.out
    assert [(row["path"], row["looks_like"]) for row in read_csv(tmp_path / "s.csv")] == [
        ("train/red/trainred3.png", "red")
    ]
    assert featcache.verify(tmp_path / "m.h5") > 0


def test_files_tables_and_unlabelled_caches_are_predicted(cache, vit, tmp_path):
    fit(cache, tmp_path / "m.h5")
    paths = [
        save(tmp_path / f"new/{n}.png", colour=list(COLOURS.values())[n % 3]) for n in range(12)
    ]
    (tmp_path / "new/broken.png").write_text("broken")
    (tmp_path / "new/list.csv").write_text("path\n1.png\n0.png")
    featcache.extract(tmp_path / "new", tmp_path / "new.h5", model=vit)
    expected = list(COLOURS) * 4
    for source, count in (
        (tmp_path / "new", 12),
        (tmp_path / "new.h5", 12),
        (tmp_path / "new/list.csv", 2),
        (paths[:3], 3),
        (paths[0], 1),
    ):
        found = predict(tmp_path / "m.h5", source, tmp_path / "p.csv", model=str(vit))
        labels = [row["label"] for row in read_csv(tmp_path / "p.csv") if not row["error"]]
        assert labels == expected[:count] and len(found.skipped) == (count == 12)
    with pytest.raises(FeatcacheError, match="`predict"):
        adapters.adapt(tmp_path / "new.h5")


def test_names_never_run_as_formulas_and_can_be_read_back(vit, tmp_path):
    for label, colour in zip(["=1+1", "@SUM(A1)", "-2"], COLOURS.values(), strict=True):
        for number in range(3):
            save(tmp_path / f"+set/{label}/{number}.png", key=(label, number), colour=colour)
    featcache.extract(tmp_path / "+set", tmp_path / "c.h5", model=vit)
    fit(tmp_path / "c.h5", tmp_path / "m.h5")
    predict(tmp_path / "m.h5", tmp_path / "c.h5", tmp_path / "p.csv")
    adapters.adapt(
        tmp_path / "c.h5",
        method="tcla",
        shots=1,
        seeds=2,
        labels=tmp_path / "p.csv",
        output=tmp_path / "out",
        report=False,
    )
    rows = read_csv(tmp_path / "p.csv")
    assert list(rows[0]) == [
        "path",
        "label",
        "confidence",
        "p_-2",
        "p_=1+1",
        "p_@SUM(A1)",
        "calibrated",
        "unfamiliar",
        "error",
    ]
    assert {row["label"] for row in rows} == {"'=1+1", "'@SUM(A1)", "-2"}
    assert all(row["path"][0] == "'" for row in rows)
    assert {
        row["dataset"]
        for name in ("results.csv", "summary.csv")
        for row in read_csv(tmp_path / "out" / name)
    } == {"'+set"}


def test_another_encoder_is_refused_with_the_difference(cache, images, vit, tiny, tmp_path):
    fit(cache, tmp_path / "m.h5")
    featcache.extract(images, tmp_path / "padded.h5", model=vit, resize="pad")
    with pytest.raises(FeatcacheError, match="resize crop against pad"):
        predict(tmp_path / "m.h5", tmp_path / "padded.h5")
    with pytest.raises(FeatcacheError, match="weights"):
        predict(tmp_path / "m.h5", images, model=str(tiny("vit", 1)))


def test_another_precision_is_not(images, vit, cache, tmp_path):
    featcache.extract(images, tmp_path / "rough.h5", model=vit, precision="bfloat16", device="cpu")
    fit(tmp_path / "rough.h5", tmp_path / "m.h5")
    assert (
        predict(tmp_path / "m.h5", cache).labels
        == predict(tmp_path / "m.h5", tmp_path / "rough.h5").labels
    )


def test_a_file_never_imports_what_it_names(cache, tmp_path, monkeypatch):
    (tmp_path / "strangers_code.py").write_text(
        "from adapters.methods.zero_shot import ZeroShot\nclass Theirs(ZeroShot): pass"
    )
    monkeypatch.syspath_prepend(tmp_path)
    fit(cache, tmp_path / "m.h5", method="strangers_code:Theirs")
    del sys.modules["strangers_code"]
    with pytest.raises(FeatcacheError, match="never imports"):
        predict(tmp_path / "m.h5", cache)
    assert "strangers_code" not in sys.modules
    assert len(predict(tmp_path / "m.h5", cache, method="strangers_code:Theirs").paths) == 54


def test_a_cache_is_never_written_over(cache, own_cache, tmp_path):
    fit(cache, tmp_path / "m.h5")
    for slip in (
        lambda: fit(cache, own_cache),
        lambda: fit(own_cache, own_cache),
        lambda: predict(tmp_path / "m.h5", cache, own_cache),
    ):
        with pytest.raises(FeatcacheError):
            slip()
    assert own_cache.read_bytes() == cache.read_bytes()
    with pytest.raises(FeatcacheError, match="is a featcache cache; a model is needed"):
        predict(cache, shutil.copy(cache, tmp_path / "x.h5"))
