"""`suggest`: the images most worth labelling next."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

import featcache
from adapters.episodes.dataset import Dataset
from adapters.episodes.partition import unlabelled_rows
from adapters.unlabelled.herding import guesses, herd, uncertainty
from adapters.unlabelled.label_file import set_aside_in
from adapters.unlabelled.sketch import Sketch
from featcache import Cache, FeatcacheError, internal
from featcache.internal import AnyPath, limits

if TYPE_CHECKING:
    import pandas as pd


MOST_SUGGESTIONS = 10_000
NO_GUESS = -1


class Suggested(NamedTuple):
    """Rows of the cache, and the likeliest class of each; NO_GUESS with neither text nor labels."""

    rows: np.ndarray
    guesses: np.ndarray


class Adviser:
    """Keeps a sketch of one row for each training picture, and picks among those with no label."""

    def __init__(self, dataset: Dataset) -> None:
        images = dataset.images
        rows = np.concatenate([unlabelled_rows(images), images.eligible_rows()])
        if not len(rows):
            raise FeatcacheError(f"{dataset.cache.path} has no image outside its test split.")
        self.sketch = Sketch.of(dataset, rows[np.argsort(images.sha256[rows])])

    def suggest(
        self, labels: np.ndarray, classes: int, set_aside: np.ndarray, count: int, first: np.ndarray
    ) -> Suggested:
        """labels: each of the cache's rows' class, or -1. set_aside: a mask of rows never to offer.

        The rows in `first` are offered whatever their use.
        """
        sketch, device = self.sketch, self.sketch.vectors.device
        own = torch.from_numpy(labels[sketch.rows]).to(device)
        is_aside = torch.from_numpy(set_aside[sketch.rows]).to(device)
        labelled, pool = (own >= 0).nonzero()[:, 0], ((own < 0) & ~is_aside).nonzero()[:, 0]
        probabilities = guesses(sketch, labelled, own[labelled], pool, max(classes, 1))

        given = sketch.positions(first)
        pool = pool[~torch.isin(pool, given)]
        covered = torch.cat([labelled, is_aside.nonzero()[:, 0], given])
        unsure = uncertainty(probabilities[pool], own[labelled])
        generator = torch.Generator().manual_seed(len(covered))
        picked = torch.cat(
            [given, herd(sketch, covered, pool, unsure, count - len(given), generator)]
        )
        likeliest = probabilities[picked].argmax(1).cpu().numpy()
        has_opinion = classes and (len(labelled) or sketch.text.any())
        return Suggested(
            sketch.rows[picked.cpu().numpy()], np.where(bool(has_opinion), likeliest, NO_GUESS)
        )


def suggest(
    cache: AnyPath,
    n: int = 24,
    output: AnyPath | None = None,
    *,
    labels: AnyPath | Sequence[AnyPath] | None = None,
    columns: featcache.Columns = featcache.Columns(),
    target: str | None = None,
    where: "internal.Where" = None,
) -> "pd.DataFrame":
    """Name the unlabelled images most worth labelling next (docs/labelling.md).

    It never offers a test or validation image, a copy, or one that is labelled.

    Args:
        cache: A cache or its path.
        n: How many.
        output: A CSV to write them in. Once its column `label` is filled in, it is a `labels` table.
        labels: Tables of the labels so far. A later one overrides an earlier.
        columns: The names of those tables' columns.
        target: The column to predict, in place of the cache's labels.
        where: The rows to use, such as `{"view": ["PA", "AP"]}` or "view=PA,AP".

    Returns:
        The columns `path`, `label` (empty; or the `target`) and `guess`, with the most useful
        image first.
    """
    import pandas as pd

    limits.require_whole(1, MOST_SUGGESTIONS, n=n)
    tables = list(map(Path, limits.listed(labels)))
    internal.check_outputs({"suggestions": output}, [cache, *tables])
    answers = internal.answer_column(target, columns)
    with Cache(cache) as opened, internal.exact_float32():
        dataset = Dataset(
            opened,
            torch.device("cpu"),
            tables,
            columns=columns,
            target=target,
            where=where,
            every_class=True,
        )
        images = dataset.images
        set_aside = set_aside_in(opened, tables, answers)
        if set_aside[unlabelled_rows(images)].all():
            raise FeatcacheError(f"{opened.path} has no unlabelled training image left.")
        found = Adviser(dataset).suggest(
            images.label, len(dataset.labels), set_aside, n, first=np.empty(0, np.int64)
        )
    names = [*dataset.labels, ""]  # NO_GUESS is the last
    rows = [(images.path[row], "", names[guess]) for row, guess in zip(*found, strict=True)]
    header = ["path", answers, "guess"]
    if output:
        internal.write_text(Path(output), internal.csv_text([header, *rows]))
    return pd.DataFrame(rows, columns=header)
