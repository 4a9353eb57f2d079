"""Settles an extraction's options: what is given, else what was said before, else the manifest's."""

import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from featcache.records import CacheHeader, Columns, DatasetInfo, SourceOptions, ViewInfo
from featcache.rules import PixelRules
from featcache.sources.datasets.manifests import Manifest
from featcache.sources.names import folded, readable
from featcache.sources.source import Source, class_names
from featcache.textfiles import validated

DEFAULT_MODEL = "ViT-B-16/openai"


def given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def source_options(
    before: CacheHeader | None, columns: Columns, wording: dict[str, str], **others: Any
) -> SourceOptions:
    said = _said(before)
    options = dict(said) | given(**others)
    earlier = said.columns
    if columns.finding is not None or columns.several:  # either replaces the other
        earlier = replace(earlier, finding=None, several=None)
    options["columns"] = replace(earlier, **given(**vars(columns)))
    options["labelled_by_table"] = said.labelled_by_table and not columns.label
    options["wording"] = said.wording | wording
    return validated(SourceOptions, options, "The source's options")


def pixel_rules(
    before: CacheHeader | None, manifest: Manifest | None, **options: Any
) -> PixelRules:
    rules = (
        before.encoder.identity.pixels if before else manifest.pixels if manifest else PixelRules()
    )
    return validated(PixelRules, rules.model_dump() | given(**options), "The pixel rules")


def view_info(
    before: CacheHeader | None, views: int | None, test_views: int | None, area: object
) -> ViewInfo:
    info = (before.views if before else ViewInfo()).model_dump()
    info |= given(per_training_image=views, per_test_image=test_views)
    info["recipe"] |= given(area=area)
    return validated(ViewInfo, info, "The views")


def encoder_names(
    before: CacheHeader | None, manifest: Manifest | None, names: Sequence[str | Path]
) -> Sequence[str | Path]:
    """Empty if the earlier cache's encoders are meant."""
    return names if names or before else [(manifest and manifest.model) or DEFAULT_MODEL]


def dataset_info(
    before: CacheHeader | None,
    source: Source,
    said: SourceOptions,
    name: str | None,
    modality: str | None,
    train_per_class: int | None,
) -> DatasetInfo:
    info: dict[str, Any] = {"name": source.name}
    if before:
        info = before.dataset.model_dump()
    if manifest := source.manifest:
        info |= manifest.model_dump(include={"settings", "settings_with_validation"})
        info["modality"] = info.get("modality") or manifest.modality
    info |= given(name=name, modality=modality, train_per_class=train_per_class)
    info |= {
        "modality": _one_spelling(info.get("modality", "")),
        "train_per_class": info.get("train_per_class") or None,
        "classes": class_names(
            source.listing.labels, source.listing.wording | said.wording, source.path
        ),
        "layout": source.listing.layout,
        "split_file_sha256": source.listing.split_file_sha256,
        "source": said.model_copy(update={"labelled_by_table": True}) if source.is_table else said,
    }
    return validated(DatasetInfo, info, source.path)


def _one_spelling(modality: str) -> str:
    """TCLA's mode and the means by modality depend on it."""
    known = {"xray": "x-ray", "mri": "mri", "mr": "mri", "ct": "ct", "ctscan": "ct"}
    return known.get(folded(unicodedata.normalize("NFKC", modality)), modality.strip().lower())


def _said(before: CacheHeader | None) -> SourceOptions:
    if before is None:
        return SourceOptions()
    if before.dataset.source:
        return before.dataset.source
    # An export, or a cache of format 1, shows only what came of what was said.
    worded = {c.label: c.wording for c in before.dataset.classes if c.wording != readable(c.label)}
    return SourceOptions(
        wording=worded,
        resize=before.encoder.identity.preprocessing.resize,
        labelled_by_table=bool(before.dataset.classes),
    )
