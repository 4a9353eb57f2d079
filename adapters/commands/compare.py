"""The commands that compare methods."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument

import adapters
from adapters.commands.app import (
    COMPARE,
    DRAWS,
    ENCODER,
    METHOD,
    OUTPUT,
    SOURCE,
    Columns,
    Device,
    EncoderCopy,
    Labels,
    Metric,
    Overwrite,
    SeparatePatients,
    Settings,
    Target,
    Text,
    Validation,
    Where,
    command,
    metric_option,
    option,
    output_option,
    say,
)
from adapters.commands.console import aligned
from adapters.commands.values import parsed
from adapters.methods.listing import BUILT_IN

COMBINED = "featcache-report"
COMBINED_HELP = f"the folder itself; for several, {COMBINED}"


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
    columns: Columns = None,
    target: Target = None,
    where: Where = None,
    test: Annotated[
        Path | None, option(SOURCE, "Score on another cache.", metavar="OTHER.h5")
    ] = None,
    separate_patients: SeparatePatients = False,
    root: Annotated[
        Path | None, option(SOURCE, "For ldc: where the images are, if they have moved.")
    ] = None,
    output: Annotated[
        Path | None, output_option("DIR", "Add the runs to the study in this folder.")
    ] = None,
    metric: Annotated[Metric | None, metric_option()] = None,
    report: Annotated[bool, option(OUTPUT, "Write report.html there.")] = True,
    save_predictions: Annotated[
        bool, option(OUTPUT, "Keep each test image's probabilities there.", "--save-predictions")
    ] = False,
    overwrite: Overwrite = False,
    model: EncoderCopy = None,
    device: Device = "auto",
) -> None:
    """Compare few-shot methods on the same draws."""
    study = adapters.adapt(**parsed(locals()))
    say(f"{study}\n\nOpen {study.report}" if study.report else study)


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
    say(f"{study}\n\nOpen {study.report}")


@command(COMPARE, "methods tcla")
def methods(name: Annotated[Text, Argument(help="Show this method's options.")] = None) -> None:
    """List the methods."""
    if name:
        from adapters.commands.model_summaries import method_details
        from adapters.methods.registry import built_in

        say(method_details(built_in(name)))
    else:
        rows = [(name, *listed[1:]) for name, listed in BUILT_IN.items()]
        say(aligned([("name", "uses", "what it does"), *rows]))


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
    say(f"{study}\n\nOpen {study.report}")
