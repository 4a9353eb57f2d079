"""The `export` command: a copy that names no person and no machine."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from featcache.catalogue.table import ImageTable, Skipped
from featcache.console import say
from featcache.errors import FeatcacheError, name_some
from featcache.sharing.rewrite import rewrite
from featcache.sources.manifests import shipped_manifests
from featcache.sources.tables import csv_text
from featcache.store.atomic import refuse_to_replace_input, write_text
from featcache.store.cache import Cache
from featcache.store.header import EMBEDDING, CacheHeader, ViewInfo, block_number


def export(
    cache: str | Path,
    output: str | Path,
    *,
    layers: Sequence[int] | None = None,
    views: bool = True,
    name: str | None = None,
    key: str | Path | None = None,
    overwrite: bool = False,
) -> Path:
    """Copy a cache with its paths and groups replaced by codes.

    `layers` are the numbers of the blocks to keep: None for all, empty for the embedding alone.
    `key` is a CSV to write for yourself, which maps the codes back.
    """
    target = Path(output)
    for path in [target, Path(key)] if key else [target]:
        refuse_to_replace_input(path, Path(cache))
        if path.exists() and not overwrite:
            raise FeatcacheError(f"{path} exists. Choose another name, or pass --overwrite.")
    with Cache(cache) as opened:
        original, coded = opened.images, _coded(opened.images)
        skipped = [
            Skipped(f"skipped-{number}", file.reason.partition(":")[0])
            for number, file in enumerate(opened.skipped, 1)
        ]
        header = _shared_header(opened, layers, views, name or target.stem, named=bool(name))
        rewrite(opened, target, header, coded, skipped, opened.all_prompts())
    if key:
        rows = zip(coded.path, original.path, coded.group, original.group, strict=True)
        write_text(Path(key), csv_text([("code", "path", "group_code", "group"), *rows]))
    say(
        f"{target} keeps the class labels, the prompts, each file's SHA-256 and the name "
        f"{header.dataset.name!r}. Embeddings of patients' images are still patient data."
    )
    return target


def _coded(images: ImageTable) -> ImageTable:
    # A group's code comes from its images, so that two exports never share one by accident.
    members: dict[str, list[str]] = {}
    for group, sha256 in sorted(
        zip(images.group, images.sha256, strict=True), key=lambda pair: pair[1]
    ):
        members.setdefault(group, []).append(sha256)
    in_order = sorted(filter(None, members), key=members.__getitem__)
    codes = {"": ""} | {
        group: f"group-{members[group][0][:12]}-{n}" for n, group in enumerate(in_order, 1)
    }
    return replace(
        images,
        path=np.array([f"image-{n:07d}" for n in range(1, len(images) + 1)], dtype=object),
        group=np.array([codes[group] for group in images.group], dtype=object),
    )


def _shared_header(
    cache: Cache, layers: Sequence[int] | None, views: bool, name: str, named: bool
) -> CacheHeader:
    header = cache.header
    blocks = {tap: block_number(tap) for tap in cache.taps if tap != EMBEDDING}
    if unknown := set(layers or ()) - set(blocks.values()):
        raise FeatcacheError(
            f"{cache.path} has no block {name_some(sorted(unknown))}. `info` lists them."
        )
    taps = {
        t: w
        for t, w in cache.taps.items()
        if t == EMBEDDING or layers is None or blocks[t] in layers
    }
    # Folders and checkpoints are often named after their owner; a public data set is not.
    public = header.dataset.name in shipped_manifests() and not named
    model = "(name withheld)" if header.encoder.local else header.encoder.name
    return CacheHeader(
        dataset=header.dataset.model_copy(update={} if public else {"name": name}),
        encoder=header.encoder.model_copy(update={"taps": taps, "name": model}),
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
