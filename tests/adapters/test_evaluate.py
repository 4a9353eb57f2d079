"""`evaluate`, thresholds, sets and prevalence, held to scikit-learn and SciPy."""

import shutil

import numpy as np
import pytest
from scipy import stats
from scipy.special import log_softmax
from sklearn import metrics

import adapters
import featcache
from adapters.evaluation.measures import Cases, measures_with_intervals
from adapters.fitted.decisions import OwnScores
from featcache import FeatcacheError
from tests.support.caches import clusters, read_csv, write_labels
from tests.support.pictures import COLOURS, save


def made_up_cases(count=150, per_patient=1):
    generator = np.random.default_rng(0)
    labels = generator.integers(3, size=count)
    logits = (generator.normal(size=(count, 3)) + np.eye(3)[labels]).round()  # with ties
    scores, labels = (np.repeat(each, per_patient, 0) for each in (log_softmax(logits, 1), labels))
    return Cases(scores, scores.argmax(1), labels, np.arange(count).repeat(per_patient))


def test_every_measure_is_scikit_learns():
    cases = made_up_cases()
    found = {key: interval.value for key, interval in measures_with_intervals(cases).items()}
    true, predicted, scores = cases.labels, cases.predicted, cases.log_probabilities
    assert found["accuracy", None] == pytest.approx(metrics.accuracy_score(true, predicted))
    assert found["balanced_accuracy", None] == pytest.approx(
        metrics.balanced_accuracy_score(true, predicted)
    )
    assert found["macro_f1", None] == pytest.approx(
        metrics.f1_score(true, predicted, average="macro")
    )
    for label in range(3):
        positive, claimed, own = true == label, predicted == label, scores[:, label]
        expected = {
            "sensitivity": metrics.recall_score(positive, claimed),
            "specificity": metrics.recall_score(~positive, ~claimed),
            "ppv": metrics.precision_score(positive, claimed),
            "npv": metrics.precision_score(~positive, ~claimed),
            "auroc": metrics.roc_auc_score(positive, own),
            "average_precision": metrics.average_precision_score(positive, own),
            "brier": metrics.brier_score_loss(positive, np.exp(own)),
        }
        assert {name: found[name, label] for name in expected} == pytest.approx(expected)


def test_intervals_are_scipys_bootstrap_and_count_patients_not_images():
    cases = made_up_cases()
    data = cases.labels == 1, cases.log_probabilities[:, 1]
    expected = stats.bootstrap(
        data,
        metrics.roc_auc_score,
        paired=True,
        n_resamples=600,
        method="percentile",
        random_state=0,
    ).confidence_interval
    found = measures_with_intervals(cases)["auroc", 1]
    assert (found.low, found.high) == pytest.approx(expected, abs=0.015)
    assert measures_with_intervals(made_up_cases(per_patient=5))["auroc", 1] == pytest.approx(found)


def test_no_mistake_is_not_certainty():
    labels = np.repeat([0, 1], [20, 40])
    scores = log_softmax(np.eye(2)[labels], 1)
    found = measures_with_intervals(Cases(scores, labels, labels, np.arange(60)))
    assert found["sensitivity", 0] == pytest.approx(
        (1, stats.binomtest(20, 20).proportion_ci().low, 1)
    )


def test_the_command_scores_the_test_split_and_fit_agrees(cache, tmp_path, run):
    fitted = run("fit", cache, "-o", tmp_path / "m.h5", "--shots", 3).out
    assert "On the 18 test images" in fitted and "Labels left unused: 27." in fitted
    result = run("evaluate", tmp_path / "m.h5", cache, "-o", tmp_path / "e", "--positive", "RED")
    assert "the test split of colours: 18 images" in result.out
    rows = {(row["metric"], row["class"]): row for row in read_csv(tmp_path / "e/metrics.csv")}
    assert f"balanced accuracy {float(rows['balanced_accuracy', '']['value']):.1%}" in fitted
    assert rows["specificity", ""] == rows["specificity", "red"] | {"class": ""}
    assert sum(int(row["count"]) for row in read_csv(tmp_path / "e/confusion.csv")) == 18
    last = read_csv(tmp_path / "e/curves.csv")[-1]
    assert (last["true_positives"], last["false_positives"], last["true_negatives"]) == (
        "6",
        "12",
        "0",
    )

    (tmp_path / "e/metrics.csv").write_text("mine")
    assert (
        "no part of an evaluation"
        in run("evaluate", tmp_path / "m.h5", cache, "-o", tmp_path / "e").err
    )


