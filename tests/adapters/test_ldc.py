"""LDC against its paper's layers written with torch's own, and through `adapt`."""

import shutil

import numpy as np
import open_clip
import pytest
import torch
from torch import nn

import adapters
import featcache
from adapters.episodes.dataset import Dataset
from adapters.episodes.draws import Sampler
from adapters.episodes.partition import Partition
from adapters.methods import ldc, ldc_network
from adapters.methods.ldc import Ldc
from adapters.methods.ldc_network import LdcNetwork, starting_weights
from featcache import FeatcacheError
from featcache.internal import TokenMaps
from tests.support.pictures import COLOURS, save

CPU = torch.device("cpu")
WIDTHS, SIDES = (3, 5, 6, 8), (8, 4, 2, 2)


@pytest.fixture(scope="module", params=["vit", "resnet", "biomed", "convnext"])
def any_cache(request, tiny, images, tmp_path_factory):
    output = tmp_path_factory.mktemp("ldc") / "cache.h5"
    return featcache.extract(images, output, model=tiny(request.param)).output


def test_a_resnets_levels_are_convolution_batch_norm_relu_and_pooling(monkeypatch):
    monkeypatch.setattr(ldc_network, "TOKENS_AT_ONCE", 40)
    generator = torch.Generator().manual_seed(0)
    weights = starting_weights(WIDTHS, torch.zeros(3, 4), True, generator, False, None)
    ours, stock = LdcNetwork(weights, True), nn.ModuleList()
    for width, block in zip(WIDTHS, ours.levels, strict=True):
        convolution, norm = nn.Conv2d(width, 8, 1, bias=False), nn.BatchNorm2d(8)
        block.scale.data, block.shift.data = torch.randn(2, 8, generator=generator)
        convolution.weight.data = block.first.data.T[:, :, None, None].clone()
        norm.weight.data, norm.bias.data = block.scale.data.clone(), block.shift.data.clone()
        stock.append(nn.Sequential(convolution, norm, nn.ReLU(), nn.AdaptiveAvgPool2d(2)))
    maps = [
        2 + torch.randn(5, side, side, width, generator=generator)
        for side, width in zip(SIDES, WIDTHS, strict=True)
    ]
    for training in (True, False):  # the second uses the statistics that the first has kept
        found = ours.train(training).fused_maps(maps)
        expected = sum(
            share * level(values.movedim(3, 1)).movedim(1, 3)
            for share, level, values in zip(
                (0.1, 0.2, 0.3, 0.4), stock.train(training), maps, strict=True
            )
        )
        assert torch.allclose(found, expected, atol=1e-4)
        (found.sin().sum() + expected.sin().sum()).backward()
        for block, (convolution, norm, *_) in zip(ours.levels, stock, strict=True):
            assert torch.allclose(block.first.grad.T, convolution.weight.grad[..., 0, 0], atol=1e-3)
            assert torch.allclose(block.scale.grad, norm.weight.grad, atol=1e-3)


