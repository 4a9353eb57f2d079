"""Resolves a model's name to its configuration, and loads its weights. Never random weights."""

import difflib
import hashlib
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import open_clip
import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, LocalEntryNotFoundError
from open_clip.transform import PreprocessCfg, merge_preprocess_dict

from featcache.errors import FeatcacheError, name_some
from featcache.pixels.rules import Preprocessing, Resize
from featcache.textfiles import read_json, validated

CONFIG_FILE = "open_clip_config.json"
RESIZE_MODES = {"shortest": "crop", "longest": "pad", "squash": "squash"}
LOCAL_ADVICE = (
    f"To work offline, copy {CONFIG_FILE} and the weights to a folder, and pass it as --model."
)


@dataclass(frozen=True)
class ModelSpec:
    """What is known of a model before its weights are read."""

    name: str
    open_clip_name: str
    pretrained: str | None
    config: dict[str, Any]
    preprocess: dict[str, Any]
    local: bool = False
    tuned_from: str | None = None

    @property
    def location(self) -> str:
        """Of a local model: a name that `resolve` takes from any working folder."""
        if self.pretrained:
            return f"{self.open_clip_name}/{Path(self.pretrained).absolute()}"
        return str(Path(self.open_clip_name.removeprefix("local-dir:")).absolute())

    @property
    def activation(self) -> str:
        return "quick_gelu" if self.config.get("quick_gelu") else "gelu"

    @property
    def architecture(self) -> str:
        """The image tower's settings that differ from open_clip's defaults, in a fixed order."""
        defaults = asdict(open_clip.CLIPVisionCfg())
        training_only = ("timm_model_pretrained", "timm_drop", "timm_drop_path", "patch_dropout")
        settings = {
            key: value
            for key, value in self.config["vision_cfg"].items()
            if value != defaults.get(key) and key not in training_only
        }
        return json.dumps({"embed_dim": self.config["embed_dim"], **settings}, sort_keys=True)

    def preprocessing(self, resize: Resize | None) -> Preprocessing:
        merged = merge_preprocess_dict(PreprocessCfg(), self.preprocess)
        size = self.config["vision_cfg"].get("image_size", 224)
        settings = {
            "size": (size, size) if isinstance(size, int) else size,
            "resize": resize or RESIZE_MODES.get(merged["resize_mode"]),
            "interpolation": "bilinear" if merged["interpolation"] == "bilinear" else "bicubic",
            "fill": merged["fill_color"],
            "mean": merged["mean"],
            "std": merged["std"],
        }
        return validated(Preprocessing, settings, f"The preprocessing of {self.name}")


def resolve(name: str, tuned_from: str | None = None) -> ModelSpec:
    if name.startswith("hf-hub:"):
        with _explained(name):
            config = Path(hf_hub_download(name.removeprefix("hf-hub:"), CONFIG_FILE))
        return _from_config_file(name, name, config, local=False)
    folder = Path(name.removeprefix("local-dir:")).expanduser()
    if (folder / CONFIG_FILE).is_file():
        shown = _nameless(folder.absolute().resolve() if folder.name in ("", "..") else folder)
        return _from_config_file(shown, f"local-dir:{folder}", folder / CONFIG_FILE, local=True)
    architecture, _, weights = name.partition("/")
    if architecture not in open_clip.list_models():
        raise _unknown_architecture(name, folder)
    tags = open_clip.list_pretrained_tags_by_model(architecture)
    checkpoint = Path(weights).expanduser()
    is_tag = weights.lower() in tags
    if not is_tag and not checkpoint.is_file():
        raise FeatcacheError(
            f"--model {name}: after {architecture}/ comes a checkpoint's path or one of the tags "
            f"{name_some(tags, 8)}."
        )
    tag = weights.lower() if is_tag else tuned_from
    if tag not in tags:
        raise FeatcacheError(
            f"{checkpoint} says neither its activation nor its preprocessing. Name the weights it "
            f"was tuned from, with --tuned-from and one of {name_some(tags, 8)}; or put it in a "
            f"folder with an {CONFIG_FILE}."
        )
    settings = open_clip.get_pretrained_cfg(architecture, tag)
    config = open_clip.get_model_config(architecture)
    # open_clip only warns when it runs OpenAI's weights with the wrong activation.
    config["quick_gelu"] = bool(config.get("quick_gelu") or settings.get("quick_gelu"))
    if is_tag:
        return ModelSpec(f"{architecture}/{tag}", architecture, tag, config, settings)
    shown = f"{architecture}/{_nameless(checkpoint)}"
    return ModelSpec(shown, architecture, str(checkpoint), config, settings, True, tag)


