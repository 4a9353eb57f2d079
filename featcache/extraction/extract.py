"""The `extract` command."""

import unicodedata
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from featcache.catalogue.census import Census, take_census
from featcache.catalogue.scan import Catalogue, Share, scan, scan_share
from featcache.console import say
from featcache.devices import pick_device
from featcache.encoder.image import pick_precision
from featcache.encoder.model import load_model, tap_widths
from featcache.encoder.names import resolve
from featcache.errors import FeatcacheError
from featcache.extraction.build import Builder
from featcache.extraction.dry_run import expected_bytes, find_unreadable
from featcache.extraction.plan import Plan
from featcache.extraction.shards import Shard, find_shard, meeting_of_ranks
from featcache.limits import MAX_VIEWS, require_within
from featcache.pixels.loader import PixelLoader
from featcache.pixels.preview import draw_preview
from featcache.pixels.rules import PixelRules, Resize, ViewRecipe
from featcache.prompts.choose import choose_prompts
from featcache.prompts.embed import count_cuts
from featcache.sources.folders import Selection
from featcache.sources.listing import Listing, folded
from featcache.sources.source import read_source
from featcache.sources.tables import Columns
from featcache.store.atomic import refuse_to_replace_input, require_folder
from featcache.store.cache import Cache
from featcache.store.container import stamp_of
from featcache.store.header import DatasetInfo, ViewInfo
from featcache.textfiles import validated

DEFAULT_MODEL = "ViT-B-16/openai"


@dataclass(frozen=True)
class Extraction:
    """`encoded` counts images and views. `size` is in bytes, and an estimate after a dry run.

    A shard has no output and no size, and its census is of its own files.
    """

    output: Path | None
    census: Census
    encoded: int
    size: int


def extract(
    source: str | Path,
    output: str | Path | None = None,
    *,
    model: str | Path | None = None,
    tuned_from: str | None = None,
    root: str | Path | None = None,
    name: str | None = None,
    modality: str | None = None,
    prompts: Sequence[str | Path] | str | Path = (),
    wording: Mapping[str, str] | None = None,
    views: int | None = None,
    test_views: int | None = None,
    view_area: tuple[float, float] | None = None,
    train_per_class: int | None = None,
    exclude: Sequence[str] | str = (),
    keep_masks: bool = False,
    columns: Columns = Columns(),
    bands: Sequence[int] | None = None,
    range: tuple[float, float] | None = None,
    window: tuple[float, float] | None = None,
    resize: Resize | None = None,
    device: str | None = None,
    precision: str | None = None,
    batch_size: int | None = None,
    workers: int | None = None,
    shard: str | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    preview: str | Path | None = None,
) -> Extraction:
    """Encode a source's images and prompts into one cache; docs/extract.md has the options.

    Only the rows that the output and its parts lack are encoded, so the same call also resumes
    and updates.
    """
    require_within(0, MAX_VIEWS, views=views, test_views=test_views)
    require_within(1, None, train_per_class=train_per_class, batch_size=batch_size, workers=workers)
    share, chosen_device = find_shard(shard), pick_device(device)
    precision = pick_precision(precision, chosen_device)
    selection = Selection([exclude] if isinstance(exclude, str) else exclude, keep_masks)
    found = read_source(source, Path(root) if root else None, selection, columns, wording or {})
    manifest, target = found.manifest, Path(output) if output else None
    _check_outputs(target, found.path, dry_run, preview)
    for note in found.listing.notes:
        say(note)

    given = {"bands": bands, "range": range, "window": window}
    rules = manifest.pixels.model_dump() if manifest else {}
    rules |= {option: value for option, value in given.items() if value is not None}
    pixels = validated(PixelRules, rules, "The pixel rules")
    spec = resolve(str(model or (manifest and manifest.model) or DEFAULT_MODEL), tuned_from)
    preprocessing = spec.preprocessing(resize or (manifest.resize if manifest else None))

    discard = stamp_of(target) if target and overwrite else None
    updated = None if overwrite else target
    with _open_earlier(updated) as earlier:
        sets = choose_prompts(
            found, [prompts] if isinstance(prompts, str | Path) else prompts, earlier
        )
        view_info = _choose_views(views, test_views, view_area, earlier)
        remembered = earlier.header.dataset.modality if earlier else ""
    loader = PixelLoader(found.listing.root, pixels, preprocessing, view_info.recipe)
    loaded = None if dry_run else load_model(spec, preprocessing, pixels, chosen_device)
    sets = count_cuts(sets, found.classes, loaded.text) if loaded else sets
    dataset = DatasetInfo(
        name=name or found.name,
        modality=_modality(modality or (manifest and manifest.modality) or remembered),
        classes=found.classes,
        settings=manifest.settings if manifest else {},
        settings_with_validation=manifest.settings_with_validation if manifest else {},
        train_per_class=train_per_class,
        split_file_sha256=found.listing.split_file_sha256,
    )

    @cache
    def whole_catalogue() -> Catalogue:
        scanned = scan(found.listing)
        return (
            scanned.keep_per_class(train_per_class, loader.usable) if train_per_class else scanned
        )

    def plan_for(share: Shard | None) -> Plan:
        if share is None:
            catalogue = whole_catalogue()
        elif train_per_class:  # which images come first in a class depends on every file's hash
            catalogue = whole_catalogue().share(share.owns)
        else:
            catalogue = scan_share(found.listing, share.owns)
        with _open_earlier(updated) as earlier:
            if earlier:
                _refuse_another_data_set(earlier, found.listing, catalogue)
        return Plan(dataset, catalogue, view_info, sets)

    if loaded is None or target is None:
        plan = plan_for(None)
        plan = plan.without(find_unreadable(plan, loader))
        encoded, whole = 0, True
        size, target = expected_bytes(plan, tap_widths(spec, preprocessing)), None
    else:
        builder = Builder(target, loaded, loader, precision, batch_size, workers, discard)
        plan = _build(builder, plan_for, share)
        encoded, whole = builder.timing.rows, not isinstance(plan.catalogue, Share)
        size, target = (target.stat().st_size, target) if whole else (0, None)
    census = take_census(plan.catalogue.images, found.classes, plan.catalogue.skipped)
    if whole or not (share and share.under_torchrun):  # there, rank 0 speaks for all
        if preview:
            draw_preview(Path(preview), plan.catalogue, loader, view_info.per_training_image > 0)
        for finding in census.findings() if whole else census.losses():
            say(finding)
    return Extraction(target, census, encoded, size)


