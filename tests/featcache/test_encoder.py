import json
import shutil
import threading

import numpy as np
import open_clip
import pytest
import torch
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
)
from PIL import Image, ImageDraw
from safetensors.torch import load_file

import featcache
from featcache import Cache, FeatcacheError
from featcache.encoder import loading, repository, runner
from featcache.encoder.tower import Tower
from featcache.kernels import HAS_AVX512, has_kernels
from featcache.rules import PixelRules
from tests.support.caches import assert_same_rows, contents, lowest_cosine
from tests.support.pictures import save
from tests.support.processes import encode_after, in_a_new_process
from tests.support.towers import KINDS

ACCELERATORS = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
ACCELERATORS["pretend"] = True


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    root = tmp_path_factory.mktemp("mixed")
    for at, size in enumerate(
        [(32, 32), (50, 33), (33, 71), (9, 12), (200, 90), (64, 64), (45, 44)]
    ):
        save(root / ("short" if at % 2 else "a much longer name") / f"{at}.png", size=size)
    return root


def reference(name, root, paths, **options):
    model, _, preprocess = open_clip.create_model_and_transforms(name, **options)
    pixels = torch.stack([preprocess(Image.open(root / path)) for path in paths])
    return model.eval().requires_grad_(False), pixels


def assert_equals_open_clip(path, root, name, **options):
    with Cache(path) as cache:
        model, pixels = reference(name, root, cache.images.path, **options)
        expected = model.encode_image(pixels, normalize=False)
        assert lowest_cosine(cache.features(), expected) >= 0.9999
        assert np.allclose(
            np.linalg.norm(cache.features().astype(float), axis=1), expected.norm(dim=1), rtol=5e-3
        )
        for prompts in cache.all_prompts().values():
            texts = model.encode_text(
                open_clip.get_tokenizer(name)(list(prompts.sentence)), normalize=False
            )
            assert np.allclose(prompts.embedding, texts, atol=1e-4)


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize("kind", KINDS)
def test_embeddings_equal_open_clips_own(kind, batch_size, tiny, mixed, tmp_path):
    featcache.extract(
        mixed, tmp_path / "c.h5", model=tiny(kind), batch_size=batch_size, device="cpu"
    )
    assert_equals_open_clip(tmp_path / "c.h5", mixed, f"local-dir:{tiny(kind)}")


@pytest.mark.parametrize("kind", ["vit", "resnet"])
def test_so_do_they_with_the_other_kind_of_products(kind, tiny, mixed, tmp_path, monkeypatch):
    monkeypatch.setattr("featcache.kernels.HAS_AVX512", not HAS_AVX512)
    test_embeddings_equal_open_clips_own(kind, None, tiny, mixed, tmp_path)


@pytest.mark.parametrize("kind", ["vit", "resnet"])
def test_so_do_they_where_the_x86_kernels_are_absent(kind, tiny, mixed, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "has_kernels", lambda *_: False)
    featcache.extract(mixed, tmp_path / "c.h5", model=tiny(kind), device="cpu")
    assert_equals_open_clip(tmp_path / "c.h5", mixed, f"local-dir:{tiny(kind)}")


@pytest.mark.parametrize("architecture", ["RN50", "ViT-B-32"])
def test_openai_weights_run_with_quick_gelu(architecture, mixed, tmp_path):
    featcache.extract(mixed, tmp_path / "c.h5", model=f"{architecture}/openai", device="cpu")
    assert_equals_open_clip(
        tmp_path / "c.h5", mixed, f"{architecture}-quickgelu", pretrained="openai"
    )


@pytest.mark.parametrize("kind", ["vit", "averaged", "biomed", "siglip"])
def test_every_block_of_a_transformer_is_stored_raw(kind, tiny, mixed, tmp_path):
    featcache.extract(mixed, tmp_path / "c.h5", model=tiny(kind), device="cpu")
    with Cache(tmp_path / "c.h5") as cache:
        model, pixels = reference(f"local-dir:{tiny(kind)}", mixed, cache.images.path)
        found = model.visual.forward_intermediates(
            pixels, output_fmt="NLC", output_extra_tokens=True
        )
        for number, patches in enumerate(found["image_intermediates"], 1):
            assert np.allclose(
                cache.features(f"block{number:02d}/mean"), patches.mean(1), atol=0.02
            )
            if kind != "siglip":
                token = found["image_intermediates_prefix"][number - 1][:, 0]
                assert np.allclose(cache.features(f"block{number:02d}/cls"), token, atol=0.02)
        assert len(cache.taps) == 1 + number * (1 if kind == "siglip" else 2)


