"""`by`, and the check for columns that give the target away."""

import re
import shlex

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import adapters
import featcache
from adapters.evaluation.sentences import answer
from adapters.scores.levels import Levels
from adapters.scores.shortcuts import auroc_within
from tests.support.clinic import clinic


def levels_of(*cells):
    found = Levels.of(np.array(cells, object))
    return [found.names[at] for at in found.of_row]


def test_numbers_are_binned_but_grades_are_not_and_no_cell_is_lost():
    assert levels_of("1", "2.0", "2", "f", "F", "") == ["1", "2", "2", "F", "F", "(empty)"]
    assert levels_of("#N/A", "NA", "2,5", "2.5", "1,500", "1.5") == [
        *("(empty)", "NA", "2,5", "2,5", "1,500", "1.5")
    ]
    ages = levels_of(*map(str, range(21, 29)), ">89")
    assert ages == [*np.repeat(["21 to 22", "23 to 24", "25 to 26", "27 to 28"], 2), ">89"]


def test_each_level_has_scikit_learns_figures_and_its_own_counts(tmp_path):
    cache = clinic(tmp_path / "c.h5")
    found = adapters.evaluate(cache, folds=5, by="sex,AGE", positive="ill")
    with featcache.Cache(cache) as opened:
        saved = found.to_frame("predictions").merge(opened.table().drop(columns="label"), on="path")
    assert [each.column for each in found.subgroups] == ["sex"] * 2 + ["age"] * 4
    for each in found.subgroups:
        if each.column == "sex":
            own = saved[saved.sex == each.level]
        else:
            own = saved[saved.age.astype(int).between(*map(int, each.level.split(" to ")))]
        assert (each.cases, each.patients) == (len(own), own.group.nunique())
        expected = metrics.roc_auc_score(own.true == "ill", own.p_ill)
        assert each.metrics["auroc", ""].value == pytest.approx(expected)


def test_a_small_level_says_so_and_is_not_ranked(tmp_path):
    found = adapters.evaluate(clinic(tmp_path / "c.h5"), folds=5, by="ward")
    assert {each.level: each.too_few for each in found.subgroups} == {"annex": True, "main": False}
    assert re.fullmatch(
        r"By ward, the AUROC is known only for main, at .*\. "
        r"Too few cases of some class to rank ward 'annex'\.",
        answer(found)[-1],
    )


def test_a_patient_in_two_levels_is_counted_once(tmp_path):
    cache = clinic(tmp_path / "c.h5", columns={"view": ["AP", "AP", "PA"] * 74 + ["AP"]})
    found = adapters.evaluate(cache, folds=5, by="view", per="group")
    assert [each.level for each in found.subgroups] == ["AP", "PA", "(mixed)"]
    assert sum(each.cases for each in found.subgroups) == 90


def test_the_auroc_within_levels_counts_only_their_own_pairs():
    generator = np.random.default_rng(0)
    scores, positive = generator.integers(9, size=60), generator.random(60) < 0.4
    level = generator.integers(4, size=60)
    is_pair = positive[:, None] & ~positive & (level[:, None] == level)
    wins = (1 + np.sign(scores[:, None] - scores)) / 2
    found = auroc_within(scores, positive, Levels(list("abcd"), level))
    assert found == pytest.approx(wins[is_pair].mean())


@pytest.mark.parametrize("command", ["fit -o m.h5", "evaluate --folds 5 -o e"])
def test_a_shortcut_is_named_unasked_with_a_command_that_tests_it(
    command, tmp_path, run, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    cache = clinic(tmp_path / "a study.h5", disease=0, site=6, confounded=True, patients=240)
    ran = run(*command.split(), cache, "--where", "ward=main")
    (said,) = [line for line in ran.err.splitlines() if "gives the target away" in line]
    assert "'site'" in said
    program, *words = shlex.split(said.partition("Test it: ")[2])
    tested = run(*words)
    assert program == "featcache" and tested.out.startswith("Each site was left out")
    assert "ward=main" in tested.out and "gives the target away" not in tested.err


def test_a_shortcuts_figures_tell_the_site_from_the_disease(tmp_path):
    options = {"site": 6, "confounded": True, "patients": 240}
    reads_site, reads_disease = (
        adapters.evaluate(clinic(tmp_path / "c.h5", disease, **options), folds=5).shortcuts[0]
        for disease in (0, 3)
    )
    assert reads_site.column == reads_disease.column == "site" and reads_site.alone > 0.75
    assert reads_site.within < 0.6 and reads_site.overall > 0.75 and reads_disease.within > 0.9


def test_unrelated_columns_and_the_labels_own_are_no_shortcuts(tmp_path):
    cache = clinic(tmp_path / "c.h5")
    with featcache.Cache(cache) as opened:
        table = opened.table()
    pd.DataFrame({"path": table.path, "dx": table.label}).to_csv(tmp_path / "l.csv", index=False)
    for target in (None, "dx"):
        found = adapters.evaluate(cache, folds=5, labels=tmp_path / "l.csv", target=target)
        assert {each.column: each.flagged for each in found.shortcuts} == dict.fromkeys(
            ["site", "sex", "age", "ward"], False
        )


def test_of_many_classes_a_shortcut_names_the_one_that_it_gives_away(tmp_path):
    labels = np.array(list("abcd"))[np.arange(200) % 4]
    features = np.random.default_rng(0).normal(size=(200, 8)) + 3
    columns = {"scanner": np.where(labels == "d", "x", "y")}
    cache = featcache.from_arrays(tmp_path / "c.h5", features, labels=labels, columns=columns)
    means, own = (adapters.evaluate(cache, folds=5, positive=p).shortcuts[0] for p in (None, "d"))
    assert "AUROC of 1.00 for 'd'. As a mean over the classes it has 0.75" in means.sentence()
    assert own.alone == 1 and own.within is None and own.flagged
