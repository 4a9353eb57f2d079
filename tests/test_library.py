"""featcache from a notebook: objects in, objects out, and nothing else touched."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from PIL import Image
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import adapters
import featcache
from adapters import FewShotClassifier
from featcache import Cache, FeatcacheError
from featcache.encoder.open_clip.encoder import OpenClipEncoder
from tests.support.caches import read_csv
from tests.support.pictures import COLOURS, picture, save


@parametrize_with_checks([FewShotClassifier(), FewShotClassifier("linear-probe")])
def test_scikit_learns_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("method", ["layer-ridge", "tcla", "zero-shot", "ape"])
def test_the_classifier_is_the_method_that_fit_gives(method, cache, tmp_path):
    plain = Cache(featcache.export(cache, tmp_path / "plain.h5", views=False))
    (X, y, _), table = plain.arrays(), plain.table()
    train = (table["split"] == "train").to_numpy()
    found = FewShotClassifier(method, like=plain).fit(X[train], y[train]).predict_proba(X)
    expected = adapters.fit(plain, method=method).predict(plain).to_frame().set_index("path")
    assert np.allclose(
        found, expected.loc[table["path"], ["p_blue", "p_green", "p_red"]], atol=2e-3
    )


def test_it_works_in_searches_pipelines_and_other_processes(cache):
    opened = Cache(cache)
    X, y, groups = opened.arrays()
    grid = {"method": ["zero-shot", "tcla"]}
    search = GridSearchCV(FewShotClassifier(like=opened), grid, cv=GroupKFold(2), n_jobs=2)
    assert (
        search.fit(X, y, groups=groups).best_params_ == {"method": "tcla"}
        and search.best_score_ == 1
    )
    assert make_pipeline(StandardScaler(), FewShotClassifier()).fit(X, y).score(X, y) == 1


def test_each_label_keeps_its_own_text_when_it_is_coded_or_some_are_absent(images, vit, tmp_path):
    output = featcache.extract(
        images, tmp_path / "c.h5", model=vit, classes=["red", "blue", "green"]
    ).output
    X, y, _ = Cache(output).arrays()
    zero_shot = FewShotClassifier("zero-shot", like=output)
    named = zero_shot.fit(X, y).predict_proba(X)
    assert np.allclose(
        cross_val_predict(zero_shot, X, y, cv=2, method="predict_proba"), named, atol=1e-5
    )
    two = zero_shot.fit(X[y != "blue"], y[y != "blue"]).predict_proba(X)
    assert np.allclose(two, named[:, 1:] / named[:, 1:].sum(1, keepdims=True), atol=1e-4)
    with pytest.raises(ValueError, match="no class 'pink'"):
        zero_shot.fit(X, np.where(y == "red", "pink", y))
    with pytest.raises(ValueError, match="needs text"):
        FewShotClassifier("tcla").fit(X, y)


def test_features_from_elsewhere_make_a_cache_that_every_command_takes(tmp_path, run):
    generator = np.random.default_rng(0)
    numbers = np.arange(60) % 3
    features = np.eye(3, 10)[numbers] + generator.normal(0, 0.1, (60, 10))
    labels = pd.Series([*numbers[:-1], np.nan])
    cache = featcache.from_arrays(tmp_path / "c.h5", features, labels=labels)
    X, y, _ = cache.arrays()
    assert np.allclose(X, features[:-1], atol=1e-3) and list(y[:3]) == ["0", "1", "2"]
    study = adapters.adapt(cache, shots=2, seeds=2, output=tmp_path / "out")
    assert (
        study.methods == ["linear-probe", "layer-ridge"]
        and study.to_frame()["accuracy"].min() > 0.95
    )
    assert adapters.fit(cache).predict(cache).labels[-1] == "2"
    assert "features from elsewhere" in run("info", tmp_path / "c.h5").out
    for bad, says in (
        (features * 1e6, "float16"),
        (features[0], "images, width"),
        (features[1:], "60 entries"),
    ):
        with pytest.raises(FeatcacheError, match=says):
            featcache.from_arrays(tmp_path / "d.h5", bad, labels=labels)


def test_threads_may_share_an_encoder(cache, images):
    models, folders = [adapters.fit(cache) for _ in COLOURS], [images / "test" / c for c in COLOURS]
    expected = [models[0].predict(folder).probabilities for folder in folders]
    with ThreadPoolExecutor(3) as threads:
        found = threads.map(adapters.Model.predict, models * 5, folders * 5)
    assert np.allclose([each.probabilities for each in found], expected * 5, atol=1e-5)


def test_a_model_takes_files_pictures_and_arrays_and_loads_its_encoder_once(
    cache, tmp_path, monkeypatch
):
    model, red = adapters.fit(cache), picture(1, COLOURS["red"])
    red.save(tmp_path / "red.png")
    found = model.predict([red, np.asarray(red), tmp_path / "red.png", picture(2, COLOURS["blue"])])
    assert (
        found.labels == ["red", "red", "red", "blue"]
        and np.ptp(found.probabilities[:3], axis=0).max() < 1e-3
    )
    monkeypatch.setattr(OpenClipEncoder, "load", None)
    assert model.predict(red).labels == model.predict(np.asarray(red)).labels == ["red"]
    assert model.predict(np.stack([red] * 3)).labels == ["red"] * 3
    model.save(tmp_path / "m.h5")
    assert adapters.predict(tmp_path / "m.h5", red).labels == ["red"]
    assert pickle.loads(pickle.dumps(model)).predict(cache).labels == model.predict(cache).labels


def test_every_input_gets_a_row_with_the_reason_if_it_has_no_prediction(cache, tmp_path, run):
    good = save(tmp_path / "good.png", colour=COLOURS["green"])
    (tmp_path / "bad.png").write_text("broken")
    model = adapters.fit(cache, tmp_path / "m.h5")
    inputs = [tmp_path / "bad.png", good, tmp_path / "gone.png", good]
    assert run("predict", tmp_path / "m.h5", *inputs, "-o", tmp_path / "p.csv").code == 0
    rows = read_csv(tmp_path / "p.csv")
    assert [(row["label"], row["error"][:10]) for row in rows] == [
        ("", "unreadable"),
        ("green", ""),
    ] * 2
    frame = model.predict([np.zeros((4, 4, 13), "u2"), good, np.zeros(3)]).to_frame()
    assert frame["label"].notna().tolist() == frame["error"].isna().tolist() == [False, True, False]
    assert run("predict", tmp_path / "m.h5", inputs[0], "-o", tmp_path / "p.csv").code == 1


def test_images_of_another_kind_are_unfamiliar(cache, tmp_path, run):
    Image.new("RGB", (40, 40)).save(tmp_path / "black.png")
    save(tmp_path / "usual.png", colour=COLOURS["red"])
    adapters.fit(cache, tmp_path / "m.h5")
    ran = run("predict", tmp_path / "m.h5", tmp_path, "-o", tmp_path / "p.csv")
    assert [row["unfamiliar"] for row in read_csv(tmp_path / "p.csv")] == ["true", "false"]
    assert "Unfamiliar images: 1 of 2" in ran.out


def test_no_accuracy_is_claimed_while_a_class_cannot_be_held_out(cache, tmp_path, run):
    (tmp_path / "l.csv").write_text(
        "path,label\n" + "".join(f"train/red/trainred{n}.png,\n" for n in range(7))
    )
    report = adapters.fit(cache, labels=tmp_path / "l.csv").report
    assert report.held_out is None
    assert report.recalls["red"] is None and report.recalls["blue"] > 0.8
    out = run("fit", cache, "-o", tmp_path / "m.h5", "--labels", tmp_path / "l.csv").out
    assert "Held-out estimate" not in out and "'red' cannot be held out" in out


def test_a_model_names_no_folder(cache, images, vit, tmp_path):
    adapters.fit(cache, tmp_path / "m.h5")
    for name in (images.name, vit.name):
        assert (
            name.encode() in cache.read_bytes()
            and name.encode() not in (tmp_path / "m.h5").read_bytes()
        )
    assert len(adapters.predict(tmp_path / "m.h5", images).paths) == 54


def test_everything_is_a_table_and_shows_itself_with_names_as_text(tmp_path):
    labels = ["<b>bold", "plain"] * 10
    features = np.random.default_rng(0).random((20, 4))
    cache = featcache.from_arrays(tmp_path / "c.h5", features, labels=labels)
    model, study = (
        adapters.fit(cache),
        adapters.adapt(cache, method="layer-ridge", shots=2, seeds=2),
    )
    predictions = model.predict(cache)
    assert list(pickle.loads(pickle.dumps(cache)).table()) == [
        "path",
        "label",
        "split",
        "group",
        "sha256",
    ]
    assert [len(each.to_frame()) for each in (model, study, predictions)] == [2, 2, 20]
    for each in (cache, model, predictions):
        assert "&lt;b&gt;bold" in each._repr_html_() and "<b>bold" not in each._repr_html_()
    assert "layer-ridge" in study._repr_html_()
    figure = study.figures()["c"]["confusion"]
    assert isinstance(figure, Figure) and figure._repr_png_().startswith(b"\x89PNG")
    assert {"Cache", "extract"} <= set(dir(featcache)) and "FewShotClassifier" in dir(adapters)


QUIET_AND_TIDY = """
import logging, random, signal, sys, warnings
import matplotlib.figure, numpy, open_clip, pandas, pydicom, scipy.sparse.csgraph, sklearn.manifold, torch
import torch._dynamo

