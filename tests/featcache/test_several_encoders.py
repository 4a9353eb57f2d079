"""Caches with several encoders, and `merge`."""

import shutil
from dataclasses import astuple

import numpy as np
import pytest

import adapters
import featcache
from featcache import Cache, FeatcacheError
from tests.support.caches import assert_same_rows, contents
from tests.support.pictures import save


@pytest.fixture(scope="module")
def made(tmp_path_factory, images, tiny):
    """Caches of the same images: under CLIP, under DINOv2, and under both."""
    folder, clip, dino = tmp_path_factory.mktemp("encoders"), tiny("vit"), tiny("hf-dinov2")
    models = {"clip": [clip], "dino": [dino], "both": [dino, clip]}
    return {
        name: featcache.extract(images, folder / f"{name}.h5", model=model, views=1).output
        for name, model in models.items()
    }


def scores(study, method):
    return [
        (run.draw, run.auroc, run.calibration_error) for run in study.runs if run.method == method
    ]


def site(folder, model, files, **options):
    """files: path to the key of its picture. The group is what stands before `_` in a name."""
    for path, key in files.items():
        save(folder / path, key)
    rows = [f"{p},{p.split('/')[0].strip('-')},{p.split('/')[1].split('_')[0]}" for p in files]
    (folder / "labels.csv").write_text("\n".join(["path,label,group", *rows]))
    options |= {"model": model, "columns": featcache.Columns(label="label")}  # one class will do
    return featcache.extract(folder / "labels.csv", f"{folder}.h5", **options).output


def test_merging_encoders_gives_what_one_extraction_does(made, tmp_path):
    merged = featcache.merge([made["dino"], made["clip"]], tmp_path / "m.h5")
    assert_same_rows(contents(merged), contents(made["both"]))
    with Cache(made["both"]) as both:
        assert merged.header.encoders == both.header.encoders and merged.table().equals(
            both.table()
        )
        assert np.allclose(
            merged.prompts("templates").embedding, both.prompts("templates").embedding
        )
        assert merged.head().keys() == both.head().keys() != set()


def test_an_export_keeps_one_encoder(made, tmp_path, run):
    for name, model in (("clip", "1"), ("dino", "hf-dinov20")):
        assert (
            run("export", made["both"], "-o", tmp_path / f"{name}.h5", "--model", model).code == 0
        )
        found, expected = (
            list(contents(c).values()) for c in (tmp_path / f"{name}.h5", made[name])
        )
        assert np.allclose(found, expected, atol=0.01)
        assert bool(Cache(tmp_path / f"{name}.h5").header.prompts) == (name == "clip")
    assert (
        "1 (vit0), 2 (" in run("export", made["both"], "-o", tmp_path / "x.h5", "--model", "3").err
    )


def test_encoders_are_compared_on_the_same_draws_as_if_each_were_alone(made):
    options = {"method": "tcla,layer-ridge", "shots": 2, "seeds": 2}
    compared = adapters.adapt(made["both"], compare_encoders=True, **options)
    clip, both = (adapters.adapt(made[name], **options) for name in ("clip", "both"))
    dino = adapters.adapt(made["dino"], **options | {"method": "layer-ridge"})
    expected = {
        "tcla on vit0": scores(clip, "tcla"),
        "layer-ridge on vit0": scores(clip, "layer-ridge"),
        "layer-ridge on hf-dinov20": scores(dino, "layer-ridge"),
        "layer-ridge": scores(both, "layer-ridge"),
    }
    assert compared.methods == list(expected) and scores(both, "tcla") == scores(clip, "tcla")
    for method, runs in expected.items():
        for found, wanted in zip(scores(compared, method), runs, strict=True):
            assert found == pytest.approx(wanted, abs=1e-4)
    assert len({str(runs) for runs in expected.values()}) == 4


