"""`evaluate`, thresholds, sets and prevalence, held to scikit-learn and SciPy."""

import shutil

import numpy as np
import pytest
import sklearn
from scipy import stats
from scipy.special import log_softmax
from sklearn import metrics
from sklearn.model_selection import GroupKFold, cross_val_predict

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


def test_on_many_patients_intervals_are_scipys_bootstrap_and_copies_change_nothing():
    cases = made_up_cases(1500)
    data = cases.labels == 1, cases.log_probabilities[:, 1]
    expected = stats.bootstrap(
        data,
        metrics.roc_auc_score,
        paired=True,
        n_resamples=400,
        method="percentile",
        random_state=0,
    ).confidence_interval
    found = measures_with_intervals(cases)["auroc", 1]
    assert (found.low, found.high) == pytest.approx(expected, abs=0.005)
    assert measures_with_intervals(made_up_cases(1500, per_patient=5))["auroc", 1] == pytest.approx(
        found
    )


def two_classes(scores, positives, units=None):
    """The measures of log odds, of which the first so many are the positives'."""
    labels = (np.arange(len(scores)) < positives).astype(int)
    logits = log_softmax(np.stack([np.zeros(len(scores)), scores], 1), 1)
    units = np.arange(len(scores)) if units is None else units
    return measures_with_intervals(Cases(logits, logits.argmax(1), labels, units))


@pytest.mark.parametrize("hits", [0, 1, 12, 19, 20])
def test_with_one_image_a_patient_a_share_has_the_exact_binomial_limits(hits):
    found = two_classes(np.repeat([1, -1], [hits, 60 - hits]), positives=20)["sensitivity", 1]
    assert found == pytest.approx((hits / 20, *stats.binomtest(hits, 20).proportion_ci()))


@pytest.mark.parametrize("count", [2, 5, 20, 100])
def test_a_swapped_pair_never_raises_a_lower_limit(count):
    perfect = np.linspace(3, -3, 2 * count)
    swapped = perfect.copy()
    swapped[[count - 1, count]] = perfect[[count, count - 1]]
    best, worse = two_classes(perfect, count), two_classes(swapped, count)
    for name in ("auroc", "average_precision", "sensitivity", "ppv", "f1"):
        assert worse[name, 1].low < best[name, 1].low < 1


def test_one_patient_gives_no_interval_and_two_give_a_wide_one_to_the_mean_too():
    scores = np.repeat([1, -1, -1], [80, 20, 2])
    two = two_classes(scores, positives=100)
    assert two["balanced_accuracy", None].low < (0.8 + two["specificity", 1].low) / 2 + 0.05
    one = two_classes(scores, positives=100, units=np.arange(102).clip(max=100))
    for key in (("specificity", 1), ("balanced_accuracy", None), ("auroc", None)):
        assert one[key].value == two[key].value and np.isnan(one[key][1:]).all()
    assert one["sensitivity", 1] == two["sensitivity", 1]


def test_a_missing_interval_is_explained(tmp_path, run):
    cache = clusters(tmp_path / "c.h5", (30, 30), groups=lambda p: p[:6] if "a-test" in p else p)
    adapters.fit(cache, tmp_path / "m.h5")
    ran = run("evaluate", tmp_path / "m.h5", cache.path, "-o", tmp_path / "e")
    assert "rest on fewer than 2 patients" in ran.err and "nan" not in ran.out
    rows = {(row["metric"], row["class"]): row for row in read_csv(tmp_path / "e/metrics.csv")}
    assert rows["sensitivity", "a"]["low"] == "" and rows["sensitivity", "b"]["low"] != ""


def test_the_command_scores_the_test_split_and_fit_agrees(cache, tmp_path, run):
    fitted = run("fit", cache, "-o", tmp_path / "m.h5", "--shots", 3).out
    assert "On the 18 test images" in fitted and "Labels left unused: 27." in fitted
    result = run("evaluate", tmp_path / "m.h5", cache, "-o", tmp_path / "e", "--positive", "RED")
    assert "the test split of 'colours' (18 images)" in result.out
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
        "not an evaluation's measures"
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
    with pytest.raises(FeatcacheError, match="Nothing is left to test on"):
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
        scores = [
            OwnScores(np.zeros(count), generator.normal(size=count), np.arange(count))
            for _ in range(1500)
        ]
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
    saved = {row["path"]: row["label"] for row in read_csv(tmp_path / "p.csv")}
    assert saved == dict(zip(found.paths, found.labels, strict=True))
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


def test_images_that_were_seen_only_unlabelled_are_scored_and_counted(flat, tmp_path):
    rows = [(f"{c}-{n}.png", c) for n in range(12) for c in COLOURS]
    few, every = (write_labels(tmp_path / f"{n}.csv", rows[:n]) for n in (9, 36))
    for method, in_pool in (("layer-ridge", False), ("layer-ridge-pool", True)):
        adapters.fit(flat, tmp_path / "m.h5", method=method, labels=few)
        found = adapters.evaluate(tmp_path / "m.h5", flat, labels=every)
        assert len(found.names) == 27
        assert ("saw 27 of the scored images without" in " ".join(found.notes)) == in_pool


def test_zero_shot_is_scored_on_the_images_that_a_fitted_model_is(cache, vit, tmp_path):
    for split in ("train", "test"):
        for label, colour in COLOURS.items():
            save(tmp_path / f"other/{split}/{label}/other-{split}-{label}.png", colour=colour)
    other = featcache.extract(tmp_path / "other", tmp_path / "other.h5", model=vit).output
    for method in ("zero-shot", "layer-ridge"):
        adapters.fit(cache, tmp_path / "m.h5", method=method)
        assert [len(adapters.evaluate(tmp_path / "m.h5", c).names) for c in (cache, other)] == [
            18,
            6,
        ]


