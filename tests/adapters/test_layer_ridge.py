from dataclasses import replace

import numpy as np
import pytest
import torch

from adapters.episodes.features import Features
from adapters.episodes.synthetic import SyntheticSet
from adapters.methods.class_bias import fit_temperature
from adapters.methods.held_out import held_out_folds
from adapters.methods.layer_ridge import pilot, solvers
from adapters.methods.layer_ridge.method import LayerRidge
from adapters.methods.layer_ridge.solvers import Design, FeatureSolver, KernelSolver


def accuracy(adapter, features, labels):
    return float((adapter.logits(features).argmax(1) == labels).float().mean())


def unit(values):
    values = np.asarray(values, float)
    return values / np.linalg.norm(values, axis=-1, keepdims=True)


@pytest.mark.parametrize("solver", [KernelSolver, FeatureSolver])
@pytest.mark.parametrize("rows_at_once", [2048, 4], ids=["small groups", "groups past a block"])
def test_both_solvers_give_the_ridge_and_its_refits_without_each_group(
    solver, rows_at_once, monkeypatch
):
    monkeypatch.setattr(solvers, "ROWS_AT_ONCE", rows_at_once)
    generator = torch.Generator().manual_seed(0)
    rows, targets = (
        torch.randn(12, 2, 7, generator=generator),
        torch.randn(24, 3, generator=generator),
    )
    weights, groups = (
        torch.rand(12, generator=generator) + 0.5,
        torch.tensor([0, 1, 1, 2, 3, 3, 3, 4, 0, 5, 3, 7]),
    )
    found = solver(Design(lambda images: rows[images].flatten(0, 1), 7, 2, weights, groups), 0.3)

    def ridge(kept):
        x, s = rows.flatten(0, 1), (weights * kept).repeat_interleave(2)[:, None] / 2
        return torch.linalg.solve(x.T @ (s * x) + 0.3 * torch.eye(7), x.T @ (s * targets))

    assert torch.allclose(found.weights(targets), ridge(1), atol=1e-4)
    refits = [targets[2 * at] - rows[at, 0] @ ridge(groups != groups[at]) for at in range(12)]
    assert torch.allclose(found.left_out(targets), torch.stack(refits), atol=1e-3)


@pytest.mark.parametrize("counts", [[2, 5, 3], [150, 160, 20]], ids=["kernel form", "feature form"])
def test_the_logits_are_the_documented_kernel_ridge(counts):
    data = SyntheticSet(3)
    task, (query, _) = data.task(counts, LayerRidge.needs), data.images([3] * 3)
    fitted = LayerRidge(robust=False).fit(task)
    balance, bands = task.balance.double().numpy(), [[1], [2, 3], [4], [5, 6]]
    taps = [
        [f"block{n:02d}/{kind}" for n in band for kind in ("cls", "mean")] for band in bands
    ] + [["embedding"]]

    def standardised(images, tap):
        mean = np.average(unit(task.support[tap]), 0, balance)
        variance = np.average((unit(task.support[tap]) - mean) ** 2, 0, balance)
        return unit((unit(images[tap]) - mean) / np.sqrt(0.75 * variance + 0.25 * variance.mean()))

    def kernel(images):
        cosines = [
            np.mean([standardised(images, t) @ standardised(task.support, t).T for t in band], 0)
            for band in taps
        ]
        return 1 + np.tensordot(fitted.band_weights_, cosines, 1)

    def prior(images):
        templates, described = (
            task.prompts.classifier(n).double().numpy() for n in ("templates", "descriptions")
        )
        centred = unit(images["embedding"]) - np.average(
            unit(task.support["embedding"]), 0, balance
        )
        odds = np.exp(50 * unit(images["embedding"]) @ templates.T)
        total = fitted.prior_weights_[0] * 10 * centred @ (templates + described).T / 2
        total += fitted.prior_weights_[1] * odds / odds.sum(1, keepdims=True)
        return total - total.mean(1, keepdims=True)

    system = kernel(task.support) + np.diag(fitted.notes_["ridge"] / balance)
    duals = np.linalg.solve(system, np.eye(3)[task.labels] - 1 / 3 - prior(task.support))
    assert np.allclose(fitted.logits(query), prior(query) + kernel(query) @ duals, atol=2e-3)


