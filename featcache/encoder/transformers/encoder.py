"""Reads a transformers repository's configuration, and loads its weights. It runs none of its code."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import transformers
from huggingface_hub.utils import enable_progress_bars
from PIL.Image import Resampling

from featcache.encoder.hub import explained
from featcache.encoder.protocol import Weights, chosen_preprocessing, values_sha256
from featcache.encoder.repository import Repository
from featcache.encoder.tower import Tower
from featcache.encoder.transformers.towers import TransformersText, image_tower
from featcache.errors import FeatcacheError, name_some
from featcache.rules import Preprocessing, Resize

WITH_TEXT = ("clip", "siglip")
FAMILIES = (*WITH_TEXT, "dinov2", "dinov2_with_registers", "vit", "resnet")
# What the weights' shapes leave open.
ARCHITECTURE = ("num_attention_heads", "layer_norm_eps", "downsample_in_bottleneck")
UNUSED_WEIGHTS = ("mask_token", "num_batches_tracked")
# ConvNeXt's processor, which ResNets share, squashes from this size up, and else crops.
CONVNEXT_SQUASHES_FROM = 384


@dataclass
class TransformersEncoder:
    """`stated` is the repository's config.json."""

    repository: Repository
    stated: dict[str, Any]
    library: str = "transformers"
    tuned_from: str | None = None
    name: str = field(init=False)
    location: str | None = field(init=False)
    architecture: str = field(init=False)
    activation: str = field(init=False)

    def __post_init__(self) -> None:
        self.name, self.location = self.repository.name, self.repository.location
        self._family = self.stated["model_type"]
        if "AutoModel" in (self.stated.get("auto_map") or ()):
            raise FeatcacheError(f"{self.name} brings code of its own, which featcache never runs.")
        if self._family not in FAMILIES:
            raise FeatcacheError(
                f"{self.name} is of the family {self._family!r}. From transformers, featcache reads "
                f"{name_some(FAMILIES, 10)}. For another, compute features and use `from_arrays`."
            )
        self._config = self._read(transformers.AutoConfig)
        vision = getattr(self._config, "vision_config", self._config)
        shape = {key: getattr(vision, key) for key in ARCHITECTURE if hasattr(vision, key)}
        self.architecture = json.dumps({"family": self._family, **shape}, sort_keys=True)
        self.activation = str(vision.hidden_act)

    def preprocessing(self, resize: Resize | None) -> Preprocessing:
        processor = self._read(transformers.AutoImageProcessor)
        # featcache divides by 255, so any other scale goes into the mean and the spread.
        scale = 255 * (processor.rescale_factor if processor.do_rescale else 1)
        mean = processor.image_mean if processor.do_normalize else (0, 0, 0)
        spread = processor.image_std if processor.do_normalize else (1, 1, 1)
        settings = {
            **_geometry(processor),
            "margin": "down",
            "interpolation": Resampling(processor.resample).name.lower(),
            "mean": [round(value / scale, 8) for value in mean],
            "std": [round(value / scale, 8) for value in spread],
        }
        return chosen_preprocessing(settings, resize, self.name)

    def load(self) -> Weights:
        if self.repository.is_local:
            self.repository.checkpoints()
        options = {"dtype": torch.float32, "output_loading_info": True, **self._options}
        network, report = self._read(transformers.AutoModel, **options)
        if random := [key for key in report["missing_keys"] if not key.endswith(UNUSED_WEIGHTS)]:
            raise FeatcacheError(f"{self.name} has no weights for {name_some(sorted(random), 3)}.")
        sha256 = values_sha256(network.eval().requires_grad_(False))
        tower = image_tower(network, self.preprocessing(None).size)
        if self._family not in WITH_TEXT:
            return Weights(sha256, tower)
        text = TransformersText(network, partial(self._read, transformers.AutoTokenizer), self.name)
        scale, bias = float(network.logit_scale.exp()), float(getattr(network, "logit_bias", 0))
        return Weights(sha256, tower, text, scale, bias)

    def untrained_tower(self) -> Tower:
        options = {"dtype": torch.float32, **self._options}
        network = transformers.AutoModel.from_config(self._config, **options)
        return image_tower(network.eval(), self.preprocessing(None).size)

    @property
    def _options(self) -> dict[str, bool]:
        """Few ViT checkpoints hold the pooler, which would then be random."""
        return {"add_pooling_layer": False} if self._family == "vit" else {}

    def _read(self, kind: Any, **options: Any) -> Any:
        with explained(self.name), _quietly():
            return kind.from_pretrained(self.repository.place, trust_remote_code=False, **options)


def _geometry(processor: Any) -> dict[str, Any]:
    side, whole = processor.size.get("shortest_edge"), processor.size
    fitted = (side, side) if side else (whole["height"], whole["width"])
    if crop_share := getattr(processor, "crop_pct", None):
        if side >= CONVNEXT_SQUASHES_FROM:
            return {"resize": "squash", "size": fitted}
        return {"resize": "crop", "size": fitted, "before_crop": (int(side / crop_share),) * 2}
    crop = processor.crop_size if getattr(processor, "do_center_crop", False) else None
    size = (crop["height"], crop["width"]) if crop else fitted
    return {"resize": "crop" if side else "squash", "size": size, "before_crop": fitted}


@contextmanager
def _quietly() -> Iterator[None]:
    """transformers would draw a bar, and list the classifier's weights, which are not wanted."""
    logging = transformers.utils.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    if had_bars:  # that also hid the bar of a download, which is worth seeing
        enable_progress_bars()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
