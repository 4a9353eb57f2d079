"""`extract` against the loop that users write. Both leave out loading the encoder."""

import statistics
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

import featcache
from benchmarks import baseline
from benchmarks.measures import ROUNDS, Bench, spread
from featcache.encoder.loading import load, resolve
from featcache.encoder.runner import TowerRunner
from featcache.extraction import encoding
from featcache.rules import PixelRules

# For one image, of the products that featcache computes. The stock models take 12.2 and 8.8.
GIGAFLOPS = {"RN50": 10.8, "ViT-B-32": 8.6, "ViT-B-16": 35.1}
GPU_GOALS = "the goals are 2 for the ratio, and 95% of the encoder's own rate"


def run(bench: Bench) -> None:
    on_gpu = bench.device.type == "cuda"
    precisions = ["float16"] if on_gpu else ["float32"] + ["bfloat16"] * bench.has_bfloat16
    if on_gpu:
        print(GPU_GOALS)
    for architecture in list(GIGAFLOPS)[: 3 if on_gpu else 2]:
        gigaflops = GIGAFLOPS[architecture]
        rounds = [
            {"baseline": bench.afresh(baseline.images_a_second, architecture, on_gpu)}
            | {each: bench.afresh(_extract, architecture, each) for each in precisions}
            for _ in range(ROUNDS)
        ]
        for precision in precisions:
            ratios = [rates[precision] / rates["baseline"] for rates in rounds]
            ours, theirs = (
                statistics.median(rates[name] for rates in rounds)
                for name in (precision, "baseline")
            )
            share = ours * gigaflops * 1e9 / bench.peak(precision)
            findings = [
                f"{architecture}, {precision}: {ours:,.1f} against {theirs:,.1f} images/s",
                f"ratio {spread(ratios, '.2f')}",
                f"{share:.0%} of the peak of {bench.peak(precision) / 1e9:,.0f} GFLOP/s",
            ]
            if on_gpu:
                alone = bench.afresh(_encoder_alone, architecture)
                findings.append(f"{ours / alone:.0%} of the encoder's own rate")
                bench.afresh(_extract, architecture, "float32")
            if precision != "float32":
                findings.append(_deviation(_output(bench, precision), _output(bench, "float32")))
            print("; ".join(findings), flush=True)
    if bench.device.type == "cpu" and not bench.has_bfloat16:
        print("bfloat16: this processor has no instructions for it")


def _output(bench: Bench, precision: str) -> Path:
    return bench.scratch / f"{precision}.h5"


def _load(architecture: str):
    encoder = resolve(f"{architecture}/openai")
    return load(encoder, encoder.preprocessing(None), PixelRules())


def _extract(bench: Bench, architecture: str, precision: str) -> float:
    """Images a second, with listing, hashing, decoding, packing, prompts and writing."""
    output, model = _output(bench, precision), _load(architecture)
    options = {"model": model.info.name, "precision": precision, "device": str(bench.device)}
    with patch.object(encoding, "load", return_value=model):
        seconds = bench.seconds(
            lambda: featcache.extract(bench.images, output, overwrite=True, **options)
        )
    info = featcache.info(output)
    return (info["images"] - info["copies"]) / seconds


def _deviation(reduced: Path, exact: Path) -> str:
    with featcache.Cache(reduced) as one, featcache.Cache(exact) as other:
        cosines = {
            layer: torch.cosine_similarity(
                *(torch.from_numpy(cache.features(layer)).double() for cache in (one, other))
            ).numpy()
            for layer in other.taps
        }
    return (
        f"cosine to float32: {np.median(cosines['embedding']):.5f} for the median embedding, "
        f"{min(map(np.min, cosines.values())):.5f} at the lowest of any image and layer"
    )


def _encoder_alone(bench: Bench, architecture: str) -> float:
    encoder = _load(architecture)
    tower = TowerRunner(encoder.tower, encoder.info.identity.preprocessing, bench.device, "float16")
    pictures = torch.zeros(tower.batch_size, 224, 224, 3, dtype=torch.uint8, device=bench.device)
    bench.seconds(lambda: tower.encode(pictures))
    return 20 * len(pictures) / bench.seconds(lambda: [tower.encode(pictures) for _ in range(20)])
