"""Codes for patients, which hide their names and still match from one export to the next.

Patient numbers are easy to try one by one, so the code is keyed by a secret that stays at home.
"""

import hashlib
import hmac
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from featcache import home
from featcache.errors import FeatcacheError, name_some
from featcache.store.cache import Cache
from featcache.table.table import Table

FORMAT_1_CODE = re.compile(r"group-[0-9a-f]{12}-\d+")


def coded_groups(cache: Cache, images: Table) -> tuple[np.ndarray, str]:
    """The groups of `images`, which are `cache`'s, as codes; and a name for the key behind them."""
    if key_name := group_key_of(cache):
        return images.group, key_name
    if not any(images.patient):
        return images.patient, ""
    key = home.group_key()
    codes = {
        patient: patient and "group-" + hmac.new(key, patient.encode(), "sha256").hexdigest()[:20]
        for patient in set(images.patient)
    }
    key_name = hashlib.sha256(key).hexdigest()[:16]
    return np.array([codes[patient] for patient in images.patient], object), key_name


def group_key_of(cache: Cache) -> str:
    """Empty if the groups are as the user named them."""
    groups = set(cache.images.group) - {""}
    if not cache.header.dataset.group_key and groups and all(map(FORMAT_1_CODE.fullmatch, groups)):
        return f"none, as in {min(groups)}"  # such codes mean nothing outside their own export
    return cache.header.dataset.group_key


def comparable_groups(
    caches: Sequence[Cache], tables: Sequence[Table], separate_patients: bool
) -> tuple[list[np.ndarray], str]:
    """Each table's groups, equal only for the same patient; and the name of any key behind them."""
    if separate_patients:  # each cache's own groups still hold, so they are only told apart
        return [
            np.array([group and f"cache {number}/{group}" for group in table.group], object)
            for number, table in enumerate(tables, 1)
        ], ""
    grouped = [cache for cache, table in zip(caches, tables, strict=True) if any(table.patient)]
    if not any(map(group_key_of, grouped)):
        return [table.group for table in tables], ""
    coded = list(map(coded_groups, caches, tables))
    keys = {key for groups, key in coded if any(groups)}
    if len(keys) > 1:
        raise FeatcacheError(
            f"The patients of {name_some(cache.path for cache in grouped)} cannot be compared: they "
            "were coded on different machines, or by featcache 0.1. Export them on one machine or, "
            "if they have no patient in common, pass `separate_patients`."
        )
    return [groups for groups, _ in coded], keys.pop()


def shared_images(
    cache: Cache, images: Table, other: Cache, others: Table, separate_patients: bool
) -> np.ndarray:
    """Mask of the `images` of `cache` that share a picture or a patient with `others` of `other`."""
    (ours, theirs), _ = comparable_groups([cache, other], [images, others], separate_patients)
    return replace(images, group=ours).overlapping_other(replace(others, group=theirs))
