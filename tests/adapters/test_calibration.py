"""Unequal classes count alike under every method."""

from dataclasses import dataclass, replace
from typing import ClassVar

import pytest
import torch

from adapters import list_methods
from adapters.episodes.synthetic import SyntheticSet
from adapters.episodes.task import balanced_weights
from adapters.methods import held_out
from adapters.methods.calibration import fit_calibrated
from adapters.methods.class_bias import fit_class_bias, imbalance
from adapters.methods.gda import Gda
from adapters.methods.proker import ProKeR
from adapters.methods.registry import built_in, configured
from adapters.methods.zero_shot import ZeroShot

CACHED = [name for name, kind in list_methods().items() if not kind.needs.live_encoder]
# So wide that each method gets about a third of its images wrong.
SPREADS = {"layer-ridge": 7.0, "tcla": 3.5, "proker": 3.0, "linear-probe": 3.0}


def brief(name):
    kind = built_in(name)
    return configured(
        kind, {option: 3 for option in ("epochs", "steps") if option in kind().options}
    )


def recalls(name, counts, seeds=6, one_group=False):
    """Each class's recall, as a mean over some draws."""
    kind, found = built_in(name), []
    for seed in range(seeds):
        data = SyntheticSet(len(counts), seed=seed)
        query, labels = data.images([150] * len(counts), spread=SPREADS[name])
        task = data.task(counts, kind.needs, spread=SPREADS[name])
        if one_group:
            task = replace(task, groups=task.groups.masked_fill(task.labels == 0, len(task.labels)))
        fit_calibrated(adapter := kind(), task)
        predicted = adapter.log_probabilities(adapter.logits(query)).argmax(1)
        found.append(torch.bincount(labels[predicted == labels], minlength=len(counts)) / 150)
    return torch.stack(found).mean(0)


@dataclass
class Recorded(ProKeR):
    """Keeps every task that it, or a copy of it, is fitted on."""

    tasks: ClassVar[list] = []

    def fit(self, task):
        self.tasks.append(task)
        return super().fit(task)


@pytest.fixture
def fits():
    Recorded.tasks.clear()
    return Recorded.tasks


@pytest.mark.parametrize("name", SPREADS)
def test_at_ten_to_one_the_rare_class_keeps_its_recall(name):
    equal, unequal = recalls(name, [8, 8, 8]), recalls(name, [8, 80, 80])
    assert 0.45 < equal.mean() < 0.9
    assert unequal[0] > equal[0] - 0.05 and unequal.mean() >= equal.mean()


@pytest.mark.parametrize("name", ["layer-ridge", "tcla", "proker"])
@pytest.mark.parametrize(("rare", "one_group"), [(1, False), (4, True)])
def test_a_class_with_one_label_or_one_group_is_not_swamped(name, rare, one_group):
    equal, unequal = recalls(name, [rare] * 3), recalls(name, [rare, 40, 40], one_group=one_group)
    assert unequal[0] > equal[0] - 0.05 and unequal.mean() >= equal.mean()


@pytest.mark.parametrize("name", CACHED)
def test_equal_classes_get_the_methods_own_fit(name):
    data, plain, calibrated = SyntheticSet(3), brief(name), brief(name)
    task, (query, _) = data.task([3] * 3, plain.needs), data.images([2] * 3)
    plain.fit(task)
    fit_calibrated(calibrated, task)
    assert calibrated.class_bias_ is None
    assert torch.equal(
        *(each.log_probabilities(each.logits(query)) for each in (plain, calibrated))
    )


@pytest.mark.parametrize("name", [name for name in CACHED if name != "zero-shot"])
def test_every_method_gets_a_bias_and_saves_it(name):
    data, adapter, loaded = SyntheticSet(3), brief(name), brief(name)
    task, (query, _) = data.task([1, 3, 9], adapter.needs, views=2), data.images([2] * 3)
    logits = fit_calibrated(adapter, task)
    assert torch.equal(logits.isfinite().all(1), task.labels != 0)
    assert (
        adapter.class_bias_.isfinite().all() and adapter.class_bias_.any() and adapter.temperature_
    )
    loaded.restore(adapter.state, adapter.saved_version())
    expected = ((adapter.logits(query) + adapter.class_bias_) / adapter.temperature_).log_softmax(1)
    assert torch.allclose(loaded.log_probabilities(loaded.logits(query)), expected, atol=1e-3)


