"""Any method that needs only cached features, as a scikit-learn classifier."""

import os
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, check_is_fitted, validate_data

from adapters.episodes.dataset import Dataset
from adapters.episodes.draws import NO_ROWS, Episode
from adapters.episodes.features import Features
from adapters.episodes.task import Prompts, Task
from adapters.methods.calibration import fit_calibrated
from adapters.methods.registry import MethodArgument, choose_one
from adapters.scores.logits import log_probabilities
from featcache import Cache, internal
from featcache.internal import EMBEDDING, name_some

CPU = torch.device("cpu")


class FewShotClassifier(ClassifierMixin, BaseEstimator):
    """A few-shot method for `Pipeline`, `GridSearchCV` and the rest. Classes count alike.

    Args:
        method: A name from `list_methods()`, `name+option=value`, a class or an instance.
        like: A cache, or its path, whose `arrays()` X is laid out like. It supplies the layers'
            columns and each label's text. Without it, X is any embedding, and the method must be
            one that needs no text: layer-ridge or the linear probe.
        settings: The method's options, such as `{"beta": 5}`.
        random_state: The seed of a method that trains.

    Attributes:
        classes_: The labels, sorted, in the order of `predict_proba`'s columns.
        adapter_: The fitted method.
    """

    layers_: dict[str, slice]
    __metadata_request__fit = {"groups": True}

    def __init__(
        self,
        method: MethodArgument = "layer-ridge",
        *,
        like: str | os.PathLike[str] | None = None,
        settings: dict[str, Any] | None = None,
        random_state: int = 0,
    ) -> None:
        self.method = method
        self.like = like
        self.settings = settings
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Fit the method.

        Args:
            X: [images, width].
            y: The labels. With `like`, they are its labels, or their `LabelEncoder` codes.
            groups: Each image's patient or scene, which the method holds out whole when it tunes.
                By default, rows of X that are in `like` have the groups that they have there.
        """
        rows, y = validate_data(self, X, y, dtype=np.float32)
        check_classification_targets(y)
        check_consistent_length(y, groups)
        self.classes_, labels = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError("y has only one class, and a classifier needs two.")
        choice = choose_one(self.method, {})
        choice = replace(choice, options={**(self.settings or {}), **choice.options})
        needs = choice.kind.needs
        if needs.live_encoder:
            raise ValueError(f"{choice.label} runs the encoder, so arrays are not enough for it.")

        context, defaults = self._context(choice.name, rows.shape[1])
        if needs.text and not context["prompts"].sets:
            raise ValueError(f"{choice.label} needs text. Pass a cache that has some as `like`.")
        if not needs.all_encoders:
            self.layers_ = {
                name: at
                for name, at in self.layers_.items()
                if not internal.Layer.named(name).encoder
            }
        self.adapter_ = choice.create(defaults)
        if need := self.adapter_.lacks(int(np.bincount(labels).min()), 0):
            raise ValueError(f"{choice.label} needs {need}.")
        groups = self._groups_in_cache(rows) if groups is None else groups
        numbers = np.unique(groups, return_inverse=True)[1]
        support = self._features(rows), torch.from_numpy(labels), torch.from_numpy(numbers)
        with internal.exact_float32():
            fit_calibrated(self.adapter_, Task(*support, seed=self.random_state, **context))
        return self

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """[images, classes]."""
        check_is_fitted(self)
        features = self._features(validate_data(self, X, dtype=np.float32, reset=False))
        with internal.exact_float32():
            return log_probabilities(self.adapter_, features, len(self.classes_)).exp().numpy()

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The likeliest label of each image."""
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]

    def _context(self, method: str, width: int) -> tuple[dict[str, Any], dict[str, Any]]:
        """Sets `layers_`. Returns what `like` adds to a task, and its settings for the method."""
        if self.like is None:
            self.layers_ = {EMBEDDING: slice(0, width)}
            return {"prompts": Prompts(list(map(str, self.classes_)), {}, 100.0)}, {}
        with Cache(self.like) as cache:
            ends = np.cumsum(list(cache.taps.values())).tolist()
            if ends[-1] != width:
                raise ValueError(f"X has {width} columns, and {cache.path}'s layers {ends[-1]}.")
            self.layers_ = dict(zip(cache.taps, map(slice, [0, *ends], ends), strict=False))
            dataset = Dataset(cache, CPU, classes=self._class_names(cache))
            settings = dataset.settings(method, Episode(0, 0, NO_ROWS, NO_ROWS, NO_ROWS, NO_ROWS))
            context = {"prompts": dataset.prompts, "modality": dataset.info.modality}
            return context | {"head": dataset.head}, settings

    def _groups_in_cache(self, rows: np.ndarray) -> np.ndarray:
        """Each row's unit in `like`, found by its embedding. Any other row is a unit of its own.

        `cross_val_score(groups=...)` hands the groups to the splitter alone, and not to `fit`.
        """
        if self.like is None:
            return np.arange(len(rows))
        with Cache(self.like) as cache:
            stored = (row.astype(np.float32).tobytes() for row in cache.features(EMBEDDING))
            unit_of = dict(zip(map(hash, stored), cache.images.units(), strict=True))
        given = (hash(row.tobytes()) for row in rows[:, self.layers_[EMBEDDING]])
        return np.array([unit_of.get(key, -1 - at) for at, key in enumerate(given)])

    def _class_names(self, cache: Cache) -> list[str]:
        """The cache's label for each of `classes_`. Its text would mislead under a wrong one."""
        readings = []
        if set(names := list(map(str, self.classes_))) <= set(cache.classes):
            readings.append(names)
        # cross_val_predict, and every stacking or voting classifier, fits on such codes.
        in_order = sorted(set(cache.label_names()) - {""})
        if self.classes_.dtype.kind in "iu" and set(self.classes_) <= set(range(len(in_order))):
            readings.append([in_order[code] for code in self.classes_])
        if not readings:
            unknown = [name for name in names if name not in cache.classes]
            raise ValueError(
                f"{cache.path} has no class {name_some(unknown)}, and so no text for it."
            )
        if readings[0] != readings[-1]:
            raise ValueError(f"y could be {cache.path}'s labels or their codes. Give them as text.")
        return readings[0]

    def _features(self, rows: np.ndarray) -> Features:
        return Features.of({name: torch.tensor(rows[:, at]) for name, at in self.layers_.items()})
