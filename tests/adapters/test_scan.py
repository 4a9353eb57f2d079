"""SimNL's and SCAN's scores, losses and routing against literal versions."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import layer_norm, normalize

import adapters
import featcache
from adapters.episodes.synthetic import SyntheticSet
from adapters.episodes.task import Sentences
from adapters.methods import dual, dual_network
from adapters.methods.dual_losses import consistency_loss, rank_loss
from adapters.methods.dual_network import Classifiers, Cosines, Frozen, ShiftedKeys, negative_keys
from adapters.methods.scan import (
    Scan,
    contrastive_negatives,
    fisher_lambda,
    hard_negative_loss,
    route,
)
from adapters.methods.scan_network import ScanNetwork, VisualBranch
from adapters.methods.simnl import SimNL
from featcache import kernels


def unit(vector):
    return normalize(vector, dim=-1)


def example(counts=(3, 3, 3, 3), **options):
    data = SyntheticSet(len(counts))
    return data.task(counts, Scan.needs, views=2, **options), data.images([2] * len(counts), False)[
        0
    ]


def literal_route(positive, negative, share, k, tau):
    final = []
    for plus, minus in zip(positive.tolist(), negative.tolist(), strict=True):
        confused = sorted(range(len(plus)), key=lambda c: -plus[c])[:k]
        weights = {c: math.exp((plus[c] - max(plus)) / tau) for c in confused}
        beta = [weights.get(c, 0) / sum(weights.values()) for c in range(len(plus))]
        final.append(
            [share * p + (1 - share) * m * b for p, m, b in zip(plus, minus, beta, strict=True)]
        )
    return torch.tensor(final)


def literal_scores(task, query, learnt, alpha, beta):
    keys, labels = unit(task.support.views().mean(1)), task.labels.tolist()
    plus, minus = torch.zeros(len(query), task.classes), torch.zeros(len(query), task.classes)
    for c in range(task.classes):
        members = [i for i, label in enumerate(labels) if label == c]
        likeness = [
            np.mean([float(keys[i] @ keys[j]) for j in members if j != i] or [0]) for i in members
        ]
        soft_labels = task.shots * torch.tensor(likeness).softmax(0)
        for row, q in enumerate(query.unit()):
            plus[row, c] = 100 * q @ learnt.text[c]
            minus[row, c] = 15 * (1 - q @ learnt.negative_text[c])
            for i, soft_label in zip(members, soft_labels, strict=True):
                plus[row, c] += alpha * math.exp(-beta * (1 - q @ learnt.keys[i])) * soft_label
                minus[row, c] += (
                    alpha
                    * math.exp(-beta * q @ learnt.negative_keys[i])
                    * task.shots
                    / len(members)
                )
    return plus, minus


@given(st.integers(2, 7), st.integers(1, 9), st.floats(0.1, 5), st.floats(0, 1), st.integers(0, 99))
def test_routing_is_section_3_4(classes, k, tau, share, seed):
    positive, negative = 5 * torch.randn(
        2, 6, classes, generator=torch.Generator().manual_seed(seed)
    )
    assert torch.allclose(
        route(positive, negative, share, k, tau),
        literal_route(positive, negative, share, k, tau),
        atol=1e-4,
    )


@pytest.mark.parametrize("counts", [(1, 1), (3, 3, 3, 3), (1, 5, 2)], ids=str)
def test_the_scores_are_section_3_2(counts):
    task, query = example(counts)
    scan, simnl = (kind(steps=5, alpha=2, beta=3).fit(task) for kind in (Scan, SimNL))
    plus, minus = literal_scores(task, query, Classifiers(**scan.classifiers_), 2, 3)
    found = scan.scores(Cosines.of(query.unit(), Classifiers(**scan.classifiers_)))
    assert torch.allclose(found[0], plus, atol=1e-3) and torch.allclose(found[1], minus, atol=1e-3)
    assert torch.allclose(
        scan.logits(query), literal_route(plus, minus, scan.lambda_, 3, 1), atol=1e-3
    )
    plus, minus = literal_scores(task, query, Classifiers(**simnl.classifiers_), 2, 3)
    assert torch.allclose(simnl.logits(query), 0.75 * plus + 0.25 * minus, atol=1e-3)


def test_untrained_it_is_the_frozen_text_and_keys():
    task, _ = example()
    start = Classifiers(**Scan(steps=0).fit(task).classifiers_)
    text = 0.45 * task.prompts.classifier("templates") + 0.55 * task.prompts.classifier(
        "descriptions"
    )
    assert torch.allclose(start.text, text, atol=1e-6)
    assert torch.allclose(start.keys, unit(task.support.views().mean(1)), atol=1e-6)


def test_a_negative_key_averages_the_other_classes_keys_of_the_same_rank():
    task, _ = example()
    keys = task.support.unit()
    members = [keys[task.labels == c] for c in range(4)]
    for c in range(4):
        expected = unit(sum(members[other] for other in range(4) if other != c))
        assert torch.allclose(negative_keys(keys, task, 0)[task.labels == c], expected, atol=1e-6)
        least_like = min(
            range(4), key=lambda o: unit(members[o].mean(0)) @ unit(members[c].mean(0))
        )
        assert torch.allclose(
            negative_keys(keys, task, 1)[task.labels == c], members[least_like], atol=1e-6
        )


@pytest.mark.parametrize("literal", [False, True])
def test_the_branches_are_section_3_3(literal):
    task, _ = example()
    frozen = Scan()._start(task)
    parts = {"styles": 8, "attention": True, "attention_penalty": 0, "visual": True}
    net = ScanNetwork(Frozen(*(each[None] for each in frozen)), [task], literal=literal, **parts)
    with torch.no_grad():
        for at, weights in enumerate(net.positive_parameters()):
            weights += 0.3 * torch.randn(weights.shape, generator=torch.Generator().manual_seed(at))
        first, second, bank = (weights[0] for weights in net.style.parameters())
        w_q, w_kv, w_o = (weights[0] for weights in net.attention.parameters())
        w_k, w_v = w_kv.chunk(2, 1)
        projection = torch.eye(32) + net.visual.change[0].T @ net.visual.basis[0]
        keys = frozen.keys
        for c in range(task.classes):
            t = frozen.texts[0, c]
            styled = t + net.on_texts[0, 0, c] + ((t @ first).relu() @ second).softmax(0) @ bank
            shares = ((keys @ w_k) @ (styled @ w_q) / math.sqrt(w_q.shape[1])).softmax(0)
            attended = shares @ (keys @ w_v) @ w_o
            expected = attended + (shares @ keys if literal else styled)
            assert torch.allclose(net.adapted_texts()[0, 0, c], expected, atol=1e-4)
            rows = task.labels == c
            own, v = keys[rows], keys[rows].mean(0)
            adapted = unit(projection @ layer_norm(v + net.on_keys[0, c], (32,)))
            expected = adapted if literal else own + adapted - unit(layer_norm(v, (32,)))
            assert torch.allclose(net.adapted_keys().unit()[0, rows], unit(expected), atol=1e-5)


def test_the_visual_branch_can_send_the_prototypes_anywhere():
    prototypes, wanted = unit(torch.randn(2, 1, 5, 32, generator=torch.Generator().manual_seed(0)))
    branch = VisualBranch(prototypes)
    enhanced = layer_norm(prototypes, (32,))
    branch.change.data = torch.linalg.solve(enhanced @ branch.basis.mT, wanted - enhanced)
    assert torch.allclose(branch(torch.zeros(1, 5, 32)), wanted, atol=1e-4)


@pytest.mark.parametrize("validation", [False, True])
@pytest.mark.parametrize("kind", [Scan, SimNL])
def test_draws_learn_together_what_they_learn_alone(kind, validation, monkeypatch):
    monkeypatch.setattr(dual, "BETA_GRID", [2.0])
    data = SyntheticSet(3)
    tasks = [
        replace(data.task(counts, Scan.needs, 3, validation, spread=3), seed=seed)
        for seed, counts in enumerate([(3, 3, 3), (1, 6, 2), (3, 3, 3)])
    ]
    options, (query, _) = {"steps": 12, "rate": 0.01, "batch_size": 4}, data.images([3] * 3)
    together = [kind(**options) for _ in tasks]
    kind.fit_many(together, tasks)
    for fitted, task in zip(together, tasks, strict=True):
        alone = kind(**options).fit(task)
        assert torch.allclose(fitted.logits(query), alone.logits(query), atol=2e-3)
        assert fitted.notes_ == alone.notes_


def test_a_study_trains_its_draws_together_unless_a_subclass_has_its_own_fit(cache, monkeypatch):
    sizes, fit_many = [], dual.DualClassifier.fit_many.__func__

    def watched(kind, fitted, tasks):
        sizes.append(len(tasks))
        fit_many(kind, fitted, tasks)

    class Own(Scan):
        def fit(self, task):
            return super().fit(task)

    monkeypatch.setattr(dual.DualClassifier, "fit_many", classmethod(watched))
    design = {"shots": [1, 2], "seeds": 3, "label_noise": [0, 0.3]}
    together, alone = (adapters.adapt(cache, method=k(steps=3), **design) for k in (Scan, Own))
    assert sizes == [6, 6] + [1] * 12
    for ours, theirs in zip(together.runs, alone.runs, strict=True):
        assert ours.draw == theirs.draw
        assert ours.calibration_error == pytest.approx(theirs.calibration_error, abs=1e-4)


def test_draws_with_and_without_views_train_apart(images, vit, tmp_path):
    cache = featcache.extract(images, tmp_path / "c.h5", model=vit, views=2).output
    moved = [f"val/{path.parent.name}/{path.name},train" for path in images.glob("val/*/*")]
    kept = [f"train/{p.parent.name}/{p.name},val" for p in images.glob("train/*/*[1-7].png")]
    (tmp_path / "l.csv").write_text("\n".join(["path,split", *moved, *kept]))
    study = adapters.adapt(
        cache, method="scan+steps=2", shots=1, seeds=8, labels=tmp_path / "l.csv"
    )
    assert {run.views for run in study.runs} == {0, 2}


def test_the_losses_are_as_written():
    generator = torch.Generator().manual_seed(0)
    queries, text, negative, templates, described = unit(torch.randn(5, 6, 8, generator=generator))
    text, labels = 0.9 * text, torch.tensor([0, 1, 2, 3, 4, 0])
    positive, rank, hard = queries @ text.T, [], []
    for q, y, scores in zip(queries, labels, positive, strict=True):
        for n in sorted(range(6), key=lambda c: (q - text[c]).norm())[:3]:
            rank.append(
                max(0, (q - text[y]).norm() + (1 - text[y] @ text[n]) / 4 - (q - text[n]).norm())
            )
        for n in sorted((c for c in range(6) if c != y), key=lambda c: -scores[c])[:2]:
            hard.append(max(0, 0.2 - q @ negative[n]))
    drift = [
        0.45 * (1 - unit(w) @ t) + 0.55 * (1 - unit(w) @ d)
        for w, t, d in zip(text, templates, described, strict=True)
    ]
    assert rank_loss(positive, labels, text) == pytest.approx(float(sum(rank)) / 18, abs=1e-5)
    assert hard_negative_loss(positive, queries @ negative.T, labels, 2, 0.2) == pytest.approx(
        float(sum(hard)) / 12, abs=1e-5
    )
    assert consistency_loss(text, torch.stack([templates, described])) == pytest.approx(
        float(sum(drift)) / 6, abs=1e-5
    )


def test_lambda_is_the_fisher_ratio_and_its_upper_end_at_one_shot():
    task, _ = example()
    keys, text = task.support.unit(), torch.eye(4, 32) + 0.05
    means = torch.stack([keys[task.labels == c].mean(0) for c in range(4)])
    visual = means.var(0, unbiased=False).sum() / (keys - means[task.labels]).square().sum(1).mean()
    textual = 1 - np.mean(
        [float(unit(text[i]) @ unit(text[j])) for i in range(4) for j in range(i)]
    )
    assert 0.3 < visual / (visual + textual) < 0.9
    assert fisher_lambda(keys, text, task) == pytest.approx(
        float(visual / (visual + textual)), abs=1e-5
    )
    assert Scan(steps=0).fit(example((1, 1, 1))[0]).lambda_ == 0.9


def test_a_classs_negative_text_is_the_sentences_set_against_it():
    prompts = example()[0].prompts  # class c's sentences are set against class c + 1
    own = prompts.classifier("contrastive")
    assert torch.allclose(contrastive_negatives(prompts, literal=False), own.roll(1, 0), atol=1e-6)
    assert torch.equal(contrastive_negatives(prompts, literal=True), own)


@pytest.mark.parametrize("literal", [False, True])
def test_a_class_with_no_contrastive_sentences_or_confusers_has_the_generic_negative(literal):
    task, query = example()
    whole = task.prompts.sets["contrastive"]
    kept = whole.label < 2  # 0 is set against 1; 1's confuser was dropped; 2 and 3 have no sentence
    confusers = whole.confuser.masked_fill(whole.label == 1, -1)
    some = Sentences(whole.embedding[kept], whole.label[kept], confusers[kept])
    none = Sentences(whole.embedding[:0], whole.label[:0], whole.confuser[:0])
    for sentences, bare in ((some, [2, 3]), (none, [0, 1, 2, 3])):
        prompts = replace(task.prompts, sets=task.prompts.sets | {"contrastive": sentences})
        found = contrastive_negatives(prompts, literal)
        assert torch.allclose(found[bare], prompts.classifier("negative")[bare], atol=1e-6)
        fitted = Scan(steps=2, literal=literal).fit(replace(task, prompts=prompts))
        assert fitted.logits(query).isfinite().all()


@pytest.mark.parametrize(
    "switch",
    [
        {name: False}
        for name in (
            "routing",
            "contrastive",
            "adaptive_lambda",
            "attention",
            "visual_branch",
            "hard_negatives",
            "text_losses",
            "reweighting",
        )
    ]
    + [{"styles": 0}, {"literal": True}, {"attention_penalty": 1.0}, {"dissimilar_classes": 1}],
    ids=str,
)
def test_every_switch_changes_the_result(switch):
    task, query = example()
    options = {"steps": 10, "rate": 0.01, "margin": 0.9}
    assert (
        Scan(**options).fit(task).logits(query) - Scan(**options, **switch).fit(task).logits(query)
    ).abs().max() > 1e-3


@pytest.mark.parametrize("shots", [3, 9], ids=["fewer keys than channels", "more"])
@pytest.mark.parametrize(("literal", "few_classes"), [(False, 0), (False, 64), (True, 64)])
def test_the_short_cuts_in_training_learn_what_plain_autograd_does(
    literal, few_classes, shots, monkeypatch
):
    task, query = example([shots] * 4)
    options = {"steps": 10, "rate": 0.01, "batch_size": 8, "literal": literal}
    monkeypatch.setattr(kernels, "SMALLEST_PRODUCT", 0)
    monkeypatch.setattr(kernels, "HAS_AVX512", True)
    monkeypatch.setattr(dual_network, "FEW_CLASSES", few_classes)
    found = Scan(attention_penalty=0.01, **options).fit(task).logits(query)

    class Plain(Scan):
        def _loss(self, batch, queries, network):
            penalty = sum(weights.square().sum() for weights in network.attention.parameters())
            return super()._loss(batch, queries, network) + 0.01 * penalty

    monkeypatch.setattr(ShiftedKeys, "cosines", lambda keys, queries, _: keys.unit() @ queries.mT)
    monkeypatch.setattr(kernels, "HAS_AVX512", False)
    expected = Plain(attention_penalty=0, **options).fit(task).logits(query)
    assert torch.allclose(found, expected, atol=1e-3)


def test_the_results_say_which_prompts_stood_in():
    task, _ = example()
    bare = replace(
        task.prompts, sets={name: task.prompts.sets[name] for name in ("templates", "negative")}
    )
    notes = Scan(steps=0).fit(replace(task, prompts=bare)).notes_
    assert (notes["text"], notes["negatives"]) == ("templates", "generic")


def test_the_search_improves_on_a_bad_start_and_leaves_lambda():
    task, _ = example((8, 8, 8, 8), validation=True)
    task = replace(
        task,
        labels=(task.labels + 1) % 4,
        validation=replace(task.validation, labels=(task.validation.labels + 1) % 4),
    )
    searched, fixed = (
        Scan(steps=0, alpha=0).fit(t) for t in (task, replace(task, validation=None))
    )
    right = [
        (s.logits(task.validation.features).argmax(1) == task.validation.labels).sum()
        for s in (searched, fixed)
    ]
    assert right[0] > right[1] and searched.alpha_ > 0 and searched.lambda_ == fixed.lambda_
