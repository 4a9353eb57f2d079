"""Cross-validation: each labelled image is scored by a fit that never saw its patient."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from adapters.episodes.dataset import Dataset
from adapters.episodes.folds import deal_folds
from adapters.evaluation.cases import MOST_IMAGES_TIMES_CLASSES, Selection, usable_rows
from adapters.evaluation.scored import Scored
from adapters.fitted.decisions import Rule
from adapters.fitted.fitting import fit_method, training_episode
from adapters.methods.registry import Choice
from adapters.scores.levels import MOST_LEVELS, Levels
from adapters.scores.logits import log_probabilities
from featcache import FeatcacheError, internal
from featcache.internal import limits, name_some


class Folds(NamedTuple):
    """The images to score, and each one's fold. `column` is empty if the folds were dealt."""

    selection: Selection
    levels: Levels
    column: str


def plan_folds(dataset: Dataset, folds: int | str) -> Folds:
    """So many folds of whole units, or one for each value of a column."""
    images, path = dataset.images, dataset.cache.path
    column = internal.column_named(images, folds, path) if isinstance(folds, str) else ""
    # An image of no known site might be from the one that is held out.
    unusable = {f"have no {column}": images.column(column) == ""} if column else {}
    rows, left_out = usable_rows(images, images.labelled, unusable)
    size = len(rows) * len(dataset.labels)
    limits.refuse_past(MOST_IMAGES_TIMES_CLASSES, size, "images x classes", path)

    if isinstance(folds, str):
        levels = Levels.of(images.column(column)[rows], binned=False)
        if not 2 <= len(levels.names) <= MOST_LEVELS:
            raise FeatcacheError(
                f"`folds={column}` leaves out one value at a time, and takes 2 to {MOST_LEVELS} of "
                f"them. The labelled images have {len(levels.names):,}."
            )
    else:
        limits.require_whole(2, MOST_LEVELS, folds=folds)
        units = images.units()[rows]
        if (count := len(np.unique(units))) < folds:
            raise FeatcacheError(
                f"`folds={folds}` needs as many patients or other groups, and {path} has labels "
                f"for {count}."
            )
        names = [str(number) for number in range(1, folds + 1)]
        levels = Levels(names, deal_folds(images.label[rows], units, folds))
    return Folds(Selection(rows, "all labelled images", left_out), levels, column)


def cross_validate(
    dataset: Dataset,
    folds: Folds,
    choices: Sequence[Choice],
    shots: int | None,
    promise: tuple[int, float] | None,
) -> list[Scored]:
    """Each method's held-out scores. All that `fit` tunes is tuned on a fold's training images."""
    images, rows = dataset.images, folds.selection.rows
    names, fold_of_row, _ = folds.levels
    scores = np.empty((len(choices), len(rows), len(dataset.labels)), np.float32)
    rules: list[list[Rule]] = [[] for _ in choices]
    with internal.progress("Cross-validating", len(names) * len(choices), "fits") as advance:
        for fold, name in enumerate(names):
            tested = fold_of_row == fold
            barred = _barred(dataset, folds, rows[tested])
            for at, choice in enumerate(choices):
                try:
                    rule, scores[at, tested] = _fit_and_score(
                        dataset, choice, shots, promise, barred, rows[tested]
                    )
                except FeatcacheError as error:
                    raise FeatcacheError(
                        f"Without {folds.column or 'fold'} {name!r}: {error}"
                    ) from None
                rules[at].append(rule)
                advance(1)
    return [
        Scored(
            method=choice.label,
            rows=rows,
            names=images.path[rows],
            labels=images.label[rows],
            units=images.units()[rows],
            scores=own_scores,
            fold=fold_of_row,
            rules=own_rules,
            fold_names=names,
        )
        for choice, own_scores, own_rules in zip(choices, scores, rules, strict=True)
    ]


def _barred(dataset: Dataset, folds: Folds, tested: np.ndarray) -> np.ndarray:
    """Mask of the rows that a fold's fit may not see, not even in a pool."""
    images = dataset.images
    held_out = np.isin(np.arange(len(images)), tested)
    if not folds.column:
        return images.overlapping(held_out)
    cells = images.column(folds.column)
    level = Levels.of(cells, binned=False).of_row
    return images.overlapping(level == level[tested[0]]) | (cells == "")


def _fit_and_score(
    dataset: Dataset,
    choice: Choice,
    shots: int | None,
    promise: tuple[int, float] | None,
    barred: np.ndarray,
    tested: np.ndarray,
) -> tuple[Rule, np.ndarray]:
    needs = choice.kind.needs
    episode = training_episode(dataset, choice, shots, barred=barred)
    labelled = [dataset.labels[label] for label in np.unique(episode.labels)]
    if needs.labels and len(labelled) < 2:
        raise FeatcacheError(
            f"the training labels are {f'only of {name_some(labelled)}' if labelled else 'all gone'}, "
            "and a classifier needs two classes."
        )
    views = dataset.query_views(tested) if needs.query_views else 0
    if needs.query_views and not views:
        raise FeatcacheError(f"{choice.label} needs views of every image: see `test_views`.")
    adapter, threshold, _ = fit_method(dataset, choice, episode, promise)
    features = dataset.features(tested, needs, views)
    scores = log_probabilities(adapter, features, len(dataset.labels)).numpy()
    return Rule.of(adapter, dataset.labels, threshold), scores
