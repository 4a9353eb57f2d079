"""Tiny random models of every kind of tower, saved as local folders."""

import json
import string

import open_clip
import torch
from safetensors.torch import save_file

SIZE = 32
CLIP_TEXT = {"context_length": 32, "vocab_size": 49408, "width": 16, "heads": 2, "layers": 2}
TIMM_VIT = {"img_size": SIZE, "patch_size": 8, "embed_dim": 24, "depth": 3, "num_heads": 2}
KINDS = ("vit", "scaled", "averaged", "resnet", "biomed", "siglip", "convnext", "mammut")
OTHER_KINDS = ("hf-clip", "hf-siglip", "hf-dinov2", "hf-registers", "hf-vit", "hf-resnet")
OTHER_KINDS += ("timm-vit", "timm-resnet")


def _configuration(kind, folder):
    bert = {"hf_model_name": str(folder), "hf_tokenizer_name": str(folder), "context_length": 48}
    bert |= {"hf_proj_type": "mlp", "hf_pooler_type": "cls_last_hidden_state_pooler"}
    if kind == "vit":
        vision = {"layers": 4, "width": 24, "head_width": 12, "patch_size": 8}
        return {"quick_gelu": True, "vision_cfg": vision, "text_cfg": CLIP_TEXT}
    if kind == "scaled":  # plain GELU, and a LayerScale
        vision = {"layers": 2, "width": 24, "head_width": 12, "patch_size": 8, "ls_init_value": 0.5}
        return {"vision_cfg": vision, "text_cfg": CLIP_TEXT}
    if kind == "averaged":  # the embedding reads every patch, and the patches leave a margin
        vision = {"layers": 2, "width": 24, "head_width": 12, "patch_size": 7, "pool_type": "avg"}
        return {"vision_cfg": vision, "text_cfg": CLIP_TEXT}
    if kind == "mammut":  # one decoder both embeds and writes text
        vision = {"layers": 2, "width": 24, "head_width": 12, "patch_size": 8, "pool_type": "avg"}
        decoder = CLIP_TEXT | {"width": 24, "cross_attn_ratio": 2, "pool_type": "avg_all"}
        decoder |= {"use_pad_mask": False, "proj_type": "none"}
        return {"vision_cfg": vision | {"output_tokens": True}, "multimodal_cfg": decoder}
    if kind == "resnet":
        vision = {"layers": [1, 2, 1, 1], "width": 8, "head_width": 32}
        return {"vision_cfg": vision, "text_cfg": CLIP_TEXT}
    if kind == "biomed":
        vision = {"timm_model_name": "vit_base_patch16_224", "timm_pool": "", "timm_proj": "linear"}
        return {"vision_cfg": vision | {"timm_model_kwargs": TIMM_VIT}, "text_cfg": bert}
    if kind == "siglip":
        vision = {"timm_model_name": "vit_base_patch16_siglip_224", "timm_pool": "map"}
        vision |= {"timm_proj": "none", "timm_model_kwargs": TIMM_VIT}
        text = CLIP_TEXT | {"no_causal_mask": True, "pool_type": "last", "proj_bias": True}
        return {"custom_text": True, "init_logit_bias": -10, "vision_cfg": vision, "text_cfg": text}
    stages = {"depths": [1, 1, 2, 1], "dims": [8, 16, 24, 32], "ls_init_value": 1.0}
    vision = {"timm_model_name": "convnext_atto", "timm_pool": "", "timm_proj": "linear"}
    return {"vision_cfg": vision | {"timm_model_kwargs": stages}, "text_cfg": bert}


def _save_bert(folder):
    from transformers import BertConfig, BertTokenizer

    letters = string.ascii_lowercase + string.digits
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", ",", "photo", "of", "without"]
    words += [*letters, *(f"##{letter}" for letter in letters)]
    BertTokenizer(vocab={word: at for at, word in enumerate(words)}).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "initializer_range": 0.5}
    config = BertConfig(vocab_size=len(words), num_hidden_layers=2, num_attention_heads=2, **sizes)
    config.save_pretrained(folder)


