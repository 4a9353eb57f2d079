"""What a model keeps of its training images, so that it is never scored on them. It holds no name."""

from typing import NamedTuple

import numpy as np

from featcache.errors import FeatcacheError
from featcache.store.cache import Cache
from featcache.store.patients import coded_groups, namesakes, own_ids
from featcache.table.spelling import site_and_id
from featcache.table.table import NO_ROW, Table, member, rows_of, texts

NEARLY_ALL = 0.9
NO_TEXT = np.zeros((1, 1), np.uint8)


class Trace(NamedTuple):
    """Some images of a cache. Each field is uint8 [rows, bytes], as a model's file stores it.

    Attributes:
        patient: Codes, as in an export, under the key that `group_key` names.
        regrouped: If a `labels` table changed the cache's groups, the digest of the cache's images.
    """

    sha256: np.ndarray
    fingerprint: np.ndarray
    patient: np.ndarray
    group_key: np.ndarray
    regrouped: np.ndarray = NO_TEXT

    @classmethod
    def of(cls, cache: Cache, images: Table) -> "Trace":
        """Of just those images."""
        groups, key = coded_groups(cache, images)
        return cls(
            _as_bytes(images.sha256), images.fingerprint, _as_bytes(groups), _as_bytes([key])
        )

    @classmethod
    def of_training(cls, cache: Cache, images: Table, rows: np.ndarray) -> "Trace":
        """Of the whole units of those `rows`. `images` has all of the cache's rows."""
        trained_on = np.isin(np.arange(len(images)), rows)
        trace = cls.of(cache, images.take(images.overlapping(trained_on)))
        if np.array_equal(images.patient, cache.images.patient):
            return trace
        return trace._replace(regrouped=_as_bytes([images.digest]))

    def holds(self, images: Table) -> np.ndarray:
        """Mask of the `images` whose very files are in the trace."""
        return member(images.sha256, _as_texts(self.sha256))

    def is_from(self, images: Table) -> bool:
        """Whether those are the images of the cache that the trace was taken from."""
        found = member(_as_texts(self.sha256), images.sha256)
        return bool(len(found) and found.mean() >= NEARLY_ALL)

    def overlapping(self, cache: Cache, images: Table, separate_patients: bool) -> np.ndarray:
        """Mask of the `images` of `cache` that share a unit with the trace's.

        Where it cannot tell, it raises an error that says what to pass.
        """
        hashes = _as_texts(self.sha256)
        trained = Table.of(hashes, group=_as_texts(self.patient))
        trained = trained.with_hashes(hashes, self.fingerprint)
        if separate_patients:
            return images.overlapping_other(trained.without(["group"]))
        groups, key = coded_groups(cache, images)
        coded = images.with_cells(group=groups)
        same_key = key == _as_texts(self.group_key)[0]
        # Among the very images of the fit, the trace lists every one of a training patient.
        if _as_texts(self.regrouped)[0] != images.digest:
            self._require_the_groups_of_the_fit(trained, coded, same_key, cache)
            _require_comparable(trained, coded, same_key, cache)
        return coded.overlapping_other(trained if same_key else trained.without(["group"]))

    def _require_the_groups_of_the_fit(
        self, trained: Table, images: Table, same_key: bool, cache: Cache
    ) -> None:
        """Without them, another image of a training patient would pass for a stranger's."""
        named = trained.take(trained.patient != "")
        rows = rows_of(named.sha256, images.sha256)
        found, rows = named.take(rows != NO_ROW), rows[rows != NO_ROW]
        units_now = set(zip(found.patient, images.units()[rows], strict=True))
        is_parted = len(units_now) > len(set(found.patient))
        if self.regrouped.any():
            now = zip(images.sha256, own_ids(images), strict=True)
            same_names = member(zip(found.sha256, own_ids(found), strict=True), now).all()
            no_table_now = np.array_equal(images.patient, coded_groups(cache, cache.images)[0])
            has_gaps = no_table_now and (images.patient[images.labelled] == "").any()
            are_lacking = has_gaps or is_parted or (same_key and not same_names)
        else:  # a model of format 2 does not say where its groups came from
            has_no_groups = len(named) > 0 and not any(images.patient)
            are_lacking = self.is_from(images) and (has_no_groups or is_parted)
        if are_lacking:
            raise FeatcacheError(
                f"The model was fitted with groups that {cache.path} lacks, so its training patients "
                "cannot be kept out. Give the same table with `labels`. If none of them has a further "
                "image there, pass `separate_patients`."
            )


def _require_comparable(trained: Table, images: Table, same_key: bool, cache: Cache) -> None:
    """Each training patient must be known here by name, or else by one of their pictures."""
    if same_key:
        if len(unclear := namesakes(images, trained)):
            own_id = own_ids(images)[unclear[0]]
            site, _ = site_and_id(trained.patient[own_ids(trained) == own_id][0])
            way = f"write {site!r} before the id, as the group in a table of `labels`"
            if not site:
                way = "evaluate on each site's own cache, from before the merge"
            raise FeatcacheError(
                f"Cannot tell whether the patient of {images.path[unclear[0]]!r} in {cache.path} is "
                "the training patient who has that id, since one of the caches holds several sites. "
                f"If no patient is in both, pass `separate_patients`. If this one is, {way}."
            )
        return
    recognised = trained.patient[member(trained.sha256, images.sha256[images.patient != ""])]
    if any(images.patient) and set(trained.patient) - {"", *recognised}:
        raise FeatcacheError(
            f"The model's patients were coded on another machine, so those of {cache.path} cannot "
            "be compared with them. If they are different people, pass `separate_patients`."
        )


def _as_bytes(cells: np.ndarray | list[str]) -> np.ndarray:
    encoded = np.array([text.encode() for text in cells], "S")
    return encoded.view(np.uint8).reshape(len(encoded), encoded.itemsize)


def _as_texts(rows: np.ndarray) -> np.ndarray:
    return texts(bytes(row).rstrip(b"\0").decode(errors="replace") for row in rows)
