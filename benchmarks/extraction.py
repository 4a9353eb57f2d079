"""`extract` against the loop that users write. Both leave out loading the model."""

import contextlib
import io
import statistics
from unittest.mock import patch

import torch

import featcache
from benchmarks.measures import Bench
from featcache.encoder.model import load_model
from featcache.encoder.names import resolve
from featcache.extraction import extract as extract_module
from featcache.pixels.rules import PixelRules

ROUNDS = 5
# Of the stock float32 model, for one image.
GIGAFLOPS = {"RN50": 12.2, "ViT-B-32": 8.8}


def run(bench: Bench) -> None:
    on_gpu = bench.device.type == "cuda"
    has_bfloat16 = bench.device.type == "cpu" and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    for architecture, gigaflops in GIGAFLOPS.items():
        baseline = bench.baseline(architecture, tuned=on_gpu)
        for precision in ["auto"] + ["bfloat16"] * has_bfloat16:
            # In turns, so that a noisy neighbour slows both alike.
            rounds = [
                (baseline(), *_extract(bench, architecture, precision)) for _ in range(ROUNDS)
            ]
            ratios = sorted(ours / theirs for theirs, ours, _ in rounds)
            theirs, ours = (statistics.median(found[at] for found in rounds) for at in (0, 1))
            line = (
                f"{architecture}, {precision}: {ours:,.1f} against {theirs:,.1f} images/s; "
                f"{statistics.median(ratios):.2f}x (from {ratios[0]:.2f} to {ratios[-1]:.2f})"
            )
            if (cosine := rounds[0][2]) is not None:
                line += f"; lowest cosine to float32 {cosine}"
            else:
                line += f"; {ours * gigaflops * 1e9 / bench.peak:.0%} of the peak"
            if on_gpu:
                line += (
                    f"; {ours / _encoder_alone(bench, architecture):.0%} of the encoder's own rate"
                )
            print(line, flush=True)
    if bench.device.type == "cpu" and not has_bfloat16:
        print("bfloat16: this processor has no instructions for it")


def _load(bench: Bench, architecture: str):
    spec = resolve(f"{architecture}/openai")
    return load_model(spec, spec.preprocessing(None), PixelRules(), bench.device)


def _extract(bench: Bench, architecture: str, precision: str) -> tuple[float, float | None]:
    """Images a second, with listing, hashing, decoding, prompts and writing; and the deviation."""
    output, model = bench.scratch / "extracted.h5", _load(bench, architecture)
    options = {
        "model": f"{architecture}/openai",
        "precision": precision,
        "device": str(bench.device),
    }
    with (
        patch.object(extract_module, "load_model", return_value=model),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        seconds = bench.seconds(
            lambda: featcache.extract(bench.images, output, overwrite=True, **options)
        )
    info = featcache.info(output)
    return (info["images"] - info["copies"]) / seconds, info["provenance"][0][
        "lowest_cosine_to_float32"
    ]


def _encoder_alone(bench: Bench, architecture: str) -> float:
    tower = _load(bench, architecture).image_tower()
    pictures = torch.zeros(tower.batch_size, 224, 224, 3, dtype=torch.uint8, device=bench.device)
    bench.seconds(lambda: tower.encode(pictures))
    return 20 * len(pictures) / bench.seconds(lambda: [tower.encode(pictures) for _ in range(20)])
