"""Settles an extraction's options: what is given, else what was said before, else the manifest's."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from featcache.extraction.shards import Shard
from featcache.prompts.sets import PromptSets
from featcache.records import (
    CacheHeader,
    Columns,
    DatasetInfo,
    EncoderInfo,
    SourceOptions,
    ViewInfo,
)
from featcache.rules import PixelRules, Resize
from featcache.sources.datasets.manifests import Manifest
from featcache.sources.listing import Listing
from featcache.sources.names import folded, readable
from featcache.sources.source import Source, class_names
from featcache.textfiles import validated
from featcache.typed import numbers_in

DEFAULT_MODEL = "ViT-B-16/openai"


class Hardware(NamedTuple):
    """How the work is done. None leaves the choice to featcache."""

    device: str | None
    precision: str | None
    batch_size: int | None
    workers: int | None


@dataclass(frozen=True)
class Options:
    """What one extraction is to do, settled before it opens any image.

    Attributes:
        encoder_names: Empty if the `recorded` encoders, which are the earlier cache's, are meant.
        keep_columns: Columns to keep whatever their values. If it is empty, none is kept.
    """

    output: Path | None
    listing: Listing
    dataset: DatasetInfo
    keep_columns: list[str] | None
    prompts: PromptSets
    pixels: PixelRules
    resize: Resize | None
    views: ViewInfo
    encoder_names: Sequence[str | Path]
    recorded: Sequence[EncoderInfo]
    tuned_from: str | None
    hardware: Hardware
    shard: Shard | None
    overwrite: bool
    drop_missing: bool

    def means_the_recorded_encoders(self) -> bool:
        """Whether that is plain without loading them."""
        same_pixels = all(
            self.pixels == encoder.identity.pixels
            and self.resize in (None, encoder.identity.preprocessing.resize)
            for encoder in self.recorded
        )
        same_names = bool(self.recorded) and names_the_same(self.encoder_names, self.recorded)
        return same_names and same_pixels


def names_the_same(names: Sequence[str | Path], recorded: Sequence[EncoderInfo]) -> bool:
    """Never true of a local encoder, whose weights may have been trained further since."""
    if any(encoder.local or encoder.library == "arrays" for encoder in recorded):
        return False
    asked = {str(name).removeprefix("hf-hub:") for name in names if not Path(name).exists()}
    held = {encoder.name.removeprefix("hf-hub:") for encoder in recorded}
    return not names or (asked == held and len(names) == len(recorded))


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


def with_earlier_classes(source: Source, said: SourceOptions, before: CacheHeader | None) -> Source:
    """A source that says nothing of labels leaves the cache's classes as they are."""
    listing = source.listing
    if before is None or "label" in listing.table.stated:
        return source
    table = listing.table.with_classes([*said.classes, *before.dataset.labels])
    wording = listing.wording | {name.label: name.wording for name in before.dataset.classes}
    return replace(source, listing=replace(listing, table=table, wording=wording))


def pixel_rules(
    before: CacheHeader | None, manifest: Manifest | None, bands: Any, range: Any, window: Any
) -> PixelRules:
    rules = manifest.pixels if manifest else PixelRules()
    if before:
        rules = before.encoder.identity.pixels
    changes = given(
        bands=numbers_in(bands, "bands", int),
        range=numbers_in(range, "range", float),
        window=numbers_in(window, "window", float),
    )
    return validated(PixelRules, rules.model_dump() | changes, "The pixel rules")


def view_info(
    before: CacheHeader | None, views: int | None, test_views: int | None, area: object
) -> ViewInfo:
    info = (before.views if before else ViewInfo()).model_dump()
    info |= given(per_training_image=views, per_test_image=test_views)
    info["recipe"] |= given(area=numbers_in(area, "view_area", float))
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
