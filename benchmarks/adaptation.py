"""Studies through the command line: on an idle machine, and beside a program that uses one core."""

import statistics

from benchmarks.made_up_cache import VIT_B, write_cache
from benchmarks.measures import ROUNDS, Bench, busy_core, command, importing, spread

SEEDS = {"tcla": 50, "layer-ridge": 50, "scan": 10}


def run(bench: Bench) -> None:
    small = write_cache(bench.scratch / "small.h5", VIT_B, 3, 20, 240)
    studies = {"the default study of 780 images, with its report": [small]}
    for method, seeds in SEEDS.items():
        options = ["--method", method, "--seeds", seeds, "--no-report"]
        studies[f"{method}, {5 * seeds} runs on EuroSAT's shape"] = [bench.eurosat, *options]
    for name, options in studies.items():
        line = ["adapt", *options, "--device", bench.adapting_device]
        line += ["-o", bench.scratch / "study", "--overwrite"]
        ours, ratios = [], []
        for _ in range(ROUNDS):
            ours.append(command(*line)[0])
            if bench.against:
                ratios.append(command(*line, checkout=bench.against)[0] / ours[-1])
        seconds = statistics.median(ours)
        findings = [
            f"{name}: {seconds:.1f} s",
            f"{seconds / importing():.1f} times `import torch`",
        ]
        with busy_core():
            findings.append(f"{command(*line)[0] / seconds:.2f} times as long on a busy machine")
        if bench.against:
            findings.append(f"{spread(ratios, '.2f')} times as fast as {bench.against}")
        print("; ".join(findings), flush=True)
