"""Finds the columns, such as the hospital, that give the target away (docs/cross-validation.md)."""

import math
from collections.abc import Collection, Sequence

import numpy as np

from adapters.episodes.folds import deal_folds
from adapters.scores.levels import MOST_LEVELS, Levels
from adapters.scores.metrics import auroc, count_below
from featcache import Cache, Columns
from featcache.internal import TYPED_LABELS, Table, records

FOLDS = 5
MOST_CLASSES = 20  # the largest ones stand for the rest
NOTABLE_AUROC = 0.6
# The chance of flagging any of the columns, however many they are, if none is related to the target.
FALSE_ALARMS = 0.025
MOST_UNITS_TESTED = 2000
SAME_AS_THE_LABELS = 0.9


class Shortcut(records.Record):
    """What one column says of the target. The scores are AUROCs: a positive class's, or else means.

    Attributes:
        alone: Of the column itself, with no image, on held-out folds.
        overall: Of the model.
        within: Of the model, when cases are compared only inside one level of the column.
        clearest, clearest_class: The highest of the classes' `alone`; and of more than two, whose.
        flagged: Whether that is clearly above chance.
        can_be_held_out: Whether each level can be left out in turn, with every class still there.
    """

    column: str
    alone: float
    overall: float | None
    within: float | None
    clearest: float
    clearest_class: str
    flagged: bool
    can_be_held_out: bool

    def sentence(self) -> str:
        said = (
            f"The column {self.column!r} gives the target away: with no image it has an AUROC of "
            f"{self.clearest:.2f}"
        )
        if self.clearest_class:
            said += f" for {self.clearest_class!r}"
        if self.clearest != self.alone:
            said += f". As a mean over the classes it has {self.alone:.2f}"
        if self.overall is None:
            return f"{said}."
        said += f", and the model has {self.overall:.2f}"
        if self.within is None:
            return f"{said}. None of its values has two classes, so it may be another name for the target."
        return f"{said}, or {self.within:.2f} among cases with the same {self.column}."


def descriptive_columns(
    images: Table, cache: Cache, columns: Columns, target: str | None
) -> list[str]:
    """The table's columns, less those that the labels were read from."""
    layout = cache.header.dataset.layout
    named: list[object] = [target]
    if (target or "label").casefold() == "label":
        named = [*(layout.label if layout else ()), columns.label, TYPED_LABELS]
    sources = {part.casefold() for name in named for part in (str(name), *str(name).split("+"))}
    labels = images.label_names[images.labelled]

    def repeats_the_labels(name: str) -> bool:
        same = images.column(name)[images.labelled] == labels
        return bool(len(same)) and same.mean() >= SAME_AS_THE_LABELS

    return [
        name
        for name in images.columns
        if name.casefold() not in sources and not repeats_the_labels(name)
    ]


def find_shortcuts(
    images: Table,
    names: Collection[str],
    rows: np.ndarray,
    scores: np.ndarray | None,
    labels: np.ndarray,
    class_names: Sequence[str],
    positive: str | None = None,
) -> list[Shortcut]:
    """Check those columns on those rows, the most telling first.

    scores: the model's held-out log probabilities [rows, classes], if it has any. labels: [rows].
    """
    sizes = np.bincount(labels)
    classes = np.argsort(-sizes, kind="stable")[: min(MOST_CLASSES, np.count_nonzero(sizes))]
    if not names or len(classes) < 2:
        return []
    units = images.units()[rows]
    folds = deal_folds(labels, units, FOLDS)
    sample = _one_row_of_each_unit(images.sha256[rows], units, labels, classes)
    related_to, are_many = labels, len(classes) > 2
    if positive in class_names and (is_positive := labels == class_names.index(positive)).any():
        classes, related_to = np.array([class_names.index(positive)]), is_positive.astype(int)
        sample = _one_row_of_each_unit(images.sha256[rows], units, related_to, np.arange(2))
    elif not are_many:  # either class's AUROC is the other's
        classes = classes[:1]
    overall = None if scores is None else _mean([auroc(scores[:, c], labels == c) for c in classes])

    found = []
    for name in names:
        levels = Levels.of(images.column(name)[rows])
        alone = [auroc(_held_out_odds(levels, labels == c, folds), labels == c) for c in classes]
        within = (
            []
            if scores is None
            else [auroc_within(scores[:, c], labels == c, levels) for c in classes]
        )
        flagged = max(alone) >= NOTABLE_AUROC and _are_related(
            levels.of_row[sample], related_to[sample], FALSE_ALARMS / len(names)
        )
        levels_of_class = np.bincount(np.unique(np.stack([labels, levels.of_row]), axis=1)[0])
        is_spread = levels_of_class[sizes > 0].min() > 1 and len(levels.names) <= MOST_LEVELS
        found.append(
            Shortcut(
                column=name,
                alone=float(np.mean(alone)),
                overall=overall,
                within=_mean(within),
                clearest=max(alone),
                clearest_class=class_names[classes[np.argmax(alone)]] if are_many else "",
                flagged=flagged,
                can_be_held_out=bool(is_spread) and not levels.are_ranges,
            )
        )
    return sorted(found, key=lambda shortcut: -shortcut.alone)


