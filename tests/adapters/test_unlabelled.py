"""Fitting with few labels or none, the pool, and `suggest`."""

import shutil

import numpy as np
import pytest
import torch

import adapters
import featcache
from adapters.episodes.dataset import Dataset
from adapters.episodes.draws import Sampler
from adapters.episodes.partition import Partition
from adapters.unlabelled import herding
from adapters.unlabelled.sketch import Sketch
from featcache import Cache, FeatcacheError, internal
from tests.support.caches import clusters, read_csv, write_labels
from tests.support.pictures import COLOURS

CPU = torch.device("cpu")


def truth_of(paths):
    return [path.split("-")[0] for path in paths]


def test_with_no_label_the_model_is_zero_shot(flat, cache, tmp_path, run):
    assert (
        "Fitted zero-shot on 0 labels in 3 classes" in run("fit", flat, "-o", tmp_path / "m.h5").out
    )
    expected = adapters.fit(flat, method="zero-shot").predict(flat).probabilities
    assert np.array_equal(adapters.load(tmp_path / "m.h5").predict(flat).probabilities, expected)


@pytest.mark.parametrize("method", [None, "layer-ridge-pool", "tcla", "linear-probe"])
def test_a_class_with_no_label_is_never_predicted(method, flat, tmp_path, run):
    rows = [(f"{c}-{n}.png", c) for c in ("red", "green") for n in range(3)]
    options = ["--method", method] if method else []
    labels = write_labels(tmp_path / "l.csv", rows)
    said = run("fit", flat, "--labels", labels, "-o", tmp_path / "m.h5", *options).out
    assert "'blue': such a class is never predicted" in said and "Held-out estimate on 6" in said
    model = adapters.load(tmp_path / "m.h5")
    assert model.report.label_counts == {"red": 3, "green": 3, "blue": 0}
    found = model.predict(flat).to_frame()
    true = np.array(truth_of(found.path))
    assert (found.p_blue == 0).all() and (found.label == true)[true != "blue"].all()


def test_a_class_that_is_only_named_changes_no_probability(own_cache, tmp_path):
    before = adapters.fit(own_cache)
    featcache.add_prompts(own_cache, classes=["pink"], prompts=pink_prompts(tmp_path))
    adapters.fit(own_cache, tmp_path / "m.h5")
    model = adapters.load(tmp_path / "m.h5")
    assert model.rule.never_predicted == ["pink"] and model.method == "layer-ridge"
    for prevalence in (None, {"red": 0.1}):
        found, expected = (m.predict(own_cache, prevalence=prevalence) for m in (model, before))
        assert np.allclose(found.probabilities[:, :3], expected.probabilities, atol=1e-5)


def test_labels_of_one_class_make_no_model_but_the_text_looks_for_the_others(flat, tmp_path):
    labels = write_labels(tmp_path / "l.csv", [(f"red-{n}.png", "red") for n in range(4)])
    with pytest.raises(FeatcacheError, match=r"only of 'red'.*`method=zero-shot`"):
        adapters.fit(flat, labels=labels)
    assert {"green", "blue"} <= set(truth_of(adapters.suggest(flat, 4, labels=labels).path))


def test_unlabelled_images_do_not_change_the_default_model(tmp_path):
    cache = clusters(tmp_path / "c.h5", train=(300, 9), spread=3, labelled=False)
    rows = [(f"{c}-train-{n}", c) for c in "ab" for n in range(3)]
    labels = write_labels(tmp_path / "l.csv", rows)
    plain = adapters.fit(cache, labels=labels, method="layer-ridge").predict(cache).probabilities
    for model in (adapters.fit(cache, labels=labels), adapters.Labeller(cache, labels).model()):
        assert np.array_equal(model.predict(cache).probabilities, plain)


def pink_prompts(folder):
    lines = [f'{c} = ["all {c}.", "a {c} wash."]' for c in (*COLOURS, "pink")]
    (folder / "p.toml").write_text("\n".join(["[descriptions]", *lines, "[contrastive]", *lines]))
    return folder / "p.toml"


