"""`fit` on all the labels: its cost as they grow, and the iterative solver beside the exact one."""

from unittest.mock import patch

import numpy as np

import adapters
import featcache
from adapters.methods.layer_ridge import method
from adapters.methods.layer_ridge.iterative import IterativeSolver
from adapters.methods.layer_ridge.solvers import KernelSolver
from benchmarks.made_up_cache import VIT_B, write_cache
from benchmarks.measures import Bench, command
from featcache import internal

CLASSES, LABELS = 10, (5_000, 10_000, 20_000, 100_000)


def run(bench: Bench) -> None:
    compare_solvers(bench)
    for labels in LABELS:
        cache = write_cache(bench.scratch / "all.h5", VIT_B, CLASSES, labels // CLASSES, 100)
        options = ["-o", bench.scratch / "model.h5", "--device", bench.adapting_device]
        seconds, peak = command("fit", cache, *options)
        each = f"{1000 * seconds / labels:.2f} ms a label"
        print(f"{labels:,} labels: {seconds:.0f} s, {each}, {peak / 1e9:.1f} GB", flush=True)
        cache.unlink()


def compare_solvers(bench: Bench) -> None:
    """On four fifths of the images, scored on the rest."""
    with featcache.Cache(bench.eurosat) as cache:
        paths = cache.images.path[np.argsort(cache.images.sha256)]
    splits = [(path, "train" if at % 5 else "test") for at, path in enumerate(paths)]
    table = bench.scratch / "splits.csv"
    table.write_text(internal.csv_text([("path", "split"), *splits]))
    for solver in (KernelSolver, IterativeSolver):
        with patch.object(method, "cheapest_solver", return_value=solver):
            model = adapters.fit(bench.eurosat, labels=table, device=bench.adapting_device)
        print(
            f"{solver.__name__}, {model.labels_used:,} labels: accuracy "
            f"{model.report.test.metrics.accuracy:.2%}, "
            f"held-out estimate {model.report.held_out.metrics.accuracy:.2%}, "
            f"calibration error {model.report.test.metrics.calibration_error:.4f}",
            flush=True,
        )
