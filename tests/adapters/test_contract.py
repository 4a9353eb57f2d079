from dataclasses import dataclass, replace

import pytest
import torch
from torch.nn.functional import cross_entropy

from adapters import check_adapter, list_methods
from adapters.episodes.synthetic import SyntheticSet
from adapters.episodes.task import Sentences
from adapters.methods.base import Needs, Saves
from adapters.methods.listing import BUILT_IN
from adapters.methods.registry import configured
from adapters.methods.zero_shot import ZeroShot
from featcache import FeatcacheError

CACHED = {name: kind for name, kind in list_methods().items() if not kind.needs.live_encoder}
GENTLE = ("clip-adapter", "graph-adapter")  # they stay too near the text to overturn it
DEVICES = [
    "cpu",
    pytest.param(
        "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no cuda device")
    ),
]


def brief(kind, **options):
    short = {name: 3 for name in ("epochs", "steps") if name in kind().options}
    return configured(kind, short | options)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CACHED)
def test_every_method_keeps_the_contract(name, device):
    check_adapter(brief(CACHED[name]), device=device)


@pytest.mark.parametrize("name", [name for name in CACHED if name not in ("zero-shot", *GENTLE)])
def test_every_method_learns_from_the_labels(name):
    data = SyntheticSet(4)
    # Texts that are nearly alike and in the wrong order, as a medical set's are to OpenAI's CLIP.
    sets = {
        n: replace(s, embedding=s.embedding.mean(0) + 0.05 * s.embedding.roll(3, 0))
        for n, s in data.prompts.sets.items()
    }
    task = replace(
        data.task([8] * 4, CACHED[name].needs, views=2), prompts=replace(data.prompts, sets=sets)
    )
    query, labels = data.images([25] * 4)
    methods = ZeroShot(), CACHED[name](**{"rate": 1e-3} if name == "ldc-pooled" else {})
    right = [(m.fit(task).logits(query).argmax(1) == labels).float().mean() for m in methods]
    assert right[0] < 0.3 and right[1] > 0.8


@pytest.mark.parametrize(
    "name", [name for name in CACHED if name != "ldc-pooled"]
)  # it draws a weight a class
def test_permuting_the_classes_permutes_the_logits(name):
    data, order = SyntheticSet(4), torch.tensor([2, 0, 3, 1])
    task, (query, _) = data.task([3] * 4, CACHED[name].needs, views=2), data.images([2] * 4)
    sets = {
        n: Sentences(s.embedding, order[s.label], order[s.confuser])
        for n, s in task.prompts.sets.items()
    }
    permuted = replace(task, labels=order[task.labels], prompts=replace(task.prompts, sets=sets))
    first, second = (brief(CACHED[name]).fit(t).logits(query) for t in (task, permuted))
    assert torch.allclose(second[:, order], first, atol=2e-3 * float(first.abs().max()))


@pytest.mark.parametrize("name", GENTLE)
def test_the_gentle_ones_cut_the_supports_loss(name):
    task = SyntheticSet(4).task([8] * 4, CACHED[name].needs)
    before, after = (
        cross_entropy(kind().fit(task).logits(task.support), task.labels)
        for kind in (ZeroShot, CACHED[name])
    )
    assert before > 0.1 and after < 0.8 * before


@dataclass
class Transductive(ZeroShot):
    def logits(self, features):
        return super().logits(features) - super().logits(features).mean(0)


@dataclass
class GloballyRandom(ZeroShot):
    def fit(self, task):
        return self.keep(task.prompts.classifier() + torch.rand(1), task)


@dataclass
class Forgetful(ZeroShot):
    def fit(self, task):
        self.scale = 2
        return super().fit(task)

    def logits(self, features):
        return self.scale * super().logits(features)


@dataclass
class Vandal(ZeroShot):
    def fit(self, task):
        task.support["embedding"].zero_()
        return super().fit(task)


@dataclass
class Boastful(ZeroShot):
    needs = Needs(text=False)


@dataclass
class Unsavable(ZeroShot):
    def fit(self, task):
        self.seen_ = {1, 2}
        return super().fit(task)


@pytest.mark.parametrize(
    ("kind", "says"),
    [
        (Transductive, "other images"),
        (GloballyRandom, "generator"),
        (Forgetful, "end in _"),
        (Vandal, "must not change"),
        (Boastful, "with no text"),
        (Unsavable, "only tensors and JSON"),
    ],
)
def test_the_check_catches_a_broken_method(kind, says):
    with pytest.raises(AssertionError, match=says):
        check_adapter(kind)


@pytest.mark.parametrize("name", list_methods())
def test_every_built_in_method_declares_what_it_saves(name):
    assert isinstance(vars(list_methods()[name]).get("saves"), Saves)


@pytest.mark.parametrize("name", list_methods())
def test_the_listing_says_what_the_class_does(name):
    kind = list_methods()[name]
    needs = [need.replace("_", " ") for need, needed in vars(kind.needs).items() if needed]
    uses = ", ".join(need for need in needs if need not in ("labels", "text")) or "embedding"
    assert BUILT_IN[name][1:] == (uses, kind.__doc__.splitlines()[0])


@dataclass
class Renamed(ZeroShot):
    saves = Saves.of(version=2, weights_="vectors_")

    def logits(self, features):
        return features.unit() @ self.vectors_.T


def test_a_renamed_attribute_still_loads_from_an_old_state():
    task = SyntheticSet(3).task([1] * 3, ZeroShot.needs)
    old, new = ZeroShot().fit(task), Renamed()
    new.restore({"weights_": old.weights_, "temperature_": None, "notes_": {}}, 1)
    assert torch.equal(new.logits(task.support), old.logits(task.support))
    assert new.state.keys() == old.state.keys() and Renamed.saved_version() == 2


def test_a_subclass_that_declares_nothing_saves_every_learnt_attribute():
    @dataclass
    class Mine(Renamed):
        pass

    adapter = Mine()
    adapter.restore({"extra_": 3}, 1)
    assert adapter.state["extra_"] == 3 and Mine.saved_version() == 1


@pytest.mark.parametrize(
    ("kind", "state", "version", "says"),
    [
        (ZeroShot, {"weights_": 0}, 2, "newer release"),
        (ZeroShot, {}, 1, "lacks 'weights_'"),
        (ZeroShot, {"weights_": 0, "extra_": 0}, 1, "holds 'extra_'"),
        (Forgetful, {"weights_": 0, "logits": 0}, 1, "holds 'logits'"),
        (Forgetful, {"__class__": 0}, 1, "holds '__class__'"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(kind, state, version, says):
    with pytest.raises(FeatcacheError, match=says):
        kind().restore(state, version)
