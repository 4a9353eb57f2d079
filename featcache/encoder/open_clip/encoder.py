"""Resolves the name of an open_clip encoder to its configuration, and loads its weights."""

import difflib
import json
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import open_clip
from open_clip.modified_resnet import ModifiedResNet
from open_clip.transform import PreprocessCfg, merge_preprocess_dict
from open_clip.transformer import VisionTransformer
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from featcache.encoder.hub import explained
from featcache.encoder.open_clip.resnet import ResNetTower
from featcache.encoder.open_clip.text import OpenClipText
from featcache.encoder.open_clip.vit import VitTower
from featcache.encoder.protocol import Weights, chosen_preprocessing, shown_path, weights_sha256
from featcache.encoder.repository import PLAIN_CHECKPOINTS, Repository
from featcache.encoder.timm import TimmTower
from featcache.encoder.tower import Tower
from featcache.errors import FeatcacheError, name_some
from featcache.rules import Preprocessing, Resize

CONFIG_FILE = "open_clip_config.json"
RESIZE_MODES = {"shortest": "crop", "longest": "pad", "squash": "squash"}
TRAINING_ONLY = ("timm_model_pretrained", "timm_drop", "timm_drop_path", "patch_dropout")


@dataclass
class OpenClipEncoder:
    """`open_clip_name` and `pretrained` are open_clip's own arguments."""

    name: str
    open_clip_name: str
    pretrained: str | None
    config: dict[str, Any]
    preprocess: dict[str, Any]
    location: str | None = None
    tuned_from: str | None = None
    library: str = "open_clip"
    activation: str = field(init=False)
    architecture: str = field(init=False)

    def __post_init__(self) -> None:
        self.activation = "quick_gelu" if self.config.get("quick_gelu") else "gelu"
        defaults = asdict(open_clip.CLIPVisionCfg())
        changed = {
            key: value
            for key, value in self.config["vision_cfg"].items()
            if value != defaults.get(key) and key not in TRAINING_ONLY
        }
        changed["embed_dim"] = self.config["embed_dim"]
        self.architecture = json.dumps(changed, sort_keys=True)

    def preprocessing(self, resize: Resize | None) -> Preprocessing:
        merged = merge_preprocess_dict(PreprocessCfg(), self.preprocess)
        size = self.config["vision_cfg"].get("image_size", 224)
        settings = {
            "size": (size, size) if isinstance(size, int) else size,
            "resize": RESIZE_MODES.get(merged["resize_mode"]),
            "interpolation": "bilinear" if merged["interpolation"] == "bilinear" else "bicubic",
            "fill": merged["fill_color"],
            "mean": merged["mean"],
            "std": merged["std"],
        }
        return chosen_preprocessing(settings, resize, self.name)

    def load(self) -> Weights:
        with explained(self.name), _NoRandomWeights():
            network = self._network().eval().requires_grad_(False)
            text = OpenClipText(
                network, partial(open_clip.get_tokenizer, self.open_clip_name), self.name
            )
        sha256, bias = weights_sha256(network), getattr(network, "logit_bias", None)
        visual, network.visual = network.visual, None  # the two towers may go to different devices
        scale = float(network.logit_scale.exp())
        return Weights(sha256, _tower(visual), text, scale, 0.0 if bias is None else float(bias))

    def untrained_tower(self) -> Tower:
        no_text = {"layers": 1, "width": 8, "heads": 1, "vocab_size": 8}
        vision = {**self.config["vision_cfg"], "timm_model_pretrained": False}
        with explained(self.name):
            return _tower(open_clip.CLIP(self.config["embed_dim"], vision, no_text).visual.eval())

    def _network(self) -> Any:
        options: dict[str, Any] = {"force_quick_gelu": self.activation == "quick_gelu"}
        options["pretrained_text"] = False
        if not self.open_clip_name.startswith("local-dir:"):
            return open_clip.create_model(
                self.open_clip_name, self.pretrained, require_pretrained=True, **options
            )
        # open_clip would miss a .pt, take the first of several, and ask the hub for BERT's shape.
        folder = Repository.in_folder(Path(self.open_clip_name.removeprefix("local-dir:")))
        # A whole repository also holds the weights as other libraries name them.
        names = folder.checkpoints()
        checkpoint = folder.only_checkpoint(
            [n for n in names if n not in PLAIN_CHECKPOINTS] or names
        )
        text = self.config.get("text_cfg") or {}
        if "hf_model_name" in text and "model_type" in folder.json("config.json"):
            own_text = {"hf_model_name": folder.place, "hf_model_pretrained": False}
            options["text_cfg"] = text | own_text
        network = open_clip.create_model(self.open_clip_name, load_weights=False, **options)
        open_clip.load_checkpoint(network, str(checkpoint), strict=True, weights_only=True)
        return network


