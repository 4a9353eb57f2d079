"""The command line. Each command parses its arguments, calls one function, and prints."""

import atexit
import gc
import json
import signal
import sys
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

import adapters
import featcache
from featcache.console import printable, say

app = typer.Typer(
    help="Extract CLIP features once, then fit and compare few-shot classifiers in seconds.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

CachePath = Annotated[Path, Argument(metavar="CACHE.h5", help="A cache that extract wrote.")]
Device = Annotated[str, Option(help="auto, cpu, cuda, cuda:N or mps.")]
Root = Annotated[Path | None, Option(help="The folder that the listed paths start from.")]
PromptFiles = Annotated[
    list[str] | None,
    Option(metavar="[SET=]FILE", help="SET is templates, descriptions, negative or contrastive."),
]
ModelCopy = Annotated[str | None, Option(help="Where the model is, if not where the file says.")]
Settings = Annotated[list[str] | None, Option("--set", metavar="METHOD.OPTION=VALUE")]
Validation = Annotated[
    Literal["none", "few", "full"],
    Option(help="Extra labels to tune on: none, up to 4 a class, or the validation split."),
]
Labels = Annotated[Path | None, Option(help="A CSV of corrected labels, splits or groups.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the output, whatever it holds.")]


def _numbers(text: str | None, option: str, kind: Callable[[str], Any] = float) -> Any:
    if text is None:
        return None
    try:
        return tuple(kind(item.strip()) for item in text.split(","))
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not a list of numbers", param_hint=option) from None


def _share(text: str) -> float:
    return float(text[:-1]) / 100 if text.endswith("%") else float(text)


def _pairs(items: list[str] | None, option: str) -> dict[str, str]:
    if bad := [item for item in items or () if "=" not in item]:
        raise typer.BadParameter(f"{bad[0]!r} has no '='", param_hint=option)
    return {key: value for key, _, value in (item.rpartition("=") for item in items or ())}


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


@app.command()
def demo(
    output: Annotated[Path, Option("-o", "--output")] = Path("featcache-demo"),
    model: Annotated[str, Option()] = "ViT-B-32/openai",
    device: Device = "auto",
) -> None:
    """Run the main job on scikit-learn's digits."""
    results = adapters.demo(output, model=model, device=device)
    _print(f"{results}\n\nOpen {results.report}")


@app.command()
def extract(
    source: Annotated[
        str, Argument(help="Class folders, a CSV, a CoOp split, a manifest or its name.")
    ],
    output: Annotated[Path | None, Option("-o", "--output", metavar="CACHE.h5")] = None,
    model: Annotated[
        str | None,
        Option(
            help="ARCH/TAG, hf-hub:ORG/REPO, a folder, or ARCH/CHECKPOINT. "
            "[default: the manifest's, else ViT-B-16/openai]"
        ),
    ] = None,
    tuned_from: Annotated[
        str | None, Option(help="The tag that a checkpoint was tuned from.")
    ] = None,
    root: Root = None,
    name: Annotated[str | None, Option(help="The data set's name in results.")] = None,
    modality: Annotated[str | None, Option(help="Such as x-ray, ct or mri.")] = None,
    prompts: PromptFiles = None,
    wording: Annotated[
        list[str] | None, Option(metavar="LABEL=WORDS", help="A class's words in prompts.")
    ] = None,
    views: Annotated[int | None, Option(help="Random crops of each training image.")] = None,
    test_views: Annotated[
        int | None, Option(help="Random crops of each test image, for TPT.")
    ] = None,
    view_area: Annotated[
        str | None, Option(metavar="LO,HI", help="A crop's share of the area. [default: 0.5,1]")
    ] = None,
    train_per_class: Annotated[
        int | None, Option(help="Keep this many training images a class.")
    ] = None,
    exclude: Annotated[
        list[str] | None, Option(metavar="GLOB", help="Files or folders to leave out.")
    ] = None,
    keep_masks: Annotated[bool, Option("--keep-masks", help="Treat masks as images.")] = False,
    path_column: Annotated[str, Option(help="The CSV's column of paths.")] = "path",
    label_column: Annotated[str, Option(help="The CSV's column of labels.")] = "label",
    split_column: Annotated[str, Option(help="The CSV's column of splits.")] = "split",
    group_column: Annotated[str, Option(help="The CSV's column of patients or scenes.")] = "group",
    bands: Annotated[
        str | None, Option(metavar="R,G,B", help="Bands to show, counted from 1.")
    ] = None,
    value_range: Annotated[
        str | None,
        Option("--range", metavar="LO,HI", help="Values shown as black and white, past 8 bits."),
    ] = None,
    window: Annotated[
        str | None, Option(metavar="C,W", help="DICOM window centre and width.")
    ] = None,
    resize: Annotated[
        Literal["crop", "pad", "squash"] | None, Option(help="[default: the model's]")
    ] = None,
    device: Device = "auto",
    precision: Annotated[str, Option(help="auto, float32, float16 or bfloat16.")] = "auto",
    batch_size: Annotated[int | None, Option(help="Images encoded at once.")] = None,
    workers: Annotated[int | None, Option(help="Images decoded at once.")] = None,
    shard: Annotated[str | None, Option(metavar="I/N", help="Encode share I of N, from 0.")] = None,
    overwrite: Overwrite = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check the images; load no weights.")
    ] = False,
    preview: Annotated[
        Path | None, Option(metavar="FILE.png", help="Draw what the model sees.")
    ] = None,
) -> None:
    """Encode images and prompts into one cache. The same command resumes and updates it."""
    from featcache.sharing.display import extraction_summary

    try:
        result = featcache.extract(
            source,
            output,
            model=model,
            tuned_from=tuned_from,
            root=root,
            name=name,
            modality=modality,
            prompts=prompts or (),
            wording=_pairs(wording, "--wording"),
            views=views,
            test_views=test_views,
            view_area=_numbers(view_area, "--view-area"),
            train_per_class=train_per_class,
            exclude=exclude or (),
            keep_masks=keep_masks,
            columns=featcache.Columns(path_column, label_column, split_column, group_column),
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
            dry_run=dry_run,
            preview=preview,
        )
    except KeyboardInterrupt:
        say("Stopped. Finished work is kept, and the same command resumes.")
        raise
    if result.size:
        _print(extraction_summary(result.census, result.output, result.size))