def auroc_within(scores: np.ndarray, positive: np.ndarray, levels: Levels) -> float:
    """The AUROC over only those pairs of a positive and a negative that share a level."""
    level, count = levels.of_row, len(levels.names)
    negatives = np.bincount(level[~positive], minlength=count)  # [levels]
    if not (pairs := negatives[level[positive]].sum()):
        return math.nan
    # In order of level and then of score, a positive is also above every earlier level's negatives.
    order = level * len(scores) + np.unique(scores, return_inverse=True)[1]
    in_earlier_levels = (np.cumsum(negatives) - negatives)[level[positive]]
    return float((count_below(order[positive], order[~positive]) - in_earlier_levels).sum() / pairs)


def _mean(values: list[float]) -> float | None:
    known = [value for value in values if not math.isnan(value)]
    return float(np.mean(known)) if known else None


def _held_out_odds(levels: Levels, positive: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """[rows]: how much commoner the class is in the row's level than overall, in the other folds."""
    counts = np.zeros((2, FOLDS, len(levels.names)))  # of the rows, and of the positives
    np.add.at(counts[0], (folds, levels.of_row), 1)
    np.add.at(counts[1], (folds, levels.of_row), positive)
    rows, positives = counts.sum(1, keepdims=True) - counts  # [folds, levels] each
    usual = positives.sum(1, keepdims=True) / rows.sum(1, keepdims=True).clip(min=1)
    # One more row of the usual kind, so that a level which the other folds lack says nothing.
    return ((positives - usual * rows) / (rows + 1))[folds, levels.of_row]


def _one_row_of_each_unit(
    sha256: np.ndarray, units: np.ndarray, labels: np.ndarray, classes: np.ndarray
) -> np.ndarray:
    """These are independent, as a test needs. Of very many, some of each class."""
    by_hash = np.argsort(sha256, kind="stable")
    firsts = by_hash[np.unique(units[by_hash], return_index=True)[1]]
    each = MOST_UNITS_TESTED // len(classes)
    return np.concatenate([firsts[labels[firsts] == label][:each] for label in np.sort(classes)])


def _are_related(levels: np.ndarray, labels: np.ndarray, chance: float) -> bool:
    """Pearson's test, by shuffling the labels, since small levels would mislead its usual form."""
    _, levels, level_sizes = np.unique(levels, return_inverse=True, return_counts=True)
    _, labels, class_sizes = np.unique(labels, return_inverse=True, return_counts=True)
    expected = np.outer(level_sizes, class_sizes).ravel()

    def statistic(labels: np.ndarray) -> float:
        observed = np.bincount(levels * len(class_sizes) + labels, minlength=len(expected))
        return float((observed**2 / expected).sum())

    found, generator = statistic(labels) - 1e-9, np.random.default_rng(0)
    allowed, as_large = 5, 0
    for _ in range(math.ceil(allowed / chance)):
        as_large += statistic(generator.permutation(labels)) >= found
        if as_large == allowed:
            return False
    return True