def test_a_resnet_gives_every_block_and_not_just_its_stages(tiny, mixed, tmp_path):
    featcache.extract(mixed, tmp_path / "c.h5", model=tiny("resnet"), device="cpu")
    with Cache(tmp_path / "c.h5") as cache:
        model, pixels = reference(f"local-dir:{tiny('resnet')}", mixed, cache.images.path)
        tower = model.visual
        maps = tower.stem(pixels)
        for number, block in enumerate(
            [*tower.layer1, *tower.layer2, *tower.layer3, *tower.layer4], 1
        ):
            maps = block(maps)
            assert (
                lowest_cosine(cache.features(f"block{number:02d}/mean"), maps.mean((2, 3)))
                >= 0.9999
            )
        assert len(cache.taps) == 6


@pytest.mark.parametrize(
    ("kind", "last"),
    [
        ("vit", "block04/cls"),
        ("biomed", "block03/cls"),
        ("convnext", "block05/mean"),
        ("siglip", None),
        ("resnet", None),
    ],
)
def test_a_stored_head_projects_the_last_block_to_the_embedding(kind, last, tiny, mixed, tmp_path):
    featcache.extract(mixed, tmp_path / "c.h5", model=tiny(kind), device="cpu")
    with Cache(tmp_path / "c.h5") as cache:
        head = cache.head()
        assert bool(head) == bool(last)
        assert cache.header.encoder.logit_bias == (-10 if kind == "siglip" else 0)
        if last:
            raw = cache.features(last).astype(float)
            normed = (raw - raw.mean(1, keepdims=True)) / np.sqrt(
                raw.var(1, keepdims=True) + cache.header.encoder.head_eps
            )
            projected = (normed * head["norm_weight"] + head["norm_bias"]) @ head["projection"]
            assert lowest_cosine(projected + head["projection_bias"], cache.features()) >= 0.9999


def identity(name, **options):
    encoder = loading.resolve(str(name), **options)
    return loading.load(encoder, encoder.preprocessing(None), PixelRules()).info.identity


def test_identity_follows_the_weights_and_not_their_file(vit, tiny, tmp_path):
    copy = shutil.copytree(vit, tmp_path / "copy")
    torch.save(load_file(vit / "open_clip_model.safetensors"), copy / "open_clip_pytorch_model.bin")
    (copy / "open_clip_model.safetensors").unlink()
    assert identity(copy) == identity(vit)
    shutil.copy(tiny("vit", 1) / "open_clip_model.safetensors", copy)
    assert identity(copy).differences(identity(vit)).startswith("weights")


def test_a_bare_checkpoint_takes_its_settings_from_the_tag_it_was_tuned_from():
    checkpoint = open_clip.download_pretrained(open_clip.get_pretrained_cfg("RN50", "openai"))
    with pytest.raises(FeatcacheError, match="`tuned_from`"):
        loading.resolve(f"RN50/{checkpoint}")
    assert identity(f"RN50/{checkpoint}", tuned_from="openai") == identity("RN50/openai")
    assert loading.resolve(f"RN50/{checkpoint}", "none").activation == "gelu"
    assert (
        loading.resolve(f"RN50/{checkpoint}", "openai").name == "RN50/open_clip_model.safetensors"
    )


def test_a_pt_checkpoint_is_found_and_one_of_several_is_never_guessed(vit, tmp_path):
    copy = shutil.copytree(vit, tmp_path / "copy")
    torch.save({"state_dict": load_file(vit / "open_clip_model.safetensors")}, copy / "epoch_9.pt")
    with pytest.raises(
        FeatcacheError, match=r"several checkpoints: 'epoch_9.pt', 'open_clip_model"
    ):
        identity(copy)
    (copy / "open_clip_model.safetensors").unlink()
    assert identity(copy) == identity(vit)


