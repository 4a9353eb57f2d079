"""Encoders from transformers and timm, each held to its own library's output."""

import json
import shutil

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

import adapters
import featcache
from featcache import Cache, FeatcacheError
from featcache.encoder.blocks import PackedBlock
from featcache.encoder.timm import TimmTower
from featcache.kernels import has_kernels
from tests.support.caches import lowest_cosine
from tests.support.pictures import photograph
from tests.support.towers import OTHER_KINDS, SIZE, TIMM_VIT


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    for at, size in enumerate([(32, 32), (50, 33), (33, 71), (300, 260), (45, 44)]):
        (root / "ab"[at % 2]).mkdir(exist_ok=True)
        photograph(at, size).save(root / "ab"[at % 2] / f"{at}.png")
    return root


@torch.no_grad()
def own_output(name, pictures):
    """The embeddings, and each block's output if the library gives them."""
    if "timm" in str(name):
        address = f"hf-hub:{name}" if isinstance(name, str) else f"local-dir:{name}"
        model = timm.create_model(address, pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        pixels = torch.stack([transform(picture) for picture in pictures])
        return model.forward_head(model.forward_features(pixels), pre_logits=True), None
    model = transformers.AutoModel.from_pretrained(name)
    inputs = transformers.AutoImageProcessor.from_pretrained(name)(pictures, return_tensors="pt")
    trunk = getattr(model, "vision_model", model)
    output = trunk(**inputs, output_hidden_states=True)
    blocks = output.hidden_states and output.hidden_states[1:]
    if model.config.model_type == "vit":
        return output.last_hidden_state[:, 0], blocks
    return getattr(model, "get_image_features", model)(**inputs).pooler_output.flatten(1), blocks


def extracted(name, photos, folder):
    cache = Cache(featcache.extract(photos, folder / "c.h5", model=name, device="cpu").output)
    return cache, *own_output(name, [Image.open(photos / path) for path in cache.images.path])


@pytest.mark.parametrize("kind", OTHER_KINDS)
def test_the_embedding_is_the_librarys_own(kind, tiny, photos, tmp_path):
    cache, expected, _ = extracted(tiny(kind), photos, tmp_path)
    assert np.allclose(cache.features(), expected, atol=0.02 * float(expected.std()), rtol=0.01)
    assert cache.header.encoder.has_text == (kind in ("hf-clip", "hf-siglip"))
    assert len({layer.partition("/")[0] for layer in cache.taps}) == 1 + 3 + (kind == "timm-resnet")


@pytest.mark.parametrize("name", ["facebook/dinov2-small", "timm/resnet18.a1_in1k"])
def test_so_it_is_with_a_real_model(name, photos, tmp_path):
    cache, expected, _ = extracted(name, photos, tmp_path)
    assert lowest_cosine(cache.features(), expected) >= 0.9995
    assert cache.header.encoder.name == f"hf-hub:{name}"


@pytest.mark.parametrize(
    ("kind", "leading"), [("hf-siglip", 0), ("hf-clip", 1), ("hf-registers", 5)]
)
def test_class_and_register_tokens_are_not_patches(kind, leading, tiny, photos, tmp_path):
    cache, _, blocks = extracted(tiny(kind), photos, tmp_path)
    for number, tokens in enumerate(blocks, 1):
        assert tokens.shape[1] == leading + 16
        stored = cache.features(f"block{number:02d}/mean")
        assert lowest_cosine(stored, tokens[:, leading:].mean(1)) >= 0.9999
        assert (f"block{number:02d}/cls" in cache.taps) == bool(leading)


@pytest.mark.parametrize("kind", ["hf-clip", "hf-siglip"])
def test_the_prompts_are_the_librarys_own(kind, tiny, photos, tmp_path):
    cache, *_ = extracted(tiny(kind), photos, tmp_path)
    prompts, model = cache.prompts("negative"), transformers.AutoModel.from_pretrained(tiny(kind))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny(kind))
    tokens = tokenizer(list(prompts.sentence), padding="max_length", max_length=40)["input_ids"]
    expected = model.get_text_features(torch.tensor(tokens)).pooler_output.detach()
    assert np.allclose(prompts.embedding, expected, atol=1e-4)
    assert bool(cache.head()) == (kind == "hf-clip")


