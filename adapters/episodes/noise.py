"""Makes a share of the support's labels wrong."""

from dataclasses import replace

import numpy as np

from adapters.episodes.draws import Episode
from adapters.episodes.partition import seeded
from featcache import FeatcacheError


def with_label_noise(episode: Episode, share: float, hashes: np.ndarray) -> Episode:
    """Make `share` of the labels wrong, to the nearest whole number but at least one.

    The chosen images trade labels across classes, so that each class keeps its size. An image with
    nobody to trade with copies another's label instead. At one shot that would leave its class
    empty, so two images trade there.

    hashes: of the support's images.
    """
    true, labels = episode.labels, episode.labels.copy()
    if not share:
        return episode
    if len(np.unique(true)) < 2:
        raise FeatcacheError("`label_noise` needs a support with labels of two classes or more.")

    # Round r holds the r-th image of each class, in the seed's order.
    order = sorted(range(len(true)), key=lambda at: seeded("noise", episode.seed, hashes[at]))
    rounds: list[list[int]] = [[] for _ in range(np.bincount(true).max())]
    taken = np.zeros(true.max() + 1, np.int64)
    for at in order:
        rounds[taken[true[at]]].append(at)
        taken[true[at]] += 1

    fewest = 1 if len(rounds) > 1 else 2
    wanted = max(int(share * len(true) + 0.5), fewest)
    for one_of_each_class in rounds:
        chosen = one_of_each_class[:wanted]
        wanted -= len(chosen)
        if len(chosen) == 1:
            labels[chosen] = true[one_of_each_class[1]]
        else:
            labels[chosen] = np.roll(true[chosen], 1)
    return replace(episode, labels=labels, label_noise=share)
