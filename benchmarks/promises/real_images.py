"""Promises about defaults, on fully labelled caches of real images."""

from dataclasses import replace

import numpy as np
import torch

from adapters.episodes.dataset import Dataset
from adapters.episodes.draws import NO_ROWS, Episode
from adapters.fitted.fitting import DEFAULT_METHOD, familiarity_of, fit_episode
from adapters.methods.registry import choose_one

PREVALENCES = (0.01, 0.02, 0.1, 0.5)
POOL_IMAGES, TEST_IMAGES = 200, 100


def two_classes(cache, seed):
    """A data set of the largest class and another, and the rows of each with their units shuffled."""
    generator, images = np.random.default_rng(seed), cache.images
    common, *others = np.argsort(-np.bincount(images.label[images.eligible_rows()]))
    names = [cache.classes[common], cache.classes[generator.choice(others)]]
    dataset = Dataset(cache, torch.device("cpu"), classes=names)
    rows, units = dataset.images.eligible_rows(), dataset.images.units()
    rows = rows[np.argsort(generator.permutation(units.max() + 1)[units[rows]], kind="stable")]
    return dataset, [rows[dataset.images.label[rows] == label] for label in (0, 1)]


def apart_from(rows, used, dataset):
    units = dataset.images.units()
    return rows[~np.isin(units[rows], units[used])]


def rare_disease(cache, seeds):
    """At each prevalence among the unlabelled images: the gain over layer-ridge, at 3 labels a class."""
    gains = {
        method: {share: [] for share in PREVALENCES}
        for method in (DEFAULT_METHOD, "layer-ridge-pool")
    }
    for seed in range(seeds):
        dataset, (healthy, ill) = two_classes(cache, seed)
        support = np.concatenate([healthy[:3], ill[:3]])
        healthy, ill = (apart_from(rows, support, dataset) for rows in (healthy, ill))
        test = np.sort(
            [row for rows in (healthy, ill) for row in rows[: min(len(rows) // 3, TEST_IMAGES)]]
        )
        healthy, ill = (apart_from(rows, test, dataset) for rows in (healthy, ill))
        episode = Episode(seed, 3, support, dataset.images.label[support], NO_ROWS, test)
        plain = _balanced_accuracy(dataset, "layer-ridge", episode)
        for share in PREVALENCES:
            size = min(POOL_IMAGES, len(healthy) / (1 - share), len(ill) / share)
            pool = np.concatenate([healthy[: int(size * (1 - share))], ill[: round(size * share)]])
            for method, found in gains.items():
                score = _balanced_accuracy(dataset, method, replace(episode, pool=pool))
                found[share].append(100 * (score - plain))
    names = {DEFAULT_METHOD: "default", "layer-ridge-pool": "pool"}
    return {
        f"{names[method]} {share:.0%}": np.mean(found)
        for method, by_share in gains.items()
        for share, found in by_share.items()
    }


def _balanced_accuracy(dataset, method, episode):
    model, _ = fit_episode(dataset, choose_one(method, {}), episode)
    true = dataset.images.label[episode.query]
    right = model.score_rows(dataset.cache, episode.query)[0].argmax(1) == true
    return np.mean(np.bincount(true, right) / np.bincount(true))


def unfamiliar(cache, seeds, others):
    """The percentage of other patients' images that are marked; and the least of any other cache's."""
    marked, cpu = {}, torch.device("cpu")
    alike = [
        Dataset(other, cpu) for other in others if other is not cache and other.taps == cache.taps
    ]
    strangers = [
        each.features(np.sort(each.images.eligible_rows()[:TEST_IMAGES])) for each in alike
    ]

    def record(name, features):
        marked.setdefault(name, []).append(100 * float(summary.unfamiliar(features).float().mean()))

    for seed in range(seeds):
        dataset, by_class = two_classes(cache, seed)
        for counts in ((16, 16), (150, 3), (60, 1)):
            drawn, name = zip(by_class, counts, strict=True), "{} to {}".format(*counts)
            support = np.concatenate([rows[: min(n, 3 * len(rows) // 4)] for rows, n in drawn])
            summary = familiarity_of(dataset, support, all_encoders=True)
            for kind, rows in zip(("common", "rare"), by_class, strict=True):
                own = np.sort(apart_from(rows, support, dataset)[:TEST_IMAGES])
                record(f"{name}: {kind}", dataset.features(own))
            for at, features in enumerate(strangers):
                record((name, at), features)
    means = {name: np.mean(shares) for name, shares in marked.items()}
    found = {name: mean for name, mean in means.items() if isinstance(name, str)}
    for name in dict.fromkeys(key[0] for key in means if isinstance(key, tuple)):
        found[f"{name}: another set"] = min(means[name, at] for at in range(len(strangers)))
    return found
