"""The application, and the options that its commands share."""

import inspect
from collections import Counter
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import typer
from typer import Argument, Option
from typer.core import TyperCommand

import featcache
from adapters.commands.console import printable

app = typer.Typer(
    help="Extract image features once, then fit and compare few-shot classifiers in seconds.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
CACHE, CLASSIFY, COMPARE, SHARE = "Make a cache", "Classify images", "Compare methods", "Share"
SOURCE, ENCODER, PIXELS, TEXT = "Images and labels", "Encoder", "Pixels", "Prompts"
VIEWS, MACHINE, OUTPUT, METHOD, DRAWS = "Views", "Hardware", "Output", "Method", "Draws"
LANGUAGE_MODEL, TABLES = "Language model", "Tables"


class _EachOptionOnce(TyperCommand):
    """Refuses an option that takes one value and is given two, since the last would silently win."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(args=list(args))
        for parameter, count in Counter(given).items():
            if count > 1 and not (parameter.multiple or getattr(parameter, "is_flag", False)):
                ctx.fail(f"{parameter.opts[0]} takes one value, and is given {count} times.")
        return super().parse_args(ctx, args)


def command(job: str, *examples: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    epilog = "\n\n".join(f"Example: featcache {example}" for example in examples)
    register = app.command(cls=_EachOptionOnce, rich_help_panel=job, epilog=epilog)
    return lambda function: register(_with_column_options(function))


def _with_column_options(function: Callable[..., None]) -> Callable[..., None]:
    """Every command that reads a table has the same flags, in place of its parameter `columns`."""
    own = dict(inspect.signature(function).parameters)
    if not own.pop("columns", None):
        return function
    shared = inspect.signature(_columns).parameters

    @wraps(function)
    def with_options(**given: Any) -> None:
        columns = _columns(**{name: given.pop(name) for name in shared})
        function(**given, columns=columns)

    parameters = [*own.values(), *shared.values()]
    with_options.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_options.__annotations__ = {each.name: each.annotation for each in parameters}
    return with_options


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
Target = Annotated[
    str | None, option(SOURCE, "The column to predict.", metavar="COLUMN", default="the labels")
]
Where = Annotated[
    list[str] | None, option(SOURCE, "Use only the rows with these values.", metavar="COLUMN=A,B")
]
Prevalence = Annotated[
    list[str] | None,
    option(OUTPUT, "How common a class is among these images.", metavar="LABEL=0.05"),
]
Overwrite = Annotated[bool, option(OUTPUT, "Start afresh, and replace the output.", "--overwrite")]
SeparatePatients = Annotated[
    bool, option(SOURCE, "Equal ids in two caches are different people.", "--separate-patients")
]
Text = str | None
Count = int | None
Classes = Annotated[Text, option(SOURCE, "Classes, even if no image has them.", metavar="A,B|FILE")]
PathColumn = Annotated[Text, option(TABLES, "The column of paths.")]
Columns = Any  # a featcache.Columns, from the flags of `_columns`


def _columns(
    path_column: PathColumn = None,
    label_column: Annotated[
        Text, option(TABLES, "The column of labels; class columns, as A+B; or a folder's level.")
    ] = None,
    split_column: Annotated[Text, option(TABLES, "The column of splits.")] = None,
    group_column: Annotated[
        Text, option(TABLES, "The column of patients or scenes; or two, as site+patient.")
    ] = None,
    finding: Annotated[
        Text, option(TABLES, "Make two classes: rows with this label, and the rest.")
    ] = None,
    several_labels: Annotated[
        Literal["drop", "keep"] | None,
        option(TABLES, "Drop rows with several labels, or keep each combination as a class."),
    ] = None,
) -> Columns:
    return featcache.Columns(
        path_column, label_column, split_column, group_column, finding, several_labels
    )


def say(text: object) -> None:
    print(printable(str(text)))
