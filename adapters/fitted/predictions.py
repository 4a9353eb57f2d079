"""What a fitted model says of some images, as a table and as predictions.csv."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from featcache import internal
from featcache.internal import Skipped

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, repr=False)
class Predictions:
    """`to_frame` has a row for every input. The other attributes cover those that could be read.

    Attributes:
        paths: The images that have a prediction. One given in memory is `<image N>`.
        classes: The labels, in the order of the probabilities' columns.
        log_probabilities: [paths, classes].
        chosen: [paths], each one's class: the likeliest, unless it reaches the model's threshold.
        unfamiliar: [paths], true for an image unlike the training images, whose prediction means
            little. None if the model cannot tell.
        calibrated: Whether the probabilities were fitted to held-out images.
        skipped: The path of each input that has no prediction, and the reason.
        inputs: Every input's path, in order. For a cache, that is the order of its `table()`.
        sets: [paths, classes], true for the classes in each image's set. None without `coverage`.
        of_a_cache: Its rows lie in order of hash, so `save` sorts them by path for the reader.
    """

    paths: list[str]
    classes: list[str]
    log_probabilities: np.ndarray
    chosen: np.ndarray
    unfamiliar: np.ndarray | None
    calibrated: bool
    skipped: list[Skipped]
    inputs: list[str]
    sets: np.ndarray | None = None
    of_a_cache: bool = False

    @cached_property
    def probabilities(self) -> np.ndarray:
        """[paths, classes]."""
        return np.exp(self.log_probabilities)

    @property
    def labels(self) -> list[str]:
        """Of each of `paths`."""
        return [self.classes[at] for at in self.chosen]

    def to_frame(self) -> "pd.DataFrame":
        """The columns of predictions.csv."""
        import pandas as pd

        frame = pd.DataFrame(self._rows(self.inputs), columns=self._columns())
        numbers = dict.fromkeys(frame.columns[2 : 3 + len(self.classes)], float)
        return frame.astype(numbers | {"calibrated": "boolean", "unfamiliar": "boolean"})

    def save(self, output: str | os.PathLike[str]) -> None:
        """Write predictions.csv. It replaces only an earlier table of predictions."""
        internal.check_outputs({"predictions": output}, [])
        paths = sorted(self.inputs, key=internal.natural_order) if self.of_a_cache else self.inputs
        with internal.atomic_file(Path(output)) as file:
            file.write(internal.csv_text([self._columns()]).encode(errors="backslashreplace"))
            for *cells, unfamiliar, error in self._rows(paths):
                row = [*cells, {True: "true", False: "false"}.get(unfamiliar), error]
                file.write(internal.csv_text([row]).encode(errors="backslashreplace"))

    def __repr__(self) -> str:
        return f"Predictions({self._title()})"

    def _repr_html_(self) -> str:
        return internal.html_summary(self._title(), self.to_frame())

    def _title(self) -> str:
        parts = [f"{len(self.paths):,} images"]
        if self.unfamiliar is not None:
            parts.append(f"{self.unfamiliar.sum():,} unfamiliar")
        if self.skipped:
            parts.append(f"{len(self.skipped):,} more with no prediction")
        return ", ".join(parts)

    def _columns(self) -> list[str]:
        names = [f"p_{label}" for label in self.classes]
        sets = [] if self.sets is None else ["set"]
        return ["path", "label", "confidence", *names, "calibrated", *sets, "unfamiliar", "error"]

    def _rows(self, paths: list[str]) -> Iterator[list[Any]]:
        reasons, labels = dict(self.skipped), self.labels
        position = {path: at for at, path in enumerate(self.paths)}
        for path in paths:
            if path in reasons:
                yield [path, *[None] * (len(self._columns()) - 2), reasons[path]]
                continue
            at = position[path]
            shares = self.probabilities[at].astype(float).round(6).tolist()
            unfamiliar = None if self.unfamiliar is None else bool(self.unfamiliar[at])
            sets = [] if self.sets is None else ["|".join(compress(self.classes, self.sets[at]))]
            confidence = shares[self.chosen[at]]
            yield [path, labels[at], confidence, *shares, self.calibrated, *sets, unfamiliar, None]