def load_weights(spec: ModelSpec) -> tuple[Any, Any]:
    """The pretrained model, in evaluation mode on the CPU, and its tokenizer."""
    with _explained(spec.name):
        model = open_clip.create_model(
            spec.open_clip_name,
            spec.pretrained,
            force_quick_gelu=spec.activation == "quick_gelu",
            pretrained_text=False,
            require_pretrained=True,
        )
        tokenizer = open_clip.get_tokenizer(spec.open_clip_name)
    return model.eval().requires_grad_(False), tokenizer


def untrained_image_tower(spec: ModelSpec) -> Any:
    """For its shapes alone."""
    no_text = {"layers": 1, "width": 8, "heads": 1, "vocab_size": 8}
    vision = {**spec.config["vision_cfg"], "timm_model_pretrained": False}
    return open_clip.CLIP(spec.config["embed_dim"], vision, no_text).visual.eval()


def weights_sha256(model: torch.nn.Module) -> str:
    """Of the values, so that it is the same from a .bin, a .safetensors or a renamed file."""
    digest = hashlib.sha256()
    for name, values in sorted(model.state_dict().items()):
        if values.is_floating_point():
            digest.update(name.encode())
            digest.update(values.float().contiguous().numpy().data)
    return digest.hexdigest()


def _nameless(path: Path) -> str:
    """A path that is fit to share: as typed if it stays under the working folder, else its name."""
    return path.name if path.is_absolute() or ".." in path.parts else path.as_posix()


def _from_config_file(name: str, open_clip_name: str, path: Path, local: bool) -> ModelSpec:
    content = read_json(path)
    config = content.get("model_cfg") if isinstance(content, dict) else None
    if not isinstance(config, dict) or not {"embed_dim", "vision_cfg"} <= set(config):
        raise FeatcacheError(f"{path} has no model_cfg with an embed_dim and a vision_cfg.")
    return ModelSpec(name, open_clip_name, None, config, content.get("preprocess_cfg", {}), local)


def _unknown_architecture(name: str, folder: Path) -> FeatcacheError:
    if folder.exists():
        return FeatcacheError(
            f"--model {name} is not a folder with an {CONFIG_FILE}. For a bare checkpoint, write "
            "ARCH/PATH and add --tuned-from."
        )
    known = [f"{model}/{tag}" for model, tag in open_clip.list_pretrained()]
    close = difflib.get_close_matches(name, known, 3)
    hint = f" Did you mean {name_some(close)}?" if close else ""
    return FeatcacheError(
        f"--model {name} is not ARCH/TAG, hf-hub:ORG/REPO or a local open_clip folder.{hint}"
    )


@contextmanager
def _explained(name: str) -> Iterator[None]:
    """Turn the loaders' many exceptions into one line. open_clip logs the cause it swallows."""
    logged: list[str] = []
    listener = logging.Handler(logging.WARNING)
    listener.emit = lambda record: logged.append(record.getMessage())  # type: ignore[method-assign]
    logging.getLogger("open_clip").addHandler(listener)
    try:
        yield
    except Exception as error:
        raise FeatcacheError(f"Cannot load the model {name}: {_cause(error, logged)}") from None
    finally:
        logging.getLogger("open_clip").removeHandler(listener)


def _cause(error: BaseException, logged: list[str]) -> str:
    chain: list[BaseException] = [error]
    while earlier := chain[-1].__cause__ or chain[-1].__context__:
        chain.append(earlier)
    statuses = [e.response.status_code for e in chain if isinstance(e, HfHubHTTPError)]
    if any(isinstance(e, GatedRepoError) for e in chain) or 403 in statuses:
        return f"it is gated or blocked. Accept its terms and run `hf auth login`. {LOCAL_ADVICE}"
    if {401, 404} & set(statuses):
        return f"the hub lacks it, or one of its files. Check the spelling. {LOCAL_ADVICE}"
    if any(isinstance(e, LocalEntryNotFoundError | ConnectionError) for e in chain):
        return f"it is not downloaded yet, and the network cannot be reached. {LOCAL_ADVICE}"
    return " ".join(" ".join([*logged[:1], str(error)]).split())[:400]
