"""The commands for passing a cache on."""

from pathlib import Path
from typing import Annotated

from typer import Argument

import featcache
from adapters.commands.app import (
    OUTPUT,
    SHARE,
    CachePath,
    Overwrite,
    SeparatePatients,
    Text,
    command,
    option,
    output_option,
    say,
)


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
    keep_columns: Annotated[
        Text, option(OUTPUT, "Descriptive columns to keep.", metavar="A,B", default="none")
    ] = None,
    name: Annotated[Text, option(OUTPUT, "The data set's name in the copy.")] = None,
    key: Annotated[
        Path | None, option(OUTPUT, "Save which code is which file.", metavar="FILE.csv")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a copy to share, with codes in place of paths and groups."""
    written = featcache.export(**locals())
    say(f"Wrote {written}.")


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
        say(f"Wrote {output}: {len(merged.images):,} images, encoded by {encoders}.")


@command(SHARE, "verify shared.h5")
def verify(file: Annotated[Path, Argument(help="A cache or a fitted model.")]) -> None:
    """Check every row of a file against its checksum."""
    say(f"{file} is whole: all {featcache.verify(file):,} rows pass their checksums.")
