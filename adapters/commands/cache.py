"""The commands that make and describe a cache."""

import json
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument

import featcache
from adapters.commands.advice import in_flags
from adapters.commands.app import (
    CACHE,
    ENCODER,
    LANGUAGE_MODEL,
    MACHINE,
    OUTPUT,
    PIXELS,
    SOURCE,
    TEXT,
    VIEWS,
    CachePath,
    Classes,
    Columns,
    Count,
    Device,
    EncoderCopy,
    Overwrite,
    Precision,
    PromptFiles,
    Root,
    Text,
    command,
    option,
    output_option,
    say,
)

Wording = Annotated[
    list[str] | None, option(TEXT, "A class's words in prompts.", metavar="LABEL=WORDS")
]


@command(CACHE, "extract scans/ -o scans.h5", "extract labels.csv --dry-run --preview seen.png")
def extract(
    source: Annotated[
        str, Argument(help="A folder, table, archive, CoOp split, manifest or its name.")
    ],
    output: Annotated[
        Path | None, output_option("CACHE.h5", "The cache to write or update.")
    ] = None,
    root: Root = None,
    classes: Classes = None,
    exclude: Annotated[
        list[str] | None, option(SOURCE, "Files or folders to leave out.", metavar="GLOB")
    ] = None,
    keep_masks: Annotated[bool | None, option(SOURCE, "Treat masks as images.")] = None,
    columns: Columns = None,
    groups: Annotated[
        Literal["auto", "folders", "none"] | None,
        option(SOURCE, "folders: each folder in a class is a patient. none: there are no groups."),
    ] = None,
    keep_columns: Annotated[
        Text,
        option(
            SOURCE,
            "Further columns of the table to keep.",
            metavar="A,B|none",
            default="those with few values",
        ),
    ] = None,
    train_per_class: Annotated[
        Count, option(SOURCE, "Keep so many training images per class; 0 keeps all.")
    ] = None,
    name: Annotated[Text, option(SOURCE, "The data set's name in results.")] = None,
    modality: Annotated[Text, option(SOURCE, "Such as x-ray, ct or mri.")] = None,
    model: Annotated[
        list[str] | None,
        option(
            ENCODER,
            "ARCH/TAG, ORG/REPO, a folder, or ARCH/CHECKPOINT.",
            default="the manifest's, else ViT-B-16/openai",
        ),
    ] = None,
    tuned_from: Annotated[
        Text, option(ENCODER, "The tag whose settings a checkpoint shares.")
    ] = None,
    prompts: PromptFiles = None,
    wording: Wording = None,
    bands: Annotated[
        Text, option(PIXELS, "Bands to show, counted from 1.", metavar="R,G,B")
    ] = None,
    range: Annotated[
        Text,
        option(PIXELS, "Values shown as black and white, past 8 bits.", metavar="LO,HI"),
    ] = None,
    window: Annotated[Text, option(PIXELS, "DICOM window centre and width.", metavar="C,W")] = None,
    resize: Annotated[
        Literal["crop", "pad", "squash"] | None,
        option(PIXELS, "How a picture is fitted to the square.", default="the encoder's"),
    ] = None,
    views: Annotated[Count, option(VIEWS, "Random crops of each training image.")] = None,
    test_views: Annotated[Count, option(VIEWS, "Random crops of each test image, for TPT.")] = None,
    view_area: Annotated[
        Text, option(VIEWS, "A crop's share of the area.", metavar="LO,HI", default="0.5,1")
    ] = None,
    device: Device = "auto",
    precision: Precision = "auto",
    batch_size: Annotated[Count, option(MACHINE, "Images encoded at once.")] = None,
    workers: Annotated[Count, option(MACHINE, "Processes that decode images.")] = None,
    shard: Annotated[Text, option(MACHINE, "Encode share I of N, from 0.", metavar="I/N")] = None,
    overwrite: Overwrite = False,
    drop_missing: Annotated[
        bool, option(OUTPUT, "Let images that have gone leave the cache.", "--drop-missing")
    ] = False,
    dry_run: Annotated[
        bool, option(OUTPUT, "Check the images; load no weights.", "--dry-run")
    ] = False,
    preview: Annotated[
        Path | None, option(OUTPUT, "Draw what the encoder sees.", metavar="FILE.png")
    ] = None,
) -> None:
    """Encode images and prompts into one cache. The same command resumes and updates it."""
    options = dict(locals())  # the library's have the same names, and take the same text
    from adapters.commands.cache_summaries import extraction_summary

    result = featcache.extract(**options)
    if result.size:
        say(extraction_summary(result.census, result.output, result.size))


@command(CACHE, "prompts scans.h5 --prompts templates.txt", "prompts scans.h5 --classes cyst")
def prompts(
    cache: CachePath,
    prompts: PromptFiles = None,
    classes: Classes = None,
    wording: Wording = None,
    target: Annotated[
        Text, option(SOURCE, "Write for this column's classes, not the labels'.", metavar="COLUMN")
    ] = None,
    llm: Annotated[
        Text,
        option(
            LANGUAGE_MODEL,
            "An OpenAI-compatible server, or a transformers model.",
            metavar="URL|MODEL",
        ),
    ] = None,
    llm_model: Annotated[Text, option(LANGUAGE_MODEL, "Its name on that server.")] = None,
    save: Annotated[
        Path | None,
        option(
            LANGUAGE_MODEL, "Where the answers go.", metavar="FILE.toml", default="beside the cache"
        ),
    ] = None,
    confusers: Annotated[
        int, option(LANGUAGE_MODEL, "Similar classes asked about, per class.")
    ] = 3,
    descriptions: Annotated[int, option(LANGUAGE_MODEL, "Descriptions asked for, per class.")] = 5,
    timeout: Annotated[float, option(LANGUAGE_MODEL, "Seconds to wait for one answer.")] = 120,
    model: EncoderCopy = None,
    device: Device = "auto",
) -> None:
    """Add classes, or prompt sets from files or from a language model. Needs no images."""
    counts = featcache.add_prompts(**locals())
    sets = ", ".join(f"{count:,} {name}" for name, count in counts.items())
    say(f"{cache} now has {sets or 'those classes'}.")


@command(CACHE, "info scans.h5", "info model.h5")
def info(
    file: Annotated[Path, Argument(help="A cache or a fitted model.")],
    as_json: Annotated[bool, option(OUTPUT, "Give everything, as JSON.", "--json")] = False,
) -> None:
    """Describe a cache or a fitted model."""
    from adapters.commands.cache_summaries import cache_summary, model_summary

    described = featcache.info(file)
    summary = model_summary if described["kind"] == "model" else cache_summary
    say(json.dumps(described, indent=1) if as_json else in_flags(summary(described), "info"))


@command(CACHE, "datasets eurosat")
def datasets(
    name: Annotated[Text, Argument(help="Show this set's source and layout.")] = None,
) -> None:
    """List the public data sets that extract knows by name."""
    from adapters.commands.cache_summaries import dataset_details, dataset_list
    from featcache.internal import shipped_manifest

    say(dataset_details(shipped_manifest(name)) if name else dataset_list(featcache.datasets()))