def test_the_maps_pool_to_what_the_cache_holds(any_cache):
    with featcache.Cache(any_cache) as cache:
        rows = np.array([7, 0, 30])
        embedding, first, second = TokenMaps(cache, None, None, CPU).read(rows, [1, 2], 0, (1, 1))
        assert np.allclose(embedding[:, 0], cache.features("embedding", rows), atol=1e-2, rtol=1e-2)
        for name, maps in (("block01", first), ("block02", second)):
            patches = maps[:, 0].flatten(1, 2).float()[:, int(f"{name}/cls" in cache.taps) :]
            stored = cache.features(f"{name}/mean", rows)
            assert np.allclose(patches.mean(1), stored, atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("kind", ["vit", "resnet"])
def test_the_fused_map_ends_in_the_encoders_own_pool_or_projection(kind, tiny, images, tmp_path):
    output = featcache.extract(images, tmp_path / "c.h5", model=tiny(kind)).output
    visual = open_clip.create_model(f"local-dir:{tiny(kind)}").visual.eval()
    with featcache.Cache(output) as cache:
        live = TokenMaps(cache, None, None, CPU)
        _, maps = live.read(np.arange(3), [4 if kind == "vit" else 5], 0, (1, 1))
    maps = maps[:, 0].float()
    expected = (
        maps.mean((1, 2)) @ visual.proj if kind == "vit" else visual.attnpool(maps.movedim(3, 1))
    )
    assert torch.allclose(live.embed(maps), expected, atol=1e-4)


def test_it_learns_the_colours(any_cache):
    # A random text tower is far off, and LDC keeps near it unless it is trained hard.
    (run,) = adapters.adapt(
        any_cache, method="ldc+epochs=150+rate=0.001+crops=2", validation="few", shots=4, seeds=1
    ).runs
    assert run.accuracy > 0.8 and "crops=2" in run.notes


def test_draws_score_together_as_alone_and_an_image_as_in_any_batch(cache, monkeypatch):
    monkeypatch.setattr(ldc, "IMAGES_AT_ONCE", 4)
    with featcache.Cache(cache) as opened:
        dataset = Dataset(opened, CPU)
        sampler = Sampler(Partition(dataset.images), dataset.labels, cache, "few")
        tasks = [dataset.task(sampler.draw(seed, 2), Ldc.needs) for seed in (0, 1, 0)]
        fitted, query = [Ldc(epochs=3).fit(task) for task in tasks], dataset.features(np.arange(9))
        together = Ldc.logits_of_many(fitted, query)
        alone = fitted[1].logits(query.take(slice(6, 7)))
    assert torch.allclose(together[1, 6:7], alone, atol=1e-2)
    assert torch.equal(together[0], together[2]) and not torch.allclose(together[0], together[1])
    assert fitted[0].blend_ in ldc.BLEND_GRID


def test_a_study_encodes_each_test_image_once(cache, monkeypatch):
    monkeypatch.setattr("adapters.study.runner.BATCH_SECONDS", 0)
    scored, read = [], TokenMaps.read

    def watched(self, rows, *arguments):
        scored.extend(row for row in rows if self._images.split[row] == "test")
        return read(self, rows, *arguments)

    monkeypatch.setattr(TokenMaps, "read", watched)
    study = adapters.adapt(cache, method="ldc+epochs=1,tcla", shots=[1, 2], seeds=2)
    assert len(study.runs) == 8 and len(scored) == len(set(scored)) == 18


@pytest.mark.parametrize("design", ["suggested", "test"])
def test_it_runs_in_a_labelling_loop_and_on_another_cache(design, cache, vit, tmp_path):
    options = {"pick": "suggested"}
    if design == "test":
        for label, colour in COLOURS.items():
            save(tmp_path / f"other/{label}/0.png", colour=colour)
        options = {
            "test": featcache.extract(tmp_path / "other", tmp_path / "o.h5", model=vit).output
        }
    study = adapters.adapt(cache, method="ldc+epochs=1", shots=2, seeds=1, **options)
    assert {run.queries for run in study.runs} == {3 if design == "test" else 18}


def test_moved_or_changed_images_are_named(own_images, vit, tmp_path, run):
    cache = featcache.extract(own_images, tmp_path / "c.h5", model=vit).output
    moved = shutil.move(own_images, tmp_path / "elsewhere")
    command = "adapt", cache, "--method", "ldc+epochs=1", "--shots", 1, "--seeds", 1
    assert "--root DIR" in run(*command).err
    assert run(*command, "--root", moved).code == 0
    red, blue = (next((tmp_path / "elsewhere/test" / name).iterdir()) for name in ("red", "blue"))
    shutil.copy(red, blue)
    assert f"{blue.name} has changed" in run(*command).err


def test_what_it_cannot_do_is_refused(cache, tiny, images, tmp_path, monkeypatch):
    with pytest.raises(FeatcacheError, match="Use it in `adapt"):
        adapters.fit(cache, method="ldc")
    siglip = featcache.extract(images, tmp_path / "s.h5", model=tiny("siglip")).output
    with pytest.raises(FeatcacheError, match="neither a projection"):
        adapters.adapt(siglip, method="ldc", shots=1, seeds=1)
    monkeypatch.setattr(ldc, "MOST_MAP_MEGABYTES", 1)
    with pytest.raises(FeatcacheError, match="token maps"):
        adapters.adapt(cache, method="ldc+crops=100", shots=4, seeds=1)