def _build(builder: Builder, plan_for: Callable[[Shard | None], Plan], share: Shard | None) -> Plan:
    plan, timing = builder.build(plan_for(share)), builder.timing
    if share and share.under_torchrun:
        with meeting_of_ranks(share, builder.output) as assembles:
            if assembles:
                plan = builder.build(plan_for(None))
    say(f"Encoded {timing.rows:,} images" + (f" at {timing.verdict()}" if timing.rows else "."))
    if share and not share.under_torchrun:
        say("When every shard is done, run the same command without --shard to assemble.")
    return plan


def _check_outputs(
    output: Path | None, source: Path, dry_run: bool, preview: str | Path | None
) -> None:
    if output is None and not dry_run:
        raise FeatcacheError("Name the cache to write, with -o CACHE.h5.")
    if output and output.is_dir():
        raise FeatcacheError(f"{output} is a folder. Name a file, such as {output / 'cache.h5'}.")
    if output:
        refuse_to_replace_input(output, source)
    if output and not dry_run:
        require_folder(output.parent)
    if preview and Path(preview).suffix.lower() != ".png":
        raise FeatcacheError(f"--preview {preview}: the name must end in .png.")


def _open_earlier(output: Path | None) -> AbstractContextManager[Cache | None]:
    try:
        return Cache(output) if output and output.exists() else nullcontext()
    except FeatcacheError as error:
        raise FeatcacheError(f"{error} To replace it, pass --overwrite.") from None


def _choose_views(
    views: int | None,
    test_views: int | None,
    area: tuple[float, float] | None,
    earlier: Cache | None,
) -> ViewInfo:
    """What is not named stays as the earlier cache has it, so that an update drops no views."""
    before = earlier.header.views if earlier else ViewInfo()
    return ViewInfo(
        recipe=validated(ViewRecipe, {"area": area}, "The views") if area else before.recipe,
        per_training_image=before.per_training_image if views is None else views,
        per_test_image=before.per_test_image if test_views is None else test_views,
    )


def _refuse_another_data_set(earlier: Cache, listing: Listing, catalogue: Catalogue) -> None:
    before, now = set(earlier.images.sha256), set(catalogue.images.sha256)
    listed = (entry.path for entry in listing.entries)
    if now and before.isdisjoint(now) and set(earlier.images.path).isdisjoint(listed):
        raise FeatcacheError(
            f"{earlier.path} holds another data set ({earlier.header.dataset.name}), with none of "
            "these images. Choose another output, or pass --overwrite."
        )
    if not isinstance(catalogue, Share) and (dropped := len(before - now)):
        say(f"{dropped:,} images of {earlier.path} have changed or gone, and will leave it.")


def _modality(typed: str) -> str:
    """One spelling, since TCLA's mode and the means by modality depend on it."""
    known = {"xray": "x-ray", "mri": "mri", "mr": "mri", "ct": "ct", "ctscan": "ct"}
    return known.get(folded(unicodedata.normalize("NFKC", typed)), typed.strip().lower())
