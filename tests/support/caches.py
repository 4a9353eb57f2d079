import csv

import numpy as np

from featcache import Cache


def contents(path):
    """Every feature of a cache, by image path and view."""
    with Cache(path) as cache:
        paths, index = cache.images.path, cache.view_index
        clean = np.hstack([cache.features(tap) for tap in cache.taps]).astype(float)
        rows = {(name, -1): row for name, row in zip(paths, clean, strict=True)}
        if len(index.image):
            views = np.hstack([cache.read(f"views/{tap}") for tap in cache.taps]).astype(float)
            rows |= dict(
                zip(zip(paths[index.image], index.number, strict=True), views, strict=True)
            )
    return rows


def lowest_cosine(first, second):
    first, second = np.asarray(first, float), np.asarray(second, float)
    lengths = np.linalg.norm(first, axis=-1) * np.linalg.norm(second, axis=-1)
    return ((first * second).sum(-1) / lengths).min()


def assert_same_rows(found, expected):
    assert found.keys() == expected.keys()
    assert lowest_cosine([found[key] for key in expected], list(expected.values())) >= 0.9999


def read_csv(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def figures(results):
    """What must not change between two sweeps that are meant to be the same."""
    return [
        (
            run.method,
            run.shots,
            run.seed,
            run.accuracy,
            run.balanced_accuracy,
            run.macro_f1,
            run.draw,
        )
        for run in results.runs
    ]
