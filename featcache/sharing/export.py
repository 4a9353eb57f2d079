"""`export`: a copy that names no person and no machine."""

import logging
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from featcache.atomic import together, write_text
from featcache.catalogue.columns import require_keepable
from featcache.errors import FeatcacheError, name_some
from featcache.layers import EMBEDDING, Layer
from featcache.outputs import check_outputs
from featcache.records import (
    CacheHeader,
    PromptInfo,
    PromptSetName,
    ViewInfo,
    layers_of,
)
from featcache.sharing.outputs import claim
from featcache.sources.datasets.manifests import is_public
from featcache.store.cache import NO_VIEWS, Cache
from featcache.store.contents import Contents, same_rows, write_cache
from featcache.store.patients import coded_groups
from featcache.table.table import Skipped, Table
from featcache.textfiles import csv_text
from featcache.typed import Names, names_in, numbers_in

log = logging.getLogger(__name__)


def export(
    cache: str | os.PathLike[str],
    output: str | Path,
    *,
    model: str | int | None = None,
    layers: Sequence[int] | str | None = None,
    views: bool = True,
    keep_columns: Names = None,
    name: str | None = None,
    key: str | Path | None = None,
    overwrite: bool = False,
) -> Path:
    """Copy a cache with its paths and groups replaced by codes.

    Args:
        cache: The cache to copy.
        output: The copy to write.
        model: Of several encoders, the one to keep: its name, or its place counted from 1.
        layers: The numbers of the blocks to keep: None for all, and "none" or [] for the
            embedding alone.
        views: Whether to keep the views.
        keep_columns: The descriptive columns to keep. By default none is.
        name: The data set's name in the copy. By default it is the output's.
        key: A CSV to write for yourself, which maps the codes back.
        overwrite: Replace an earlier export or key of that name.
    """
    target = Path(output)
    check_outputs({"cache": target, "key": key}, [cache], overwrite=overwrite)
    is_still_ours = claim([target, Path(key)] if key else [target], overwrite)
    blocks, kept = numbers_in(layers, "layers", int), names_in(keep_columns) or []
    with Cache(cache) as opened, together():
        original = opened.images
        require_keepable(kept, original, opened.path)
        groups, group_key = coded_groups(opened, original)
        coded = original.with_cells(path=_path_codes(original), group=groups)
        coded = coded.without([column for column in coded.columns if column not in kept])
        own_name = opened.header.dataset.name
        default_name = own_name if is_public(own_name) else target.stem
        header = opened.header if model is None else _with_one_encoder(opened, str(model))
        header = _shared_header(header, opened.path, blocks, views, name or default_name, group_key)
        contents = _shared_contents(opened, header, coded, views)
        write_cache(target, contents, same_rows(opened, contents), still_wanted=is_still_ours)
        if key:
            rows = zip(coded.path, original.path, coded.group, original.group, strict=True)
            text = csv_text([("code", "path", "group_code", "group"), *rows])
            write_text(Path(key), text, private=True)
    columns = f" the columns {name_some(kept, 20)}," if kept else ""
    log.info(
        f"{target} keeps the class labels,{columns} the prompts, each file's SHA-256 and the name "
        f"{header.dataset.name!r}. Embeddings of patients' images are still patient data."
    )
    return target


def _path_codes(images: Table) -> np.ndarray:
    """An image's code comes from its hash, so it is the same in every export. Copies are numbered."""
    codes = np.empty(len(images), object)
    copies: Counter[str] = Counter()
    for row in np.argsort(images.path, kind="stable"):
        code = f"image-{images.sha256[row][:16]}"
        copies[code] += 1
        codes[row] = code if copies[code] == 1 else f"{code}-{copies[code]}"
    return codes


def _shared_contents(cache: Cache, header: CacheHeader, images: Table, views: bool) -> Contents:
    skipped = [
        Skipped(f"skipped-{number}", file.reason.partition(":")[0])
        for number, file in enumerate(cache.skipped, 1)
    ]
    targets = {
        column: replace(texts, infos=_without_authors(texts.infos))
        for column, texts in cache.targets.items()
        if column in images.column_names and header.encoder.has_text
    }
    return Contents(
        header,
        images,
        skipped,
        views=cache.view_index if views else NO_VIEWS,
        prompts={name: cache.prompts(name) for name in header.prompts},
        head={} if header.encoder.head_eps is None else cache.head(),
        targets=targets,
    )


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
    stored = map(Layer.named, layers_of(header.encoders))
    blocks = {layer.block for layer in stored if not layer.is_embedding}
    if unknown := set(layers or ()) - blocks:
        raise FeatcacheError(
            f"{path} has no block {name_some(sorted(unknown))}. `info()` lists them."
        )

    def is_kept(layer: str) -> bool:
        return layers is None or layer == EMBEDDING or Layer.named(layer).block in layers

    encoders = [
        encoder.to_share().model_copy(
            update={
                "taps": {layer: width for layer, width in encoder.taps.items() if is_kept(layer)}
            }
        )
        for encoder in header.encoders
    ]
    changes = {"name": name, "source": None, "layout": None, "group_key": group_key}
    return CacheHeader(
        dataset=header.dataset.model_copy(update=changes),
        encoder=encoders[0],
        more_encoders=encoders[1:],
        views=header.views if views else ViewInfo(),
        prompts=_without_authors(header.prompts),
        provenance=[
            run.model_copy(
                update={"device": run.device if run.device in ("cpu", "mps") else "cuda"}
            )
            for run in header.provenance
        ],
    )


def _without_authors(infos: dict[PromptSetName, PromptInfo]) -> dict[PromptSetName, PromptInfo]:
    def credit(info: PromptInfo) -> str:
        return "model-written" if "model-written" in info.written_by else ""

    return {
        name: info.model_copy(update={"written_by": credit(info)}) for name, info in infos.items()
    }