def test_another_cache_is_scored_whole_less_what_the_model_has_seen(vit, tmp_path, monkeypatch):
    def site(name, keys, patients):
        rows = ["path,label,patient_id"]
        for label, colour in COLOURS.items():
            for key, patient in zip(keys, patients, strict=True):
                save(tmp_path / name / f"{label}{key}.png", colour=colour)
                rows.append(f"{label}{key}.png,{label},{label}-{patient}")
        (tmp_path / name / "t.csv").write_text("\n".join(rows))
        return featcache.extract(
            tmp_path / name / "t.csv", tmp_path / f"{name}.h5", model=vit
        ).output

    ours = site("ours", [0, 1, 2], ["Ann", "Bo", "Cy"])
    theirs = site("theirs", [0, 5, 6, 7], ["Di", "BO", "Ed", "Ed"])
    adapters.fit(ours, tmp_path / "m.h5")
    assert b"Ann" not in (tmp_path / "m.h5").read_bytes().replace(b"ann", b"Ann")
    for cache in (theirs, featcache.export(theirs, tmp_path / "export.h5")):
        found = adapters.evaluate(tmp_path / "m.h5", cache)
        assert len(found.names) == 6 and found.notes[0].startswith("Left out 6 images that share")
    assert len(adapters.evaluate(tmp_path / "m.h5", theirs, per="group").names) == 3
    with pytest.raises(FeatcacheError, match="trained on all"):
        adapters.evaluate(tmp_path / "m.h5", ours)

    monkeypatch.setenv("FEATCACHE_HOME", str(tmp_path / "another machine"))
    with pytest.raises(FeatcacheError, match="separate_patients"):
        adapters.evaluate(tmp_path / "m.h5", theirs)
    assert len(adapters.evaluate(tmp_path / "m.h5", theirs, separate_patients=True).names) == 9


def test_a_patient_is_scored_by_the_mean_and_is_positive_if_any_image_is(tmp_path):
    def patient(path):  # each test patient numbered from 40 has images of both classes
        label, split, number = path.split("-")
        return f"{split}{int(number) // 5}" + label * (split == "train" or int(number) < 40)

    cache = clusters(tmp_path / "c.h5", train=(30, 30), groups=patient)
    model = adapters.fit(cache)
    with pytest.raises(FeatcacheError, match=r"'test8'.*`positive`"):
        adapters.evaluate(model, cache, per="group")
    found = adapters.evaluate(model, cache, per="group", positive="b")
    assert found.confusion().sum(axis=1).to_dict() == {"a": 8, "b": 10}
    table = model.predict(cache).to_frame()
    means = table.groupby(table.path.map(patient)).p_b.mean()[found.names]
    assert np.allclose(np.exp(found.cases.log_probabilities[:, 1]), means, atol=1e-5)


def test_thumbnails_only_when_asked_for_and_names_stay_text(own_images, vit, tmp_path):
    hostile = '<img src=x onerror="alert(1)">'
    shutil.move(own_images / "test/red/testred0.png", own_images / "test/blue" / f"{hostile}.png")
    cache = featcache.extract(own_images, tmp_path / "c.h5", model=vit).output
    for thumbnails in (False, True):
        page = adapters.evaluate(
            adapters.fit(cache), cache, tmp_path, thumbnails=thumbnails
        ).page.read_text()
        assert ("data:image/jpeg" in page) == thumbnails and page.count("data:image/png") == 3
        assert "&lt;img src=x" in page and hostile not in page and "://" not in page


def test_a_cut_keeps_the_share_that_it_promises():
    generator = np.random.default_rng(0)
    for count, share in ((9, 0.9), (16, 0.9), (30, 0.95)):
        scores = [OwnScores(np.zeros(count), generator.normal(size=count)) for _ in range(1500)]
        kept = stats.norm.sf([own.cuts(share, [0], ["a"])[0] for own in scores])
        assert kept.mean() == pytest.approx(share, abs=0.01)


