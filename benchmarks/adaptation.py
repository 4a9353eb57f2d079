"""Sweeps on EuroSAT with RN50, in units of the time that the baseline takes for one image."""

import statistics

import numpy as np

import adapters
import featcache
from benchmarks.made_up_cache import RESNET_50, write_cache
from benchmarks.measures import Bench, command

SHOTS, SEEDS = "1,2,4,8,16", 50


def run(bench: Bench) -> None:
    cache = bench.given_cache or write_cache(bench.scratch / "shape.h5", RESNET_50, 10, 100, 810)
    baseline, info = bench.baseline("RN50"), featcache.info(cache)
    device = "cpu" if bench.device.type == "mps" else str(bench.device)
    rates, seconds = [baseline()], {}
    for method in ("tcla", "layer-ridge"):
        options = ["--method", method, "--shots", SHOTS, "--seeds", SEEDS, "--device", device]
        found, _ = command("adapt", cache, *options, "-o", bench.scratch / "sweep", "--no-report")
        seconds[f"{method}, 250 runs, with start-up"] = found
    options = {"shots": 16, "seeds": 1, "device": device}
    adapters.adapt(cache, method="scan+steps=1", **options)
    seconds["scan, one run"] = bench.seconds(
        lambda: adapters.adapt(cache, method="scan", **options)
    )
    rate = statistics.mean([*rates, baseline()])
    print(f"the unit: {1000 / rate:.1f} ms an image")
    for name, found in seconds.items():
        print(f"{name}: {found:.1f} s, or {found * rate:.0f} images")
    # For each draw, query and channel: a product a class, and two for the row's length.
    queries, width = (
        np.sum(list(info["counts"]["test"].values())),
        sum(info["encoder"]["taps"].values()),
    )
    scoring = 2 * 250 * queries * width * (len(info["classes"]) + 2)
    share = scoring / seconds["layer-ridge, 250 runs, with start-up"] / bench.peak
    print(f"layer-ridge's scoring products over its whole time: {share:.0%} of the peak")
