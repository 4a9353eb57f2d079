"""What a model keeps of its training images, so that it is never scored on them. It holds no name."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from featcache.errors import FeatcacheError
from featcache.store.cache import Cache
from featcache.store.patients import coded_groups
from featcache.table.table import Table, member

NEARLY_ALL = 0.9


class Trace(NamedTuple):
    """uint8 [images, bytes] each. The patients are codes, as in an export, under the named key."""

    sha256: np.ndarray
    fingerprint: np.ndarray
    patient: np.ndarray
    group_key: np.ndarray

    @classmethod
    def of(cls, cache: Cache, images: Table) -> "Trace":
        groups, key = coded_groups(cache, images)
        return cls(
            _as_bytes(images.sha256), images.fingerprint, _as_bytes(groups), _as_bytes([key])
        )

    def is_from(self, images: Table) -> bool:
        """Whether those are the images of the cache that the model was fitted on."""
        found = member(_as_texts(self.sha256), images.sha256)
        return bool(found.sum() >= NEARLY_ALL * len(found))

    def overlapping(self, cache: Cache, images: Table, separate_patients: bool) -> np.ndarray:
        """Mask of the `images` of `cache` that share a picture or a patient with the training."""
        hashes, patients = _as_texts(self.sha256), _as_texts(self.patient)
        groups, key = coded_groups(cache, images)
        blank = np.full(len(hashes), "", object)
        keys_differ = any(patients) and any(groups) and key != _as_texts(self.group_key)[0]
        if keys_differ and not separate_patients and not self.is_from(images):
            raise FeatcacheError(
                f"The model's patients were coded on another machine, so those of {cache.path} cannot "
                "be compared with them. If they are different people, pass `separate_patients`."
            )
        # In its own cache, the training images themselves say who the patients are.
        patients = blank if keys_differ or separate_patients else patients
        trained = Table.of(blank, group=patients).with_hashes(hashes, self.fingerprint)
        return replace(images, group=groups).overlapping_other(trained)


def _as_bytes(texts: np.ndarray | list[str]) -> np.ndarray:
    encoded = np.array([text.encode() for text in texts], "S")
    return encoded.view(np.uint8).reshape(len(encoded), encoded.itemsize)


def _as_texts(rows: np.ndarray) -> np.ndarray:
    return np.array([bytes(row).rstrip(b"\0").decode(errors="replace") for row in rows], object)
