"""The part of an extraction that needs torch: finding the encoders, and loading them."""

import logging
from typing import NamedTuple

from featcache.devices import device_name, pick_device
from featcache.encoder.loading import LoadedEncoder, layer_widths, load, resolve, resolve_recorded
from featcache.encoder.protocol import Encoder
from featcache.encoder.runner import TowerRunner, pick_precision
from featcache.errors import FeatcacheError
from featcache.extraction.options import Options
from featcache.extraction.stream import Runner
from featcache.prompts.embed import count_cuts
from featcache.prompts.sets import PromptSets
from featcache.rules import Preprocessing

log = logging.getLogger(__name__)


class Loaded(NamedTuple):
    """The encoders, a runner for each, and the prompts as the first encoder's text tower reads them."""

    encoders: list[LoadedEncoder]
    runners: list[Runner]
    prompts: PromptSets


def load_encoders(options: Options) -> Loaded:
    chosen, hardware = _chosen(options), options.hardware
    device = pick_device(hardware.device, insist=True)
    precision = pick_precision(hardware.precision, device)
    encoders = [load(encoder, preprocessing, options.pixels) for encoder, preprocessing in chosen]
    encoders.sort(key=lambda encoder: encoder.text is None)  # the prompts belong to the first
    text = encoders[0].text
    prompts = count_cuts(options.prompts, options.dataset.classes, text.to(device)) if text else {}
    runners: list[Runner] = [
        TowerRunner(e.tower, e.info.identity.preprocessing, device, precision, hardware.batch_size)
        for e in encoders
    ]
    names = ", ".join(encoder.info.name for encoder in encoders)
    log.info(f"Encoding with {names} on {device_name(device)}, in {precision}.")
    return Loaded(encoders, runners, prompts)


def outline(options: Options) -> tuple[list[Preprocessing], list[dict[str, int]]]:
    """Each encoder's input, and the widths of its layers. It reads no weights."""
    chosen = _chosen(options)
    return [preprocessing for _, preprocessing in chosen], [layer_widths(*each) for each in chosen]


def _chosen(options: Options) -> list[tuple[Encoder, Preprocessing]]:
    """The encoders that are named, or else the earlier cache's."""
    encoders = [resolve(str(name), options.tuned_from) for name in options.encoder_names]
    encoders = encoders or [resolve_recorded(info, options.output) for info in options.recorded]
    if len({(encoder.name, encoder.location) for encoder in encoders}) < len(encoders):
        raise FeatcacheError("`model` names one encoder twice.")
    return [(encoder, encoder.preprocessing(options.resize)) for encoder in encoders]