def test_biomedclip_loads_from_one_folder_and_never_without_its_vocabulary(tiny, images, tmp_path):
    copy = shutil.copytree(tiny("biomed"), tmp_path / "copy")
    config = json.loads((copy / "open_clip_config.json").read_text())
    config["model_cfg"]["text_cfg"] |= dict.fromkeys(
        ("hf_model_name", "hf_tokenizer_name"), "/gone"
    )
    (copy / "open_clip_config.json").write_text(json.dumps(config))
    assert identity(copy) == identity(tiny("biomed"))
    (copy / "tokenizer.json").unlink()
    with pytest.raises(FeatcacheError, match="has no vocabulary"):
        featcache.extract(images, tmp_path / "c.h5", model=copy)
    assert [path.name for path in tmp_path.glob("c.h5*")] == []


def test_a_folder_without_weights_is_refused_and_never_run_at_random(vit, tmp_path):
    shutil.copy(vit / "open_clip_config.json", tmp_path)
    with pytest.raises(FeatcacheError, match="no weights"):
        identity(tmp_path)


@pytest.mark.parametrize(
    ("name", "says"),
    [
        ("ViT-B32/openai", "Did you mean 'ViT-B-32/openai'"),
        ("RN50/opnai", "'openai'"),
        ("RN50", "tags"),
    ],
)
def test_a_misspelt_model_is_named(name, says):
    with pytest.raises(FeatcacheError, match=says):
        loading.resolve(name)


def hub_error(kind, status):
    error = kind.__new__(kind)
    error.response = type("Response", (), {"status_code": status})
    return error


@pytest.mark.parametrize(
    ("kind", "status", "says"),
    [
        (GatedRepoError, 401, "gated"),
        (RepositoryNotFoundError, 404, "spelling"),
        (LocalEntryNotFoundError, None, "network"),
    ],
)
def test_a_hub_failure_says_which_and_how_to_work_offline(kind, status, says, monkeypatch):
    def refuse(*_):
        raise hub_error(kind, status)

    monkeypatch.setattr(repository, "hf_hub_download", refuse)
    with pytest.raises(FeatcacheError, match=says):
        loading.resolve("hf-hub:some/model")


def test_a_mirrors_plain_404_means_that_a_file_is_absent_and_its_503_does_not(monkeypatch):
    def refuse(*_):
        raise LocalEntryNotFoundError("not cached") from hub_error(HfHubHTTPError, status)

    monkeypatch.setattr(repository, "hf_hub_download", refuse)
    mirrored, status = repository.Repository.on_hub("some/model"), 404
    assert mirrored.json("open_clip_config.json") == {}
    status = 503
    with pytest.raises(FeatcacheError, match="network"):
        mirrored.json("open_clip_config.json")


