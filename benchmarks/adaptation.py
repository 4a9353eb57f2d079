"""Sweeps on EuroSAT with RN50, in units of the time that the baseline takes for one image."""

import statistics
from pathlib import Path

import adapters
import featcache
from benchmarks import baseline
from benchmarks.made_up_cache import RESNET_50, write_cache
from benchmarks.measures import ROUNDS, Bench, command, spread

SHOTS, SEEDS = (1, 2, 4, 8, 16), 50


def run(bench: Bench) -> None:
    cache = bench.given_cache or write_cache(bench.scratch / "shape.h5", RESNET_50, 10, 100, 810)
    rounds = [
        {
            "unit": 1 / bench.afresh(baseline.images_a_second, "RN50"),
            "tcla": _sweep(bench, cache, "tcla"),
            "layer-ridge": _sweep(bench, cache, "layer-ridge"),
            "scan": bench.afresh(_one_scan_run, cache),
        }
        for _ in range(ROUNDS)
    ]
    seconds = {name: statistics.median(found[name] for found in rounds) for name in rounds[0]}
    print(f"the unit: {1000 * seconds['unit']:.1f} ms an image")
    sweep = f"{len(SHOTS) * SEEDS} runs, with start-up"
    for method, work in (("tcla", sweep), ("layer-ridge", sweep), ("scan", "one run")):
        images = spread([found[method] / found["unit"] for found in rounds], ".0f")
        print(f"{method}, {work}: {seconds[method]:.1f} s; in images, {images}")
    info = featcache.info(cache)
    queries, width = sum(info["counts"]["test"].values()), sum(info["encoder"]["taps"].values())
    # For each draw, query and channel: a product a class, and two for the row's length.
    scoring = 2 * len(SHOTS) * SEEDS * queries * width * (len(info["classes"]) + 2)
    share = scoring / seconds["layer-ridge"] / bench.peak()
    print(f"layer-ridge's scoring products over its whole time: {share:.0%} of the peak")


def _sweep(bench: Bench, cache: Path, method: str) -> float:
    options = ["--method", method, "--shots", ",".join(map(str, SHOTS)), "--seeds", SEEDS]
    options += ["--device", bench.adapting_device, "-o", bench.scratch / "sweep", "--no-report"]
    options += ["--overwrite"]
    return command("adapt", cache, *options)[0]


def _one_scan_run(bench: Bench, cache: Path) -> float:
    options = {"shots": 16, "seeds": 1, "device": bench.adapting_device}
    adapters.adapt(cache, method="scan+steps=1", **options)  # the start-up
    return bench.seconds(lambda: adapters.adapt(cache, method="scan", **options))