@app.command()
def info(cache: CachePath, as_json: Annotated[bool, Option("--json")] = False) -> None:
    """Describe a cache."""
    from featcache.sharing.display import cache_summary

    described = featcache.info(cache)
    _print(json.dumps(described, indent=1) if as_json else cache_summary(described))


@app.command()
def verify(file: Annotated[Path, Argument(help="A cache or a fitted model.")]) -> None:
    """Check every row of a file against its checksum."""
    _print(f"{file} is whole: all {featcache.verify(file):,} rows pass their checksums.")


@app.command()
def prompts(
    cache: CachePath,
    prompts: PromptFiles = None,
    llm: Annotated[
        str | None,
        Option(
            metavar="URL_OR_MODEL", help="An OpenAI-compatible server, or a transformers model."
        ),
    ] = None,
    llm_model: Annotated[str | None, Option(help="The model's name on that server.")] = None,
    save: Annotated[
        Path | None,
        Option(metavar="FILE.toml", help="Where the answers go. [default: beside the cache]"),
    ] = None,
    confusers: Annotated[int, Option(help="Confusable classes asked about, for each class.")] = 3,
    descriptions: Annotated[int, Option(help="Descriptions asked for, for each class.")] = 5,
    timeout: Annotated[float, Option(help="Seconds to wait for one answer.")] = 120,
    model: ModelCopy = None,
    device: Device = "auto",
) -> None:
    """Add or replace prompt sets, from files or from a language model. Needs no images."""
    counts = featcache.add_prompts(
        cache,
        prompts or (),
        llm=llm,
        llm_model=llm_model,
        save=save,
        confusers=confusers,
        descriptions=descriptions,
        timeout=timeout,
        model=model,
        device=device,
    )
    _print(f"{cache} now has " + ", ".join(f"{n:,} {name}" for name, n in counts.items()) + ".")


@app.command()
def adapt(
    caches: Annotated[list[Path], Argument(metavar="CACHE.h5...")],
    method: Annotated[
        str | None,
        Option(
            metavar="A,B",
            help="Names, NAME+OPTION=VALUE, MODULE:CLASS or all. [default: zero-shot,tcla,scan,layer-ridge]",
        ),
    ] = None,
    shots: Annotated[
        str | None, Option(metavar="K,K", help="[default: those of 1,2,4,8,16 that fit]")
    ] = None,
    seeds: Annotated[int, Option(help="How many draws.")] = 5,
    settings: Settings = None,
    validation: Validation = "none",
    test: Annotated[Path | None, Option(metavar="OTHER.h5", help="Score on another cache.")] = None,
    label_noise: Annotated[
        str, Option(metavar="P,P", help="Share of wrong labels: 0.25 or 25%.")
    ] = "0",
    labels: Labels = None,
    metric: Annotated[
        Literal["accuracy", "balanced_accuracy", "macro_f1", "auroc", "calibration_error"],
        Option(help="What the tables show."),
    ] = "balanced_accuracy",
    model: ModelCopy = None,
    device: Device = "auto",
    output: Annotated[
        Path | None,
        Option("-o", "--output", metavar="DIR", help="Save results.csv and report.html."),
    ] = None,
    report: Annotated[bool, Option(help="Write report.html under -o.")] = True,
) -> None:
    """Compare few-shot methods on the same draws."""
    from adapters.methods.registry import parse_settings

    results = adapters.adapt(
        caches,
        method=method,
        shots=_numbers(shots, "--shots", int),
        seeds=seeds,
        settings=parse_settings(settings or ()),
        validation=validation,
        test=test,
        label_noise=_numbers(label_noise, "--label-noise", _share),
        labels=labels,
        metric=metric,
        model=model,
        device=device,
        output=output,
        report=report,
    )
    _print(f"{results}\n\nOpen {results.report}" if results.report else results)


