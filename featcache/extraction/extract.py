"""`extract`: a source in, a cache out."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from featcache import home
from featcache.catalogue.catalogue import Catalogue
from featcache.catalogue.census import Census, take_census
from featcache.catalogue.columns import column_report, require_keepable, stale_label_columns
from featcache.errors import FeatcacheError
from featcache.extraction import options as settle
from featcache.extraction.build import Builder
from featcache.extraction.lookahead import report_remarks
from featcache.extraction.options import Hardware, Options
from featcache.extraction.plan import Plan
from featcache.extraction.preview import draw_preview
from featcache.extraction.shards import find_shard
from featcache.limits import MAX_VIEWS, MAX_WORKERS, AnyPath, listed, require_whole
from featcache.outputs import check_outputs
from featcache.prompts.choose import choose_prompts
from featcache.prompts.sets import require_known_labels
from featcache.records import Columns, GroupSource
from featcache.rules import Resize
from featcache.sources.layouts.reader import describe
from featcache.sources.source import read_source, wording_notes
from featcache.store.cache import Cache
from featcache.typed import Names, classes_in, names_in, pairs_in

log = logging.getLogger(__name__)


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
    output: AnyPath | None = None,
    *,
    model: str | Path | Sequence[str | Path] | None = None,
    tuned_from: str | None = None,
    root: str | Path | None = None,
    name: str | None = None,
    modality: str | None = None,
    classes: Names = None,
    prompts: Sequence[str | Path] | str | Path = (),
    wording: Mapping[str, str] | Names = None,
    views: int | None = None,
    test_views: int | None = None,
    view_area: tuple[float, float] | str | None = None,
    train_per_class: int | None = None,
    exclude: Sequence[str] | str | None = None,
    keep_masks: bool | None = None,
    columns: Columns = Columns(),
    groups: GroupSource | None = None,
    keep_columns: Names = None,
    bands: Sequence[int] | str | None = None,
    range: tuple[float, float] | str | None = None,
    window: tuple[float, float] | str | None = None,
    resize: Resize | None = None,
    device: str | None = None,
    precision: str | None = None,
    batch_size: int | None = None,
    workers: int | None = None,
    shard: str | None = None,
    overwrite: bool = False,
    drop_missing: bool = False,
    dry_run: bool = False,
    preview: str | Path | None = None,
) -> Extraction:
    """Encode a source's images and prompts into one cache.

    Only the rows that the output lacks are encoded, so the same call also resumes and updates. An
    option that is left out stays as it was last given for that output. A list may also be the
    text that the command line takes, such as `A,B`.

    Args:
        source: A folder, a table, a container (docs/inputs.md), a CoOp split file, a manifest, or
            a name from `datasets()`.
        output: The cache to write. A dry run needs none.
        model: The encoder, or a list of them (docs/encoders.md). By default ViT-B-16/openai.
        tuned_from: For a bare checkpoint, the tag whose activation and preprocessing it shares.
        root: The folder that the source's paths start from. For a table it may be an archive.
        name: The data set's name in results.
        modality: Such as "x-ray", "ct" or "mri".
        classes: Classes that exist even if no image has their label.
        prompts: Prompt files, each `FILE` or `SET=FILE` (docs/prompts.md).
        wording: The words that stand for a label in prompts.
        views: Random crops to encode of each training image.
        test_views: The same for test images.
        view_area: The least and greatest share of the area in a crop.
        train_per_class: Keep only so many training images per class; 0 keeps all.
        exclude: Globs of files or folders to leave out.
        keep_masks: Treat segmentation masks as images.
        columns: The names of a table's columns, and what to do with rows that have several labels.
        groups: "folders" takes the folders inside a class as patients or scenes, "none" says
            that there are no groups, and "auto" takes whatever plainly names them.
        keep_columns: Columns of the table to keep beside those with few different values; or
            "none", to keep none.
        bands: The bands to show as red, green and blue, counted from 1.
        range: The values to show as black and white, for more than 8 bits.
        window: A DICOM window's centre and width.
        resize: How to fit a picture to the encoder's input: "crop", "pad" or "squash".
        device: "cpu", "cuda", "cuda:N" or "mps". By default the best that there is.
        precision: "float32", "float16" or "bfloat16". By default float16 on CUDA, else float32.
        batch_size: Images encoded at once.
        workers: Processes that decode images. By default one for each core, on a GPU.
        shard: "I/N" encodes share I of N, and leaves the assembly to a later call.
        overwrite: Start afresh, and reuse nothing of the output.
        drop_missing: Allow more than a few of the output's images to leave it.
        dry_run: Decode and check every image, but load no weights and write no cache.
        preview: A PNG file to draw the encoder's input in.
    """
    require_whole(0, MAX_VIEWS, views=views, test_views=test_views)
    require_whole(0, None, train_per_class=train_per_class)
    require_whole(1, None, batch_size=batch_size)
    require_whole(1, MAX_WORKERS, workers=workers)
    if output is None and not dry_run:
        raise FeatcacheError("Name the cache to write, with `output`.")
    if preview and Path(preview).suffix.lower() != ".png":
        raise FeatcacheError(f"`preview={preview}`: the name must end in .png.")
    share, target = find_shard(shard), Path(output) if output else None
    prompt_files, wording = listed(prompts), pairs_in(wording, "wording")
    written = None if dry_run else target
    check_outputs(
        {"cache": written, "preview": preview}, [source, *prompt_files], overwrite=overwrite
    )

    with _open_earlier(target, overwrite) as earlier:
        before = earlier.header if earlier else None
        said = settle.source_options(
            before,
            columns,
            wording,
            exclude=None if exclude is None else list(filter(None, listed(exclude))),
            keep_masks=keep_masks,
            groups=groups,
            classes=classes_in(classes),
            keep_columns=(further_columns := names_in(keep_columns)),
            resize=resize,
        )
        found = read_source(source, Path(root) if root else None, said, columns)
        found = settle.with_earlier_classes(found, said, before)
        require_known_labels(wording, found.listing.labels)
        require_keepable(further_columns or (), found.listing.table, source)
        dataset = settle.dataset_info(before, found, said, name, modality, train_per_class)
        manifest, recorded = found.manifest, before.encoders if before else []
        options = Options(
            output=target,
            listing=found.listing,
            dataset=dataset,
            keep_columns=said.keep_columns,
            prompts=choose_prompts(found, dataset.classes, prompt_files, earlier),
            pixels=settle.pixel_rules(before, manifest, bands, range, window),
            resize=said.resize or (manifest.resize if manifest else None),
            views=settle.view_info(before, views, test_views, view_area),
            encoder_names=settle.encoder_names(before, manifest, listed(model)),
            recorded=recorded,
            tuned_from=tuned_from or next((e.tuned_from for e in recorded if e.tuned_from), None),
            hardware=Hardware(device, precision, batch_size, workers),
            shard=share,
            overwrite=overwrite,
            drop_missing=drop_missing,
        )
    if found.listing.layout:
        log.info(describe(found.listing.layout))
    for note in [*found.listing.notes, *wording_notes(dataset.classes, found, said.wording)]:
        log.warning(note)
    return _write(options, written, preview) if written else _rehearse(options, preview)


def _open_earlier(output: Path | None, overwrite: bool) -> AbstractContextManager[Cache | None]:
    if overwrite or not (output and output.exists() and output.stat().st_size):
        return nullcontext()
    try:
        return Cache(output)
    except FeatcacheError as error:
        raise FeatcacheError(f"{error} To replace it, pass `overwrite`.") from None


def _write(options: Options, output: Path, preview: str | Path | None) -> Extraction:
    builder = Builder(options, output)
    catalogue, plan, shard = builder.run(), builder.plan, options.shard
    if shard and plan.owns:  # another run assembles the cache, and reports on it
        census = take_census(catalogue.images, options.dataset.classes, catalogue.skipped)
        if not shard.under_torchrun:
            log.info("When every shard is done, run the same command without `shard` to assemble.")
            for loss in census.losses():
                log.warning(loss)
        return Extraction(None, census, builder.timing.rows, 0)
    home.remember_place(f"images:{output.resolve()}", str(options.listing.root.resolve()))
    census = _report(plan, catalogue, preview)
    return Extraction(output, census, builder.timing.rows, output.stat().st_size)


def _rehearse(options: Options, preview: str | Path | None) -> Extraction:
    """A dry run."""
    from featcache.extraction.encoding import outline  # with torch, which takes seconds

    inputs, widths = outline(options)
    plan = Plan(options, inputs)
    with _open_earlier(options.output, options.overwrite) as earlier:
        paths = plan.wanted(earlier).path
        plan.look_ahead(paths)
        plan.read(paths, decode=True)
        report_remarks(plan.remarks)
        wanted = plan.wanted(earlier)
        if earlier:
            plan.protect(earlier, wanted)
    catalogue = plan.catalogue(wanted)
    size = _expected_bytes(plan, catalogue, widths)
    return Extraction(None, _report(plan, catalogue, preview), 0, size)


def _expected_bytes(plan: Plan, catalogue: Catalogue, widths: list[dict[str, int]]) -> int:
    images = catalogue.images
    rows = len(images) + int(plan.view_counts(images).sum())
    row_bytes = sum(2 * width + 4 for layers in widths for width in layers.values())
    table_bytes = len(images) * (150 + max(map(len, images.path)) + 8 * len(images.columns))
    sentences = sum(len(found.sentences) for found in plan.options.prompts.values())
    return rows * row_bytes + table_bytes + sentences * 4 * widths[0]["embedding"]


def _report(plan: Plan, catalogue: Catalogue, preview: str | Path | None) -> Census:
    """Draw the preview, and tell the user what was found."""
    options, images = plan.options, catalogue.images
    if preview:
        with_views = options.views.per_training_image > 0
        draw_preview(Path(preview), images, options.dataset.labels, plan.reader, with_views)
    if options.pixels.version == 1 and not plan.all_ordinary:
        log.warning(
            "This cache keeps the pixel rules of featcache 0.1, which misread some DICOM, TIFF and "
            "16-bit files. `overwrite` encodes it again under today's."
        )
    for line in column_report(images, options.listing.table):
        log.info(line)
    census = take_census(images, options.dataset.classes, catalogue.skipped)
    stale = stale_label_columns(images, options.listing.table)
    for finding in [*catalogue.notes, *stale, *census.findings()]:
        log.warning(finding)
    return census
