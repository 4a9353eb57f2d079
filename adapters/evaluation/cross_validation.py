"""Cross-validation: each labelled image is scored by a fit that never saw its patient."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np

from adapters.episodes.dataset import Dataset
from adapters.episodes.folds import deal_folds
from adapters.evaluation.design import Design, Selection, require_scorable, usable_rows
from adapters.evaluation.scored import Scored
from adapters.fitted.decisions import Rule
from adapters.fitted.fitting import fit_method, promise_of, training_episode
from adapters.methods.listing import BUILT_IN
from adapters.methods.registry import Choice
from adapters.scores.levels import MOST_LEVELS, Levels
from adapters.scores.logits import log_probabilities
from featcache import FeatcacheError, internal
from featcache.internal import limits, name_some

log = logging.getLogger(__name__)


class CrossValidation(Design):
    """So many `folds` of whole units, or one for each value of the column of that name."""

    def __init__(
        self,
        dataset: Dataset,
        folds: int | str,
        choices: Sequence[Choice],
        shots: int | None,
        sensitivity: Mapping[str, float],
    ) -> None:
        dataset.require_classes()
        dataset.check_settings(list(BUILT_IN))
        self._dataset, self._choices, self.shots = dataset, choices, shots
        self._promise = promise_of(sensitivity, dataset.labels)
        self.promised = next(iter(sensitivity), None)
        self.images, self.classes, self.target = dataset.images, dataset.labels, dataset.target
        uses_all = any(choice.kind.needs.all_encoders for choice in choices)
        self.encoders = dataset.cache.header.encoders[: None if uses_all else 1]

        if isinstance(folds, str) and not folds.isdecimal():
            self.fold_column = internal.column_named(self.images, folds, dataset.cache.path)
            self._sites = Levels.of(self.images.column(self.fold_column), binned=False)
            self.selection, self._folds = self._one_for_each_value(self.fold_column)
        else:
            self.selection, self._folds = self._dealt(
                int(folds) if isinstance(folds, str) else folds
            )
        require_scorable(self.selection.rows, self.classes, dataset.cache.path)

        if self.images.in_split("test")[self.selection.rows].any():
            log.warning(
                "The folds take in the test split too. `where=split=train` keeps it unseen."
            )
        dataset.images = self.images.without(["split"])  # so that every split may be trained on

    def _dealt(self, count: int) -> tuple[Selection, Levels]:
        limits.require_whole(2, MOST_LEVELS, folds=count)
        images = self.images
        rows, left_out = usable_rows(images, images.labelled, {})
        units = images.units()[rows]
        if (available := len(np.unique(units))) < count:
            raise FeatcacheError(
                f"`folds={count}` needs as many patients or other groups, and "
                f"{self._dataset.cache.path} has labels for {available}."
            )
        names = [str(number) for number in range(1, count + 1)]
        folds = Levels(names, deal_folds(images.label[rows], units, count))
        return Selection(rows, "all labelled images", left_out), folds

    def _one_for_each_value(self, column: str) -> tuple[Selection, Levels]:
        images, cells = self.images, self.images.column(column)
        # An image of no known site might be from the one that is held out.
        unknown = {f"have no {column}": self._sites.is_empty}
        rows, left_out = usable_rows(images, images.labelled, unknown)
        folds = Levels.of(cells[rows], binned=False)
        if not 2 <= len(folds.names) <= MOST_LEVELS:
            raise FeatcacheError(
                f"`folds={column}` leaves out one value at a time, and takes 2 to {MOST_LEVELS} of "
                f"them. The labelled images have {len(folds.names):,}."
            )
        return Selection(rows, "all labelled images", left_out), folds

    def score(self) -> list[Scored]:
        """All that `fit` tunes is tuned on a fold's training images."""
        images, rows, choices = self.images, self.selection.rows, self._choices
        names, fold_of_row, _ = self._folds
        self._dataset.share_rows([rows])
        scores = np.empty((len(choices), len(rows), len(self.classes)), np.float32)
        rules: list[list[Rule]] = [[] for _ in choices]
        with internal.progress("Cross-validating", len(names) * len(choices), "fits") as advance:
            for fold, name in enumerate(names):
                tested = fold_of_row == fold
                barred = self._barred(rows[tested])
                for at, choice in enumerate(choices):
                    try:
                        rule, scores[at, tested] = self._fit_and_score(choice, barred, rows[tested])
                    except FeatcacheError as error:
                        without = f"Without {self.fold_column or 'fold'} {name!r}"
                        raise FeatcacheError(f"{without}: {error}") from None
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

    def _barred(self, tested: np.ndarray) -> np.ndarray:
        """Mask of the rows that a fold's fit may not see, not even in a pool."""
        images = self.images
        if not self.fold_column:
            return images.overlapping(np.isin(np.arange(len(images)), tested))
        sites = self._sites
        return images.overlapping(sites.of_row == sites.of_row[tested[0]]) | sites.is_empty

    def _fit_and_score(
        self, choice: Choice, barred: np.ndarray, tested: np.ndarray
    ) -> tuple[Rule, np.ndarray]:
        dataset, needs = self._dataset, choice.kind.needs
        episode = training_episode(dataset, choice, self.shots, barred=barred)
        labelled = [self.classes[label] for label in np.unique(episode.labels)]
        if needs.labels and len(labelled) < 2:
            left = f"only of {name_some(labelled)}" if labelled else "all gone"
            raise FeatcacheError(
                f"the training labels are {left}, and a classifier needs two classes."
            )
        views = dataset.query_views(tested) if needs.query_views else 0
        if needs.query_views and not views:
            raise FeatcacheError(f"{choice.label} needs views of every image: see `test_views`.")
        adapter, threshold, _ = fit_method(dataset, choice, episode, self._promise)
        features = dataset.features(tested, needs, views)
        scores = log_probabilities(adapter, features, len(self.classes)).numpy()
        return Rule.of(adapter, self.classes, threshold), scores
