"""`evaluate` with `folds`: nothing leaks into a fold's fit, and the figures are scikit-learn's."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import adapters
import featcache
from adapters.episodes.folds import deal_folds
from adapters.evaluation.sentences import answer
from featcache import FeatcacheError
from tests.support.clinic import clinic


@pytest.fixture
def study(tmp_path):
    return clinic(tmp_path / "c.h5")


def with_columns(predictions, cache):
    with featcache.Cache(cache) as opened:
        return predictions.merge(opened.table().drop(columns="label"), on="path")


def test_the_saved_predictions_give_scikit_learn_the_same_figures(study, tmp_path, run):
    ran = run("evaluate", study, "--folds", 5, "--positive", "ill", "-o", tmp_path / "e")
    assert ran.code == 0 and "5-fold cross-validation" in ran.out
    saved = with_columns(pd.read_csv(tmp_path / "e/predictions.csv"), study)
    assert len(saved) == 223 and saved.groupby("group").fold.nunique().max() == 1
    found = pd.read_csv(tmp_path / "e/metrics.csv")
    overall = found[found["class"].isna()].set_index("metric").value
    expected = {
        "auroc": metrics.roc_auc_score(saved.true == "ill", saved.p_ill),
        "balanced_accuracy": metrics.balanced_accuracy_score(saved.true, saved.label),
        "sensitivity": metrics.recall_score(saved.true, saved.label, pos_label="ill"),
    }
    assert overall[list(expected)].to_dict() == pytest.approx(expected, abs=1e-6)
    assert expected["auroc"] > 0.8
    assert found.set_index("metric")["class"]["positive"] == "ill"


def test_folds_spread_a_rare_class_and_keep_units_whole():
    units = np.repeat(np.arange(105), 1 + np.arange(105) % 7)
    labels = (units % 21 == 0).astype(int)  # five patients
    folds = deal_folds(labels, units, 5)
    assert len(set(zip(units, folds, strict=True))) == 105
    assert set(folds[labels == 1]) == set(range(5)) and np.ptp(np.bincount(folds)) <= 2


@pytest.mark.parametrize("method", ["layer-ridge", "layer-ridge-pool", "linear-probe"])
def test_features_that_show_only_the_patient_score_no_better_than_chance(method, tmp_path):
    cache = clinic(tmp_path / "c.h5", disease=0, patients=40)
    found = adapters.evaluate(cache, folds=5, method=method).metrics["auroc", ""]
    assert found.low < 0.5 and found.value < 0.7


def test_a_fold_is_what_fit_gives_without_it_with_the_threshold_too(study, tmp_path):
    promise = {"ill": 0.9}
    found = adapters.evaluate(study, folds=3, sensitivity=promise)
    saved = found.to_frame("predictions")
    is_tested = (saved.fold == "2").to_numpy()
    splits = pd.DataFrame({"path": saved.path, "split": np.where(is_tested, "test", "train")})
    splits.to_csv(tmp_path / "s.csv", index=False)
    model = adapters.fit(study, labels=tmp_path / "s.csv", sensitivity=promise)
    alone = adapters.evaluate(model, study, labels=tmp_path / "s.csv").to_frame("predictions")
    assert list(alone.label) == list(saved.label[is_tested])
    assert list(alone.p_ill) == pytest.approx(list(saved.p_ill[is_tested]), abs=1e-5)
    cuts = [rule.threshold.log_odds for rule in found.scored.rules]
    assert cuts[1] == pytest.approx(model.rule.threshold.log_odds) and len(set(cuts)) == 3


def test_a_folds_own_labels_do_not_reach_its_fit(study, tmp_path):
    options = {"folds": "site", "sensitivity": {"ill": 0.9}}
    before = with_columns(adapters.evaluate(study, **options).to_frame("predictions"), study)
    north = before[before.site == "north"]
    swapped = north.assign(label=north.true.map({"ill": "well", "well": "ill"}))
    swapped[["path", "label"]].to_csv(tmp_path / "l.csv", index=False)
    after = adapters.evaluate(study, labels=tmp_path / "l.csv", **options).to_frame("predictions")
    assert list(after.label[north.index]) == list(north.label)
    assert list(after.p_ill[north.index]) == list(north.p_ill)
    assert list(after.p_ill) != list(before.p_ill)


def test_an_export_gives_the_same_folds_and_figures(study, tmp_path):
    exported = featcache.export(study, tmp_path / "x.h5", key=tmp_path / "key.csv")
    own, shared = (adapters.evaluate(each, folds=5) for each in (study, exported))
    code_of = pd.read_csv(tmp_path / "key.csv", dtype=str).iloc[:, :2].set_index("path").iloc[:, 0]
    fold_of = shared.to_frame("predictions").set_index("path").fold
    saved = own.to_frame("predictions")
    assert list(fold_of[code_of[saved.path]]) == list(saved.fold)
    assert shared.metrics["auroc", ""] == pytest.approx(own.metrics["auroc", ""], abs=1e-4)


def test_leaving_out_each_site_shows_a_model_that_reads_only_the_site(tmp_path, run):
    cache = clinic(tmp_path / "c.h5", disease=0, site=6, confounded=True, patients=240)
    assert adapters.evaluate(cache, folds=5).metrics["auroc", ""].low > 0.65
    ran = run("evaluate", cache, "--folds", "site", "-o", tmp_path / "e")
    assert ran.out.startswith("Each site was left out in turn") and "biases the AUROC" in ran.err
    saved = with_columns(pd.read_csv(tmp_path / "e/predictions.csv"), cache)
    assert list(saved.fold) == list(saved.site)
    sites = pd.read_csv(tmp_path / "e/subgroups.csv").query(
        "metric == 'auroc' and `class` == 'ill'"
    )
    for site in sites.itertuples():
        own = saved[saved.site == site.level]
        assert site.value == pytest.approx(
            metrics.roc_auc_score(own.true == "ill", own.p_ill), 1e-4
        )
        assert site.low < 0.5 < site.high and site.patients == 80
    assert len(sites) == 3


def test_a_patient_of_two_sites_and_an_image_of_none_are_not_trained_on(tmp_path):
    """Each patient is at both sites, but for eight whose site is unknown. No one is left to learn from."""
    patient = np.arange(48) // 2
    cache = featcache.from_arrays(
        tmp_path / "c.h5",
        np.random.default_rng(0).normal(size=(48, 8)),
        labels=patient % 2,
        groups=patient,
        columns={"site": np.where(patient < 8, np.tile(["", "#N/A"], 24), np.tile(["a", "b"], 24))},
    ).path
    with pytest.raises(FeatcacheError, match="Without site 'a'"):
        adapters.evaluate(cache, folds="site")


def test_methods_are_compared_on_the_same_folds(study, tmp_path, run):
    methods = "layer-ridge,linear-probe"
    ran = run("evaluate", study, "--folds", 5, "--method", methods, "-o", tmp_path / "e")
    assert "layer-ridge less linear-probe" in ran.out and "the paired interval" in ran.out
    saved = pd.read_csv(tmp_path / "e/predictions-by-method.csv")
    first, second = (saved[saved.method == name] for name in methods.split(","))
    assert list(first.fold) == list(second.fold) and list(first.path) == list(second.path)
    gap = pd.read_csv(tmp_path / "e/differences.csv").set_index("metric").loc["balanced_accuracy"]
    scores = [metrics.balanced_accuracy_score(each.true, each.label) for each in (first, second)]
    assert gap.value == pytest.approx(scores[0] - scores[1], abs=1e-6)
    assert gap.low < gap.value < gap.high


def test_a_second_run_leaves_no_file_of_the_first(study, tmp_path):
    folder = tmp_path / "e"
    adapters.evaluate(study, output=folder, folds=3, by="sex", method="layer-ridge,linear-probe")
    assert (folder / "differences.csv").exists() and list(folder.glob("figures/*subgroups*"))
    for each in (folder, tmp_path / "fresh"):
        adapters.evaluate(study, output=each, folds=3)
    again, fresh = ({p.relative_to(f) for p in f.rglob("*")} for f in (folder, tmp_path / "fresh"))
    assert again == fresh


def test_with_nothing_to_test_on_evaluate_points_to_folds(study, tmp_path, run):
    adapters.fit(study, tmp_path / "m.h5")
    assert "--folds 5" in run("evaluate", tmp_path / "m.h5", study, "-o", tmp_path / "e").err


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"folds": 1}, "folds"),
        ({"folds": 2.5}, "folds"),
        ({"folds": 91}, "has labels for 90"),
        ({"folds": "hospital"}, "no column 'hospital'"),
        ({"folds": "site", "where": "site=west"}, "have 1"),
        ({"folds": "label"}, "needs two classes"),
        ({"folds": 5, "by": "colour"}, "no column 'colour'"),
        ({"folds": 5, "separate_patients": True}, "does nothing"),
        ({}, "a cache alone"),
    ],
)
def test_what_cannot_be_cross_validated_is_refused(options, says, study):
    with pytest.raises(FeatcacheError, match=says):
        adapters.evaluate(study, **options)


def test_images_with_no_patient_are_counted_and_the_promise_is_qualified(tmp_path):
    groups = [f"p{row // 2}" if row < 10 else "" for row in range(223)]
    found = adapters.evaluate(clinic(tmp_path / "c.h5", groups=groups), output=tmp_path, folds=5)
    page = found.page.read_text()
    assert "of at most 218 patients" in page and "where the patient was known" in page
    assert "213 of the scored images have no group" in page


def test_a_column_to_group_by_is_never_guessed_to_be_the_labels(study, tmp_path):
    saved = with_columns(adapters.evaluate(study, folds=3).to_frame("predictions"), study)
    saved.assign(category=saved.sex)[["path", "category"]].to_csv(tmp_path / "l.csv", index=False)
    options = {"folds": 3, "by": "category", "labels": tmp_path / "l.csv"}
    with pytest.raises(FeatcacheError, match=r"`columns\.label=none`"):
        adapters.evaluate(study, **options)
    found = adapters.evaluate(study, columns=featcache.Columns(label="none"), **options)
    assert found.classes == ["ill", "well"] and [s.level for s in found.subgroups] == ["F", "M"]


def test_a_class_of_one_site_may_have_a_prevalence(study, tmp_path):
    (tmp_path / "l.csv").write_text("path,label\n0-0,rare\n3-6,rare\n6-13,rare\n")
    options = {"folds": "site", "labels": tmp_path / "l.csv", "prevalence": {"rare": 0.1}}
    found = adapters.evaluate(study, **options)
    assert found.metrics["sensitivity", "rare"].value == 0
    assert any("never predicts it" in note for note in found.notes)


def test_a_site_that_falls_short_of_the_promise_is_named(tmp_path):
    site = np.repeat(["a", "b", "c", "d"], [150, 150, 150, 40])
    is_ill = np.arange(490) % 2
    features = np.random.default_rng(0).normal(size=(490, 8)) + 3
    features[:, 0] += 5 * is_ill * (site != "d")
    cache = featcache.from_arrays(
        tmp_path / "c.h5", features, labels=is_ill, columns={"site": site}
    )
    said = answer(adapters.evaluate(cache, folds="site", sensitivity={"1": 0.8}))
    assert said[3].startswith("It is clearly below that for site d, at") and ";" not in said[3]
