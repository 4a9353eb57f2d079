"""Codes for patients, which hide their names and still match from one export to the next.

Patient numbers are easy to try one by one, so the code is keyed by a secret that stays at home.
"""

import hashlib
import hmac
import re
from dataclasses import replace

import numpy as np

from featcache import home
from featcache.catalogue.table import ImageTable
from featcache.errors import FeatcacheError
from featcache.store.cache import Cache

FORMAT_1_CODE = re.compile(r"group-[0-9a-f]{12}-\d+")


def coded_groups(cache: Cache, images: ImageTable) -> tuple[np.ndarray, str]:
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
    return np.array([codes[p] for p in images.patient], object), hashlib.sha256(key).hexdigest()[
        :16
    ]


def group_key_of(cache: Cache) -> str:
    """Empty if the groups are as the user named them."""
    groups = set(cache.images.group) - {""}
    if not cache.header.dataset.group_key and groups and all(map(FORMAT_1_CODE.fullmatch, groups)):
        return f"none, as in {min(groups)}"  # such codes mean nothing outside their own export
    return cache.header.dataset.group_key


def shared_images(
    cache: Cache, images: ImageTable, other: Cache, others: ImageTable, separate_patients: bool
) -> np.ndarray:
    """Mask of the `images` of `cache` that share a picture or a patient with `others` of `other`."""
    if separate_patients:  # each side's own groups still hold, so they are only told apart
        apart = np.array([patient and f"other {patient}" for patient in others.patient], object)
        return images.overlapping_other(replace(others, group=apart))
    both_have_groups = any(images.patient) and any(others.patient)
    if both_have_groups and (group_key_of(cache) or group_key_of(other)):
        ours, our_key = coded_groups(cache, images)
        theirs, their_key = coded_groups(other, others)
        if our_key != their_key:
            raise FeatcacheError(
                f"The patients of {cache.path} and {other.path} cannot be compared: they were coded "
                "on different machines, or by featcache 0.1. Export both on one machine or, if the "
                "two have no patient in common, pass `separate_patients`."
            )
        images, others = replace(images, group=ours), replace(others, group=theirs)
    return images.overlapping_other(others)