@pytest.mark.parametrize("kind", ["hf-dinov2", "timm-resnet"])
def test_missing_weights_are_never_left_random(kind, tiny, photos, tmp_path):
    folder = shutil.copytree(tiny(kind), tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    del weights[next(name for name, values in weights.items() if values.ndim == 4)]
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(FeatcacheError, match=r"no weights for|Missing key"):
        featcache.extract(photos, tmp_path / "c.h5", model=folder)


@pytest.mark.parametrize(
    ("change", "says"),
    [({"auto_map": {"AutoModel": "own.Model"}}, "never runs"), ({"model_type": "bert"}, "'bert'")],
)
def test_other_code_and_other_families_are_refused(change, says, tiny, photos, tmp_path):
    folder = shutil.copytree(tiny("hf-dinov2"), tmp_path / "model")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(FeatcacheError, match=says):
        featcache.extract(photos, tmp_path / "c.h5", model=folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kind", ["hf-dinov2", "timm-resnet"])
def test_with_no_text_everything_works_with_no_further_option(
    kind, tiny, images, tmp_path, messages
):
    assert featcache.extract(images, model=tiny(kind), dry_run=True).size
    cache = featcache.extract(images, tmp_path / "c.h5", model=tiny(kind)).output
    study = adapters.adapt(cache, shots=4, seeds=1)
    assert study.methods == ["linear-probe", "layer-ridge"]
    assert all(f"{name} needs text" in messages.text for name in ("zero-shot", "tcla", "scan"))
    adapters.fit(cache, tmp_path / "m.h5")
    assert adapters.predict(tmp_path / "m.h5", images / "test" / "red").labels == ["red"] * 6


def test_a_prompt_learner_runs_on_a_transformers_text_tower(tiny, images, tmp_path):
    cache = featcache.extract(images, tmp_path / "c.h5", model=tiny("hf-clip")).output
    (run,) = adapters.adapt(cache, method="coop+epochs=2", shots=2, seeds=1).runs
    assert run.queries == 18


@pytest.mark.skipif(not has_kernels(torch.device("cpu"), torch.float32), reason="needs x86")
@pytest.mark.parametrize(
    ("options", "packed"),
    [
        ({}, True),
        ({"init_values": 0.5, "qkv_bias": False, "proj_bias": False, "reg_tokens": 2}, True),
        ({"global_pool": "avg", "drop_path_rate": 0.2, "act_layer": "gelu_tanh"}, True),
        ({"global_pool": "map", "class_token": False, "act_layer": "quick_gelu"}, True),
        ({"qk_norm": True}, False),
        ({"scale_attn_norm": True}, False),
        ({"scale_mlp_norm": True}, False),
        ({"attn_layer": "diff"}, False),
        ({"mlp_layer": timm.layers.SwiGLUPacked}, False),
        ({"block_fn": timm.models.vision_transformer.ResPostBlock}, False),
    ],
)
def test_packing_changes_no_layer_of_a_timm_transformer(options, packed):
    network = timm.create_model("vit_tiny_patch16_224", num_classes=0, **TIMM_VIT, **options)
    generator = torch.Generator().manual_seed(0)
    for values in network.eval().requires_grad_(False).parameters():
        values.normal_(std=0.4, generator=generator)
    tower = TimmTower(network, network)
    pixels = torch.randn(3, 3, SIZE, SIZE, generator=generator)
    expected = tower.layers(pixels)
    tower.pack(torch.float32)
    assert isinstance(tower.blocks[0], PackedBlock) == packed
    torch.testing.assert_close(tower.layers(pixels), expected, atol=1e-4, rtol=1e-4)