def test_prompts_names_the_classes_of_a_flat_folder_and_extract_keeps_them(
    flat_images, vit, tmp_path, run
):
    path = featcache.extract(flat_images, tmp_path / "c.h5", model=vit).output
    assert "Name them with" in run("fit", path, "-o", tmp_path / "m.h5").err
    assert run("prompts", path, "--classes", "red,deep_blue").code == 0
    assert "differ only in case" in run("prompts", path, "--classes", "Red").err
    assert featcache.extract(flat_images, path).encoded == 0
    sentences = Cache(path).prompts("templates").sentence.tolist()
    assert sentences == ["a photo of a red.", "a photo of a deep blue."]


def test_a_table_brings_a_new_class_but_not_a_slip(flat, tmp_path):
    names = {"red": "red", "green": "green", "blue": "navy"}
    rows = [(f"{c}-{n}.png", name) for c, name in names.items() for n in range(4)]
    table = write_labels(tmp_path / "l.csv", rows)
    model = adapters.fit(flat, labels=table)
    assert model.report.label_counts == {"red": 4, "green": 4, "blue": 0, "navy": 4}
    with pytest.raises(FeatcacheError, match="tcla needs prompts for 'navy'"):
        adapters.fit(flat, labels=table, method="tcla")
    with pytest.raises(FeatcacheError, match="Did you mean 'green'"):
        adapters.fit(flat, labels=write_labels(tmp_path / "l.csv", [("red-0.png", "gren")]))


@pytest.mark.parametrize(
    ("new", "known", "is_slip"),
    [
        ("malignent", "malignant", True),
        ("no_tumor", "notumor", True),
        ("bengin", "benign", True),
        ("stage II", "stage I", False),
        ("grade 3", "grade 2", False),
        ("HER2+", "HER2-", False),
        ("atypical", "typical", False),
        ("car", "cat", False),
    ],
)
def test_what_counts_as_a_slip(new, known, is_slip):
    assert internal.likely_slip_for(new, [known]) == (known if is_slip else None)


def test_the_pool_helps_and_its_labels_are_never_seen(tmp_path):
    cache = clusters(tmp_path / "c.h5")
    options = {"method": "layer-ridge,layer-ridge-pool", "shots": 1, "seeds": 4}
    means = adapters.adapt(cache, **options).to_frame().groupby("method").balanced_accuracy.mean()
    assert means["layer-ridge-pool"] > means["layer-ridge"] + 0.05

    dataset = Dataset(cache, CPU)
    episode = Sampler(Partition(dataset.images, with_pool=True), dataset.labels, "").draw(0, 2)
    assert set(cache.images.split[episode.pool]) == {"train"}
    assert not set(episode.pool) & set(episode.support)
    blanked = write_labels(
        tmp_path / "l.csv", [(path, "") for path in cache.images.path[episode.pool]]
    )
    told = adapters.fit(cache, method="layer-ridge-pool", shots=2)
    blind = adapters.fit(cache, method="layer-ridge-pool", labels=blanked)
    assert np.allclose(
        told.predict(cache).probabilities, blind.predict(cache).probabilities, atol=1e-4
    )


def test_with_no_splits_the_pool_and_the_query_are_apart_and_studies_do_not_mix(tmp_path):
    cache = clusters(tmp_path / "c.h5", splits=False)
    dataset = Dataset(cache, CPU)
    episode = Sampler(Partition(dataset.images, with_pool=True), dataset.labels, "").draw(3, 2)
    assert len(episode.pool) and not set(episode.query) & {*episode.pool, *episode.support}
    options = {"shots": 1, "seeds": 1, "output": tmp_path / "study", "report": False}
    assert "layer-ridge-pool" not in adapters.adapt(cache, method="all", **options).methods
    with pytest.raises(FeatcacheError, match="other test images"):
        adapters.adapt(cache, method="layer-ridge-pool", **options)


