"""`merge`. The result has every image and every encoder, so each pair must be in some cache."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from featcache.catalogue.census import take_census
from featcache.errors import FeatcacheError, name_some
from featcache.layers import name_in_cache
from featcache.limits import MAX_CLASSES, MAX_IMAGES, AnyPath, listed, refuse_past
from featcache.outputs import check_outputs
from featcache.records import (
    CacheHeader,
    ClassName,
    DatasetInfo,
    EncoderInfo,
    ViewInfo,
    with_shared_pixel_version,
)
from featcache.sharing.merging.prompts import joined_prompts
from featcache.sharing.merging.tables import image_tables, joined_table
from featcache.sharing.outputs import claim
from featcache.store.cache import Cache, ViewIndex
from featcache.store.contents import Contents, Copy, copied, write_cache
from featcache.table.spelling import loosely
from featcache.table.table import NO_ROW, Table, rows_of

log = logging.getLogger(__name__)


def merge(
    caches: Sequence[AnyPath],
    output: AnyPath,
    *,
    name: str | None = None,
    separate_patients: bool = False,
    overwrite: bool = False,
) -> Cache:
    """Join caches: more images under one encoder, or more encoders over the same images.

    Args:
        caches: Two or more caches, or their paths.
        output: The cache to write.
        name: The data set's name. By default the one that the caches share, or else the output's.
        separate_patients: The caches' patients are different people, even where their ids match.
        overwrite: Replace a cache of that name.

    Returns:
        The merged cache, open.
    """
    paths, target = listed(caches), Path(output)
    if len({Path(path).resolve() for path in paths}) < max(len(paths), 2):
        raise FeatcacheError("Name at least two caches, and each only once.")
    check_outputs({"cache": target}, paths, overwrite=overwrite)
    is_still_ours = claim([target], overwrite)
    with ExitStack() as stack:
        opened = [stack.enter_context(Cache(path)) for path in paths]
        contents, copies = _merged(opened, target, name, separate_patients)
        write_cache(target, contents, copied(copies), still_wanted=is_still_ours)
    census = take_census(contents.images, contents.header.dataset.classes, contents.skipped)
    for finding in census.findings():
        log.warning(finding)
    return Cache(target)


class _Share(NamedTuple):
    """Rows of one cache, under its encoder at `position`, and where they go in the merged cache."""

    cache: Cache
    position: int
    rows: np.ndarray
    merged_rows: np.ndarray


@dataclass
class _Encoder:
    """One encoder of the merged cache, with the layers that all of its `shares` have."""

    info: EncoderInfo
    shares: list[_Share]


def _merged(
    caches: list[Cache], target: Path, name: str | None, separate_patients: bool
) -> tuple[Contents, list[Copy]]:
    classes, tables = _classes(caches, target), image_tables(caches)
    labels = [each.label for each in classes]
    images, group_key = joined_table(caches, tables, labels, separate_patients)
    refuse_past(MAX_IMAGES, len(images), "images", target)
    encoders = [_gather(info, caches, tables, images) for info in _encoders(caches)]

    first = encoders[0].info
    leading = [
        c for c in caches if c.header.encoder.identity.unversioned == first.identity.unversioned
    ]
    prompt_infos, prompts = joined_prompts([c for c in leading if c.header.prompts], labels)
    view_info, views = _views(caches, encoders, len(images))
    runs = [run for cache in caches for run in cache.header.provenance]
    header = CacheHeader(
        dataset=_dataset(caches, classes, group_key, name, target),
        encoder=first,
        more_encoders=[encoder.info for encoder in encoders[1:]],
        views=view_info,
        prompts=prompt_infos,
        provenance=list({run.model_dump_json(): run for run in runs}.values()),
    )
    merged_paths = set(images.path)
    skipped = [file for cache in caches for file in cache.skipped if file.path not in merged_paths]
    skipped = list(dict.fromkeys(skipped))
    copies = [
        copy
        for position, encoder in enumerate(encoders)
        for share in encoder.shares
        for copy in _copies(share, encoder.info, position, views)
    ]
    targets = {column: texts for c in reversed(leading) for column, texts in c.targets.items()}
    return Contents(header, images, skipped, views, prompts, leading[0].head(), targets), copies


def _classes(caches: list[Cache], target: Path) -> list[ClassName]:
    by_label: dict[str, ClassName] = {}
    for cache in caches:
        for each in cache.header.dataset.classes:
            by_label.setdefault(each.label, each)
    refuse_past(MAX_CLASSES, len(by_label), "classes", target)
    _refuse_two_spellings(caches)
    return list(by_label.values())


def _refuse_two_spellings(caches: list[Cache]) -> None:
    """`Normal` in one cache and `normal` in another is usually one class. One cache may have both."""
    spellings: dict[str, tuple[Cache, str]] = {}
    for cache in sorted(caches, key=lambda cache: -len(cache.classes)):
        for label in cache.classes:
            first, known = spellings.setdefault(loosely(label), (cache, label))
            if label != known and label not in first.classes:
                raise FeatcacheError(
                    f"The labels {known!r} of {first.path} and {label!r} of {cache.path} differ only "
                    "in case or spacing. Spell them alike in the folders or tables, or tell them "
                    "apart, and `extract()` again, which encodes nothing."
                )


def _encoders(caches: list[Cache]) -> list[EncoderInfo]:
    """Each once, in the order given. But the prompts belong to the first, so one with text leads."""
    leading = sorted((cache.header.encoder for cache in caches), key=lambda e: not e.has_text)
    distinct: list[EncoderInfo] = []
    every = [leading[0], *(info for cache in caches for info in cache.header.encoders)]
    for info in (with_shared_pixel_version(info, every) for info in every):
        if all(info.identity != known.identity for known in distinct):
            distinct.append(info)
    for other in distinct[1:]:
        # `predict` decodes an image once for all the encoders.
        if other.identity.pixels != distinct[0].identity.pixels:
            raise FeatcacheError(
                "The caches were extracted with different `bands`, `range` or `window`."
            )
    return distinct


def _gather(info: EncoderInfo, caches: list[Cache], tables: list[Table], images: Table) -> _Encoder:
    """Takes each image's features under this encoder from the first cache that has them."""
    shares, wanted, layers = [], np.ones(len(images), bool), info.taps
    for cache, table in zip(caches, tables, strict=True):
        identities = [own.identity.unversioned for own in cache.header.encoders]
        if info.identity.unversioned not in identities:
            continue
        rows = rows_of(images.sha256, table.sha256)
        if len(given := np.flatnonzero(wanted & (rows != NO_ROW))):
            position = identities.index(info.identity.unversioned)
            shares.append(_Share(cache, position, rows[given], given))
            own_layers = cache.header.encoders[position].taps
            layers = {layer: width for layer, width in layers.items() if layer in own_layers}
            wanted[given] = False
    if wanted.any():
        raise _lacking(info, caches, list(images.path[wanted]))
    if layers != info.taps:
        log.warning(f"Keeping the {len(layers)} layers of {info.name} that every cache has.")
    return _Encoder(info.model_copy(update={"taps": layers}), shares)


