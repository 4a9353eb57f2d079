"""The sentences that open report.html, and its methods paragraph."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import adapters
import featcache
from adapters.report.answer import answers
from adapters.report.protocol import methods_paragraph
from tests.support.caches import clusters

QUICK = {"method": "linear-probe,layer-ridge", "shots": [1, 2], "seeds": 3}


def answer_of(study):
    (paragraph,) = answers(study, study._record)
    return paragraph


def with_scores(study, by_method):
    study.runs = [
        replace(run, balanced_accuracy=by_method[run.method][run.seed])
        for run in study.runs
        if run.seed < len(by_method[run.method])
    ]
    return study


@pytest.mark.parametrize(
    ("ridge", "verdict", "holds"),
    [
        ([0.71, 0.82, 0.70], "layer-ridge leads, with", "excludes"),
        ([0.58, 0.82, 0.70], "no method leads clearly. layer-ridge is ahead, with", "includes"),
    ],
)
def test_the_answer_gives_the_leader_and_scipys_paired_interval(tmp_path, ridge, verdict, holds):
    probe = [0.6, 0.7, 0.6]
    study = adapters.adapt(clusters(tmp_path / "c.h5"), **QUICK)
    said = answer_of(with_scores(study, {"linear-probe": probe, "layer-ridge": ridge}))
    low, high = stats.ttest_rel(ridge, probe).confidence_interval()
    assert said.startswith(
        f"On c, at 2 shots, {verdict} a balanced accuracy of {100 * np.mean(ridge):.1f}%"
    )
    assert f"interval, {100 * low:.1f} to {100 * high:.1f}, {holds} zero" in said
    assert said.endswith("tested on 200 images from c. They come from its test split.")


def test_with_one_shared_seed_no_lead_is_claimed(tmp_path):
    study = adapters.adapt(clusters(tmp_path / "c.h5"), **QUICK)
    with_scores(study, {"linear-probe": [0.6, 0.99, 0.99], "layer-ridge": [0.7]})
    said = answer_of(study)
    assert "no method leads clearly" in said and "zero" not in said
    assert "On the 1 seed that they share, it is 10.0 points better than linear-probe" in said
    assert "3 for linear-probe and 1 for layer-ridge" in methods_paragraph(study, study._record)


@pytest.mark.parametrize(
    ("groups", "says"),
    [
        (None, "432 to 436 images from c. It has no splits, so they are all but those that"),
        (lambda path: path[0] + str(int(path.split("-")[2]).bit_length()), "groups differ in size"),
    ],
    ids=["no groups", "groups"],
)
def test_the_answer_says_why_the_count_of_test_images_varies(tmp_path, groups, says):
    said = answer_of(
        adapters.adapt(clusters(tmp_path / "c.h5", splits=False, groups=groups), **QUICK)
    )
    assert says in said and "count varies" in said


def test_the_target_and_the_rows_are_stated_wherever_a_score_is(tmp_path):
    features = np.random.default_rng(0).normal(size=(40, 8))
    paths = [f"{at}.png" for at in range(40)]
    cache = featcache.from_arrays(tmp_path / "c.h5", features, labels=["a", "b"] * 20, paths=paths)
    rows = [
        f"{path},{'FM'[at % 4 < 2]},{'PA' if at < 24 else 'AP'}" for at, path in enumerate(paths)
    ]
    (tmp_path / "l.csv").write_text("\n".join(["path,sex,view", *rows]))
    options = {"labels": tmp_path / "l.csv", "target": "sex", "where": {"view": ["PA"]}}
    adapters.adapt(cache, output=tmp_path / "out", report=False, **options, **QUICK)

    study = adapters.load_study(tmp_path / "out")
    title = "c, sex, where view=PA"
    assert answer_of(study).startswith(f"On {title},") and str(study).startswith(title)
    assert (tmp_path / "out/tables.tex").read_text().count(title) == 2
    assert study.figures()["c, sex"]["shots"].axes[0].get_title() == title
    said = methods_paragraph(study, study._record)
    assert "has 24 labelled images; the column sex was predicted" in said and "(F; M)" in said


def test_a_single_level_of_noise_is_named_in_the_answer_and_the_figure(tmp_path):
    study = adapters.adapt(clusters(tmp_path / "c.h5"), label_noise=0.125, **QUICK)
    assert "at 2 shots with 12.5% of the labels wrong" in answer_of(study)
    assert "12.5% of the labels wrong" in study.figures()["c"]["shots"].axes[0].get_title()
