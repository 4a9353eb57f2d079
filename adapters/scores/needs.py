"""Whether a cache can serve a method, and what a fitted method says of its support set."""

from typing import NamedTuple

import numpy as np

from adapters.episodes.dataset import Dataset
from adapters.episodes.draws import Episode
from adapters.methods.base import Adapter
from featcache.internal import name_some


class Suspect(NamedTuple):
    """An image, its label, and the class that a method finds likelier, with that class's probability."""

    path: str
    label: str
    looks_like: str
    probability: float


def unmet_need(adapter: Adapter, dataset: Dataset, episode: Episode, position: int = 0) -> str:
    """Empty if the method can be fitted on this draw, with the encoder at that `position`."""
    needs, encoder = adapter.needs, dataset.cache.header.encoders[position]
    if needs.text and not encoder.has_text:
        return f"text, which {encoder.name} lacks"
    if needs.text and dataset.without_prompts:
        return f"prompts for {name_some(dataset.without_prompts)} ({dataset.how_to_add_prompts()})"
    if needs.text and position:
        return "text, which a cache holds for its first encoder alone"
    if needs.layers and len(encoder.taps) == 1 and encoder.library != "arrays":
        return "the layers, which this export leaves out"
    fewest_shots = min(np.unique(episode.labels, return_counts=True)[1].tolist(), default=0)
    return adapter.lacks(fewest_shots, dataset.support_views(episode.support))


def suspects_of(adapter: Adapter, dataset: Dataset, episode: Episode) -> list[Suspect]:
    paths, labels = dataset.images.path[episode.support], dataset.labels
    return [
        Suspect(paths[at], labels[episode.labels[at]], labels[likelier], probability)
        for at, likelier, probability in adapter.suspects()
    ]