def _lacking(info: EncoderInfo, caches: list[Cache], paths: list[str]) -> FeatcacheError:
    others = [
        own
        for cache in caches
        for own in cache.header.encoders
        if own.identity.unversioned != info.identity.unversioned
    ]
    nearest = min(others, key=lambda other: other.name != info.name)
    cause = f" ({nearest.identity.differences(info.identity)})" if nearest.name == info.name else ""
    return FeatcacheError(
        f"The caches have different encoders{cause}, and no cache has {info.name}'s features of "
        f"{len(paths):,} images ({name_some(paths, 3)}). Every image needs every encoder: add it "
        "with `extract()`, or keep just one with `export()`."
    )


def _views(caches: list[Cache], encoders: list[_Encoder], size: int) -> tuple[ViewInfo, ViewIndex]:
    infos = [cache.header.views for cache in caches]
    if any(info != infos[0] for info in infos):
        log.warning("Leaving out the views, which the caches made differently.")
        return ViewInfo(), ViewIndex.of(np.zeros(size, np.int64))
    counts = np.zeros((len(encoders), size), np.int64)
    for own, encoder in zip(counts, encoders, strict=True):
        for share in encoder.shares:
            own[share.merged_rows] = share.cache.view_counts[share.rows]
    return infos[0], ViewIndex.of(counts.min(0))


def _dataset(
    caches: list[Cache], classes: list[ClassName], group_key: str, name: str | None, target: Path
) -> DatasetInfo:
    """Keeps what all the caches say alike."""
    described = [cache.header.dataset.model_dump(exclude={"source", "layout"}) for cache in caches]
    alike = {
        key: value for key, value in described[0].items() if all(d[key] == value for d in described)
    }
    own = {"name": name or alike.get("name", target.stem), "classes": classes}
    return DatasetInfo.model_validate(alike | own | {"group_key": group_key})


def _copies(share: _Share, info: EncoderInfo, position: int, views: ViewIndex) -> list[Copy]:
    cache, rows, merged_rows = share.cache, share.rows, share.merged_rows
    merged_views = np.flatnonzero(np.isin(views.image, merged_rows))
    images_of_views = rows[np.searchsorted(merged_rows, views.image[merged_views])]
    own_views = (
        np.searchsorted(cache.view_index.image, images_of_views) + views.number[merged_views]
    )
    copies = []
    for layer in info.taps:
        old, new = name_in_cache(layer, share.position), name_in_cache(layer, position)
        copies.append(Copy(cache, f"visual/{old}", rows, f"visual/{new}", merged_rows))
        copies.append(Copy(cache, f"views/{old}", own_views, f"views/{new}", merged_views))
    return copies
