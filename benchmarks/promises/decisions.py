"""Whether thresholds and sets keep their promises on new patients, from `fit` to `predict`."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np

import adapters
import featcache

WIDTH, NEW_PATIENTS = 32, 300
SENSITIVITY, COVERAGE = 0.95, 0.9


@dataclass(frozen=True)
class Setting:
    """A training set. The first class is the one with the threshold.

    Attributes:
        patients: Of each class.
        images: Of each patient. Under "uneven" it is 1 to 30, and the easy patients have the most.
        correlation: Between the features of one patient's images.
    """

    patients: tuple[int, ...]
    images: int | str
    correlation: float
    method: str = "layer-ridge"

    def caches(self, folder: Path, seed: int) -> tuple[featcache.Cache, featcache.Cache]:
        """The training images; and one image of each of many new patients."""
        generator = np.random.default_rng(seed)
        new = (NEW_PATIENTS,) * len(self.patients)
        return (
            self._cache(folder / "training.h5", self.patients, self.images, generator),
            self._cache(folder / "new.h5", new, 1, generator),
        )

    def _cache(self, path, patients, images, generator) -> featcache.Cache:
        class_of = np.repeat(np.arange(len(patients)), patients)
        of_patient = generator.normal(size=(len(class_of), WIDTH))
        clearness = of_patient[np.arange(len(class_of)), class_of]
        uneven = np.exp(1 + 1.5 * clearness).clip(1, 30).astype(int)
        units = np.repeat(np.arange(len(class_of)), uneven if images == "uneven" else images)
        of_image = generator.normal(size=(len(units), WIDTH))
        noise = self.correlation**0.5 * of_patient[units] + (1 - self.correlation) ** 0.5 * of_image
        features = 3 + 2 * np.eye(WIDTH)[class_of[units]] + noise
        return featcache.from_arrays(path, features, labels=class_of[units], groups=units)


def settings() -> Iterator[Setting]:
    images = [(1, 0.0), (10, 0.3), (10, 0.9), ("uneven", 0.7)]
    for patients, (size, correlation) in product([(19, 19), (20, 100), (60, 20, 20)], images):
        yield Setting(patients, size, correlation)
    yield Setting((20, 60), 10, 0.9, "linear-probe")


def kept(setting: Setting, trials: int) -> dict[str, float]:
    """The first class's sensitivity and the worst class's coverage, as means over training sets."""
    found, covered = [], []
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(trials):
            training, new = setting.caches(Path(folder), seed)
            with training, new:
                model = adapters.fit(
                    training, method=setting.method, sensitivity={"0": SENSITIVITY}
                )
                true = new.images.label
                found.append(np.mean(model.predict(new).chosen[true == 0] == 0))
                # The threshold's label is always in the set, which would flatter that class.
                model.description = model.description.model_copy(update={"threshold": None})
                sets = model.predict(new, coverage=COVERAGE).sets
            covered.append(np.bincount(true, sets[np.arange(len(true)), true]) / NEW_PATIENTS)
    return {
        "sensitivity": np.mean(found),
        "its 5th percentile": np.percentile(found, 5),
        "coverage": np.mean(covered, 0).min(),
    }
