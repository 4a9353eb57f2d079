"""Which of a method's cheap settings help, judged with no test image (docs/results.md).

python -m benchmarks.settings CACHE.h5... --method gda,gda+alpha=10 [--shots 4 16] [--seeds N]

The images scored are the training images outside the draw. Of a set with no split, half is used.
"""

import argparse
import logging
from dataclasses import replace

import numpy as np
import pandas as pd

import featcache
from adapters.episodes.dataset import Dataset
from adapters.episodes.draws import Sampler
from adapters.episodes.partition import Partition
from benchmarks.quality import CPU, by_class, scored


def development_runs(cache, methods, shots, seeds):
    dataset = Dataset(cache, CPU)
    images = dataset.images
    kept = images.training
    if not images.test_split:
        for label in range(len(dataset.labels)):
            rows = np.flatnonzero(images.label == label)
            kept[rows[np.argsort(images.sha256[rows])][1::2]] = False
    no_split = np.full(len(images), "", object)
    dataset.images = replace(images, label=np.where(kept, images.label, -1), split=no_split)
    sampler = Sampler(Partition(dataset.images), dataset.labels, cache.path)
    allowed = [k for k in shots if sampler.allows(k, range(seeds))]
    episodes = [sampler.draw(seed, k) for k in allowed for seed in range(seeds)]
    for fitted, scores, true in scored(dataset, episodes, methods):
        score = 100 * by_class(scores.argmax(1) == true, true).mean()
        yield fitted.job.label, dataset.info.name, fitted.job.episode.shots, score


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("caches", nargs="+", type=featcache.Cache)
    parser.add_argument("--method", required=True)
    parser.add_argument("--shots", type=int, nargs="+", default=[4, 16])
    parser.add_argument("--seeds", type=int, default=5)
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    runs = pd.DataFrame(
        [
            run
            for cache in given.caches
            for run in development_runs(cache, given.method, given.shots, given.seeds)
        ],
        columns=["method", "set", "shots", "score"],
    )
    table = runs.pivot_table("score", "method", ["set", "shots"], sort=False)
    table["mean", ""] = table.mean(axis=1)
    print(table.round(1).to_string())