def test_a_promise_counts_patients_and_not_their_slices(tmp_path):
    def patient(path):
        label, split, number = path.split("-")
        return f"{label}{split}{int(number) // 20}"

    cache = clusters(tmp_path / "c.h5", train=(100, 100), groups=patient)
    with pytest.raises(FeatcacheError, match=r"needs 19 patients.*'b' has 5"):
        adapters.fit(cache, sensitivity={"b": 0.95})
    adapters.fit(cache, tmp_path / "m.h5")
    with pytest.raises(FeatcacheError, match="needs 9 patients"):
        adapters.predict(tmp_path / "m.h5", cache, coverage=0.9)


def test_the_held_out_figures_are_those_of_the_threshold(tmp_path):
    cache = clusters(tmp_path / "c.h5", train=(200, 200), spread=6)
    plain, model = adapters.fit(cache), adapters.fit(cache, sensitivity={"b": 0.97})
    on_test = adapters.evaluate(model, cache).metrics["sensitivity", "a"]
    recalls = model.report.recalls
    assert (
        recalls["b"] >= 0.97
        and on_test.low < recalls["a"] < on_test.high < plain.report.recalls["a"]
    )
    assert model.report.held_out.metrics.balanced_accuracy == pytest.approx(
        np.mean([*recalls.values()])
    )


def test_calibration_error_is_the_classs_own_and_prevalence_is_named_as_its_cause(tmp_path, run):
    generator, labels = np.random.default_rng(0), np.repeat([0, 1, 0, 1], [150, 150, 1680, 320])
    features = 3 + generator.normal(size=(len(labels), 6)) + np.eye(6)[labels]
    splits = np.repeat(["train", "test"], [300, 2000])
    names = np.array(["no finding", "ill"])[labels]
    cache = featcache.from_arrays(tmp_path / "c.h5", features, labels=names, splits=splits)
    model = adapters.fit(cache, tmp_path / "m.h5")
    for positive in (None, "ill"):
        found = adapters.evaluate(model, cache, positive=positive)
        error = found.metrics["calibration_error", ""].value
        assert (
            error == pytest.approx(found.metrics["calibration_error", "ill"].value) and error > 0.15
        )
    assert "`prevalence=ill=0.16`" in found.notes[-1]

    options = "-o", tmp_path / "e", "--prevalence", "ill=0.16"
    assert "prevalence" not in run("evaluate", tmp_path / "m.h5", cache.path, *options).err
    rows = {(r["metric"], r["class"]): r["value"] for r in read_csv(tmp_path / "e/metrics.csv")}
    assert float(rows["calibration_error", ""]) < 0.05
    assert float(rows["auroc", ""]) == pytest.approx(found.metrics["auroc", ""].value, abs=1e-5)
    for share in ("nan", "inf", "0", "-0.1"):
        refused = run("evaluate", tmp_path / "m.h5", cache.path, *options[:3], f"ill={share}")
        assert "--prevalence must be between 0 and 1" in refused.err


def test_an_interruption_leaves_the_earlier_evaluation_whole(cache, tmp_path, monkeypatch):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*.*")}

    def interrupted(*_, **__):
        raise KeyboardInterrupt

    adapters.evaluate(adapters.fit(cache), cache, tmp_path)
    before = contents()
    monkeypatch.setattr("adapters.evaluation.page.rendered", interrupted)
    with pytest.raises(KeyboardInterrupt):
        adapters.evaluate(adapters.fit(cache, method="zero-shot"), cache, tmp_path)
    assert contents() == before


def test_scikit_learn_hands_the_patients_to_the_method_with_or_without_routing(tmp_path):
    def patient(path):
        return f"{path.rpartition('-')[0]}{int(path.rpartition('-')[2]) // 10}"

    cache = clusters(tmp_path / "c.h5", train=(100, 20), spread=4, groups=patient)
    X, y, groups = cache.arrays()
    told, blind = (
        adapters.FewShotClassifier().fit(X, y, g).predict_proba(X) for g in (groups, None)
    )
    assert not np.allclose(told, blind, atol=1e-3)
    found = adapters.FewShotClassifier(like=cache).fit(X, y).predict_proba(X)
    assert np.allclose(found, told, atol=1e-5)

    options = {"cv": GroupKFold(3), "method": "predict_proba"}
    by_cache = cross_val_predict(
        adapters.FewShotClassifier(like=cache), X, y, groups=groups, **options
    )
    with sklearn.config_context(enable_metadata_routing=True):
        routed = cross_val_predict(
            adapters.FewShotClassifier(), X, y, params={"groups": groups}, **options
        )
    assert np.allclose(by_cache, routed, atol=1e-5)


def test_a_class_with_no_label_is_in_no_set_and_has_no_prevalence(tmp_path, run):
    labels = ["a", "b"] * 20 + ["c"] * 4
    features = np.random.default_rng(0).normal(size=(44, 8)) + 2
    splits = ["train"] * 38 + ["test"] * 6
    cache = featcache.from_arrays(tmp_path / "c.h5", features, labels=labels, splits=splits)
    model = adapters.fit(cache, tmp_path / "m.h5")
    assert model.predict(cache, coverage=0.9).sets.any(0).tolist() == [True, True, False]
    with pytest.raises(FeatcacheError, match="never predicted"):
        model.predict(cache, prevalence={"c": 0.9})
    shown = " ".join(run("info", tmp_path / "m.h5").out.split())
    assert "no label of c" in shown and "on 38 images" in shown