def test_equal_classes_pay_for_no_refit_and_drop_an_earlier_bias(fits):
    data, adapter = SyntheticSet(2), Recorded()
    fit_calibrated(adapter, data.task([3, 9], adapter.needs))
    fits.clear()
    assert fit_calibrated(adapter, data.task([4, 4], adapter.needs)) is None
    assert len(fits) == 1 and adapter.class_bias_ is None and adapter.temperature_ is None


@pytest.mark.parametrize("counts", [[2, 9], [0, 0]], ids=str)
def test_a_method_that_uses_no_labels_gets_no_bias(counts):
    adapter = ZeroShot()
    assert fit_calibrated(adapter, SyntheticSet(2).task(counts, adapter.needs)) is None
    assert adapter.class_bias_ is None and adapter.temperature_ is None


def test_an_image_is_scored_by_a_refit_without_its_group(fits):
    task = SyntheticSet(3).task([6, 12, 20], Recorded.needs)
    task = replace(task, groups=task.groups // 3)  # most groups have several classes
    logits = fit_calibrated(Recorded(ridge=0.2), task)
    refits = [(refit, ProKeR(ridge=0.2).fit(refit).logits(task.support)) for refit in fits[1:]]
    assert logits.isfinite().all() and len(refits) <= held_out.REFITS
    for at, group in enumerate(task.groups):
        (expected,) = (scores[at] for refit, scores in refits if group not in refit.groups)
        assert torch.allclose(logits[at], expected, atol=1e-5)


def test_a_refit_is_never_given_less_than_the_method_needs(monkeypatch):
    fit, fewest = Gda.fit, []
    monkeypatch.setattr(
        Gda, "fit", lambda self, task: fewest.append(int(task.counts.min())) or fit(self, task)
    )
    task, adapter = SyntheticSet(3).task([2, 3, 20], Gda.needs), Gda()
    logits = fit_calibrated(adapter, task)
    assert len(fewest) > 1 and min(fewest) == 2
    assert torch.equal(logits.isfinite().all(1), task.labels != 0) and adapter.class_bias_[0] != 0


def test_with_one_group_in_each_class_there_is_a_bias_but_no_estimate():
    task, adapter = SyntheticSet(2).task([4, 40], ProKeR.needs, spread=3), ProKeR()
    assert fit_calibrated(adapter, replace(task, groups=task.labels)) is None
    assert adapter.class_bias_[0] > adapter.class_bias_[1] and adapter.temperature_ is None


def test_one_scored_class_gives_no_temperature():
    adapter = built_in("layer-ridge")()
    fit_calibrated(adapter, SyntheticSet(2).task([1, 20], adapter.needs))
    assert adapter.class_bias_[0] > adapter.class_bias_[1] and adapter.temperature_ is None


def test_a_large_support_is_sampled_but_its_rare_class_is_whole(monkeypatch):
    monkeypatch.setattr(held_out, "ENOUGH_IMAGES", 30)
    task = SyntheticSet(2).task([5, 100], ProKeR.needs)
    scored = fit_calibrated(ProKeR(), task).isfinite().all(1)
    assert task.labels[scored].bincount().tolist() == [5, 15]


@pytest.mark.parametrize("scale", [1e-3, 1.0, 1e3])
def test_the_bias_undoes_a_known_shift_at_any_scale(scale):
    generator = torch.Generator().manual_seed(0)
    labels = torch.repeat_interleave(torch.tensor([300, 3000, 1000]))
    logits = 2 * torch.eye(3)[labels] + torch.randn(len(labels), 3, generator=generator)
    shift = torch.tensor([-3.0, 2.0, 1.0])
    assert torch.allclose(
        fit_class_bias(scale * (logits + shift), labels, labels.bincount()) / scale,
        -shift,
        atol=0.1,
    )


def test_many_classes_of_two_labels_share_their_evidence():
    generator = torch.Generator().manual_seed(0)
    counts = torch.tensor([2, 10] * 30)
    labels, lean = torch.repeat_interleave(counts), torch.tensor([-0.5, 0.5] * 30)
    logits = 3 * torch.eye(60)[labels] + torch.randn(len(labels), 60, generator=generator) + lean
    assert (fit_class_bias(logits, labels, counts) + lean).abs().mean() < 0.15


def test_the_bias_fades_as_the_classes_become_equal():
    shares = [imbalance(torch.tensor([count, 100])) for count in (100, 99, 90, 70, 50, 10)]
    assert shares == sorted(shares) and shares[0] == 0 and shares[1] < 0.001 and shares[-1] > 0.999


def test_balanced_weights_give_each_class_that_is_present_the_same_total():
    assert balanced_weights(torch.tensor([0, 3, 3, 3])).tolist() == pytest.approx([2, *[2 / 3] * 3])