class _NoRandomWeights(TorchFunctionMode):
    """Drawing them takes a second, and the checkpoint, which is loaded strictly, replaces them all."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (nn.init.uniform_, nn.init.normal_, nn.init.kaiming_uniform_):
            return kwargs["tensor"]
        if function is Tensor.uniform_:  # as `xavier_uniform_` draws
            return args[0]
        return function(*args, **kwargs or {})


class _ProjectedTimmTower(TimmTower):
    """A timm network, with open_clip's projection after it."""

    def __init__(self, network: Any) -> None:
        super().__init__(network, getattr(network, "trunk", network))

    def projection(self) -> tuple[Tensor, Tensor | None] | None:
        linear = getattr(self.network.head, "proj", None)
        return None if linear is None else (linear.weight.T, linear.bias)


def _tower(visual: Any) -> Tower:
    if isinstance(visual, VisionTransformer):
        return VitTower(visual)
    if isinstance(visual, ModifiedResNet):
        return ResNetTower(visual)
    return _ProjectedTimmTower(visual)


def from_repository(repository: Repository, stated: dict[str, Any]) -> OpenClipEncoder:
    """stated: the content of its open_clip_config.json."""
    config, preprocess = stated.get("model_cfg"), stated.get("preprocess_cfg", {})
    if not isinstance(config, dict) or not {"embed_dim", "vision_cfg"} <= set(config):
        raise FeatcacheError(
            f"The {CONFIG_FILE} of {repository.name} has no model_cfg with an embed_dim and a "
            "vision_cfg."
        )
    name, address = repository.name, repository.address
    return OpenClipEncoder(name, address, None, config, preprocess, repository.location)


def is_own_name(name: str) -> bool:
    """Whether ARCH/TAG or ARCH/CHECKPOINT is meant, even if one half is mistyped."""
    architecture, _, weights = name.partition("/")
    known_tags = {tag for _, tag in open_clip.list_pretrained()}
    return architecture in open_clip.list_models() or weights.lower() in known_tags


def from_name(name: str, tuned_from: str | None) -> OpenClipEncoder:
    architecture, _, weights = name.partition("/")
    if architecture not in open_clip.list_models():
        raise _unknown_architecture(name)
    tags = open_clip.list_pretrained_tags_by_model(architecture)
    if weights.lower() in tags:
        tag = weights.lower()
        configs = _tag_config(architecture, tag)
        return OpenClipEncoder(f"{architecture}/{tag}", architecture, tag, *configs)
    checkpoint = Path(weights).expanduser()
    if not checkpoint.is_file():
        raise FeatcacheError(
            f"`model={name}`: after {architecture}/ comes a checkpoint's path or one of the tags "
            f"{name_some(tags, 8)}."
        )
    if tuned_from is None or tuned_from not in [*tags, "none"]:
        raise FeatcacheError(
            f"{checkpoint} says neither its activation nor its preprocessing. Name weights that "
            f"share them, with `tuned_from` and one of {name_some(tags, 8)}; or say "
            f"`tuned_from=none` if its authors load it into a plain {architecture}."
        )
    return OpenClipEncoder(
        f"{architecture}/{shown_path(checkpoint)}",
        architecture,
        str(checkpoint),
        *_tag_config(architecture, tuned_from),
        location=f"{architecture}/{checkpoint.absolute()}",
        tuned_from=tuned_from,
    )


def _tag_config(architecture: str, tag: str) -> tuple[dict[str, Any], dict[str, Any]]:
    settings = open_clip.get_pretrained_cfg(architecture, tag)
    config = open_clip.get_model_config(architecture)
    # open_clip only warns when it runs OpenAI's weights with the wrong activation.
    config["quick_gelu"] = bool(config.get("quick_gelu") or settings.get("quick_gelu"))
    return config, settings


def _unknown_architecture(name: str) -> FeatcacheError:
    known = [f"{architecture}/{tag}" for architecture, tag in open_clip.list_pretrained()]
    close = difflib.get_close_matches(name, known, 3)
    hint = f" Did you mean {name_some(close)}?" if close else ""
    return FeatcacheError(f"`model={name}` is not ARCH/TAG, ORG/REPO or a folder.{hint}")
