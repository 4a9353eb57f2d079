"""`export`: a copy that names no person and no machine."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from featcache.atomic import write_text
from featcache.errors import FeatcacheError, name_some
from featcache.outputs import check_outputs
from featcache.records import EMBEDDING, CacheHeader, ViewInfo, block_number, layers_of
from featcache.sources.datasets.manifests import is_public
from featcache.store.cache import Cache
from featcache.store.patients import coded_groups
from featcache.store.rewrite import rewrite
from featcache.table.table import Skipped
from featcache.textfiles import csv_text

log = logging.getLogger(__name__)


def export(
    cache: str | os.PathLike[str],
    output: str | Path,
    *,
    model: str | int | None = None,
    layers: Sequence[int] | None = None,
    views: bool = True,
    name: str | None = None,
    key: str | Path | None = None,
    overwrite: bool = False,
) -> Path:
    """Copy a cache with its paths and groups replaced by codes.

    Args:
        cache: The cache to copy.
        output: The copy to write.
        model: Of several encoders, the one to keep: its name, or its place counted from 1.
        layers: The numbers of the blocks to keep: None for all, empty for the embedding alone.
        views: Whether to keep the views.
        name: The data set's name in the copy. By default it is the output's.
        key: A CSV to write for yourself, which maps the codes back.
        overwrite: Replace an earlier export or key of that name.
    """
    target = Path(output)
    check_outputs({"cache": target, "key": key}, [cache], overwrite=overwrite)
    for path in [target, Path(key)] if key else [target]:
        if path.exists() and not overwrite:
            raise FeatcacheError(f"{path} exists. Choose another name, or pass `overwrite`.")
    with Cache(cache) as opened:
        original = opened.images
        groups, group_key = coded_groups(opened, original)
        codes = np.array([f"image-{n:07d}" for n in range(1, len(original) + 1)], object)
        coded = replace(original, path=codes, group=groups)
        skipped = [
            Skipped(f"skipped-{number}", file.reason.partition(":")[0])
            for number, file in enumerate(opened.skipped, 1)
        ]
        own_name = opened.header.dataset.name
        default_name = own_name if is_public(own_name) else target.stem
        header = opened.header if model is None else _with_one_encoder(opened, str(model))
        header = _shared_header(header, opened.path, layers, views, name or default_name, group_key)
        prompts = {set_name: opened.prompts(set_name) for set_name in header.prompts}
        rewrite(opened, target, header, coded, skipped, prompts)
    if key:
        rows = zip(coded.path, original.path, coded.group, original.group, strict=True)
        write_text(
            Path(key), csv_text([("code", "path", "group_code", "group"), *rows]), private=True
        )
    log.info(
        f"{target} keeps the class labels, the prompts, each file's SHA-256 and the name "
        f"{header.dataset.name!r}. Embeddings of patients' images are still patient data."
    )
    return target


def _with_one_encoder(cache: Cache, wanted: str) -> CacheHeader:
    encoders = cache.header.encoders
    found = [
        encoder
        for place, encoder in enumerate(encoders, 1)
        if wanted in (str(place), encoder.name, encoder.name.removeprefix("hf-hub:"))
    ]
    if len(found) != 1:
        listed = ", ".join(f"{place} ({e.name})" for place, e in enumerate(encoders, 1))
        raise FeatcacheError(f"`model={wanted}`: the encoders of {cache.path} are {listed}.")
    changes: dict[str, object] = {"more_encoders": []}
    if found[0] is not encoders[0]:  # the prompts and the head are the first encoder's
        alone = found[0].model_copy(update={"has_text": False, "head_eps": None})
        changes |= {"encoder": alone, "prompts": {}}
    return cache.header.model_copy(update=changes)


def _shared_header(
    header: CacheHeader,
    path: object,
    layers: Sequence[int] | None,
    views: bool,
    name: str,
    group_key: str,
) -> CacheHeader:
    stored = layers_of(header.encoders)
    blocks = {block_number(layer) for layer in stored if not layer.endswith(EMBEDDING)}
    if unknown := set(layers or ()) - blocks:
        raise FeatcacheError(
            f"{path} has no block {name_some(sorted(unknown))}. `info()` lists them."
        )

    def is_kept(layer: str) -> bool:
        return layers is None or layer == EMBEDDING or block_number(layer) in layers

    encoders = [
        encoder.to_share().model_copy(
            update={
                "taps": {layer: width for layer, width in encoder.taps.items() if is_kept(layer)}
            }
        )
        for encoder in header.encoders
    ]
    changes = {"name": name, "source": None, "group_key": group_key}
    return CacheHeader(
        dataset=header.dataset.model_copy(update=changes),
        encoder=encoders[0],
        more_encoders=encoders[1:],
        views=header.views if views else ViewInfo(),
        prompts={
            set_name: info.model_copy(update={"written_by": _without_author(info.written_by)})
            for set_name, info in header.prompts.items()
        },
        provenance=[
            run.model_copy(
                update={"device": run.device if run.device in ("cpu", "mps") else "cuda"}
            )
            for run in header.provenance
        ],
    )


def _without_author(written_by: str) -> str:
    return "model-written" if "model-written" in written_by else ""
