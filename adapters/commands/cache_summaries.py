"""How a cache, a model and a data set read on a terminal."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from adapters.commands.console import aligned
from featcache.internal import Census, Layer, Manifest

CLASSES_SHOWN = 30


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
    views = info["views"]
    groups = f", in {info['groups']:,} groups" if info["groups"] else ""
    rows = [
        ("data set", ", ".join(filter(None, (info["name"], info["modality"])))),
        ("images", f"{info['images']:,}{groups}"),
    ]
    if columns := [f"{name} ({count:,} values)" for name, count in info["columns"].items()]:
        rows.append(("columns", ", ".join(columns)))
    if info["train_per_class"]:
        rows.append(("cut to", f"{info['train_per_class']} training images per class"))
    for encoder in (info["encoder"], *info["more_encoders"]):
        rows += _encoder_rows(encoder)
    prompts = [f"{found['sentences']:,} {name}" for name, found in info["prompts"].items()]
    prompts += [f"those of the column {target['column']}" for target in info["targets"]]
    rows += [
        (
            "views",
            f"{views['per_training_image']} per training image, {views['per_test_image']} per test image",
        ),
        ("prompts", ", ".join(prompts) or "none"),
        ("computed in", "; ".join(dict.fromkeys(map(_run, info["provenance"])))),
        ("file", f"{decimal(info['bytes'])}, format {info['format_version']}"),
    ]
    parts = aligned(rows), class_table(info["wording"], info["counts"]), "\n".join(info["findings"])
    return "\n\n".join(filter(None, parts))


def model_summary(info: Mapping[str, Any]) -> str:
    options = ", ".join(f"{name}={value}" for name, value in info["options"].items())
    shown = ", ".join(info["classes"][:CLASSES_SHOWN])
    more = ", ..." if len(info["classes"]) > CLASSES_SHOWN else ""
    of_dataset = f" of {info['dataset']}" if info["dataset"] else ""
    rows = [
        ("method", f"{info['method']} ({options})" if options else info["method"]),
        ("fitted on", f"{info['labels_used']:,} labels{of_dataset}"),
        ("target", info.get("target") or "label"),
        ("classes", f"{len(info['classes']):,}: {shown}{more}"),
    ]
    if threshold := info.get("threshold"):
        aim = f"a sensitivity of {threshold['sensitivity']:.0%} for {threshold['label']}"
        rows.append(("threshold", f"set for {aim}"))
    rows += _report_rows(info["report"], info["labels_used"]) if info["report"] else []
    for encoder in (info["encoder"], *info["more_encoders"]):
        rows += _encoder_rows(encoder)
    rows.append(("file", f"{decimal(info['bytes'])}, format {info['format_version']}"))
    return aligned(rows)


def _report_rows(report: Mapping[str, Any], labels_used: int) -> list[tuple[str, str]]:
    rows = []
    if labels_used and (missing := [name for name, n in report["label_counts"].items() if not n]):
        rows.append(("no label of", ", ".join(missing[:CLASSES_SHOWN])))
    for title, score in (("held out", report["held_out"]), ("test split", report["test"])):
        if score:
            found = score["metrics"]["balanced_accuracy"]
            rows.append((title, f"balanced accuracy {found:.1%}, on {score['images']:,} images"))
    return rows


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
        paths = ", ".join(layout.needed_paths)
        rows.append(("layout", f"{layout.kind}: {paths}" + (f" ({counts})" if counts else "")))
    return aligned(rows)


def _encoder_rows(encoder: Mapping[str, Any]) -> list[tuple[str, str]]:
    identity, widths = encoder["identity"], encoder["taps"]
    features = f"embedding of {widths['embedding']}"
    layers = [layer for layer in map(Layer.named, widths) if not layer.is_embedding]
    if blocks := sorted({layer.block for layer in layers}):
        kinds = " and ".join(sorted({layer.pooling for layer in layers}))
        whole = blocks == list(range(1, len(blocks) + 1))
        features += f"; {kinds} of blocks " + (
            f"1 to {len(blocks)}" if whole else str(blocks)[1:-1]
        )
    if encoder["library"] == "arrays":
        return [("encoder", encoder["name"]), ("features", features)]
    preprocessing = identity["preprocessing"]
    pixels = [f"{preprocessing['resize']} to {' x '.join(map(str, preprocessing['size']))}"]
    rules = dict(identity["pixels"])
    is_old = rules.pop("version") == 1
    pixels += [f"{rule} {value}" for rule, value in rules.items() if value]
    if is_old:
        pixels.append("as featcache 0.1 read them")
    weights = f"{identity['activation']}, weights {identity['weights_sha256'][:12]}"
    return [
        ("encoder", f"{encoder['name']} ({weights})"),
        ("features", features),
        ("pixels", ", ".join(pixels)),
    ]


def _run(run: Mapping[str, Any]) -> str:
    cosine = run["lowest_cosine_to_float32"]
    deviation = "" if cosine is None else f" (lowest cosine to float32 {cosine:.6f})"
    return f"{run['precision']} on {run['device']}{deviation}"
