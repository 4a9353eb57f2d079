import pytest
import torch
from torch.nn.functional import normalize

from adapters.episodes.features import Features
from adapters.episodes.synthetic import SyntheticSet
from adapters.fitted import familiarity
from adapters.fitted.familiarity import Familiarity
from featcache import FeatcacheError


def fitted(support, labels):
    return Familiarity.fit(support, labels, torch.arange(len(labels)))


def flagged(summary, features):
    return float(summary.unfamiliar(features).float().mean())


def layers_of(features):
    return {layer: features[layer] for layer in features.taps}


@pytest.mark.parametrize("layers", [True, False], ids=["every layer", "the embedding alone"])
@pytest.mark.parametrize("classes", [2, 10])
def test_another_kind_is_flagged_and_its_own_is_not(classes, layers):
    own, other = [], []
    for seed in range(4):
        data = SyntheticSet(classes, seed=seed)
        summary = fitted(*data.images([16] * classes, layers))
        own.append(flagged(summary, data.images([100] * classes, layers)[0]))
        other.append(flagged(summary, SyntheticSet(3, seed=9).images([50] * 3, layers)[0]))
    assert sum(own) / 4 <= 0.05 and min(other) >= 0.95


def test_one_strange_layer_of_a_second_encoder_is_enough():
    data, second = SyntheticSet(2), SyntheticSet(2, seed=1)

    def images(count, source):
        first, labels = data.images([count] * 2)
        extra = {"2/embedding": source.images([count] * 2)[0]["embedding"]}
        return Features.of(layers_of(first) | extra), labels

    summary = fitted(*images(16, second))
    assert "2/embedding" in summary.layers
    assert flagged(summary, images(50, SyntheticSet(2, seed=2))[0]) >= 0.95


def test_the_limit_allows_for_new_patients():
    generator = torch.Generator().manual_seed(0)

    def patients(count, images):
        centres = 3 + torch.randn(count, 64, generator=generator)
        noise = 0.1 * torch.randn(count * images, 64, generator=generator)
        return Features.of({"embedding": centres.repeat_interleave(images, 0) + noise})

    support, new, labels = patients(16, 8), patients(300, 1), torch.zeros(128, dtype=torch.long)
    by_patient = Familiarity.fit(support, labels, torch.arange(128) // 8)
    assert flagged(by_patient, new) <= 0.05 and flagged(fitted(support, labels), new) > 0.9


def test_an_images_answer_is_its_own_and_survives_saving():
    data = SyntheticSet(3)
    summary, (query, _) = fitted(*data.images([16] * 3)), data.images([10] * 3, spread=1.2)
    together = summary.unfamiliar(query)
    loaded = Familiarity.restore(dict(sorted(summary.state.items())))
    alone = [bool(loaded.unfamiliar(query.take(slice(at, at + 1)))) for at in range(30)]
    assert together.tolist() == alone and 0 < sum(alone) < 30
    with pytest.raises(FeatcacheError, match="incomplete"):
        Familiarity.restore(
            {name: v for name, v in summary.state.items() if name != "gain:embedding"}
        )


def test_the_summary_cannot_give_back_an_image():
    support, labels = SyntheticSet(3).images([1, 15, 16])
    for layer, subspace in fitted(support, labels).subspaces.items():
        offsets = normalize((support.unit(layer) - subspace.mean) * subspace.gain, dim=1)
        assert subspace.axes.shape[1] == 4 and (offsets @ subspace.axes).norm(dim=1).max() < 0.99


def test_a_large_support_is_sampled_with_its_rare_class_and_stored_small(monkeypatch):
    monkeypatch.setattr(familiarity, "MOST_IMAGES", 100)
    monkeypatch.setattr(familiarity, "MOST_STORED_NUMBERS", 2000)
    data = SyntheticSet(2)
    summary = fitted(*data.images([2000, 20]))
    assert sum(values.numel() for values in summary.state.values()) <= 2000
    assert flagged(summary, data.images([0, 200])[0]) <= 0.05


def test_too_few_images_say_nothing_and_odd_supports_still_work():
    data = SyntheticSet(3)
    assert fitted(*data.images([1, 1, 1])) is None
    zeros = torch.zeros(6, dtype=torch.long)
    copies = Features.of({"embedding": torch.ones(6, 3)})
    summary = Familiarity.restore(Familiarity.fit(copies, zeros - 1, zeros).state)
    query = Features.of({"embedding": torch.tensor([[1.0, 1, 1], [1, 0, 0], [0, 0, 0]])})
    assert summary.unfamiliar(query).tolist() == [False, True, True]


def test_three_images_of_a_rare_class_do_not_count_as_many():
    """Its new images lie further out than the common class's, whose axes the summary has."""
    marked = []
    for seed in range(12):
        data = SyntheticSet(2, seed=seed)
        summary = fitted(*data.images([150, 3]))
        marked.append(flagged(summary, data.images([0, 200])[0]))
        assert flagged(summary, SyntheticSet(3, seed=99).images([20] * 3)[0]) > 0.9
    assert sum(marked) / len(marked) <= 0.05
