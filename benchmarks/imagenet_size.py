"""1,000 classes, 16 shots and 50,000 queries, with ViT-B/16's layers and no views."""

import csv

from benchmarks.made_up_cache import VIT_B, write_cache
from benchmarks.measures import Bench, command

CLASSES, SHOTS = 1000, 16


def run(bench: Bench) -> None:
    device = bench.adapting_device
    # TCLA runs at two sizes, to show what grows with the queries.
    for queries, methods in ((50_000, ("tcla", "layer-ridge", "scan")), (10_000, ("tcla",))):
        cache = write_cache(bench.scratch / "large.h5", VIT_B, CLASSES, SHOTS, queries // CLASSES)
        for method in methods:
            options = ["--method", method, "--shots", SHOTS, "--seeds", 1, "--device", device]
            options += ["-o", bench.scratch / "large", "--no-report", "--overwrite"]
            seconds, peak = command("adapt", cache, *options)
            (row,) = csv.DictReader((bench.scratch / "large/results.csv").read_text().splitlines())
            fit = float(row["fit_seconds"])
            if bench.against and method == "layer-ridge":
                theirs, _ = command("adapt", cache, *options, checkout=bench.against)
                print(f"{method} is {theirs / seconds:.2f} times as fast as in {bench.against}")
            print(
                f"{method}, {queries:,} queries: {seconds:.0f} s ({fit:.0f} s "
                f"to fit), {peak / 1e9:.2f} GB; the cache is {cache.stat().st_size / 1e9:.2f} GB",
                flush=True,
            )
        cache.unlink()
