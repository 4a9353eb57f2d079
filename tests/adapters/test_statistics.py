import shutil
import subprocess
from dataclasses import MISSING, fields, replace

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
from adapters.study.tables import all_tables, dataset_tables, difference_tables, score_tables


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


def test_a_tie_is_not_bold_and_a_lead_is():
    steady, erratic = [0.60, 0.70, 0.80], [0.70, 0.62, 0.84]
    runs = runs_of("d", "steady", steady) + runs_of("d", "erratic", erratic)
    (tie,) = score_tables(Results(runs))
    assert not tie.best and "**" not in tie.as_markdown() and "textbf" not in tie.as_latex()
    # The two methods' own intervals overlap, but one is better on each draw.
    (lead,) = score_tables(Results(runs[:3] + runs_of("d", "better", [0.62, 0.72, 0.825])))
    assert lead.best == {(1, 1)} and "**72.2" in lead.as_markdown()


def test_a_lead_must_hold_against_every_method_and_needs_an_interval():
    first, near = runs_of("d", "first", [0.8, 0.81, 0.8]), runs_of("d", "near", [0.78, 0.79, 0.78])
    far_but_erratic = runs_of("d", "erratic", [0.3, 0.85, 0.6])
    assert score_tables(Results(first + near))[0].best == {(0, 1)}
    assert not score_tables(Results(first + near + far_but_erratic))[0].best
    assert not score_tables(Results(first[:1] + near[:1]))[0].best
    assert not score_tables(Results(first + runs_of("d", "same", [0.8, 0.81, 0.8])))[0].best


def test_with_unequal_seeds_the_shared_draws_decide():
    lucky_later = runs_of("d", "lucky", [0.50, 0.52, 0.51, 0.95, 0.99])
    results = Results(lucky_later + runs_of("d", "winner", [0.60, 0.63, 0.61]))
    assert score_tables(results)[0].best == {(1, 1)}
    assert "against winner" in difference_tables(results)[0].caption


def test_the_lowest_calibration_error_leads():
    runs = runs_of("d", "a", [0.2, 0.3, 0.25]) + runs_of("d", "b", [0.1, 0.21, 0.15])
    runs = [replace(run, calibration_error=run.balanced_accuracy) for run in runs]
    assert score_tables(Results(runs, "calibration_error"))[0].best == {(1, 1)}


def test_the_mean_is_that_of_its_row_even_with_unequal_seeds():
    runs = runs_of("x", "a", [0.2, 0.4]) + runs_of("y", "a", [0.5, 0.5, 0.8, 1.0])
    (table,) = dataset_tables(Results(runs))
    assert [cell.split()[0] for cell in table.rows[0]] == ["a", "30.0", "70.0", "50.0"]


def widest_tables():
    """The default five columns at their widest; and many data sets, all with long names."""
    runs = []
    for shots in (1, 2, 4, 8, 16):
        own = runs_of("d", "graph-adapter", [0.9, 1, 0.8]) + runs_of("d", "b", [0.1, 0.2, 0])
        runs += [replace(run, shots=shots) for run in own]
    for number in range(9):
        name = f"chest_radiographs_of_hospital_{number}"
        runs += runs_of(name, "layer-ridge+tune_layers=false, suggested labelling", [0.9, 1, 0.8])
    return all_tables(Results(runs))


def test_a_wide_table_is_cut_into_parts_that_lose_no_cell():
    for table in widest_tables():
        parts = table.parts(4)
        assert [cell for part in parts for cell in part.rows[0][1:]] == table.rows[0][1:]
        bold = {part.header[column] for part in parts for _, column in part.best}
        assert bold == {table.header[column] for _, column in table.best}
        assert all(len(part.header) <= 1 + 4 for part in parts)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="no pdflatex on PATH")
def test_the_latex_tables_fit_an_article(tmp_path):
    body = "\n\\clearpage\n".join(table.as_latex() for table in widest_tables())
    start = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    (tmp_path / "paper.tex").write_text(start + body + r"\end{document}")
    command = ["pdflatex", "-interaction=nonstopmode", "paper.tex"]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert "Output written" in said and "Overfull" not in said


def test_names_stay_text_in_latex_and_markdown():
    (table,) = score_tables(Results(runs_of(r"\input{x} 5% <b>", "a_b|c&d", [0.5, 0.7])))
    assert (
        r"\textbackslash{}input\{x\} 5\% \textless{}b" in table.as_latex()
        and r"a\_b\textbar{}c\&d" in table.as_latex()
    )
    assert r"| a\_b\|c\&d |" in table.as_markdown() and r"\<b\>" in table.as_markdown()
