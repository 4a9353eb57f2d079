from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.datasets import make_blobs
from sklearn.preprocessing import scale

import featcache
from adapters.episodes.features import Features
from adapters.episodes.synthetic import SyntheticSet
from adapters.episodes.task import Prompts, Task
from adapters.methods.calibration import fit_calibrated
from adapters.methods.class_bias import fit_temperature
from adapters.methods.held_out import held_out_folds
from adapters.methods.layer_ridge import design, iterative, matrices, method, pilot, solvers
from adapters.methods.layer_ridge.design import Design
from adapters.methods.layer_ridge.iterative import IterativeSolver
from adapters.methods.layer_ridge.method import LayerRidge
from adapters.methods.layer_ridge.scaling import depth_bands
from adapters.methods.layer_ridge.solvers import FeatureSolver, KernelSolver


def accuracy(adapter, features, labels):
    return float((adapter.logits(features).argmax(1) == labels).float().mean())


def unit(values):
    values = np.asarray(values, float)
    return values / np.linalg.norm(values, axis=-1, keepdims=True)


@pytest.mark.parametrize("solver", [KernelSolver, FeatureSolver, IterativeSolver])
@pytest.mark.parametrize("rows_at_once", [2048, 4], ids=["small groups", "groups past a block"])
def test_every_solver_gives_the_ridge_and_its_refits_without_each_group(
    solver, rows_at_once, monkeypatch
):
    monkeypatch.setattr(design, "ROWS_AT_ONCE", rows_at_once)
    monkeypatch.setattr(iterative, "SAMPLED_ROWS", 6)
    monkeypatch.setattr(iterative, "TOLERANCE", 1e-11)
    generator = torch.Generator().manual_seed(0)
    rows, targets = (
        torch.randn(12, 2, 7, generator=generator),
        torch.randn(24, 3, generator=generator),
    )
    weights, groups = (
        torch.rand(12, generator=generator) + 0.5,
        torch.tensor([0, 1, 1, 2, 3, 3, 3, 4, 0, 2, 3, 4]),
    )
    order = torch.randperm(12, generator=generator)

    def fill(images, out):
        out.copy_(rows[images].flatten(0, 1))

    found = solver(Design(fill, 7, 2, weights, groups, order), 0.3)

    def ridge(kept):
        x, s = rows.flatten(0, 1), (weights * kept).repeat_interleave(2)[:, None] / 2
        return torch.linalg.solve(x.T @ (s * x) + 0.3 * torch.eye(7), x.T @ (s * targets))

    assert torch.allclose(found.weights(targets), ridge(1), atol=1e-4)
    refits = [targets[2 * at] - rows[at, 0] @ ridge(groups != groups[at]) for at in range(12)]
    assert torch.allclose(found.left_out(targets), torch.stack(refits), atol=1e-3)
    assert torch.allclose(found.weights(targets), ridge(1), atol=1e-4)
    assert torch.allclose(found.weights(2 * targets), 2 * ridge(1), atol=2e-4)


def test_a_large_matrix_is_inverted_strip_by_strip(monkeypatch):
    monkeypatch.setattr(matrices, "FLOAT64_UP_TO", 0)
    monkeypatch.setattr(matrices, "ROWS_IN_A_STRIP", 4)
    vectors = torch.randn(45, 60, generator=torch.Generator().manual_seed(0))
    ridges, steps = torch.linspace(1, 2, 45), []
    with featcache.on_progress(steps.append):
        whitener = matrices.Whitener(matrices.gram_strips(vectors, "Fitting"), ridges)
    whole = vectors @ vectors.T + torch.diag(ridges)
    inverse = torch.linalg.inv(whole)
    assert torch.allclose(whitener.solve(vectors), inverse @ vectors, atol=1e-4)
    assert torch.allclose(1 / whitener.diagonal(), torch.linalg.cholesky(whole).diagonal())
    groups = torch.tensor([[5, 6, 44], [9, 30, 31]])
    blocks = torch.stack([inverse[rows][:, rows] for rows in groups])
    assert torch.allclose(whitener.blocks_of_inverse(groups), blocks, atol=1e-5)
    assert steps[-1].done == steps[-1].total == 12


@pytest.mark.parametrize("counts", [[200, 200, 200], [590, 9, 1]], ids=["equal", "rare classes"])
def test_the_iterative_solver_gives_the_exact_ones_classifier(counts, monkeypatch):
    data = SyntheticSet(3)
    task = data.task(counts, LayerRidge.needs, spread=6)
    query, _ = data.images([200] * 3, spread=6)
    exact = LayerRidge(robust=False).fit(task)
    monkeypatch.setattr(iterative, "SAMPLED_ROWS", 100)
    monkeypatch.setattr(
        "adapters.methods.layer_ridge.method.cheapest_solver", lambda *_: IterativeSolver
    )
    steps = []
    with featcache.on_progress(steps.append):
        found = LayerRidge(robust=False).fit(task)
    difference = found.logits(query) - exact.logits(query)
    assert 0 < difference.norm() < 0.1 * exact.logits(query).norm()
    unknown = found.left_out_logits().isnan().any(1)
    assert torch.equal(unknown, task.counts[task.labels] == 1) and steps[-2].done > 50


def test_the_solver_is_exact_for_few_labels_and_linear_for_many():
    chosen = {
        labels: solvers.cheapest_solver(labels, 18_945, 10) for labels in (160, 5000, 100_000)
    }
    assert list(chosen.values()) == [KernelSolver, KernelSolver, IterativeSolver]
    assert solvers.cheapest_solver(100_000, 513, 10) is FeatureSolver
    assert solvers.cheapest_solver(16_000, 18_945, 1000) is KernelSolver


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


