"""`info` and `verify`."""

import os
from typing import Any

from pydantic import JsonValue

from featcache.catalogue.census import take_census
from featcache.records import ClassName, EncoderInfo, Record
from featcache.reporting import progress
from featcache.store.cache import Cache
from featcache.store.container import Container
from featcache.store.contents import Contents


class ModelSummary(Record):
    """The part of a model's header that can be read without its method."""

    class Description(Record, extra="allow"):
        dataset: str
        classes: list[ClassName]
        encoder: EncoderInfo
        more_encoders: list[EncoderInfo] = []
        labels_used: int

    method: str
    options: dict[str, JsonValue]
    description: Description
    report: dict[str, JsonValue] | None = None


def info(cache: str | os.PathLike[str]) -> dict[str, Any]:
    """What a cache or a fitted model holds, as plain values. It reads no features.

    Args:
        cache: A cache or its path; or a model's file.
    """
    with Container(cache, None) as file:
        described = _of_model(file) if file.kind == "model" else _of_cache(cache)
        size = file.path.stat().st_size
        return described | {"kind": file.kind, "format_version": file.format_version, "bytes": size}


def _of_model(file: Container) -> dict[str, Any]:
    summary = file.read_header(ModelSummary)
    described = summary.model_dump(mode="json")
    wording = {name.label: name.wording for name in summary.description.classes}
    return {
        **described.pop("description"),
        **described,
        "classes": list(wording),
        "wording": wording,
    }


def _of_cache(cache: str | os.PathLike[str]) -> dict[str, Any]:
    with Cache(cache) as opened:
        header = opened.header
        census = take_census(opened.images, header.dataset.classes, opened.skipped)
        described = header.model_dump(mode="json", exclude={"columns"})
        for name, prompts in described["prompts"].items():
            prompts["sentences"] = opened.shape(f"text/{name}/sentence")[0]
        return {
            **described.pop("dataset"),
            **vars(census),
            "skipped": [file._asdict() for file in census.skipped],
            "findings": census.findings(),
            **described,
        }


def verify(path: str | os.PathLike[str]) -> int:
    """Check every row of a cache or a fitted model. Returns how many there are, or raises.

    Args:
        path: The file to check against its checksums.
    """
    with Container(path, None) as file:
        total = sum(file.shape(name)[0] for name in file.array_names)
        with progress("Verifying", total, "rows") as advance:
            for name in file.array_names:
                for rows, _ in file.blocks(name):
                    advance(len(rows))
        is_cache = file.kind == "cache"
    if is_cache:
        with Cache(path) as cache:  # reading them checks the arrays against each other
            Contents.of(cache)
    return total
