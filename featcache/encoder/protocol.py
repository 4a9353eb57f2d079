"""What featcache asks of an encoder, whichever library it comes from (docs/code.md)."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from torch import nn

from featcache.encoder.text import TextTower
from featcache.encoder.tower import Tower
from featcache.rules import Preprocessing, Resize
from featcache.textfiles import validated


@dataclass(frozen=True)
class Weights:
    """A pretrained encoder, frozen, on the CPU. Without `text` it has no prompts."""

    sha256: str
    tower: Tower
    text: TextTower | None = None
    logit_scale: float = 100.0
    logit_bias: float = 0.0


class Encoder(Protocol):
    """What is known of an encoder before its weights are read.

    `name` is fit to share, and finds a public encoder again. A local one has a `location`, which
    finds it from any working folder. `architecture` and `activation` hold whatever, beside the
    weights and the preprocessing, decides the features.
    """

    library: str
    name: str
    location: str | None
    tuned_from: str | None
    architecture: str
    activation: str

    def preprocessing(self, resize: Resize | None) -> Preprocessing:
        """The encoder's own, unless the user has chosen how to `resize`."""

    def load(self) -> Weights:
        """Raises rather than give random weights."""

    def untrained_tower(self) -> Tower:
        """For its shapes alone. It reads no weights."""


def chosen_preprocessing(own: dict[str, Any], resize: Resize | None, name: str) -> Preprocessing:
    """An encoder's `own` settings. Another way to `resize` fills the input, with no margin cut off."""
    settings = own | {"resize": resize or own["resize"]}
    cuts_nothing = tuple(own.get("before_crop", ())) == tuple(own["size"])
    if cuts_nothing or settings["resize"] != own["resize"]:
        settings["before_crop"] = None
    return validated(Preprocessing, settings, f"The preprocessing of {name}")


def values_sha256(network: nn.Module) -> str:
    """Of the weights without their names or order, which change between a library's releases."""
    tensors = (values for values in network.state_dict().values() if values.is_floating_point())
    digests = (hashlib.sha256(values.float().contiguous().numpy().data) for values in tensors)
    return hashlib.sha256(b"".join(sorted(digest.digest() for digest in digests))).hexdigest()


def weights_sha256(network: nn.Module) -> str:
    """Of the values, so that it is the same from a .bin, a .safetensors or a renamed file."""
    digest = hashlib.sha256()
    for name, values in sorted(network.state_dict().items()):
        if values.is_floating_point():
            digest.update(name.encode())
            digest.update(values.float().contiguous().numpy().data)
    return digest.hexdigest()


def shown_path(path: Path) -> str:
    """A path that is fit to store: as typed if it stays under the working folder, else its name."""
    if path.name in ("", ".."):
        return path.resolve().name
    return path.name if path.is_absolute() or ".." in path.parts else path.as_posix()