def state():
    loggers = [logging.getLogger(name) for name in ("", "featcache", "adapters", "tifffile")]
    return (
        list(warnings.filters), list(sys.path), torch.get_num_threads(), signal.getsignal(signal.SIGTERM),
        torch.get_rng_state().tolist(), numpy.random.get_state()[1].tolist(), random.getstate(),
        [(each.level, list(each.handlers)) for each in loggers], matplotlib.rcParams["font.size"],
    )

for name in ("featcache", "adapters"):
    logging.getLogger(name).setLevel(logging.ERROR)
before, steps = state(), set()
import adapters, featcache
with featcache.on_progress(lambda step: steps.add(step.title)):
    featcache.extract(sys.argv[1], "c.h5", model=sys.argv[2])
    adapters.adapt("c.h5", shots=2, seeds=1, settings={"scan": {"steps": 1}}, output="out")
    adapters.fit("c.h5").predict(sys.argv[1])
changed = [at for at, pair in enumerate(zip(before, state())) if pair[0] != pair[1]]
assert not changed and {"Encoding", "Adapting"} <= steps, (changed, steps)
"""


def test_the_library_can_be_silenced_and_changes_no_global_state(own_images, vit, tmp_path):
    (own_images / "train/red/broken.png").write_text("broken")
    line = [sys.executable, "-c", QUIET_AND_TIDY, own_images, vit]
    ran = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
    assert (ran.returncode, ran.stdout, ran.stderr) == (0, "", "")


@pytest.mark.parametrize("count", [2.7, float("nan"), "2"])
def test_a_count_must_be_a_whole_number(count, cache, images, tmp_path):
    for call, name in [
        (partial(adapters.adapt, cache), "shots"),
        (partial(adapters.adapt, cache), "seeds"),
        (partial(adapters.fit, cache), "shots"),
        (partial(adapters.fit, cache), "seed"),
        (partial(adapters.suggest, cache), "n"),
        (partial(featcache.extract, images, tmp_path / "c.h5"), "views"),
    ]:
        with pytest.raises(FeatcacheError, match=f"`{name}` must be a whole number"):
            call(**{name: count})