def test_a_few_clean_labels_are_left_alone_and_never_called_wrong_for_certain():
    surest = []
    for seed in range(60):
        data = SyntheticSet(2, seed=seed)
        task, (query, _) = data.task([10, 10], LayerRidge.needs, spread=7), data.images([5, 5])
        robust, trusting = (LayerRidge(robust=r, ridge=0.1).fit(task) for r in (True, False))
        assert torch.equal(robust.logits(query), trusting.logits(query))
        surest += [probability for *_, probability in robust.suspects()]
    assert surest and max(surest) < 0.9 and np.mean(surest) < 0.5


def test_one_wrong_label_among_a_few_is_named_but_not_as_certain():
    task = SyntheticSet(3).task([8] * 3, LayerRidge.needs)
    wrong = task.labels.clone()
    wrong[0] = (wrong[0] + 1) % 3
    ((at, other, probability),) = LayerRidge().fit(replace(task, labels=wrong)).suspects()
    assert (at, other) == (0, task.labels[0]) and 0.1 < probability < 0.97


def test_a_rare_classs_labels_are_not_taken_for_wrong():
    for seed in range(4):
        task = SyntheticSet(3, seed=seed).task([8, 80, 80], LayerRidge.needs, spread=6)
        fitted = LayerRidge().fit(task)
        assert fitted.notes_["label_noise"] == 0
        assert sum(task.labels[at] == 0 for at, *_ in fitted.suspects()) <= 1


def bare_task(rows, labels):
    """Embeddings from elsewhere: no layers, and no text."""
    support, labels = (
        Features.of({"embedding": torch.as_tensor(rows).float()}),
        torch.tensor(labels),
    )
    prompts = Prompts([str(label) for label in labels.unique()], {}, 1.0)
    return Task(support, labels, torch.arange(len(labels)), prompts)


@pytest.mark.parametrize("classes", [2, 3])
def test_it_separates_scikit_learns_blobs(classes):
    rows, labels = make_blobs(n_samples=300, random_state=0)
    task = bare_task(scale(rows)[labels < classes], labels[labels < classes])
    assert accuracy(LayerRidge().fit(task), task.support, task.labels) > 0.83


@pytest.mark.parametrize("labels", [[0, 1], [0, 1, 1], [0, 1, 2] * 4], ids=str)
@pytest.mark.parametrize("width", [1, 2, 40])
@pytest.mark.parametrize("fill", [torch.zeros, torch.ones, torch.eye])
def test_tiny_constant_and_zero_embeddings_give_finite_probabilities(labels, width, fill):
    task, adapter = bare_task(fill(len(labels), width), labels), LayerRidge()
    fit_calibrated(adapter, task)
    query = Features.of({"embedding": torch.cat([fill(2, width), -torch.ones(1, width)])})
    assert adapter.log_probabilities(adapter.logits(query)).isfinite().all()


def test_each_encoder_has_its_own_bands_and_the_same_starting_weight():
    first = ["embedding", *(f"block{n:02d}/cls" for n in range(1, 5))]
    bands, weights = depth_bands([*first, "2/embedding", "2/block01/mean", "2/block02/mean"])
    assert bands[:5] == depth_bands(first)[0] == [[layer] for layer in first[1:] + first[:1]]
    assert bands[5:] == [["2/block01/mean"], ["2/block02/mean"], ["2/embedding"]]
    assert weights[:5] == pytest.approx([weight / 2 for weight in depth_bands(first)[1]])
    assert sum(weights[5:]) == pytest.approx(0.5)


def test_it_learns_from_a_second_encoder():
    (rows, labels), generator = SyntheticSet(3).images([30] * 3), torch.Generator().manual_seed(0)
    useless = torch.randn(90, 16, generator=generator)
    both = Features.of({"embedding": useless, "2/embedding": rows["embedding"]})
    task = replace(bare_task(useless, labels.tolist()), support=both).take(torch.arange(30))
    assert accuracy(LayerRidge().fit(task), both.take(slice(30, None)), labels[30:]) > 0.9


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


@pytest.mark.parametrize("counts", [(1, 1, 1), (6, 2, 5)])
def test_the_pilots_bands_give_the_fit_that_reading_the_rows_again_gives(counts, monkeypatch):
    data = SyntheticSet(3)
    task, (query, _) = data.task(counts, LayerRidge.needs, spread=3), data.images([3] * 3)
    reused, solved = LayerRidge().fit(task), []

    def afresh(design, ridge, *_):
        solved.append(design)
        return KernelSolver(design, ridge)

    monkeypatch.setattr(method, "BandSolver", afresh)
    again = LayerRidge().fit(task)
    assert solved and torch.allclose(reused.logits(query), again.logits(query), atol=1e-4)
    assert (reused.temperature_ or 1) == pytest.approx(again.temperature_ or 1, rel=1e-3)


def test_fits_with_different_texts_are_scored_together_as_they_are_alone():
    data = SyntheticSet(3)
    task, (query, _) = data.task([3] * 3, LayerRidge.needs), data.images([3] * 3)
    fitted = [LayerRidge(descriptions=used).fit(task) for used in (True, False)]
    alone = torch.stack([ridge.logits(query) for ridge in fitted])
    assert torch.allclose(LayerRidge.scorer(fitted)(query), alone, atol=1e-5)