@app.command()
def fit(
    cache: CachePath,
    output: Annotated[Path, Option("-o", "--output", metavar="MODEL.h5")],
    method: Annotated[str, Option(help="A name, or MODULE:CLASS.")] = "layer-ridge",
    shots: Annotated[
        int | None, Option(help="Labels a class. [default: all training labels]")
    ] = None,
    seed: Annotated[int, Option(help="Which draw.")] = 0,
    settings: Settings = None,
    validation: Validation = "none",
    labels: Labels = None,
    suspects: Annotated[
        Path | None, Option(metavar="FILE.csv", help="Save the labels that look wrong.")
    ] = None,
    model: ModelCopy = None,
    device: Device = "auto",
) -> None:
    """Fit one method and save it, for predict."""
    from adapters.display import fit_summary
    from adapters.methods.registry import parse_settings

    result = adapters.fit(
        cache,
        output,
        method=method,
        shots=shots,
        seed=seed,
        settings=parse_settings(settings or ()),
        validation=validation,
        labels=labels,
        suspects=suspects,
        model=model,
        device=device,
    )
    _print(f"{fit_summary(result, suspects)}\nWrote {output}.")


@app.command()
def predict(
    fitted: Annotated[Path, Argument(metavar="MODEL.h5", help="A file that fit wrote.")],
    images: Annotated[
        list[Path],
        Argument(
            metavar="IMAGES_OR_CACHE...", help="A cache, folders, image files or a CSV of paths."
        ),
    ],
    output: Annotated[Path, Option("-o", "--output", metavar="FILE.csv")],
    root: Root = None,
    model: ModelCopy = None,
    method: Annotated[
        str | None, Option(metavar="MODULE:CLASS", help="Your own class, if the file holds one.")
    ] = None,
    device: Device = "auto",
) -> None:
    """Label images, or a cache, with a fitted model."""
    from adapters.display import prediction_summary

    result = adapters.predict(
        fitted, images, output, root=root, model=model, method=method, device=device
    )
    _print(f"{prediction_summary(result)}\nWrote {output}.")


@app.command()
def export(
    cache: CachePath,
    output: Annotated[Path, Option("-o", "--output", metavar="SHARED.h5")],
    layers: Annotated[
        str | None, Option(metavar="N,N|none", help="Blocks to keep. [default: all]")
    ] = None,
    views: Annotated[bool, Option(help="Keep the views.")] = True,
    name: Annotated[str | None, Option(help="The data set's name in the copy.")] = None,
    key: Annotated[
        Path | None, Option(metavar="FILE.csv", help="Save which code is which file.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a copy to share, with codes in place of paths and groups."""
    blocks = () if layers == "none" else _numbers(layers, "--layers", int)
    written = featcache.export(
        cache, output, layers=blocks, views=views, name=name, key=key, overwrite=overwrite
    )
    _print(f"Wrote {written}.")


@app.command()
def methods(
    name: Annotated[str | None, Argument(help="Show this method's options.")] = None,
) -> None:
    """List the methods."""
    from adapters.display import method_details, method_list
    from adapters.methods.registry import built_in

    _print(method_details(built_in(name)) if name else method_list(adapters.list_methods()))


@app.command()
def datasets(
    name: Annotated[str | None, Argument(help="Show this set's source and layout.")] = None,
) -> None:
    """List the data sets that extract knows by name."""
    from featcache.sharing.display import dataset_details, dataset_list
    from featcache.sources.manifests import shipped_manifest

    _print(dataset_details(shipped_manifest(name)) if name else dataset_list(featcache.datasets()))


def main() -> None:
    # A scheduler's warning before it kills a job is treated as Ctrl-C, which saves finished work.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Python's last search for cycles, among torch's objects, would add up to a second.
    atexit.register(gc.freeze)
    try:
        app(prog_name="featcache")
    except featcache.FeatcacheError as error:
        say(f"Error: {error}")
        sys.exit(1)
    except OSError as error:
        say(f"Error: {error.filename or 'the system says'}: {error.strerror or error}.")
        sys.exit(1)


if __name__ == "__main__":
    main()