@pytest.mark.parametrize("kernels", [True, False], ids=["as it comes", "under autocast"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_reduced_precision_stores_how_far_it_strays(
    kind, kernels, tiny, mixed, tmp_path, monkeypatch
):
    if not kernels:
        monkeypatch.setattr(runner, "has_kernels", lambda *_: False)
    for precision in ("float32", "bfloat16"):
        options = {"model": tiny(kind), "precision": precision, "device": "cpu", "batch_size": 8}
        featcache.extract(mixed, tmp_path / precision, **options)
    with Cache(tmp_path / "float32") as exact, Cache(tmp_path / "bfloat16") as reduced:
        (run,) = reduced.header.provenance
        lowest = min(lowest_cosine(exact.features(t), reduced.features(t)) for t in exact.taps)
    assert run.precision == "bfloat16"
    assert 0.99 < run.lowest_cosine_to_float32 < 1
    assert 0.99 < lowest < 1 - 1e-7
    assert run.lowest_cosine_to_float32 == pytest.approx(
        lowest, rel=0, abs=0.1 * (1 - lowest) + 1e-6
    )


@pytest.mark.parametrize(
    ("device", "precision", "lowest"),
    [
        ("cpu", "bfloat16", 0.999),
        ("cpu", "float16", 0.9995),
        ("cuda", "float16", 0.9995),
        ("cuda", "float32", 0.9999),
        ("mps", "float32", 0.9999),
    ],
)
def test_a_resnet_stays_close_on_a_white_background(device, precision, lowest, tmp_path):
    if not ACCELERATORS.get(device, True):
        pytest.skip(f"no {device} device")
    if precision == "bfloat16" and not has_kernels(torch.device(device), torch.bfloat16):
        pytest.skip("no bfloat16 kernels")
    picture = Image.new("RGB", (224, 224), "white")
    ImageDraw.Draw(picture).ellipse((60, 60, 130, 160), outline="black", width=6)
    picture.save(tmp_path / "ring.png")
    options = {"model": "RN50/openai", "precision": precision, "device": device}
    featcache.extract(tmp_path, tmp_path / "c.h5", **options)
    model, pixels = reference("RN50-quickgelu", tmp_path, ["ring.png"], pretrained="openai")
    with Cache(tmp_path / "c.h5") as cache:
        assert lowest_cosine(cache.features(), model.encode_image(pixels)) > lowest


@pytest.mark.parametrize(
    "loosen",
    [
        "pass",
        "torch.set_float32_matmul_precision('medium')",
        "torch.backends.cuda.matmul.allow_tf32 = True",
        "torch.backends.fp32_precision = 'tf32'",
        "torch.backends.cudnn.conv.fp32_precision = 'ieee'",
    ],
)
def test_float32_stays_exact_whatever_the_caller_has_set(loosen, vit, mixed, tmp_path):
    assert in_a_new_process(encode_after, loosen, vit, mixed, tmp_path / "c.h5") == 0


@pytest.mark.parametrize(("kind", "batch"), [("resnet", 8), ("vit", 32)])
def test_a_cpu_takes_few_maps_or_many_tokens_at_once(kind, batch, tiny, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    encoder = loading.resolve(str(tiny(kind)))
    options = encoder.preprocessing(None), torch.device("cpu"), "float32"
    assert runner.TowerRunner(encoder.load().tower, *options).batch_size == batch


@pytest.mark.parametrize("kind", ["vit", "resnet", "biomed", "hf-dinov2"])
def test_the_halves_of_a_batch_keep_their_own_layers_side_by_side(kind, tiny, monkeypatch, request):
    encoder = loading.resolve(str(tiny(kind)))
    options = encoder.preprocessing(None), torch.device("cpu"), "float32"
    in_turn, in_lanes = (runner.TowerRunner(encoder.load().tower, *options) for _ in range(2))
    generator = torch.Generator().manual_seed(0)
    pictures = torch.randint(256, (4, 32, 32, 3), generator=generator, dtype=torch.uint8)
    expected, pooled, in_step = in_turn.encode(pictures), Tower._pooled, threading.Barrier(2)

    def at_the_same_block(tower, output):
        in_step.wait(60)
        return pooled(tower, output)

    monkeypatch.setattr(Tower, "_pooled", at_the_same_block)
    request.addfinalizer(lambda: torch.set_num_threads(1))
    torch.set_num_threads(2)
    assert torch.allclose(in_lanes.encode(pictures), expected, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError(), RuntimeError("MPS backend out of memory (MPS allocated: 9 GB)")],
)
def test_the_batch_shrinks_when_memory_runs_out(error, vit, mixed, tmp_path, monkeypatch):
    featcache.extract(mixed, tmp_path / "whole.h5", model=vit, device="cpu")
    forward = Tower.layers

    def cramped(tower, pixels):
        if len(pixels) > 2:
            raise error
        return forward(tower, pixels)

    monkeypatch.setattr(Tower, "layers", cramped)
    featcache.extract(mixed, tmp_path / "cramped.h5", model=vit, device="cpu")
    assert_same_rows(contents(tmp_path / "cramped.h5"), contents(tmp_path / "whole.h5"))


def test_features_that_overflow_float16_are_refused(vit, mixed, tmp_path):
    copy = shutil.copytree(vit, tmp_path / "loud")
    weights = load_file(copy / "open_clip_model.safetensors")
    weights["visual.proj"] *= 1e6
    (copy / "open_clip_model.safetensors").unlink()
    torch.save(weights, copy / "open_clip_pytorch_model.bin")
    with pytest.raises(FeatcacheError, match=r"\.png: .*not finite"):
        featcache.extract(mixed, tmp_path / "c.h5", model=copy, device="cpu")
    assert not (tmp_path / "c.h5").exists()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("device", ACCELERATORS)
def test_an_accelerator_gives_the_cpus_rows(device, kind, tiny, images, tmp_path):
    if not ACCELERATORS[device]:
        pytest.skip(f"no {device} device")
    for name in ("cpu", device):
        featcache.extract(
            images, tmp_path / name, model=tiny(kind), device=name, views=2, batch_size=5
        )
    assert_same_rows(contents(tmp_path / device), contents(tmp_path / "cpu"))
