"""The command line. Each command parses its arguments, calls one function, and prints."""

import atexit
import gc
import json
import logging
import re
import signal
import sys
import warnings
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import typer
from typer import Argument, Option

import adapters
import featcache
from featcache.terminal.console import Terminal, printable

app = typer.Typer(
    help="Extract image features once, then fit and compare few-shot classifiers in seconds.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

CACHE, CLASSIFY, COMPARE, SHARE = "Make a cache", "Classify images", "Compare methods", "Share"
SOURCE, ENCODER, PIXELS, TEXT = "Images and labels", "Encoder", "Pixels", "Prompts"
VIEWS, MACHINE, OUTPUT, METHOD, DRAWS = "Views", "Hardware", "Output", "Method", "Draws"
LANGUAGE_MODEL = "Language model"
COMBINED = "featcache-report"
COMBINED_HELP = f"the folder itself; for several, {COMBINED}"


def command(job: str, *examples: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    epilog = "\n\n".join(f"Example: featcache {example}" for example in examples)
    return app.command(rich_help_panel=job, epilog=epilog)


def option(
    topic: str, text: str, *names: str, metavar: str | None = None, default: str = ""
) -> Any:
    """`default` says in words what happens when the option is left out."""
    shown = default or True
    return Option(*names, help=text, metavar=metavar, rich_help_panel=topic, show_default=shown)


def output_option(metavar: str, text: str) -> Any:
    return option(OUTPUT, text, "-o", "--output", metavar=metavar)


def metric_option() -> Any:
    return option(OUTPUT, ", ".join(get_args(Metric)) + ".", metavar="NAME")


Metric = Literal["accuracy", "balanced_accuracy", "macro_f1", "auroc", "calibration_error"]
CachePath = Annotated[Path, Argument(metavar="CACHE.h5", help="A cache that extract wrote.")]
ModelPath = Annotated[Path, Argument(metavar="MODEL.h5", help="A file that fit wrote.")]
OwnClass = Annotated[
    str | None, option(METHOD, "Your own class, if the file holds one.", metavar="MODULE:CLASS")
]
MovedImages = Annotated[
    Path | None, option(SOURCE, "Where the images are, if they have moved.", "--root")
]
Device = Annotated[str, option(MACHINE, "auto, cpu, cuda, cuda:N or mps.")]
Precision = Annotated[str, option(MACHINE, "auto, float32, float16 or bfloat16.")]
Root = Annotated[Path | None, option(SOURCE, "The folder that the listed paths start from.")]
PromptFiles = Annotated[
    list[str] | None,
    option(
        TEXT, "SET is templates, descriptions, negative or contrastive.", metavar="FILE|SET=FILE"
    ),
]
EncoderCopy = Annotated[str | None, option(ENCODER, "Where the encoder is, if it has moved.")]
Settings = Annotated[
    list[str] | None,
    option(
        METHOD,
        "Set an option; adapt sweeps a list of values.",
        "--set",
        metavar="METHOD.OPTION=VALUE",
    ),
]
Validation = Annotated[
    Literal["none", "few", "full"],
    option(DRAWS, "Extra labels to tune on: none, up to 4 per class, or the validation split."),
]
Labels = Annotated[
    list[Path] | None, option(SOURCE, "A table of corrected labels, splits or groups.")
]
Overwrite = Annotated[bool, option(OUTPUT, "Start afresh, and replace the output.", "--overwrite")]
SeparatePatients = Annotated[
    bool, option(SOURCE, "Equal ids in two caches are different people.", "--separate-patients")
]
Text = str | None
Count = int | None
Classes = Annotated[Text, option(SOURCE, "Classes, even if no image has them.", metavar="A,B|FILE")]


def _numbers(texts: str | list[str] | None, flag: str, kind: Callable[[str], Any] = float) -> Any:
    if texts is None:
        return None
    text = texts if isinstance(texts, str) else ",".join(texts)
    try:
        return tuple(kind(item.strip()) for item in text.split(","))
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not a list of numbers", param_hint=flag) from None


def _share(text: str) -> float:
    return float(text[:-1]) / 100 if text.endswith("%") else float(text)


def _pairs(items: list[str] | None, flag: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for item in items or ():
        key, equals, value = item.rpartition("=")
        if not equals or pairs.setdefault(key, value) != value:
            fault = f"{key!r} is given twice" if equals else f"{item!r} has no '='"
            raise typer.BadParameter(fault, param_hint=flag)
    return pairs


def _shares(items: list[str] | None, flag: str) -> dict[str, float]:
    """LABEL=0.1, repeated or with commas between."""
    parts = [part for item in items or () for part in re.split(r"(?<=[\d%]),(?=[^,]*=)", item)]
    try:
        return {label.strip(): _share(share) for label, share in _pairs(parts, flag).items()}
    except ValueError:
        raise typer.BadParameter("write LABEL=0.95 or LABEL=95%", param_hint=flag) from None


def _class_names(typed: str | None) -> list[str] | None:
    from featcache.textfiles import read_text

    if typed is None:
        return None
    is_file = "," not in typed and (Path(typed).is_file() or re.search(r"\.(txt|csv)$|/", typed))
    names = read_text(Path(typed)).splitlines() if is_file else typed.split(",")
    return [name.strip() for name in names if name.strip()]


def _print(text: object) -> None:
    print(printable(str(text)))


def _show_version(asked: bool) -> None:
    if asked:
        print(f"featcache {version('featcache')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


@command(CACHE, "extract scans/ -o scans.h5", "extract labels.csv --dry-run --preview seen.png")
def extract(
    source: Annotated[
        str, Argument(help="Class folders, a table, a CoOp split, a manifest or its name.")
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
    path_column: Annotated[Text, option(SOURCE, "The table's column of paths.")] = None,
    label_column: Annotated[Text, option(SOURCE, "The table's column of labels.")] = None,
    split_column: Annotated[Text, option(SOURCE, "The table's column of splits.")] = None,
    group_column: Annotated[
        Text, option(SOURCE, "Its column of patients or scenes; or two, as site+patient.")
    ] = None,
    groups: Annotated[
        Literal["auto", "folders", "none"] | None,
        option(SOURCE, "folders: each folder in a class is a patient. none: there are no groups."),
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
    wording: Annotated[
        list[str] | None, option(TEXT, "A class's words in prompts.", metavar="LABEL=WORDS")
    ] = None,
    bands: Annotated[
        Text, option(PIXELS, "Bands to show, counted from 1.", metavar="R,G,B")
    ] = None,
    value_range: Annotated[
        Text,
        option(PIXELS, "Values shown as black and white, past 8 bits.", "--range", metavar="LO,HI"),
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
    from featcache.terminal.summaries import extraction_summary

    result = featcache.extract(
        source,
        output,
        model=model,
        tuned_from=tuned_from,
        root=root,
        name=name,
        modality=modality,
        classes=_class_names(classes),
        prompts=prompts or (),
        wording=_pairs(wording, "--wording"),
        views=views,
        test_views=test_views,
        view_area=_numbers(view_area, "--view-area"),
        train_per_class=train_per_class,
        exclude=exclude,
        keep_masks=keep_masks,
        columns=featcache.Columns(path_column, label_column, split_column, group_column),
        groups=groups,
        bands=_numbers(bands, "--bands", int),
        range=_numbers(value_range, "--range"),
        window=_numbers(window, "--window"),
        resize=resize,
        device=device,
        precision=precision,
        batch_size=batch_size,
        workers=workers,
        shard=shard,
        overwrite=overwrite,
        drop_missing=drop_missing,
        dry_run=dry_run,
        preview=preview,
    )
    if result.size:
        _print(extraction_summary(result.census, result.output, result.size))


@command(CACHE, "prompts scans.h5 --prompts templates.txt", "prompts scans.h5 --classes cyst")
def prompts(
    cache: CachePath,
    prompts: PromptFiles = None,
    classes: Classes = None,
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
    counts = featcache.add_prompts(
        cache,
        prompts or (),
        classes=_class_names(classes),
        llm=llm,
        llm_model=llm_model,
        save=save,
        confusers=confusers,
        descriptions=descriptions,
        timeout=timeout,
        model=model,
        device=device,
    )
    sets = ", ".join(f"{count:,} {name}" for name, count in counts.items())
    _print(f"{cache} now has {sets or 'those classes'}.")


@command(CACHE, "info scans.h5")
def info(
    cache: CachePath,
    as_json: Annotated[bool, option(OUTPUT, "Give everything, as JSON.", "--json")] = False,
) -> None:
    """Describe a cache."""
    from featcache.terminal.summaries import cache_summary

    described = featcache.info(cache)
    _print(json.dumps(described, indent=1) if as_json else in_flags(cache_summary(described)))


@command(CACHE, "datasets eurosat")
def datasets(
    name: Annotated[Text, Argument(help="Show this set's source and layout.")] = None,
) -> None:
    """List the public data sets that extract knows by name."""
    from featcache.sources.manifests import shipped_manifest
    from featcache.terminal.summaries import dataset_details, dataset_list

    _print(dataset_details(shipped_manifest(name)) if name else dataset_list(featcache.datasets()))


@command(CLASSIFY, "label scans.h5 --labels labels.csv")
def label(
    cache: CachePath,
    labels: Annotated[
        list[Path],
        option(SOURCE, "The CSV that keeps the labels. Of several, the last is written."),
    ],
    root: MovedImages = None,
    port: Annotated[int, option(OUTPUT, "The port to listen on.", default="a free one")] = 0,
    browser: Annotated[bool, option(OUTPUT, "Open the page in a browser.")] = True,
) -> None:
    """Label images on a page, while a model learns from you. It serves this computer only."""
    from adapters.labelling.server import Server
    from adapters.terminal import open_in_browser, serving_summary

    with featcache.Cache(cache) as opened:
        featcache.Pictures(opened, root)  # before the features are read, which takes longer
    labeller = adapters.Labeller(cache, labels, root=root)
    server = Server(labeller, port)
    print(printable(serving_summary(server.address, server.port, labeller.file)), flush=True)
    if browser:
        open_in_browser(server.opening_address)
    for name in ("featcache", "adapters", "waitress"):  # each refit would repeat its remarks
        logging.getLogger(name).setLevel(logging.ERROR)
    server.run()
    _print(
        f"{labeller.file} is saved. There are {sum(labeller.counts().values()):,} training labels."
    )


@command(CLASSIFY, "suggest scans.h5 -n 30 --labels labels.csv -o next.csv")
def suggest(
    cache: CachePath,
    output: Annotated[Path, output_option("FILE.csv", "The table to fill in.")],
    n: Annotated[int, option(OUTPUT, "How many images.", "-n")] = 24,
    labels: Labels = None,
) -> None:
    """Name the unlabelled images most worth labelling next."""
    table = adapters.suggest(cache, n, output, labels=labels)
    _print(
        f"Wrote {output}: {len(table):,} images. Fill in its column label, and pass it as --labels."
    )


@command(CLASSIFY, "fit scans.h5 -o model.h5 --suspects suspects.csv")
def fit(
    cache: CachePath,
    output: Annotated[Path, output_option("MODEL.h5", "The model to write.")],
    method: Annotated[
        Text,
        option(
            METHOD, "A name, or MODULE:CLASS.", default="layer-ridge, with any unlabelled images"
        ),
    ] = None,
    settings: Settings = None,
    shots: Annotated[
        Count, option(DRAWS, "Labels per class.", default="all training labels")
    ] = None,
    seed: Annotated[int, option(DRAWS, "Which draw.")] = 0,
    validation: Validation = "none",
    labels: Labels = None,
    sensitivity: Annotated[
        list[str] | None,
        option(METHOD, "Keep a threshold that finds this share of a class.", metavar="LABEL=0.95"),
    ] = None,
    suspects: Annotated[
        Path | None, option(OUTPUT, "Save the labels that look wrong.", metavar="FILE.csv")
    ] = None,
    model: EncoderCopy = None,
    device: Device = "auto",
) -> None:
    """Fit one method on a cache's labels, and save it for predict."""
    from adapters.methods.registry import parse_settings
    from adapters.terminal import fit_summary

    result = adapters.fit(
        cache,
        output,
        method=method,
        shots=shots,
        seed=seed,
        settings=parse_settings(settings or ()),
        validation=validation,
        labels=labels,
        sensitivity=_shares(sensitivity, "--sensitivity"),
        suspects=suspects,
        model=model,
        device=device,
    )
    _print(f"{fit_summary(result, suspects)}\nWrote {output}.")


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
    prevalence: Annotated[
        list[str] | None,
        option(OUTPUT, "How common a class is among these images.", metavar="LABEL=0.05"),
    ] = None,
    root: Root = None,
    model: Annotated[
        list[str] | None, option(ENCODER, "Where each encoder is, if it has moved.")
    ] = None,
    method: OwnClass = None,
    device: Device = "auto",
    precision: Precision = "auto",
) -> None:
    """Label images, or a cache, with a fitted model."""
    from adapters.terminal import prediction_summary

    result = adapters.predict(
        fitted,
        images,
        output,
        coverage=coverage,
        prevalence=_shares(prevalence, "--prevalence"),
        root=root,
        model=model,
        method=method,
        device=device,
        precision=precision,
    )
    if not result.paths:
        raise featcache.FeatcacheError(
            f"No input could be read. {output} gives the reason for each."
        )
    _print(f"{prediction_summary(result, bool(prevalence))}\nWrote {output}.")


@command(CLASSIFY, "evaluate model.h5 scans.h5 -o evaluation/ --positive malignant")
def evaluate(
    fitted: ModelPath,
    cache: CachePath,
    output: Annotated[Path, output_option("DIR", "Where the page and its tables go.")],
    labels: Labels = None,
    positive: Annotated[
        Text, option(OUTPUT, "The class whose measures lead.", metavar="LABEL")
    ] = None,
    per: Annotated[
        Literal["image", "group"], option(OUTPUT, "Score images, or patients.")
    ] = "image",
    separate_patients: SeparatePatients = False,
    thumbnails: Annotated[
        bool, option(OUTPUT, "Put the worst mistakes' images in the page.", "--thumbnails")
    ] = False,
    root: MovedImages = None,
    method: OwnClass = None,
) -> None:
    """Score a fitted model on a test split or another cache, with intervals and curves."""
    from adapters.terminal import evaluation_summary

    result = adapters.evaluate(
        fitted,
        cache,
        output,
        labels=labels,
        positive=positive,
        per=per,
        separate_patients=separate_patients,
        thumbnails=thumbnails,
        root=root,
        method=method,
    )
    _print(f"{evaluation_summary(result)}\n\nOpen {result.page}")


@command(
    COMPARE,
    "adapt scans.h5 -o results/",
    "adapt a.h5 b.h5 --method tcla,gda --shots 1,4,16 --seeds 50",
)
def adapt(
    caches: Annotated[list[Path], Argument(metavar="CACHE.h5...", help="One or more caches.")],
    method: Annotated[
        list[str] | None,
        option(
            METHOD,
            "Names, NAME+OPTION=VALUE, MODULE:CLASS or all.",
            metavar="A,B",
            default="zero-shot,tcla,scan,layer-ridge",
        ),
    ] = None,
    settings: Settings = None,
    compare_encoders: Annotated[
        bool, option(METHOD, "Run each on each of the cache's encoders.", "--compare-encoders")
    ] = False,
    shots: Annotated[
        list[str] | None,
        option(DRAWS, "Labels per class.", metavar="K,K", default="those of 1,2,4,8,16 that fit"),
    ] = None,
    seeds: Annotated[int, option(DRAWS, "How many draws.")] = 5,
    pick: Annotated[
        Literal["random", "suggested"],
        option(DRAWS, "suggested: play the loop of suggest, beside labelling at random."),
    ] = "random",
    validation: Validation = "none",
    base_to_new: Annotated[
        bool, option(DRAWS, "Fit on half of the classes; also score the rest.", "--base-to-new")
    ] = False,
    label_noise: Annotated[
        list[str] | None,
        option(DRAWS, "Share of wrong labels: 0.25 or 25%.", metavar="P,P", default="0"),
    ] = None,
    labels: Labels = None,
    test: Annotated[
        Path | None, option(SOURCE, "Score on another cache.", metavar="OTHER.h5")
    ] = None,
    separate_patients: SeparatePatients = False,
    output: Annotated[
        Path | None, output_option("DIR", "Add the runs to the study in this folder.")
    ] = None,
    metric: Annotated[Metric, metric_option()] = "balanced_accuracy",
    report: Annotated[bool, option(OUTPUT, "Write report.html there.")] = True,
    save_predictions: Annotated[
        bool, option(OUTPUT, "Keep each test image's probabilities there.", "--save-predictions")
    ] = False,
    overwrite: Overwrite = False,
    model: EncoderCopy = None,
    device: Device = "auto",
) -> None:
    """Compare few-shot methods on the same draws."""
    from adapters.methods.registry import parse_settings

    study = adapters.adapt(
        caches,
        method=",".join(method) if method else None,
        shots=_numbers(shots, "--shots", int),
        seeds=seeds,
        settings=parse_settings(settings or ()),
        compare_encoders=compare_encoders,
        pick=pick,
        validation=validation,
        test=test,
        separate_patients=separate_patients,
        base_to_new=base_to_new,
        label_noise=_numbers(label_noise or "0", "--label-noise", _share),
        labels=labels,
        metric=metric,
        model=model,
        device=device,
        output=output,
        report=report,
        save_predictions=save_predictions,
        overwrite=overwrite,
    )
    _print(f"{study}\n\nOpen {study.report}" if study.report else study)


@command(COMPARE, "report results/", "report eurosat/ busi/ -o both/")
def report(
    folders: Annotated[list[Path], Argument(metavar="DIR...", help="Folders that adapt wrote.")],
    output: Annotated[
        Path | None,
        option(OUTPUT, "Where to write.", "-o", "--output", metavar="DIR", default=COMBINED_HELP),
    ] = None,
    metric: Annotated[Metric | None, metric_option()] = None,
) -> None:
    """Rebuild the tables and the page from saved runs. Needs no cache."""
    output = output or (folders[0] if len(folders) == 1 else Path(COMBINED))
    study = adapters.load_study(folders, output, metric=metric)
    _print(f"{study}\n\nOpen {study.report}")


@command(COMPARE, "methods tcla")
def methods(name: Annotated[Text, Argument(help="Show this method's options.")] = None) -> None:
    """List the methods."""
    from adapters.methods.registry import built_in
    from adapters.terminal import method_details, method_list

    _print(method_details(built_in(name)) if name else method_list(adapters.list_methods()))


@command(COMPARE, "demo")
def demo(
    output: Annotated[Path, output_option("DIR", "Where everything goes.")] = Path(
        "featcache-demo"
    ),
    model: Annotated[str, option(ENCODER, "As for extract.")] = "ViT-B-32/openai",
    device: Device = "auto",
) -> None:
    """Extract scikit-learn's handwritten digits, and compare the methods on them."""
    study = adapters.demo(output, model=model, device=device)
    _print(f"{study}\n\nOpen {study.report}")


@command(SHARE, "export scans.h5 -o shared.h5 --key key.csv")
def export(
    cache: CachePath,
    output: Annotated[Path, output_option("SHARED.h5", "The copy to write.")],
    model: Annotated[
        Text, option(OUTPUT, "The one encoder to keep.", metavar="NAME|N", default="all")
    ] = None,
    layers: Annotated[
        Text, option(OUTPUT, "Blocks to keep.", metavar="N,N|none", default="all")
    ] = None,
    views: Annotated[bool, option(OUTPUT, "Keep the views.")] = True,
    name: Annotated[Text, option(OUTPUT, "The data set's name in the copy.")] = None,
    key: Annotated[
        Path | None, option(OUTPUT, "Save which code is which file.", metavar="FILE.csv")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a copy to share, with codes in place of paths and groups."""
    blocks = () if layers == "none" else _numbers(layers, "--layers", int)
    written = featcache.export(
        cache,
        output,
        model=model,
        layers=blocks,
        views=views,
        name=name,
        key=key,
        overwrite=overwrite,
    )
    _print(f"Wrote {written}.")


@command(SHARE, "merge site-a.h5 site-b.h5 -o both.h5")
def merge(
    caches: Annotated[list[Path], Argument(metavar="CACHE.h5...", help="Two or more caches.")],
    output: Annotated[Path, output_option("CACHE.h5", "The cache to write.")],
    name: Annotated[Text, option(OUTPUT, "The data set's name in results.")] = None,
    separate_patients: SeparatePatients = False,
    overwrite: Overwrite = False,
) -> None:
    """Join caches: more images under one encoder, or more encoders over the same images."""
    with featcache.merge(
        caches, output, name=name, separate_patients=separate_patients, overwrite=overwrite
    ) as merged:
        encoders = ", ".join(encoder.name for encoder in merged.header.encoders)
        _print(f"Wrote {output}: {len(merged.images):,} images, encoded by {encoders}.")


@command(SHARE, "verify shared.h5")
def verify(file: Annotated[Path, Argument(help="A cache or a fitted model.")]) -> None:
    """Check every row of a file against its checksum."""
    _print(f"{file} is whole: all {featcache.verify(file):,} rows pass their checksums.")


def in_flags(message: str) -> str:
    """The library writes `views=10` and `info()`. Here those are --views 10 and `featcache info`."""

    def translated(match: re.Match[str]) -> str:
        name, is_call, value = match.groups()
        if is_call:
            commands = {"add_prompts": "prompts", "load_study": "report", "list_methods": "methods"}
            return f"`featcache {commands.get(name, name)}`"
        flag = _flags().get(re.sub(r"columns\.(.*)", r"\1_column", name))
        return f"{flag} {value or ''}".strip() if flag else match[0]

    return re.sub(r"`([a-z_.]+)(\(\))?(?:=([^`]*))?`", translated, message)


@cache
def _flags() -> dict[str, str]:
    """By the name of the library's parameter."""
    commands: Any = typer.main.get_command(app)
    every = [parameter for each in commands.commands.values() for parameter in each.params]
    flags = {found.name: found.opts[-1] for found in every if found.opts[-1].startswith("--")}
    return flags | {"range": "--range", "output": "-o"}


def _stop(*_: object) -> None:
    """A scheduler's warning before it kills a job is treated as Ctrl-C, which saves finished work."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # it may come twice: from Slurm and from torchrun
    raise KeyboardInterrupt


def main() -> None:
    signal.signal(signal.SIGTERM, _stop)
    # Python's last search for cycles, among torch's objects, would add up to a second.
    atexit.register(gc.freeze)
    # featcache holds its own limit on pixels, and reports a bad file once, as skipped.
    warnings.filterwarnings("ignore", "Image size .* exceeds limit")
    logging.getLogger("tifffile").setLevel(logging.CRITICAL)
    terminal = Terminal(in_flags)
    try:
        with terminal.attached():
            app(prog_name="featcache")
    except featcache.FeatcacheError as error:
        terminal.say(f"Error: {error}")
        sys.exit(1)
    except OSError as error:
        terminal.say(f"Error: {error.filename or 'the system says'}: {error.strerror or error}.")
        sys.exit(1)


if __name__ == "__main__":
    main()
