"""Makes a share of the support's labels wrong."""

from dataclasses import replace

import numpy as np

from adapters.episodes.draws import Episode, seeded


def with_label_noise(episode: Episode, share: float, hashes: np.ndarray) -> Episode:
    """The chosen images trade labels at random across classes, so that each class keeps its size.

    hashes: of the support's images.
    """
    true, labels = episode.labels, episode.labels.copy()
    order = sorted(range(len(true)), key=lambda at: seeded("noise", episode.seed, hashes[at]))
    rounds: list[list[int]] = [[] for _ in range(episode.shots)]
    taken = np.zeros(true.max() + 1, np.int64)
    for at in order:
        rounds[taken[true[at]]].append(at)
        taken[true[at]] += 1
    wanted = int(share * len(true) + 0.5)
    for one_of_each_class in rounds:
        chosen = one_of_each_class[:wanted]
        wanted -= len(chosen)
        if len(chosen) == 1 and episode.shots > 1:  # nobody to trade with, so it copies a label
            labels[chosen] = true[one_of_each_class[1]]
        else:
            labels[chosen] = np.roll(true[chosen], 1)
    return replace(episode, labels=labels, label_noise=share)
