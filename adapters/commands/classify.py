"""The commands that lead from images to a classifier, and to its predictions."""

import logging
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument

import adapters
import featcache
from adapters.commands.app import (
    CLASSIFY,
    DRAWS,
    ENCODER,
    METHOD,
    OUTPUT,
    SOURCE,
    CachePath,
    Columns,
    Count,
    Device,
    EncoderCopy,
    Labels,
    ModelPath,
    MovedImages,
    OwnClass,
    PathColumn,
    Precision,
    Prevalence,
    Root,
    SeparatePatients,
    Settings,
    Target,
    Text,
    Validation,
    Where,
    command,
    option,
    output_option,
    say,
)
from adapters.commands.console import printable
from adapters.commands.values import parsed
from featcache import internal

FOLDS = "Cross-validation"
Sensitivity = Annotated[
    list[str] | None,
    option(METHOD, "Set a threshold that finds this share of a class.", metavar="LABEL=0.95"),
]


@command(CLASSIFY, "label scans.h5 --labels labels.csv")
def label(
    cache: CachePath,
    labels: Annotated[
        list[Path],
        option(SOURCE, "The CSV that keeps the labels. Of several, the last is written."),
    ],
    columns: Columns = None,
    target: Target = None,
    where: Where = None,
    root: MovedImages = None,
    port: Annotated[int, option(OUTPUT, "The port to listen on.", default="a free one")] = 0,
    browser: Annotated[bool, option(OUTPUT, "Open the page in a browser.")] = True,
) -> None:
    """Label images on a page, while a model learns from you. It serves this computer only."""
    from adapters.commands.model_summaries import open_in_browser, serving_summary
    from adapters.labelling.server import Server

    with featcache.Cache(cache) as opened:
        internal.Pictures(opened, root)  # before the features are read, which takes longer
    labeller = adapters.Labeller(
        cache, labels, root=root, columns=columns, target=target, where=where
    )
    server = Server(labeller, port)
    print(printable(serving_summary(server.address, server.port, labeller.file)), flush=True)
    if browser:
        open_in_browser(server.opening_address)
    for name in ("featcache", "adapters", "waitress"):  # each refit would repeat its remarks
        logging.getLogger(name).setLevel(logging.ERROR)
    server.run()
    say(f"{labeller.file} is saved. There are {sum(labeller.counts().values()):,} training labels.")


@command(CLASSIFY, "suggest scans.h5 -n 30 --labels labels.csv -o next.csv")
def suggest(
    cache: CachePath,
    output: Annotated[Path, output_option("FILE.csv", "The table to fill in.")],
    n: Annotated[int, option(OUTPUT, "How many images.", "-n")] = 24,
    labels: Labels = None,
    columns: Columns = None,
    target: Target = None,
    where: Where = None,
) -> None:
    """Name the unlabelled images most worth labelling next."""
    table = adapters.suggest(**locals())
    say(
        f"Wrote {output}: {len(table):,} images. Fill in its column {table.columns[1]}, and pass it "
        "as --labels."
    )


@command(CLASSIFY, "fit scans.h5 -o model.h5 --suspects suspects.csv")
def fit(
    cache: CachePath,
    output: Annotated[Path, output_option("MODEL.h5", "The model to write.")],
    method: Annotated[
        Text,
        option(METHOD, "A name, or MODULE:CLASS.", default="layer-ridge"),
    ] = None,
    settings: Settings = None,
    shots: Annotated[
        Count, option(DRAWS, "Labels per class.", default="all training labels")
    ] = None,
    seed: Annotated[int, option(DRAWS, "Which draw.")] = 0,
    validation: Validation = "none",
    labels: Labels = None,
    columns: Columns = None,
    target: Target = None,
    where: Where = None,
    sensitivity: Sensitivity = None,
    suspects: Annotated[
        Path | None, option(OUTPUT, "Save the labels that look wrong.", metavar="FILE.csv")
    ] = None,
    model: EncoderCopy = None,
    device: Device = "auto",
) -> None:
    """Fit one method on a cache's labels, and save it for predict."""
    result = adapters.fit(**parsed(locals()))
    from adapters.commands.model_summaries import fit_summary

    say(f"{fit_summary(result, suspects)}\nWrote {output}.")


