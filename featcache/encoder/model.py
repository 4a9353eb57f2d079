"""A pretrained model, with its identity."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from featcache.encoder import places
from featcache.encoder.image import ImageTower, pick_precision
from featcache.encoder.names import ModelSpec, load_weights, resolve, untrained_image_tower
from featcache.encoder.names import weights_sha256 as hash_weights
from featcache.encoder.text import TextTower
from featcache.encoder.towers import Head, find_head, tapped_forward
from featcache.errors import FeatcacheError
from featcache.pixels.rules import PixelRules, Preprocessing
from featcache.store.header import EncoderInfo, Identity


@dataclass(frozen=True)
class Model:
    info: EncoderInfo
    head: Head | None
    text: TextTower
    _visual: Any

    def image_tower(
        self, precision: str | None = None, batch_size: int | None = None
    ) -> ImageTower:
        """Call once: it rewrites the tower for speed."""
        device, preprocessing = self.text.device, self.info.identity.preprocessing
        precision = pick_precision(precision, device)
        return ImageTower(self._visual, preprocessing, device, precision, batch_size)


def load_model(
    spec: ModelSpec, preprocessing: Preprocessing, pixels: PixelRules, device: torch.device
) -> Model:
    model, tokenizer = load_weights(spec)
    taps = _probe(model.visual, preprocessing)
    head = find_head(model.visual, taps)
    bias = getattr(model, "logit_bias", None)
    info = EncoderInfo(
        name=spec.name,
        local=spec.local,
        tuned_from=spec.tuned_from,
        identity=Identity(
            weights_sha256=hash_weights(model),
            architecture=spec.architecture,
            activation=spec.activation,
            preprocessing=preprocessing,
            pixels=pixels,
        ),
        taps={name: values.shape[1] for name, values in taps.items()},
        head_eps=head.eps if head else None,
        logit_scale=float(model.logit_scale.exp()),
        logit_bias=0.0 if bias is None else float(bias),
    )
    if spec.local:
        places.remember(info.identity.weights_sha256, spec.location)
    visual, model.visual = model.visual, None
    return Model(info, head, TextTower(model, tokenizer, device), visual)


def load_recorded_model(
    recorded: EncoderInfo, owner: object, name: str | None, device: torch.device
) -> Model:
    """The model that a cache or a fitted file names, or the one at `name`, if it is the same."""
    last_seen = places.recall(recorded.identity.weights_sha256) if recorded.local else None
    try:
        spec = resolve(name or last_seen or recorded.name, recorded.tuned_from)
    except FeatcacheError:
        if name or not recorded.local:
            raise
        raise FeatcacheError(
            f"{owner} was made with the local model {recorded.name}. Say where it is, with --model."
        ) from None
    identity = recorded.identity
    model = load_model(
        spec, spec.preprocessing(identity.preprocessing.resize), identity.pixels, device
    )
    if differences := identity.differences(model.info.identity):
        raise FeatcacheError(
            f"{owner} was made with another encoder than {spec.name}: {differences}."
        )
    return model


def tap_widths(spec: ModelSpec, preprocessing: Preprocessing) -> dict[str, int]:
    """Without reading any weights."""
    taps = _probe(untrained_image_tower(spec), preprocessing)
    return {name: values.shape[1] for name, values in taps.items()}


@torch.no_grad()
def _probe(tower: Any, preprocessing: Preprocessing) -> dict[str, Tensor]:
    noise = torch.randn(1, 3, *preprocessing.size, generator=torch.Generator().manual_seed(0))
    return tapped_forward(tower, noise)
