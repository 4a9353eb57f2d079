"""From a name to an encoder with its weights and its identity."""

import re
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from featcache import home
from featcache.devices import exact_float32
from featcache.encoder.protocol import Encoder
from featcache.encoder.repository import HUB, Repository
from featcache.encoder.text import TextTower
from featcache.encoder.tower import Tower
from featcache.errors import FeatcacheError
from featcache.records import EncoderInfo, Identity, require_same_encoders
from featcache.rules import PixelRules, Preprocessing

CONFIG_FILES = ("open_clip_config.json", "config.json")


@dataclass(frozen=True)
class LoadedEncoder:
    """`head` is the final norm and projection, or empty if the tower ends in another way."""

    info: EncoderInfo
    tower: Tower
    head: dict
    text: TextTower | None


def resolve(name: str, tuned_from: str | None = None) -> Encoder:
    """Each library is imported only if it is the one, since each takes seconds."""
    if name.startswith(HUB):
        return _from_repository(Repository.on_hub(name))
    folder = Path(name.removeprefix("local-dir:")).expanduser()
    if any((folder / file).is_file() for file in CONFIG_FILES):
        return _from_repository(Repository.in_folder(folder))
    if folder.exists():
        raise FeatcacheError(
            f"`model={name}` is not a folder with an {' or a '.join(CONFIG_FILES)}. For a bare "
            "checkpoint, write ARCH/PATH and add `tuned_from`."
        )
    from featcache.encoder.open_clip import encoder as open_clip

    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not open_clip.is_own_name(name):
        return _from_repository(Repository.on_hub(name))
    return open_clip.from_name(name, tuned_from)


def _from_repository(repository: Repository) -> Encoder:
    """open_clip comes first: where a repository serves timm too, timm's half has no text."""
    for_open_clip, for_the_others = CONFIG_FILES
    if stated := repository.json(for_open_clip):
        from featcache.encoder.open_clip.encoder import from_repository

        return from_repository(repository, stated)
    stated = repository.json(for_the_others)
    if "architecture" in stated:
        from featcache.encoder.timm import TimmEncoder

        return TimmEncoder(repository, stated)
    if "model_type" in stated:
        from featcache.encoder.transformers.encoder import TransformersEncoder

        return TransformersEncoder(repository, stated)
    raise FeatcacheError(
        f"{repository.name} has no configuration for open_clip, timm or transformers. Check the spelling."
    )


def resolve_recorded(recorded: EncoderInfo, owner: object, name: str | None = None) -> Encoder:
    """The encoder that a cache or a fitted model names, or else the one at `name`."""
    if recorded.library == "arrays":
        raise FeatcacheError(
            f"{owner} holds features from elsewhere, so featcache has no encoder for images or text."
        )
    if recorded.local and not name:
        name = home.recall_place(recorded.identity.weights_sha256) or recorded.name
        try:
            return resolve(name, recorded.tuned_from)
        except FeatcacheError:
            raise FeatcacheError(
                f"{owner} was made with a local encoder, {recorded.name}. Say where it is, with `model`."
            ) from None
    return resolve(name or recorded.name, recorded.tuned_from)


def load(encoder: Encoder, preprocessing: Preprocessing, pixels: PixelRules) -> LoadedEncoder:
    with torch.random.fork_rng([]):  # the libraries draw weights at random before they read any
        weights = encoder.load()
    layers = _probe(weights.tower, preprocessing)
    with exact_float32():
        head = weights.tower.head(layers)
    info = EncoderInfo(
        name=encoder.name,
        library=encoder.library,
        has_text=weights.text is not None,
        local=encoder.location is not None,
        tuned_from=encoder.tuned_from,
        identity=Identity(
            weights_sha256=weights.sha256,
            architecture=encoder.architecture,
            activation=encoder.activation,
            preprocessing=preprocessing,
            pixels=pixels,
        ),
        taps={name: values.shape[1] for name, values in layers.items()},
        head_eps=head.eps if head else None,
        logit_scale=weights.logit_scale,
        logit_bias=weights.logit_bias,
    )
    if encoder.location:
        home.remember_place(weights.sha256, encoder.location)
    return LoadedEncoder(info, weights.tower, head.arrays if head else {}, weights.text)


def load_recorded(recorded: EncoderInfo, owner: object, name: str | None) -> LoadedEncoder:
    """Refuses weights that are not those which `owner` was made with."""
    encoder, identity = resolve_recorded(recorded, owner, name), recorded.identity
    loaded = load(encoder, encoder.preprocessing(identity.preprocessing.resize), identity.pixels)
    require_same_encoders([recorded], [loaded.info], f"{owner} and {encoder.name}")
    return loaded


def load_text_tower(
    recorded: EncoderInfo, owner: object, name: str | None, device: torch.device
) -> TextTower:
    """The text tower of the encoder that a cache or a fitted model names, or of the copy at `name`."""
    text = load_recorded(recorded, owner, name).text if recorded.has_text else None
    if text is None:
        raise FeatcacheError(f"The encoder of {owner} has no text tower.")
    return text.to(device)


def layer_widths(encoder: Encoder, preprocessing: Preprocessing) -> dict[str, int]:
    """Without reading any weights."""
    with torch.random.fork_rng([]):
        layers = _probe(encoder.untrained_tower(), preprocessing)
    return {name: values.shape[1] for name, values in layers.items()}


@torch.no_grad()
@exact_float32()
def _probe(tower: Tower, preprocessing: Preprocessing) -> dict[str, Tensor]:
    noise = torch.randn(1, 3, *preprocessing.size, generator=torch.Generator().manual_seed(0))
    return tower.layers(noise)
