"""Every method's cost of a run, in fitting and scoring, beside SCAN's."""

import adapters
from benchmarks.commands import real_cache
from benchmarks.made_up_cache import VIT_B, write_cache
from benchmarks.measures import Bench, command

SEEDS = 3


def run(bench: Bench) -> None:
    methods = adapters.list_methods()
    cached = sorted(
        (name for name, kind in methods.items() if not kind.needs.live_encoder),
        key=lambda name: name != "scan",
    )
    small = write_cache(bench.scratch / "small.h5", VIT_B, 3, 20, 240)
    print(f"{SEEDS} runs. Small: 3 classes, 4 shots, ViT-B. Large: EuroSAT's shape, 16 shots.")
    of_scan: list[float] = []
    for name in cached:
        options = ["--method", name, "--shots", 4, "--seeds", SEEDS]
        by_command, _ = command("adapt", small, *options, "--device", bench.adapting_device)
        _seconds_a_run(bench, small, name, 4, seeds=1)  # for what it imports
        own = [
            _seconds_a_run(bench, small, name, 4),
            _seconds_a_run(bench, bench.eurosat, name, 16),
        ]
        of_scan = of_scan or own
        ratios = (
            f"{s:.2f} s ({s / scan:.1f} of SCAN's)" for s, scan in zip(own, of_scan, strict=True)
        )
        print(
            f"{name}: a run, {' and '.join(ratios)}; the small command, {by_command:.1f} s",
            flush=True,
        )

    print("With the live encoder: one epoch on 10 labels, and 30 test images, with its loading.")
    _, cache = real_cache(bench, test_views=3)
    for name in (name for name in methods if name not in cached):
        brief = f"{name}+epochs=1" if "epochs" in methods[name]().options else name
        print(f"{name}: {_seconds_a_run(bench, cache, brief, 1, seeds=1):.1f} s", flush=True)


def _seconds_a_run(bench: Bench, cache, method: str, shots: int, seeds: int = SEEDS) -> float:
    options = {"method": method, "shots": shots, "seeds": seeds, "device": bench.adapting_device}
    return bench.seconds(lambda: adapters.adapt(cache, **options)) / seeds
