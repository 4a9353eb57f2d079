"""The closed-form parts of the baselines, against their formulas."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch.nn.functional import normalize

from adapters.episodes.synthetic import SyntheticSet
from adapters.methods.ape import Ape
from adapters.methods.gda import Gda
from adapters.methods.graph_adapter import propagate
from adapters.methods.ldc import four_levels
from adapters.methods.linear_probe import LinearProbe
from adapters.methods.proker import ProKeR
from adapters.methods.search import best_of
from adapters.methods.tip_adapter import TipAdapter


def unit(values):
    return normalize(values.double(), dim=-1)


@pytest.fixture
def example():
    data = SyntheticSet(3)
    task = data.task([4, 4, 4], TipAdapter.needs, views=3, validation=True)
    return task, data.images([3] * 3)[0]


def test_tip_adapter_takes_the_first_best_point_of_the_authors_grid(example):
    task, query = example
    misled = replace(task.validation, labels=(task.validation.labels + 1) % 3)
    task = replace(task, labels=(task.labels + 1) % 3, validation=misled)
    keys, text, values = (
        unit(task.support.views().mean(1)),
        task.prompts.classifier().double(),
        task.one_hot().double(),
    )

    def logits(features, alpha, beta):
        return (
            100 * unit(features["embedding"]) @ text.T
            + alpha * (-beta * (1 - unit(features["embedding"]) @ keys.T)).exp() @ values
        )

    grid = [(0.1 + j * 9.9 / 20, 0.1 + i * 11.9 / 200) for i in range(200) for j in range(20)]
    best = max(
        grid,
        key=lambda point: (
            logits(task.validation.features, *point).argmax(1) == task.validation.labels
        ).sum(),
    )
    fitted = TipAdapter().fit(task)
    assert (fitted.alpha_, fitted.beta_) == pytest.approx(best) and best != grid[0]
    assert torch.allclose(fitted.logits(query).double(), logits(query, *best), atol=1e-3)


def test_a_large_class_gets_no_larger_a_share_of_the_cache():
    task = SyntheticSet(2).task([20, 2], TipAdapter.needs)
    for reweighting in (False, True):
        values = TipAdapter(reweighting=reweighting).fit(task).values_
        assert values[task.labels == 0].sum() == pytest.approx(
            float(values[task.labels == 1].sum())
        )


def test_ape_is_as_written(example):
    task, query = example
    fitted = Ape(channels=0.5).fit(replace(task, validation=None))
    keys, text = (
        unit(task.support.views().mean(1)),
        task.prompts.classifier("templates", "descriptions").double(),
    )
    members = [torch.cat([text[c, None], keys[task.labels == c]]) for c in range(3)]
    products = [
        a * b for c in range(3) for d in range(3) if c != d for a in members[c] for b in members[d]
    ]
    channels = (-0.7 * torch.stack(products).mean(0) + 0.3 * text.var(0)).topk(16).indices
    cut_keys, cut_query = unit(keys[:, channels]), unit(query["embedding"][:, channels])
    right = (cut_keys @ unit(text[:, channels]).T).softmax(1)[range(12), task.labels]
    omega = (0.1 * ((1 + 1e-6) / (right + 1e-6)).log2()).exp()
    cached = (
        omega * (-fitted.beta_ * (1 - cut_query @ cut_keys.T)).exp()
    ) @ task.one_hot().double()
    assert torch.allclose(
        fitted.logits(query).double(),
        100 * unit(query["embedding"]) @ text.T + fitted.alpha_ * cached,
        atol=1e-3,
    )


@pytest.mark.parametrize("validation", [False, True])
def test_proker_is_lambda_times_the_textbook_solution(example, validation):
    task, query = example
    fitted = ProKeR().fit(task if validation else replace(task, validation=None))
    beta, ridge = (fitted.notes_["beta"], fitted.notes_["ridge"]) if validation else (1.5, 0.05)
    rows, text, queries = (
        unit(task.support.views()).flatten(0, 1),
        task.prompts.classifier().double(),
        unit(query["embedding"]),
    )
    residual = task.one_hot().repeat_interleave(3, 0) - rows @ text.T
    gains = ridge * torch.linalg.solve(
        (-beta * (1 - rows @ rows.T)).exp() + ridge * torch.eye(36), residual
    )
    assert torch.allclose(
        fitted.logits(query).double(),
        queries @ text.T + (-beta * (1 - queries @ rows.T)).exp() @ gains,
        atol=1e-4,
    )


def test_proker_weighs_unequal_classes_alike_in_its_fit_and_its_search():
    task = SyntheticSet(2).task([3, 9], ProKeR.needs, validation=True)
    fitted, rows = (
        ProKeR(betas=1, ridges=1, least_ridge=0.3).fit(task),
        task.support.unit().double(),
    )
    text, queries = task.prompts.classifier().double(), task.validation.features.unit().double()
    residual, weights = task.one_hot() - rows @ text.T, task.balance.double()
    kernel = (-0.5 * (1 - rows @ rows.T)).exp()
    gains = 0.3 * torch.linalg.solve(kernel + torch.diag(0.3 / weights), residual)
    expected = queries @ text.T + (-0.5 * (1 - queries @ rows.T)).exp() @ gains
    ((_, searched),) = fitted._grid(rows @ rows.T, residual, weights, task.validation)
    assert torch.allclose(fitted.logits(task.validation.features).double(), expected, atol=1e-5)
    assert torch.allclose(searched, expected, atol=1e-5)


def test_gda_is_as_written(example):
    task, query = example
    rows, labels = unit(task.support.views()).flatten(0, 1), task.labels.repeat_interleave(3)
    means = torch.stack([rows[labels == c].mean(0) for c in range(3)])
    covariance = (rows - means[labels]).T.cov()
    precision = 32 * torch.linalg.pinv(35 * covariance + covariance.trace() * torch.eye(32))
    queries = unit(query["embedding"])
    expected = (
        100 * queries @ task.prompts.classifier().double().T
        + queries @ precision @ means.T
        - (means @ precision * means).sum(1) / 2
    )
    assert torch.allclose(
        Gda().fit(replace(task, validation=None)).logits(query).double(), expected, atol=1e-2
    )


@pytest.mark.parametrize("classes", [2, 3])
def test_the_linear_probe_gives_scikit_learns_probabilities(classes):
    task = SyntheticSet(classes).task([5] * classes, LinearProbe.needs, validation=True)
    fitted, rows = LinearProbe().fit(task), task.support["embedding"].double().numpy()
    expected = (
        LogisticRegression(C=fitted.notes_["c"], max_iter=1000)
        .fit(rows, task.labels)
        .predict_proba(rows)
    )
    assert np.allclose(fitted.logits(task.support).softmax(1), expected, atol=1e-4)


def test_graph_propagation_is_the_first_row_of_each_classs_graph():
    text, nodes = torch.randn(2, 5, 8, generator=torch.Generator().manual_seed(0))
    for c in range(5):
        stacked = torch.cat([text[c, None], nodes])
        links = (unit(stacked) @ unit(stacked).T).clamp(min=0).float() + torch.eye(6)
        scale = torch.diag(links.sum(1) ** -0.5)
        assert torch.allclose(
            propagate(text, nodes)[c], (scale @ links @ scale @ stacked)[0], atol=1e-5
        )


def test_ldc_reads_a_resnets_stages_and_a_vits_later_blocks():
    resnet = {
        f"block{n:02d}/mean": w
        for n, w in enumerate([256] * 3 + [512] * 4 + [1024] * 6 + [2048] * 3, 1)
    }
    vit = {f"block{n:02d}/{kind}": 768 for n in range(1, 13) for kind in ("cls", "mean")}
    assert four_levels(resnet)[0] == [f"block{n:02d}/mean" for n in (3, 7, 13, 16)]
    assert four_levels(vit)[0] == [f"block{n:02d}/mean" for n in (6, 8, 10, 12)]


def test_the_search_counts_a_rare_class_as_much_as_a_common_one():
    labels, guess = torch.tensor([0, 0, 0, 0, 0, 1]), torch.eye(2)
    candidates = [
        ("majority", guess[[0] * 6]),
        ("both", guess[[0, 0, 0, 1, 1, 1]]),
        ("later", guess[[0, 0, 0, 1, 1, 1]]),
    ]
    assert best_of(candidates, labels) == "both"
