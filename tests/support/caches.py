import csv

import numpy as np

from featcache import Cache, from_arrays
from featcache.internal import csv_text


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


def write_labels(path, rows):
    path.write_text(csv_text([("path", "label"), *rows]))
    return path


def clusters(path, train=(60,) * 4, spread=2.0, splits=True, labelled=True, groups=None, seed=0):
    """A cache with no text, of normal clouds. A path such as `b-test-7` starts with its class."""
    generator = np.random.default_rng(seed)
    centres = np.random.default_rng(0).normal(size=(len(train), 48))
    rows = [
        (at, split, number)
        for at, size in enumerate(train)
        for split, count in (("train", size), ("test", 50))
        for number in range(count)
    ]
    classes, split_names, _ = zip(*rows, strict=True)
    paths = [f"{'abcdef'[at]}-{split}-{number}" for at, split, number in rows]
    return from_arrays(
        path,
        centres[list(classes)] + spread * generator.normal(size=(len(rows), 48)),
        paths=paths,
        labels=[name[0] if labelled or "test" in name else "" for name in paths],
        splits=split_names if splits else None,
        groups=groups and list(map(groups, paths)),
    )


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