@command(CLASSIFY, "predict model.h5 new-scans/ -o predictions.csv")
def predict(
    fitted: ModelPath,
    images: Annotated[
        list[Path],
        Argument(metavar="IMAGES...", help="A cache, folders, image files or a table of paths."),
    ],
    output: Annotated[Path, output_option("FILE.csv", "The predictions to write.")],
    coverage: Annotated[
        float | None,
        option(OUTPUT, "Add sets of labels that hold the true one so often.", metavar="0.9"),
    ] = None,
    prevalence: Prevalence = None,
    root: Root = None,
    path_column: PathColumn = None,
    model: Annotated[
        list[str] | None, option(ENCODER, "Where each encoder is, if it has moved.")
    ] = None,
    method: OwnClass = None,
    device: Device = "auto",
    precision: Precision = "auto",
) -> None:
    """Label images, or a cache, with a fitted model."""
    options = parsed(locals())
    from adapters.commands.model_summaries import prediction_summary

    columns = featcache.Columns(path=options.pop("path_column", None))
    result = adapters.predict(**options, columns=columns)
    if not result.paths:
        raise featcache.FeatcacheError(
            f"No input could be read. {output} gives the reason for each."
        )
    say(f"{prediction_summary(result, bool(prevalence))}\nWrote {output}.")


@command(
    CLASSIFY,
    "evaluate model.h5 scans.h5 -o evaluation/ --positive malignant",
    "evaluate scans.h5 --folds 5 --by sex,view -o cross-validation/",
)
def evaluate(
    files: Annotated[
        list[Path],
        Argument(metavar="[MODEL.h5] CACHE.h5", help="A model and a cache; with --folds, a cache."),
    ],
    output: Annotated[Path, output_option("DIR", "Where the page and its tables go.")],
    folds: Annotated[
        Text,
        option(FOLDS, "So many folds, or one for each value of a column.", metavar="N|COLUMN"),
    ] = None,
    method: Annotated[
        list[str] | None,
        option(
            FOLDS,
            "Methods to cross-validate; or a model's own MODULE:CLASS.",
            metavar="A,B",
            default="layer-ridge",
        ),
    ] = None,
    settings: Settings = None,
    shots: Annotated[Count, option(FOLDS, "Labels per class.", default="all of a fold's")] = None,
    sensitivity: Sensitivity = None,
    labels: Labels = None,
    columns: Columns = None,
    target: Annotated[
        Text, option(SOURCE, "The column of true labels.", metavar="COLUMN", default="the model's")
    ] = None,
    where: Where = None,
    by: Annotated[
        list[str] | None, option(OUTPUT, "Also give each level of these columns.", metavar="A,B")
    ] = None,
    positive: Annotated[
        Text, option(OUTPUT, "The class whose measures lead.", metavar="LABEL")
    ] = None,
    prevalence: Prevalence = None,
    per: Annotated[
        Literal["image", "group"], option(OUTPUT, "Score images, or patients.")
    ] = "image",
    separate_patients: SeparatePatients = False,
    thumbnails: Annotated[
        bool, option(OUTPUT, "Put the worst mistakes' images in the page.", "--thumbnails")
    ] = False,
    root: MovedImages = None,
    model: EncoderCopy = None,
    device: Device = "auto",
) -> None:
    """Score a fitted model, or cross-validate a method, with intervals, subgroups and shortcuts."""
    options = parsed(locals())
    from adapters.commands.model_summaries import evaluation_summary

    if len(files) > 2:
        raise featcache.FeatcacheError("Give one cache, and at most one model before it.")
    *fitted, cache = options.pop("files")
    result = adapters.evaluate(fitted[0] if fitted else None, cache, **options)
    say(f"{evaluation_summary(result)}\n\nOpen {result.page}")
