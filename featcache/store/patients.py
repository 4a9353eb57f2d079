"""Compares patients across caches, whose ids may be codes or carry the mark of a site.

An export's codes hide names and still match from one export to the next. Patient numbers are easy
to try one by one, so a code is keyed by a secret that stays at home. A site's mark is what
`merge(separate_patients=True)` puts before each cache's ids.
"""

import hashlib
import hmac
import re
from collections.abc import Sequence
from itertools import permutations

import numpy as np

from featcache import home
from featcache.errors import FeatcacheError, name_some
from featcache.store.cache import Cache
from featcache.table.spelling import site_and_id
from featcache.table.table import Table, member, texts

CODE = re.compile(r"group-([0-9a-f]{20}|[0-9a-f]{12}-\d+)")  # the second kind is format 1's


def coded_groups(cache: Cache, images: Table) -> tuple[np.ndarray, str]:
    """The groups of `images`, which are `cache`'s, as codes; and a name for the key behind them."""
    their_key = key_of(cache, images)
    named = {patient for patient in images.patient if patient and not _is_code(patient)}
    if not named:
        return images.patient, their_key
    secret = home.group_key()
    our_key = hashlib.sha256(secret).hexdigest()[:16]
    if their_key not in ("", our_key):
        raise FeatcacheError(
            f"The patients of {cache.path} were coded on another machine, so featcache cannot tell "
            f"which of them {min(named)!r} is. Give every image a group, or use the cache's codes."
        )
    codes = {patient: patient for patient in set(images.patient)}
    for patient in named:
        site, own_id = site_and_id(patient)
        codes[patient] = (
            f"{site}group-{hmac.new(secret, own_id.encode(), 'sha256').hexdigest()[:20]}"
        )
    return texts(codes[patient] for patient in images.patient), our_key


def key_of(cache: Cache, images: Table) -> str:
    """The name of the key that coded the groups. Empty if they are as the user named them."""
    codes = list(filter(_is_code, set(images.patient)))
    if not codes:
        return ""
    # Codes with no known key mean nothing outside their own export.
    return cache.header.dataset.group_key or f"none, as in {min(codes)}"


def in_own_naming(cache: Cache, images: Table) -> Table:
    """`images` has groups from a user's table. Give them the codes and sites that `cache` uses."""
    stored = cache.images
    if key_of(cache, images):
        images = images.with_cells(group=coded_groups(cache, images)[0])
    if not any(_sites(images)) and not any(_sites(stored)):
        return images
    is_unchanged = images.patient == own_ids(stored)
    images = images.with_cells(group=np.where(is_unchanged, stored.group, images.group))
    has_site = _sites(images) != ""
    unclear = np.flatnonzero(~has_site & member(images.patient, own_ids(images)[has_site]))
    if len(unclear):
        patient = images.patient[unclear[0]]
        others = sorted(set(images.group[has_site & (own_ids(images) == patient)]))
        raise FeatcacheError(
            f"{cache.path}: cannot tell whether the patient of {images.path[unclear[0]]!r} is "
            f"{name_some(others)}. In the table of `labels`, write that name, or a new one."
        )
    return images


def comparable_groups(
    caches: Sequence[Cache], tables: Sequence[Table], separate_patients: bool
) -> tuple[list[np.ndarray], str]:
    """Each table's groups, equal only for the same patient; and the name of any key behind them."""
    groups, keys = [table.group for table in tables], []
    if any(map(key_of, caches, tables)):
        coded = list(map(coded_groups, caches, tables))
        groups, keys = [codes for codes, _ in coded], sorted({key for _, key in coded if key})
    tables = [table.with_cells(group=own) for table, own in zip(tables, groups, strict=True)]
    if separate_patients:
        return list(map(_with_site, tables)), " and ".join(keys)
    if len(keys) > 1:
        raise FeatcacheError(
            f"The patients of {name_some(cache.path for cache in caches)} cannot be compared: they "
            "were coded on different machines, or by featcache 0.1. Export them on one machine or, "
            "if they have no patient in common, pass `separate_patients`."
        )
    for (cache, ours), (other, theirs) in permutations(zip(caches, tables, strict=True), 2):
        if len(unclear := namesakes(ours, theirs)):
            raise FeatcacheError(
                f"Cannot tell whether the patient of {ours.path[unclear[0]]!r} in {cache.path} is the "
                f"one with that id in {other.path}, since one of them holds several sites. If they "
                "have no patient in common, pass `separate_patients`. Otherwise join each site's own "
                "caches first."
            )
    return groups, "".join(keys)


def shared_images(
    cache: Cache, images: Table, other: Cache, others: Table, separate_patients: bool
) -> np.ndarray:
    """Mask of the `images` of `cache` that share a unit with `others` of `other`."""
    (ours, theirs), _ = comparable_groups([cache, other], [images, others], separate_patients)
    return images.with_cells(group=ours).overlapping_other(others.with_cells(group=theirs))


def namesakes(ours: Table, theirs: Table) -> np.ndarray:
    """Our rows whose patient may or may not be one of theirs: the id is equal, and the site is not.

    A picture that both tables hold settles who a patient is.
    """
    if not any(_sites(ours)) and not any(_sites(theirs)):
        return np.empty(0, np.int64)
    our_ids, their_ids = own_ids(ours), own_ids(theirs)
    is_held = member(
        zip(theirs.sha256, their_ids, strict=True), zip(ours.sha256, our_ids, strict=True)
    )
    unsettled = set(their_ids[~member(theirs.patient, theirs.patient[is_held])]) - {""}
    return np.flatnonzero(member(our_ids, unsettled) & ~ours.overlapping_other(theirs))


def own_ids(table: Table) -> np.ndarray:
    """Each row's patient, without the mark of any site."""
    own_id = {patient: site_and_id(patient)[1] for patient in set(table.patient)}
    return texts(own_id[patient] for patient in table.patient)


def _sites(table: Table) -> np.ndarray:
    site = {patient: site_and_id(patient)[0] for patient in set(table.patient)}
    return texts(site[patient] for patient in table.patient)


def _with_site(table: Table) -> np.ndarray:
    """The groups, marked by the table's images. A number would mean another site in the next merge."""
    site = f"cache {table.digest[:8]}/"
    return np.where(table.patient == "", "", site + table.group)


def _is_code(patient: str) -> bool:
    return bool(CODE.fullmatch(site_and_id(patient)[1]))
