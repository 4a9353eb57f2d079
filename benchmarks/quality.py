"""The figures of docs/labelling.md and docs/evaluate.md, on fully labelled caches of real images.

python -m benchmarks.quality pool|suggest|promises|estimate CACHE.h5... [--seeds N]
"""

import argparse
import logging
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import adapters
import featcache
from adapters.episodes.dataset import Dataset
from adapters.episodes.draws import Sampler
from adapters.episodes.partition import Partition
from adapters.fitted.decisions import HeldOut, OwnScores, log_odds
from adapters.methods.registry import choose
from adapters.study.jobs import Job
from adapters.study.results import Estimate
from adapters.study.runner import run_jobs
from adapters.study.scored import ScoredSet
from adapters.unlabelled.simulation import labelling_episodes
from featcache import internal

CPU = torch.device("cpu")
SKEW, FOREIGN_SHARE = 10, 0.3
COVERAGE, SENSITIVITY, PROMISE_SHOTS = 0.9, 0.95, 30
GRIDS = 6


def scored(dataset, episodes, methods):
    """Yields each fitted run, its log probabilities, and the true labels."""
    jobs = [Job(choice, episode) for episode in episodes for choice in choose(methods, {})]
    for batch in run_jobs(jobs, dataset, ScoredSet(dataset), lambda _: None):
        for run in batch:
            yield run.fitted, run.log_probabilities, run.answers.labels


def by_class(happened, labels):
    return np.bincount(labels, happened) / np.bincount(labels)


def skewed(rows, labels, generator):
    """Some of the rows, with class sizes that fall from the median's to a tenth, in a random order."""
    classes = generator.permutation(np.unique(labels[rows]))
    sizes = np.median(np.bincount(labels[rows])[classes]) * np.geomspace(1, 1 / SKEW, len(classes))
    each = (generator.permutation(rows[labels[rows] == label]) for label in classes)
    return np.concatenate([own[: max(round(n), 1)] for own, n in zip(each, sizes, strict=True)])


