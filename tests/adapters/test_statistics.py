from dataclasses import MISSING, fields

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics

from adapters import Adapter
from adapters.scores.metrics import Answers, measure
from adapters.study.results import ALL_SETS, Cell, Results, Run
from adapters.study.tables import difference_tables, score_tables


def runs_of(dataset, method, scores, modality=""):
    blank = dict.fromkeys((field.name for field in fields(Run) if field.default is MISSING), 0)
    known = {"dataset": dataset, "method": method, "shots": 4, "modality": modality}
    return [
        Run(**blank | known | {"seed": s, "draw": str(s), "balanced_accuracy": v})
        for s, v in enumerate(scores)
    ]


@given(st.integers(2, 6), st.integers(0, 999))
def test_the_measures_are_scikit_learns(classes, seed):
    generator = np.random.default_rng(seed)
    labels = np.concatenate([np.arange(classes), generator.integers(0, classes, 40) // 2])
    scores = (
        torch.tensor(generator.integers(0, 3, (len(labels), classes)))
        .double()
        .log_softmax(1)
        .numpy()
        .round(9)
    )
    found, predicted = measure(scores, Answers.of(scores, labels)), scores.argmax(1)
    assert found.accuracy == pytest.approx(metrics.accuracy_score(labels, predicted))
    assert found.balanced_accuracy == pytest.approx(
        metrics.balanced_accuracy_score(labels, predicted)
    )
    assert found.macro_f1 == pytest.approx(metrics.f1_score(labels, predicted, average="macro"))
    assert found.auroc == pytest.approx(metrics.roc_auc_score(np.eye(classes)[labels], scores))


def test_calibration_error_is_the_weighted_gap_in_each_bin():
    scores = np.log([[0.9, 0.1], [0.9, 0.1], [0.3, 0.7], [1, 1e-30]])
    found = measure(scores, Answers.of(scores, np.array([0, 1, 1, 0])))
    assert found.calibration_error == pytest.approx((2 * 0.4 + 0.3 + 0) / 4)


def test_confident_images_still_rank():
    found = Adapter().log_probabilities(torch.tensor([[30.0, 0], [40.0, 0], [1.0, 2]]))
    assert found[0, 0] < found[1, 0] < 0 and torch.allclose(found.exp().sum(1), torch.ones(3))


def test_intervals_and_paired_differences_are_scipys():
    first, second = [0.61, 0.72, 0.55, 0.80], [0.60, 0.69, 0.56, 0.75]
    results = Results(runs_of("d", "a", first) + runs_of("d", "b", second))
    for estimate, test in (
        (results.summary()[Cell("d", 0, 4, "a")], stats.ttest_1samp(first, 0)),
        (results.differences()[Cell("d", 0, 4, "a"), "b"], stats.ttest_rel(first, second)),
    ):
        assert (
            estimate.mean - estimate.interval,
            estimate.mean + estimate.interval,
        ) == pytest.approx(test.confidence_interval())
    assert difference_tables(results)[0].rows == [["b", "-2.0 ± 4.1"]]


def test_means_over_sets_and_modalities_hold_only_what_every_member_ran():
    runs = runs_of("x1", "a", [0.2, 0.4], "x-ray") + runs_of("x2", "a", [0.4, 0.6], "x-ray")
    runs += runs_of("m", "a", [0.9, 0.8], "mri") + runs_of("m", "b", [1, 1], "mri")
    means = {
        (cell.dataset, cell.method): found.mean for cell, found in Results(runs).summary().items()
    }
    assert means[ALL_SETS, "a"] == pytest.approx(0.55) and means[
        "mean of x-ray sets", "a"
    ] == pytest.approx(0.4)
    assert (ALL_SETS, "b") not in means


def test_names_stay_text_in_latex_and_markdown():
    (table,) = score_tables(Results(runs_of(r"\input{x} 5% <b>", "a_b|c&d", [0.5, 0.7])))
    assert (
        r"\textbackslash{}input\{x\} 5\% \textless{}b" in table.as_latex()
        and r"a\_b\textbar{}c\&d" in table.as_latex()
    )
    assert r"| a\_b\|c\&d |" in table.as_markdown() and r"\<b\>" in table.as_markdown()
