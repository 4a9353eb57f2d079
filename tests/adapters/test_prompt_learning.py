from dataclasses import replace
from functools import cache as remembered

import numpy as np
import open_clip
import pytest
import torch
from torch.nn.functional import cross_entropy, normalize

import adapters
import featcache
from adapters.episodes.synthetic import SyntheticSet
from adapters.methods.prompt_learning import context
from adapters.methods.prompt_learning.biomedcoop import teacher_text
from adapters.methods.prompt_learning.context import ContextPrompts, vectors_of
from adapters.methods.prompt_learning.prograd import aligned_gradient
from adapters.methods.prompt_learning.tpt import confident_entropy
from adapters.methods.registry import configured
from featcache.encoder.loading import resolve

LIVE = {name: kind for name, kind in adapters.list_methods().items() if kind.needs.text_tower}
WORDINGS = ["cat", "sea or lake", "herbaceous vegetation"]


@remembered
def tower_of(name):
    return resolve(str(name)).load().text


@pytest.mark.parametrize("kind", ["vit", "biomed", "siglip", "RN50/openai"])
def test_a_context_of_real_words_gives_open_clips_own_embeddings(kind, tiny):
    name = ("RN50-quickgelu", "openai") if "/" in kind else (f"local-dir:{tiny(kind)}",)
    tower = tower_of(kind if "/" in kind else tiny(kind))
    tokens = open_clip.get_tokenizer(name[0])([f"a photo of a {wording}." for wording in WORDINGS])
    with torch.no_grad():
        expected = open_clip.create_model(*name).eval().encode_text(tokens, normalize=True)
    words = vectors_of(tower, "a photo of a")
    prompts = ContextPrompts(tower, WORDINGS, len(words))
    assert torch.allclose(prompts(words), expected, atol=1e-5)
    assert not torch.allclose(prompts(words.flip(0)), expected, atol=1e-3)
    padding_is_cut = tower.tokenize(WORDINGS).shape[1] < tokens.shape[1]
    assert padding_is_cut == (kind != "siglip")  # SigLIP reads its padding


@pytest.mark.parametrize("kind", ["vit", "biomed"])
@pytest.mark.parametrize("name", LIVE)
def test_every_one_keeps_the_contract_on_both_towers(name, kind, tiny):
    options = {} if name == "tpt" else {"epochs": 1}
    adapters.check_adapter(configured(LIVE[name], options), text_tower=tower_of(tiny(kind)))


@pytest.mark.parametrize("name", [name for name in LIVE if name != "tpt"])
def test_learning_the_context_cuts_the_supports_loss(name, vit):
    data = SyntheticSet(3, width=24)
    task = replace(data.task([8] * 3, LIVE[name].needs), text_tower=tower_of(vit))
    fits = (
        LIVE[name](epochs=epochs, rate=rate).fit(task) for epochs, rate in ((1, 1e-12), (20, 1e-4))
    )
    before, after = (cross_entropy(fitted.logits(task.support), task.labels) for fitted in fits)
    assert after < 0.8 * before


@pytest.mark.parametrize("name", ["cocoop+epochs=1", "tpt"])
def test_predict_brings_the_text_tower_and_the_views(name, cache, images, vit, tmp_path):
    adapters.fit(cache, tmp_path / "m.h5", method=name, shots=1, model=str(vit))
    featcache.extract(images / "test", tmp_path / "test.h5", model=vit, test_views=3)
    found = [
        adapters.predict(tmp_path / "m.h5", source, model=str(vit))
        for source in (images / "test", tmp_path / "test.h5")
    ]
    by_path = [each.probabilities[np.argsort(each.paths)] for each in found]
    assert np.allclose(*by_path, atol=1e-2)


def test_tpt_says_that_it_needs_views_and_slow_methods_say_their_time(
    images, cache, vit, tmp_path, monkeypatch, caplog
):
    featcache.extract(images, tmp_path / "c.h5", model=vit)
    with pytest.raises(featcache.FeatcacheError, match="test_views"):
        adapters.adapt(tmp_path / "c.h5", method="tpt")
    monkeypatch.setattr(context, "ANNOUNCED_FROM_SECONDS", 1e-9)
    caplog.set_level("INFO", logger=context.__name__)
    (run,) = adapters.adapt(cache, method="tpt", shots=1, seeds=1, model=str(vit)).runs
    assert run.labels_used == 0 and "TPT: expect about" in caplog.text


def test_prograd_removes_only_an_opposing_component():
    prior = torch.tensor([2.0, 0.0])
    assert aligned_gradient(torch.tensor([-3.0, 1.0]), prior, 1).tolist() == [0, 1]
    assert aligned_gradient(torch.tensor([3.0, 1.0]), prior, 1).tolist() == [3, 1]


def test_biomedcoops_teacher_drops_an_outlying_sentence():
    usual = torch.eye(2, 3)
    sentences = torch.stack([usual] * 6 + [torch.tensor([[0.0, 0, 1]] * 2)])
    assert torch.allclose(teacher_text(usual, sentences, 1.5), usual)
    assert torch.allclose(teacher_text(usual, sentences, 9), normalize(sentences.mean(0), dim=1))


def test_tpt_averages_the_surest_views():
    probabilities = torch.tensor([[0.9, 0.1], [0.5, 0.5], [0.2, 0.8], [0.6, 0.4]])
    expected = -(0.55 * np.log(0.55) + 0.45 * np.log(0.45))
    assert confident_entropy(probabilities.log(), 0.5) == pytest.approx(expected, abs=1e-6)


def test_tpt_takes_one_adamw_step_for_each_image_and_then_starts_afresh(vit):
    data, tower = SyntheticSet(3, width=24), tower_of(vit)
    task = replace(data.task([1] * 3, LIVE["tpt"].needs), text_tower=tower)
    query, _ = data.images([1] * 3, views=19)
    prompts, start = (
        ContextPrompts(tower, task.prompts.wordings, 4),
        vectors_of(tower, "a photo of a"),
    )
    found = LIVE["tpt"]().fit(task).logits(query)
    for clean, views, logits in zip(query.unit(), query.views(), found, strict=True):
        words = start.clone().requires_grad_()
        scores = 100 * torch.cat([clean[None], normalize(views, dim=1)]) @ prompts(words).T
        confident_entropy(scores, 0.1).backward()
        torch.optim.AdamW([words], 5e-3).step()
        assert torch.allclose(logits, 100 * prompts(words) @ clean, atol=1e-3)
        assert not torch.allclose(logits, scores[0], atol=1e-2)
