"""How the commands' results read on a terminal."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from featcache.catalogue.census import Census
from featcache.sources.manifests import Manifest
from featcache.store.header import block_number

CLASSES_SHOWN = 30


def aligned(rows: Sequence[Sequence[object]]) -> str:
    """Plain columns: text to the left, numbers to the right."""
    cells = [[f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    pads = [str.rjust if isinstance(cell, int) else str.ljust for cell in rows[-1]]
    lines = ("  ".join(p(c, w) for p, c, w in zip(pads, row, widths, strict=True)) for row in cells)
    return "\n".join(line.rstrip() for line in lines)


def class_table(wording: Mapping[str, str], counts: Mapping[str, Mapping[str, int]]) -> str:
    if not wording:
        return "No image has a label."
    shown = list(wording)[:CLASSES_SHOWN]
    rows: list[list[object]] = [["class", "wording", *counts]]
    rows += [
        [label, wording[label], *(split[label] for split in counts.values())] for label in shown
    ]
    rest = f"(the first {len(shown)} are shown)" if len(wording) > len(shown) else ""
    rows.append(
        [f"{len(wording):,} classes", rest, *(sum(split.values()) for split in counts.values())]
    )
    return aligned(rows)


def extraction_summary(census: Census, output: Path | None, size: int) -> str:
    """With no output, it was a dry run."""
    outcome = f"Wrote {output}:" if output else "The cache would hold"
    total = f"{outcome} {census.images:,} images in {'' if output else 'about '}{decimal(size)}."
    return f"{class_table(census.wording, census.counts)}\n{total}"


def cache_summary(info: Mapping[str, Any]) -> str:
    encoder, views = info["encoder"], info["views"]
    identity = encoder["identity"]
    blocks = sorted({block_number(tap) for tap in encoder["taps"] if "/" in tap})
    whole = blocks and blocks == list(range(1, len(blocks) + 1))
    kinds = " and ".join(sorted({tap.partition("/")[2] for tap in encoder["taps"]} - {""}))
    layers = f"1 to {len(blocks)}" if whole else ", ".join(map(str, blocks))
    size = " x ".join(map(str, identity["preprocessing"]["size"]))
    rules = [f"{rule} {value}" for rule, value in identity["pixels"].items() if value]
    runs = dict.fromkeys(_run(run) for run in info["provenance"])
    rows = [
        ("data set", ", ".join(filter(None, (info["name"], info["modality"])))),
        (
            "images",
            f"{info['images']:,}, in {info['groups']:,} groups"
            if info["groups"]
            else f"{info['images']:,}",
        ),
        (
            "model",
            f"{encoder['name']} ({identity['activation']}, weights {identity['weights_sha256'][:12]})",
        ),
        (
            "features",
            f"embedding of {encoder['taps']['embedding']}"
            + (f"; {kinds} of blocks {layers}" if blocks else ""),
        ),
        ("pixels", ", ".join([f"{identity['preprocessing']['resize']} to {size}", *rules])),
        (
            "views",
            f"{views['per_training_image']} a training image, {views['per_test_image']} a test image",
        ),
        (
            "prompts",
            ", ".join(f"{found['sentences']:,} {name}" for name, found in info["prompts"].items()),
        ),
        ("computed in", "; ".join(runs)),
        ("file", f"{decimal(info['bytes'])}, format {info['format_version']}"),
    ]
    if info["train_per_class"]:
        rows.insert(2, ("cut to", f"{info['train_per_class']} training images a class"))
    parts = aligned(rows), class_table(info["wording"], info["counts"]), "\n".join(info["findings"])
    return "\n\n".join(filter(None, parts))


def dataset_list(manifests: Mapping[str, Manifest]) -> str:
    tested = {"real": "real images", "mock": "a mock tree only", None: ""}
    rows = [
        (n, m.modality, m.paper or "", tested[m.tested_on], m.title) for n, m in manifests.items()
    ]
    return aligned([("name", "modality", "paper", "layout tested on", "title"), *rows])


def dataset_details(manifest: Manifest) -> str:
    rows = [
        (key, getattr(manifest, key)) for key in ("title", "source", "citation", "licence", "model")
    ]
    for layout in manifest.layout:
        counts = ", ".join(f"{count:,} {what}" for what, count in layout.counts.items())
        rows.append(
            (
                "layout",
                f"{layout.kind}: {', '.join(layout.needed_paths)}" + f" ({counts})" * bool(counts),
            )
        )
    return aligned(rows)


def _run(run: Mapping[str, Any]) -> str:
    cosine = run["lowest_cosine_to_float32"]
    deviation = "" if cosine is None else f" (lowest cosine to float32 {cosine:.6f})"
    return f"{run['precision']} on {run['device']}{deviation}"