def test_a_threshold_is_stored_and_used(tmp_path, run):
    cache = clusters(tmp_path / "c.h5", train=(100, 100), spread=5)
    assert run("fit", cache.path, "-o", tmp_path / "m.h5", "--sensitivity", "b=95%").code == 0
    plain, promised = (
        adapters.evaluate(m, cache) for m in (adapters.fit(cache), tmp_path / "m.h5")
    )
    assert (
        plain.metrics["sensitivity", "b"].value < 0.88 < promised.metrics["sensitivity", ""].value
    )
    found = (
        adapters.predict(tmp_path / "m.h5", cache).to_frame().set_index("path").loc[promised.names]
    )
    assert (found.label == "b").sum() == promised.confusion()["b"].sum() > (found.p_b > 0.5).sum()
    assert (found.confidence == found.p_b.where(found.label == "b", found.p_a)).all()
    refused = run(
        "fit", cache.path, "-o", tmp_path / "x.h5", "--sensitivity", "b=0.95", "--shots", 8
    )
    assert "needs 19 labels" in refused.err and "'b' has 8" in refused.err
    assert not (tmp_path / "x.h5").exists()


@pytest.mark.parametrize("method", ["layer-ridge", "linear-probe"])
def test_sets_cover_each_class_and_shrink_with_the_promise(method, tmp_path, run):
    cache = clusters(tmp_path / "c.h5", train=(80, 80, 80), spread=4)
    adapters.fit(cache, tmp_path / "m.h5", method=method)
    sizes = []
    for coverage in (0.95, 0.8):
        run(
            "predict",
            tmp_path / "m.h5",
            cache.path,
            "-o",
            tmp_path / "p.csv",
            "--coverage",
            coverage,
        )
        rows = [row for row in read_csv(tmp_path / "p.csv") if "test" in row["path"]]
        assert np.mean([row["path"][0] in row["set"].split("|") for row in rows]) > coverage - 0.07
        sizes.append(np.mean([len(row["set"].split("|")) for row in rows]))
    assert 3 > sizes[0] > sizes[1] >= 1
    with pytest.raises(FeatcacheError, match="needs 99 labels"):
        adapters.predict(tmp_path / "m.h5", cache, coverage=0.99)


def test_prevalence_is_bayes_rule(tmp_path, run):
    cache = clusters(tmp_path / "c.h5", train=(30, 30, 30), spread=4)
    model = adapters.fit(cache, tmp_path / "m.h5")
    weighted = model.predict(cache).probabilities * [0.45, 0.1, 0.45]
    found = model.predict(cache, prevalence={"b": 0.1})
    assert np.allclose(found.probabilities, weighted / weighted.sum(1, keepdims=True), atol=1e-6)
    assert (found.chosen == weighted.argmax(1)).all()
    options = "predict", tmp_path / "m.h5", cache.path, "-o", tmp_path / "p.csv", "--prevalence"
    assert run(*options, "a=45%,b=0.1").code == 0
    assert [row["label"] for row in read_csv(tmp_path / "p.csv")] == found.labels
    assert "sums to 1.2" in run(*options, "a=0.6,b=0.6").err


def test_labels_from_a_table_score_an_unlabelled_cache(cache, flat, tmp_path):
    model = adapters.fit(cache)
    with pytest.raises(FeatcacheError, match="no labelled image"):
        adapters.evaluate(model, flat)
    table = write_labels(
        tmp_path / "l.csv", [(f"{c}-{n}.png", c) for c in ("red", "blue") for n in (0, 1)]
    )
    found = adapters.evaluate(model, flat, labels=table)
    assert len(found.names) == 4 and np.isnan(found.metrics["sensitivity", "green"].value)
    assert found.metrics["balanced_accuracy", ""].value == 1


def test_zero_shot_is_not_scored_on_the_images_that_set_its_threshold(flat, tmp_path):
    table = write_labels(
        tmp_path / "l.csv", [(f"{c}-{n}.png", c) for c in COLOURS for n in range(12)]
    )
    options = {"method": "zero-shot", "labels": table, "shots": 9}
    for sensitivity, scored in ((None, 36), ({"red": 0.9}, 9)):
        model = adapters.fit(flat, sensitivity=sensitivity, **options)
        assert len(adapters.evaluate(model, flat, labels=table).names) == scored


def test_the_pool_counts_as_training(flat, tmp_path):
    rows = [(f"{c}-{n}.png", c) for n in range(12) for c in COLOURS]
    few, every = (write_labels(tmp_path / f"{n}.csv", rows[:n]) for n in (9, 36))
    plain = adapters.fit(flat, method="layer-ridge", labels=few)
    assert len(adapters.evaluate(plain, flat, labels=every).names) == 27
    with pytest.raises(FeatcacheError, match="trained on all"):
        adapters.evaluate(adapters.fit(flat, labels=few), flat, labels=every)
