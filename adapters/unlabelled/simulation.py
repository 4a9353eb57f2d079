"""Plays the labelling loop, with the cache's labels as the expert."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from adapters.episodes.dataset import Dataset
from adapters.episodes.draws import NO_ROWS, Episode, Sampler
from adapters.episodes.partition import POOL_IMAGES
from adapters.unlabelled.herding import guesses, herd, uncertainty
from adapters.unlabelled.sketch import Sketch
from featcache import FeatcacheError
from featcache.internal import progress

FEWEST_PICKS_PER_ROUND = 4
# Raise it when the loop's scores change, so that a study never mixes old runs with new ones.
REVISION = 2


def labelling_episodes(
    dataset: Dataset, sampler: Sampler, shots: Sequence[int], seeds: range
) -> list[Episode]:
    """For each of `shots`, so many labels times the classes: as suggested, and at random.

    Neither way knows an image's class before it asks, so the classes come out unequal.
    """
    classes, episodes = len(dataset.labels), []
    budgets = [k * classes for k in shots]
    sketch = None
    with progress("Picking images", len(seeds), "draws") as advance:
        for seed in seeds:
            eligible, query = sampler.shuffled(seed)
            if budgets[-1] > len(eligible):
                raise FeatcacheError(
                    f"{sampler.where}: {shots[-1]} shots take {budgets[-1]:,} labels, and only "
                    f"{len(eligible):,} images are eligible."
                )
            # By hash, so that no pick depends on the order of the cache's rows.
            rows = eligible[np.argsort(dataset.images.sha256[eligible])]
            if sketch is None or not np.array_equal(sketch.rows, rows):
                sketch = Sketch.of(dataset, rows)
            suggested = _suggested(sketch, dataset.images.label[rows], classes, budgets, seed)
            for k, budget, picked in zip(shots, budgets, suggested, strict=True):
                for pick, support in (("suggested", rows[picked]), ("random", eligible[:budget])):
                    pool = eligible[~np.isin(eligible, support)][:POOL_IMAGES]
                    labels = dataset.images.label[support]
                    episodes.append(
                        Episode(seed, k, support, labels, NO_ROWS, query, pool=pool, pick=pick)
                    )
            advance(1)
    return sorted(episodes, key=lambda episode: episode.shots)


def _suggested(
    sketch: Sketch, oracle: np.ndarray, classes: int, budgets: list[int], seed: int
) -> Iterator[np.ndarray]:
    """Yields the positions that are labelled once each budget is spent."""
    generator = torch.Generator().manual_seed(seed)
    answers = torch.from_numpy(oracle).to(sketch.vectors.device)
    pool = torch.arange(len(oracle), device=answers.device)
    labelled = pool[:0]
    for budget in budgets:
        # Whole rounds, so that a budget's picks do not depend on which other budgets are run.
        while len(labelled) < budget and len(pool):
            labels = answers[labelled]
            unsure = uncertainty(guesses(sketch, labelled, labels, pool, classes)[pool], labels)
            count = max(classes, FEWEST_PICKS_PER_ROUND)
            labelled = torch.cat([labelled, herd(sketch, labelled, pool, unsure, count, generator)])
            pool = pool[~torch.isin(pool, labelled)]
        yield labelled[:budget].cpu().numpy()