def test_wrong_labels_are_named_and_resisted():
    data = SyntheticSet(4)
    task, (query, labels) = data.task([12] * 4, LayerRidge.needs), data.images([50] * 4)
    assert LayerRidge().fit(task).suspects() == []
    wrong = task.labels.clone()
    wrong[:10] = (wrong[:10] + torch.arange(10) % 3 + 1) % 4
    robust, trusting = (
        LayerRidge(robust=r, ridge=0.1).fit(replace(task, labels=wrong)) for r in (True, False)
    )
    assert {at: other for at, other, _ in robust.suspects()} == dict(
        enumerate(task.labels[:10].tolist())
    )
    assert accuracy(robust, query, labels) > accuracy(trusting, query, labels)


def test_the_priors_weight_follows_how_good_the_text_is():
    task = SyntheticSet(8).task([2] * 8, LayerRidge.needs)
    right, misled = (
        LayerRidge().fit(t).prior_weights_
        for t in (task, replace(task, labels=(task.labels + 1) % 8))
    )
    assert sum(right) > 2 * sum(misled) and min(misled) >= 0


def test_weight_moves_to_the_layers_that_carry_the_classes():
    task = SyntheticSet(6).task([10] * 6, LayerRidge.needs)
    generator = torch.Generator().manual_seed(0)
    taps = {
        t: task.support[t] if t.startswith("block01") else torch.randn(60, w, generator=generator)
        for t, w in task.support.taps.items()
    }
    weights = LayerRidge().fit(replace(task, support=Features.of(taps))).band_weights_
    assert weights[0] == max(weights) > 0.3


def test_dead_channels_and_constant_layers_give_finite_logits():
    task = SyntheticSet(2).task([3, 3], LayerRidge.needs)
    taps = {tap: task.support[tap].clone() for tap in task.support.taps}
    taps["block02/cls"][:, :9], taps["block03/cls"][:] = 0, 1
    support = Features.of(taps)
    assert accuracy(LayerRidge().fit(replace(task, support=support)), support, task.labels) == 1


def test_a_large_support_is_tuned_on_a_balanced_sample(monkeypatch):
    monkeypatch.setattr(pilot, "PILOT_IMAGES", 24)
    data = SyntheticSet(5)
    task = data.task([40, 9, 9, 9, 30], LayerRidge.needs)
    assert sorted(task.labels[pilot.pilot_images(task)].bincount(minlength=5).tolist()) == [
        0,
        0,
        8,
        8,
        8,
    ]
    assert accuracy(LayerRidge().fit(task), *data.images([10] * 5)) == 1


def test_a_fold_is_one_group_of_each_class_and_never_a_classs_only_one():
    labels, groups = torch.tensor([0, 0, 0, 1, 1, 2, 2]), torch.tensor([0, 0, 1, 2, 3, 4, 4])
    folds, known = held_out_folds(labels, groups)
    assert folds.tolist() == [0, 0, 1, 0, 1, 2, 2] and known.tolist() == [True] * 5 + [False] * 2


def test_the_temperature_is_recovered_and_stays_finite_on_a_perfect_support():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(20_000, 4, generator=generator)
    labels = torch.multinomial((logits / 0.4).softmax(1), 1, generator=generator)[:, 0]
    assert fit_temperature(logits, labels) == pytest.approx(0.4, rel=0.05)
    temperature = fit_temperature(torch.eye(2).repeat(4, 1), torch.tensor([0, 1] * 4))
    assert torch.tensor(1 / temperature).sigmoid() == pytest.approx(0.9, abs=0.01)