def pool(cache, seeds):
    """layer-ridge-pool's gain over layer-ridge. In a foreign pool, some classes are not the task's."""
    whole = Dataset(cache, CPU)
    for kind in ("even", "skewed", "foreign")[: 2 + (len(whole.labels) > 2)]:
        gains = {shots: [] for shots in (1, 4, 16) if shots * len(whole.labels) < 500}
        for seed in range(seeds):
            generator, dataset = np.random.default_rng(seed), whole
            if kind == "foreign":
                kept = round((1 - FOREIGN_SHARE) * len(whole.labels))
                dataset = Dataset(
                    cache, CPU, classes=sorted(generator.permutation(whole.labels)[:kept])
                )
            sampler = Sampler(Partition(dataset.images, with_pool=True), dataset.labels, cache.path)
            for shots, found in gains.items():
                episode = sampler.draw(seed, shots)
                if kind == "skewed":
                    episode = replace(
                        episode, pool=skewed(episode.pool, whole.images.label, generator)
                    )
                episode = replace(episode, query=episode.query[:: 1 + len(episode.query) // 2000])
                runs = scored(dataset, [episode], "layer-ridge,layer-ridge-pool")
                plain, pooled = (by_class(s.argmax(1) == true, true).mean() for _, s, true in runs)
                found.append(100 * (pooled - plain))
        print(
            kind, *(f"{k} shots: {np.mean(found):+.1f}" for k, found in gains.items()), flush=True
        )


def suggest(cache, seeds):
    """Balanced accuracy at 2, 4, 8 and 16 labels per class, as far as the images allow."""
    dataset = Dataset(cache, CPU)
    images, partition = dataset.images, Partition(dataset.images, with_pool=True)
    for kind in ("as it is", "skewed"):
        runs = []
        for seed in range(seeds):
            eligible, query, _ = partition.sides(seed)
            if kind == "skewed":
                eligible = skewed(eligible, images.label, np.random.default_rng(seed))
            split = np.full(len(images), "", object)
            split[eligible], split[query] = "train", "test"
            dataset.images = replace(
                images, label=np.where(split == "", -1, images.label), split=split
            )
            sampler = Sampler(Partition(dataset.images, with_pool=True), dataset.labels, cache.path)
            shots = [k for k in (2, 4, 8, 16) if k * len(dataset.labels) < len(eligible)]
            episodes = labelling_episodes(dataset, sampler, shots, range(seed, seed + 1))
            for fitted, scores, true in scored(dataset, episodes, "layer-ridge"):
                score, episode = by_class(scores.argmax(1) == true, true).mean(), fitted.job.episode
                runs.append((episode.pick, seed, episode.shots, 100 * score))
        table = pd.DataFrame(runs).pivot(index=[0, 1], columns=2, values=3)
        for pick in ("random", "suggested"):
            print(kind, pick, *(f"{mean:.1f}" for mean in table.loc[pick].mean()))
        gains = table.loc["suggested"] - table.loc["random"]
        paired = (Estimate.of(gains[k].tolist()) for k in gains)
        print(
            kind,
            "gain",
            *(f"{gain.mean:+.1f} ± {gain.interval:.1f}" for gain in paired),
            flush=True,
        )


def promises(cache, seeds):
    """Each class's sensitivity and coverage, as means over draws; and the size of the sets."""
    dataset = Dataset(cache, CPU)
    images = dataset.images
    from_training = replace(images, label=np.where(images.training, images.label, -1))
    sides = {"test images": images}
    if images.test_split:
        sides["other training images"] = replace(
            from_training, split=np.full(len(images), "", object)
        )
    for name, dataset.images in sides.items():
        sampler = Sampler(Partition(dataset.images), dataset.labels, cache.path)
        episodes = [sampler.draw(seed, PROMISE_SHOTS) for seed in range(seeds)]
        every, found, covered, sizes = range(len(dataset.labels)), [], [], []
        for fitted, scores, true in scored(dataset, episodes, "layer-ridge"):
            held_out = fitted.adapter.log_probabilities(fitted.adapter.left_out_logits()).numpy()
            support, labels = fitted.job.episode.support, fitted.job.episode.labels
            own = OwnScores.of(HeldOut(support, labels, images.units()[support], held_out))
            likeliest = np.eye(len(every), dtype=bool)[scores.argmax(1)]
            for share, kept in ((SENSITIVITY, found), (COVERAGE, covered)):
                sets = likeliest | (log_odds(scores) >= own.cuts(share, every, dataset.labels))
                kept.append(100 * by_class(sets[np.arange(len(true)), true], true))
            sizes.append(sets.sum(1).mean())
        found, covered = np.mean(found, 0), np.mean(covered, 0)
        print(
            f"{name}: sensitivity {found.mean():.1f}, lowest {found.min():.1f}; coverage "
            f"{covered.mean():.1f}, lowest {covered.min():.1f}; {np.mean(sizes):.2f} labels in a set",
            flush=True,
        )


def estimate(cache, seeds):
    """The labelling page's estimate after some grids, beside the accuracy on all the other images."""
    images, names = cache.images, cache.label_names()
    for seed in range(seeds):
        # A session's random order is that of the hashes, so each seed hides other images.
        hidden = np.random.default_rng(seed).random(len(images)) < 0.5
        with tempfile.TemporaryDirectory() as folder:
            blank = Path(folder, "blank.csv")
            rows = (
                (path, "", "val" if is_hidden else "train")
                for path, is_hidden in zip(images.path[images.training], hidden, strict=False)
            )
            blank.write_text(internal.csv_text([("path", "label", "split"), *rows]))
            labeller, asked = adapters.Labeller(cache, [blank, Path(folder, "labels.csv")]), []
            for _ in range(GRIDS):
                asked += (grid := [item.row for item in labeller.next_images()])
                labeller.record({row: names[row] for row in grid})
            found, model = labeller.accuracy(), labeller.model()
        others = np.flatnonzero(images.training)[hidden[: images.training.sum()]]
        predicted = np.array(model.classes)[model.score_rows(cache, others)[0].argmax(1)]
        actual = (predicted == names[others]).mean()
        print(
            f"{found.value:.3f} ({found.low:.3f} to {found.high:.3f}); truly {actual:.3f}",
            flush=True,
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (pool, suggest, promises, estimate)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=parts)
    parser.add_argument("caches", nargs="+", type=featcache.Cache)
    parser.add_argument("--seeds", type=int, default=10)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    for opened in arguments.caches:
        print(f"\n{opened.header.dataset.name}")
        parts[arguments.part](opened, arguments.seeds)
