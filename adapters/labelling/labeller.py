"""`Labeller`: offers images, keeps the answers, and says how good the model has become."""

import threading
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

import featcache
from adapters.fitted.decisions import HeldOut
from adapters.fitted.fit_report import report_of
from adapters.fitted.fitting import DEFAULT_METHOD, familiarity_of, fit_episode, training_episode
from adapters.fitted.model import Model
from adapters.labelling.estimate import Accuracy, accuracy_on
from adapters.labelling.ledger import Ledger
from adapters.methods.registry import choose_one
from adapters.unlabelled.suggestions import Adviser
from featcache import Cache, FeatcacheError, internal
from featcache.internal import AnyPath, limits

if TYPE_CHECKING:
    import pandas as pd
    from PIL.Image import Image


GRID = 24
RANDOM_SHARE = 0.25
MOST_CHECKED_FOR_UNFAMILIAR = 4096


class Item(NamedTuple):
    """An image on offer. `guess` is the model's, and `label` the one it has; either may be empty."""

    row: int
    path: str
    guess: str
    label: str


class _Fit(NamedTuple):
    """A model, and the labels that it was fitted on."""

    labels: bytes
    model: Model
    held_out: HeldOut | None


class Labeller:
    """The labelling loop behind `featcache label` (docs/labelling.md). Threads may share one.

    Args:
        cache: A cache or its path.
        labels: The CSV that keeps the labels; it is made if need be. Of several tables, only the
            last is written.
        root: The folder or archive that was extracted, if it has moved.
        columns: The names of the earlier tables' columns.
        target: The column to predict, in place of the cache's labels.
        where: The rows to use, such as `{"view": ["PA", "AP"]}` or "view=PA,AP".
    """

    def __init__(
        self,
        cache: AnyPath,
        labels: AnyPath | Sequence[AnyPath],
        *,
        root: AnyPath | None = None,
        columns: featcache.Columns = featcache.Columns(),
        target: str | None = None,
        where: "internal.Where" = None,
    ) -> None:
        self.cache, self._root = Cache(cache), root
        self._ledger = Ledger(
            self.cache, list(map(Path, limits.listed(labels))), columns, target, where
        )
        self._lock, self._fitting = threading.RLock(), threading.Lock()
        self._pictures: internal.Pictures | None = None
        self._fitted: _Fit | None = None
        dataset = self._ledger.dataset()
        self._units = dataset.images.units()
        self._adviser = Adviser(dataset)
        self._ledger.allow(self._adviser.sketch.rows)

    @property
    def file(self) -> Path:
        return self._ledger.file

    def counts(self) -> dict[str, int]:
        """The training labels of each class."""
        with self._lock:
            labels, classes = self._current_labels(), self._ledger.classes
            own = labels[self._adviser.sketch.rows]
            counts = np.bincount(own[own >= 0], minlength=len(classes))
            return dict(zip(classes, counts.tolist(), strict=True))

    def left(self) -> int:
        """How many images have had no answer."""
        with self._lock:
            return len(self._open_rows())

    def next_images(self, n: int = GRID) -> list[Item]:
        """Those most worth labelling, with a share taken at random for the sake of `accuracy`."""
        with self._lock:
            return self._offer(n, first=self._open_rows()[: round(RANDOM_SHARE * n)])

    def more_like(self, row: int, n: int = GRID) -> list[Item]:
        """The unlabelled images that most resemble one."""
        with self._lock:
            sketch, others = self._adviser.sketch, self._open_rows()
            self._ledger.require_offered([row])
            others = others[others != row]
            likeness = sketch.vectors @ sketch.vectors[sketch.positions(np.array([row]))[0]]
            nearest = likeness[sketch.positions(others)].topk(min(n, len(others))).indices.numpy()
            return self._offer(len(nearest), first=others[nearest])

    def suspects(self, n: int = GRID) -> list[Item]:
        """Labels that look wrong, and have not been checked since. The guess is the likelier class."""
        if self._classes_labelled() < 2 or (report := self.model().report) is None:
            return []
        row_of = {path: row for row, path in enumerate(self.cache.images.path)}
        found = (Item(row_of[s.path], s.path, s.looks_like, s.label) for s in report.suspects)
        return [item for item in found if item.row not in self._ledger.checked][:n]

    def unfamiliar(self, n: int = GRID) -> list[Item]:
        """Unlabelled images that are unlike the labelled ones: perhaps a class that is missing."""
        with self._lock:
            dataset = self._ledger.dataset()
            rows = np.sort(self._open_rows()[:MOST_CHECKED_FOR_UNFAMILIAR])
        familiarity = familiarity_of(dataset, dataset.images.eligible_rows(), all_encoders=True)
        if familiarity is None or not len(rows):
            return []
        flagged = rows[familiarity.unfamiliar(dataset.features(rows)).numpy()][:n]
        with self._lock:
            return self._offer(len(flagged), first=flagged)

    def record(
        self, labels: Mapping[int, str | None], seen: Mapping[int, str] | None = None
    ) -> int:
        """Save labels by row, and return a number for `undo`. They are on disk when it returns.

        Args:
            labels: A class, which may be new; or None for "cannot tell".
            seen: The label that each image had when it was shown. If another tab or program has
                changed one since, nothing is saved.
        """
        if odd := [label for label in labels.values() if not isinstance(label, str | None)]:
            raise FeatcacheError(f"A label is a class's name as text, or None, and not {odd[0]!r}.")
        typed = {
            row: label and unicodedata.normalize("NFC", label) for row, label in labels.items()
        }
        with self._lock:
            return self._ledger.record(typed, seen or {})

    def undo(self, change: int | None = None) -> None:
        """Take back what `record` did: by default, the last time."""
        with self._lock:
            self._ledger.undo(change)

    def accuracy(self) -> Accuracy | None:
        """The model's, on images like the cache's. None until enough random ones have a label."""
        with self._lock:
            labels, rows = self._current_labels(), self._adviser.sketch.rows
            # The rows are in order of hash, so any run of them from the start is a random sample.
            is_open = (labels[rows] < 0) & ~self._ledger.set_aside[rows]
            sample = rows[: int(is_open.argmax())] if is_open.any() else rows
            sample = sample[labels[sample] >= 0]
        if self._classes_labelled() < 2:
            return None
        return accuracy_on(sample, self._units[sample], lambda: self._fit().held_out)

    def model(self) -> Model:
        """What `fit` gives with the labels so far."""
        return self._fit().model

    def save(self) -> tuple[Path, Path]:
        """Write the model, and its predictions for the whole cache, beside the labels."""
        paths = self.file.with_suffix(".model.h5"), self.file.with_suffix(".predictions.csv")
        internal.check_outputs({"model": paths[0], "predictions": paths[1]}, [self.cache])
        model = self.model()
        predictions = model.predict(self.cache)
        with internal.together():
            model.save(paths[0])
            predictions.save(paths[1])
        return paths

    def picture(self, row: int, longest_side: int = 512) -> "Image":
        """As the cache's pixel rules show it."""
        if not 0 <= row < len(self.cache.images):
            raise FeatcacheError(f"{self.cache.path} has no row {row}.")
        return self.pictures().open(row, longest_side)

    def pictures(self) -> "internal.Pictures":
        """Raises if the images cannot be found."""
        self._pictures = self._pictures or internal.Pictures(self.cache, self._root)
        return self._pictures

    def to_frame(self) -> "pd.DataFrame":
        """A row for each class, with its number of training labels."""
        import pandas as pd

        return pd.DataFrame(self.counts().items(), columns=["label", "labels"])

    def _repr_html_(self) -> str:
        return internal.html_summary(f"{self.file}: {self.left():,} images left", self.to_frame())

    def _current_labels(self) -> np.ndarray:
        self._ledger.refresh()
        return self._ledger.labels

    def _classes_labelled(self) -> int:
        return sum(count > 0 for count in self.counts().values())

    def _open_rows(self) -> np.ndarray:
        rows = self._adviser.sketch.rows
        return rows[(self._current_labels()[rows] < 0) & ~self._ledger.set_aside[rows]]

    def _offer(self, count: int, first: np.ndarray) -> list[Item]:
        ledger, names = self._ledger, [*self._ledger.classes, ""]
        found = self._adviser.suggest(ledger.labels, len(names) - 1, ledger.set_aside, count, first)
        pairs: Iterable[tuple[int, int]] = zip(*(each.tolist() for each in found), strict=True)
        return [Item(row, self.cache.images.path[row], names[guess], "") for row, guess in pairs]

    def _fit(self) -> _Fit:
        """Fit on the labels so far, unless that is done. It holds up only another fit."""
        with self._fitting:
            with self._lock:
                labels = self._current_labels().tobytes()
            if self._fitted is None or self._fitted.labels != labels:
                dataset, choice = self._ledger.dataset(), choose_one(DEFAULT_METHOD, {})
                episode = training_episode(dataset, choice)
                model, held_out = fit_episode(dataset, choice, episode)
                model.report = report_of(model, dataset, episode, held_out)
                self._fitted = _Fit(labels, model, held_out)
            return self._fitted