def _transformers_model(family, folder):
    import transformers as hf

    sizes = {"hidden_size": 24, "num_attention_heads": 2, "num_hidden_layers": 3}
    vision = sizes | {"intermediate_size": 32, "image_size": SIZE, "patch_size": 8}
    square = {"height": SIZE, "width": SIZE}
    cropped = hf.BitImageProcessor(size={"shortest_edge": 37}, crop_size=square)
    text = sizes | {"intermediate_size": 32, "vocab_size": 90, "max_position_embeddings": 40}
    text |= {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
    if family in ("clip", "siglip"):
        _save_bert(folder)
    if family == "clip":
        config = hf.CLIPConfig(text_config=text, vision_config=vision, projection_dim=16)
        return hf.CLIPModel(config), hf.CLIPImageProcessor(size=SIZE, crop_size=square)
    if family == "siglip":
        config = hf.SiglipConfig(text_config=text, vision_config=vision)
        return hf.SiglipModel(config), hf.SiglipImageProcessor(size=square)
    if family == "dinov2":
        return hf.Dinov2Model(hf.Dinov2Config(**vision | {"image_size": 64})), cropped
    if family == "registers":
        return hf.Dinov2WithRegistersModel(hf.Dinov2WithRegistersConfig(**vision)), cropped
    if family == "vit":
        return hf.ViTForImageClassification(hf.ViTConfig(**vision)), hf.ViTImageProcessor(
            size=square
        )
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[2, 1])
    return hf.ResNetForImageClassification(config), hf.ConvNextImageProcessor(size=SIZE)


def _save_timm(family, folder):
    import timm

    architecture, arguments = {
        "vit": ("vit_small_patch14_reg4_dinov2", TIMM_VIT | {"init_values": 0.5}),
        "resnet": ("resnet10t", {"channels": [8, 16, 16, 24], "num_classes": 5}),
    }[family]
    inputs = {"input_size": [3, SIZE, SIZE], "crop_pct": 0.9, "interpolation": "bicubic"}
    inputs |= {"num_classes": arguments.get("num_classes", 0)}
    config = {"architecture": architecture, "model_args": arguments, "pretrained_cfg": inputs}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(
        timm.create_model(architecture, **arguments).state_dict(), folder / "model.safetensors"
    )


def save_tiny_model(kind, folder, seed=0):
    folder.mkdir(parents=True)
    library, _, family = kind.partition("-")
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        if library == "timm":
            _save_timm(family, folder)
        elif library == "hf":
            for part in _transformers_model(family, folder):
                part.save_pretrained(folder)
        else:
            _save_open_clip(kind, folder)
    return folder


def _save_open_clip(kind, folder):
    config = {"embed_dim": 24, **_configuration(kind, folder)}
    config["vision_cfg"] = config["vision_cfg"] | {"image_size": SIZE}
    if "hf_model_name" in config.get("text_cfg", {}):
        _save_bert(folder)
    preprocess = {"resize_mode": "squash", "mean": [0.5] * 3, "std": [0.5] * 3}
    content = {"model_cfg": config, "preprocess_cfg": preprocess if kind == "siglip" else {}}
    (folder / "open_clip_config.json").write_text(json.dumps(content))
    model = open_clip.create_model(f"local-dir:{folder}", pretrained_text=False)
    # Fresh norms and biases are 1 and 0, which would hide a mistake in folding them.
    for name, values in model.visual.state_dict().items():
        if values.ndim == 1 and values.is_floating_point():
            values += 0.2 * torch.rand_like(values) + 0.5 * name.endswith("bn3.weight")
    model.logit_scale.data.fill_(4.6052)
    weights = {name: values.contiguous() for name, values in model.state_dict().items()}
    save_file(weights, folder / "open_clip_model.safetensors")