def test_sites_are_joined_with_their_classes_prompts_and_views(vit, tmp_path):
    first = {"cat/1_a.png": 1, "dog/2_a.png": 2, "-/3_a.png": 3}
    second = {"cat/1_a.png": 4, "ant/3_b.png": 3, "dog/2_again.png": 2}
    a, b = (site(tmp_path / n, vit, f, views=2) for n, f in (("a", first), ("b", second)))
    merged = featcache.merge([a, b], tmp_path / "m.h5")
    assert merged.table()[["path", "label", "group"]].sort_values("path").values.tolist() == [
        ["a/-/3_a.png", "ant", "3"],
        ["a/cat/1_a.png", "cat", "1"],
        ["a/dog/2_a.png", "dog", "2"],
        ["b/cat/1_a.png", "cat", "1"],
    ]
    rows = contents(merged)
    for name, cache in (("a", a), ("b", b)):
        for view in (-1, 0, 1):
            assert (rows[f"{name}/cat/1_a.png", view] == contents(cache)["cat/1_a.png", view]).all()
    sentences, labels, *_ = astuple(merged.prompts("templates"))
    assert [f"a photo of a {merged.classes[at]}." for at in labels] == list(sentences)
    assert merged.classes == ["cat", "dog", "ant"]

    apart = featcache.merge([a, b], tmp_path / "apart.h5", separate_patients=True).table()
    assert apart[apart.label == "cat"].group.nunique() == 2


def test_exports_and_originals_still_share_their_patients(vit, tmp_path):
    a = site(tmp_path / "a", vit, {"cat/P1_a.png": 1, "dog/P2_a.png": 2})
    b = site(tmp_path / "b", vit, {"cat/p1_b.png": 3, "dog/P4_a.png": 4})
    merged = featcache.merge([featcache.export(a, tmp_path / "e.h5"), b], tmp_path / "m.h5")
    assert merged.table().groupby("label").group.nunique().to_dict() == {"cat": 1, "dog": 2}


def test_conflicting_labels_are_listed_and_nothing_is_written(vit, tmp_path, run):
    a = site(tmp_path / "a", vit, {"cat/1_a.png": 1, "dog/2_a.png": 2, "dog/3_a.png": 3})
    b = site(tmp_path / "b", vit, {"dog/1_x.png": 1, "cat/2_x.png": 2, "dog/3_x.png": 3})
    result = run("merge", a, b, "-o", tmp_path / "m.h5")
    assert result.code == 1 and not (tmp_path / "m.h5").exists()
    assert "dog/1_x.png: 'cat' in" in result.err and "cat/2_x.png" in result.err
    assert "3_x" not in result.err


def test_what_cannot_be_merged_is_refused_with_its_cause(made, vit, tmp_path):
    files = {"cat/1_a.png": 1, "dog/2_a.png": 2}
    a = site(tmp_path / "a", vit, files)
    (tmp_path / "t.txt").write_text("a sketch of a {}.")
    others = {
        "resize pad against crop": site(tmp_path / "b", vit, {"cat/5_a.png": 5}, resize="pad"),
        "differ only in case": site(tmp_path / "c", vit, {"Cat/5_a.png": 5}),
        "different templates": site(
            tmp_path / "d", vit, {"ant/5_a.png": 5}, prompts=tmp_path / "t.txt"
        ),
        "Give every one a split": made["clip"],
        "each only once": a,
    }
    for says, other in others.items():
        with pytest.raises(FeatcacheError, match=says):
            featcache.merge([a, other], tmp_path / "m.h5")
    copy = shutil.copy(a, tmp_path / "copy.h5")
    for output, says in ((a, "also an input"), (others["differ only in case"], "exists")):
        with pytest.raises(FeatcacheError, match=says):
            featcache.merge([a, copy], output)


def test_features_from_elsewhere_join_a_cache_by_path(made, tmp_path):
    with Cache(made["clip"]) as cache:
        paths = cache.images.path
    features = np.random.default_rng(0).normal(size=(len(paths), 7)).astype(np.float16)
    mine = featcache.from_arrays(tmp_path / "mine.h5", features[::-1], paths=paths[::-1])
    merged = featcache.merge([mine, made["clip"]], tmp_path / "m.h5")
    order = [list(paths).index(path) for path in merged.images.path]
    assert (merged.features("2/embedding") == features[order]).all()
    assert merged.images.labelled.all() and adapters.fit(merged).labels_used == 24
