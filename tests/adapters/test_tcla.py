"""TCLA against its equations, written out with loops and explicit inverses."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from adapters.episodes.dataset import Dataset
from adapters.episodes.draws import Sampler
from adapters.episodes.partition import Partition
from adapters.episodes.synthetic import SyntheticSet
from adapters.methods.prototypes import mahalanobis_distances
from adapters.methods.search import validation_score
from adapters.methods.tcla import RIDGES, Tcla
from featcache import Cache


def unit(vectors):
    vectors = np.asarray(vectors, float)
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def direct_distances(points):
    if len(points) == 1:
        return np.zeros(1)
    precision = np.linalg.pinv(np.cov(points.T), rcond=1e-10, hermitian=True)
    return np.array([np.sqrt(max(d @ precision @ d, 0)) for d in points - points.mean(0)])


def literal_tcla(task, query, conservative, keep_last=True, stage="d"):
    labels, classes = task.labels.numpy(), range(task.classes)
    layers = [tap for tap in task.support.taps if tap.endswith("cls")]
    f = {layer: unit(task.support[layer]) for layer in layers}
    p, score = {}, {}
    for layer in layers:
        for c in classes:
            weights = np.exp(-direct_distances(f[layer][labels == c]))
            p[layer, c] = unit(weights / weights.sum() @ f[layer][labels == c])  # eq. 1
        pairs = [p[layer, i] @ p[layer, j] for i in classes for j in classes if i < j]
        score[layer] = 1 - np.mean(pairs)  # eq. 2 and 3
    chosen = sorted(layers, key=score.get, reverse=True)[:4]
    if keep_last:
        chosen = [*sorted(layers[:-1], key=score.get, reverse=True)[:3], layers[-1]]
    chosen = layers[-1:] if stage == "a" else chosen
    omega = {layer: score[layer] / sum(score[m] for m in chosen) for layer in chosen}  # eq. 4

    def project(raw):
        head, raw = task.head, raw.double().numpy()
        normed = (raw - raw.mean(1, keepdims=True)) / np.sqrt(raw.var(1, keepdims=True) + head.eps)
        return unit(
            (normed * head.norm_weight.numpy() + head.norm_bias.numpy()) @ head.projection.numpy()
        )

    text = []
    for c in classes:
        own = [
            unit(task.prompts.sets[n].embedding[task.prompts.sets[n].label == c])
            for n in ("templates", "descriptions")
        ]
        prompts, total = np.vstack(own), 0
        for layer in chosen:
            weights = np.exp(
                20 * prompts @ unit(project(task.support[layer])[labels == c].sum(0))
            )  # eq. 8, 9
            total = total + omega[layer] * (weights / weights.sum()) @ prompts  # eq. 10, 11
        text.append(unit(total if stage in "cd" else own[0].mean(0)))

    def basis(images):
        found = np.zeros((len(images), task.classes))
        for layer in chosen:
            for c in classes:
                affinity, members = (
                    unit(images[layer]) @ p[layer, c],
                    f[layer][labels == c],
                )  # eq. 5
                spread = np.mean(np.sum((members - p[layer, c]) ** 2, 1))
                r = (
                    (len(members) - 1) / len(members) * np.exp(-spread) if conservative else 1
                )  # eq. 14
                found[:, c] += omega[layer] * (
                    (1 - r) * (affinity + 1) / 2 + r * np.exp(10 * (affinity - 1))
                )
        return found

    def zero_shot(images):
        return unit(images["embedding"]) @ np.array(text).T

    if stage != "d":
        return zero_shot(query) + basis(query)
    k, residual = (
        basis(task.support),
        np.eye(task.classes)[labels] - zero_shot(task.support),
    )  # eq. 15, 16
    shots = len(labels) / task.classes
    b = np.diag(shots / np.bincount(labels)[labels])  # the identity, for the paper's equal classes
    w = np.linalg.inv(k.T @ b @ k + np.eye(task.classes)) @ k.T @ b @ residual  # eq. 17
    eta = np.sum(residual * (b @ k @ w)) / np.sum((k @ w) * (b @ k @ w))  # eq. 18
    return zero_shot(query) + (shots / (shots + 1) if conservative else 1) * eta * basis(query) @ w


def example(counts):
    data = SyntheticSet(len(counts))
    return data.task(counts, Tcla.needs), data.images([4] * len(counts))[0]


@pytest.mark.parametrize("counts", [[1, 1, 1], [4, 4], [1, 6, 3, 2], [40, 30, 5]], ids=str)
@pytest.mark.parametrize("mode", ["aggressive", "conservative"])
@pytest.mark.parametrize("keep_last", [True, False])
def test_the_logits_are_the_papers(counts, mode, keep_last):
    task, query = example(counts)
    found = Tcla(mode=mode, keep_last=keep_last).fit(task).logits(query)
    assert np.allclose(
        found, literal_tcla(task, query, mode == "conservative", keep_last), atol=1e-4
    )


@pytest.mark.parametrize("stage", "abc")
def test_so_are_the_ablations(stage):
    task, query = example([3, 3, 3])
    assert np.allclose(
        Tcla(stage=stage).fit(task).logits(query),
        literal_tcla(task, query, False, stage=stage),
        atol=1e-4,
    )


@given(st.integers(2, 20), st.integers(2, 12), st.integers(0, 3), st.integers(0, 999))
def test_gram_distances_are_the_direct_ones_also_with_many_shots_and_repeats(
    shots, width, repeats, seed
):
    points = unit(np.random.default_rng(seed).normal(size=(shots, width)))
    points = np.vstack([points, *[points[:1]] * repeats])
    assert np.allclose(
        mahalanobis_distances(torch.tensor(points)[None])[0], direct_distances(points), atol=1e-5
    )


def test_each_class_has_its_own_distances_whichever_channels_it_varies_in():
    points = np.random.default_rng(0).normal(size=(3, 4, 200))
    points[1, :, :100] = 0
    points[2, 3] = points[2, 0]
    points = unit(points)
    found = mahalanobis_distances(torch.tensor(points))
    assert np.allclose(found, [direct_distances(own) for own in points], atol=1e-5)
    assert found[2].std() > 0.1


@pytest.mark.parametrize("options", [{}, {"mode": "conservative", "renormalise": False}])
def test_draws_fitted_together_are_those_fitted_alone(options):
    data = SyntheticSet(3)
    tasks = [
        data.task(counts, Tcla.needs, spread=3) for counts in [(4, 4, 4), (1, 8, 3), (4, 4, 4)]
    ]
    together, (query, _) = [Tcla(**options) for _ in tasks], data.images([3] * 3)
    Tcla.fit_many(together, tasks)
    for fitted, logits, task in zip(together, Tcla.scorer(together)(query), tasks, strict=True):
        alone = Tcla(**options).fit(task)
        assert torch.allclose(logits, alone.logits(query), atol=1e-5)
        assert (fitted.notes_, fitted.temperature_) == (alone.notes_, alone.temperature_)


def test_identical_points_are_no_distance_apart():
    assert not mahalanobis_distances(torch.full((1, 7, 3), 0.57735)).any()


@pytest.mark.parametrize(
    ("modality", "mode"),
    [("ct", "conservative"), ("mri", "conservative"), ("x-ray", "aggressive"), ("", "aggressive")],
)
def test_the_mode_follows_the_modality(modality, mode):
    assert Tcla().fit(replace(example([2, 2])[0], modality=modality)).notes_["mode"] == mode


def test_a_held_out_fold_is_scored_as_by_a_fit_without_it():
    task, _ = example([3, 3, 3])
    options = {"layers": 6, "stage": "a"}  # one layer, so that no choice depends on the fold
    first = torch.tensor([task.labels.tolist().index(c) for c in range(3)])
    rest = torch.tensor([at for at in range(9) if at not in first])
    without = replace(
        task, support=task.support.take(rest), labels=task.labels[rest], groups=task.groups[rest]
    )
    expected = Tcla(**options).fit(without).logits(task.support.take(first))
    assert torch.allclose(Tcla(**options).fit(task).left_out_logits()[first], expected, atol=1e-5)


@pytest.mark.parametrize("validated", [False, True])
def test_a_tuned_ridge_is_the_best_of_the_fixed_ones(validated, cache):
    dataset = Dataset(Cache(cache), torch.device("cpu"))
    sampler = Sampler(
        Partition(dataset.images), dataset.labels, "", "full" if validated else "none"
    )
    task = dataset.task(sampler.draw(0, 4), Tcla.needs)
    tuned = Tcla(ridge="paper" if validated else "auto").fit(task)
    fixed = {ridge: Tcla(ridge=ridge).fit(replace(task, validation=None)) for ridge in RIDGES}

    def badness(tcla):
        if validated:
            return -validation_score(task.validation, tcla.logits)
        return torch.nn.functional.cross_entropy(
            tcla.left_out_logits() / tcla.temperature_, task.labels
        )

    best = min(fixed, key=lambda ridge: badness(fixed[ridge]))
    assert tuned.notes_["ridge"] == best and torch.equal(tuned.correction_, fixed[best].correction_)
    assert "ridge" not in Tcla(ridge=1).fit(task).notes_