def test_herding_is_the_greedy_rule_of_the_paper():
    generator = torch.Generator().manual_seed(0)
    vectors = torch.nn.functional.normalize(torch.randn(70, 5, generator=generator), dim=1)
    weights, sketch = torch.rand(60, generator=generator), Sketch(np.arange(70), vectors, vectors)
    similarity, covered, expected = (vectors @ vectors.T - 1).exp(), list(range(60, 70)), []
    for _ in range(12):
        cover = similarity[:60, covered + expected].amax(1)
        gains = [sum(weights * (similarity[:60, j] - cover).clamp(min=0)) for j in range(60)]
        expected.append(int(np.argmax(gains)))
    assert herding._greedy(sketch, torch.arange(60, 70), torch.arange(60), weights, 12) == expected


def test_suggest_offers_no_test_image_copy_or_labelled_one(own_images, vit, tmp_path, run):
    shutil.copy(own_images / "test/red/testred0.png", own_images / "train/red/leak.png")
    shutil.copy(own_images / "train/red/trainred1.png", own_images / "train/red/copy.png")
    shutil.copy(own_images / "train/red/trainred0.png", own_images / "train/red/known.png")
    cache = featcache.extract(own_images, tmp_path / "c.h5", model=vit).output
    paths = Cache(cache).images.path
    table = write_labels(tmp_path / "l.csv", [(p, "") for p in paths if "trainred0" not in p])
    out = tmp_path / "next.csv"
    assert run("suggest", cache, "-n", 100, "--labels", table, "-o", out).code == 0
    rows = read_csv(out)
    offered = {row["path"].rpartition("/")[2] for row in rows}
    assert len(rows) == 23 and len(offered & {"copy.png", "trainred1.png"}) == 1
    assert (
        all(name.startswith(("train", "copy")) for name in offered)
        and "trainred0.png" not in offered
    )
    assert list(rows[0]) == ["path", "label", "guess"] and {row["label"] for row in rows} == {""}


def test_a_filled_in_table_is_labels_and_is_never_replaced(flat, tmp_path):
    out = tmp_path / "next.csv"
    adapters.suggest(flat, 3, out)
    first = adapters.suggest(flat, 6, out)
    assert set(truth_of(first.path)) == set(COLOURS)
    first.assign(label=truth_of(first.path)).to_csv(out, index=False)
    with pytest.raises(FeatcacheError, match="no label in it yet"):
        adapters.suggest(flat, 6, out)
    second = adapters.suggest(flat, 6, labels=out)
    assert not set(first.path) & set(second.path) and list(second.guess) == truth_of(second.path)
    assert adapters.fit(flat, labels=out).labels_used == 6


def test_suggested_labels_find_a_rare_class_that_random_ones_miss(tmp_path):
    cache = clusters(tmp_path / "c.h5", train=(200, 200, 200, 8), spread=0.8)
    options = {"pick": "suggested", "seeds": 4, "output": tmp_path / "study", "report": False}
    runs = adapters.adapt(cache, shots=[2, 4], **options).to_frame()
    assert set(runs.labels_used) == {8, 16} and set(runs.pick) == {"random", "suggested"}
    means = runs[runs.shots == 4].groupby("method").balanced_accuracy.mean()
    assert means["layer-ridge, suggested labelling"] > means["layer-ridge, random labelling"] + 0.1
    again = adapters.adapt(cache, shots=2, **options).to_frame()  # the draws are the same alone
    assert again.equals(runs)


def test_an_image_beside_the_splits_joins_training_and_a_gap_keeps_a_group(tmp_path):
    cache = featcache.from_arrays(
        tmp_path / "c.h5",
        np.eye(4),
        labels=["a", "b", "a", ""],
        splits=["train", "train", "test", ""],
        groups=["p", "q", "r", "r"],
    )
    (tmp_path / "l.csv").write_text("path,label,split,group\n3,b,,\n")
    images = internal.table_for(cache, [tmp_path / "l.csv"])
    assert (images.split[3], images.group[3]) == ("train", "r") and images.leaking()[3]


def test_a_table_that_gives_only_some_labelled_images_a_split_is_refused(tmp_path):
    (tmp_path / "l.csv").write_text("path,split\na-test-0,test\n")
    with pytest.raises(FeatcacheError, match="some labelled images have a split"):
        adapters.fit(clusters(tmp_path / "c.h5", splits=False), labels=tmp_path / "l.csv")
