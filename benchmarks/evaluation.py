"""`evaluate`: its cost as the test set grows, and five folds beside one fit and one evaluation."""

from benchmarks.made_up_cache import VIT_B, write_cache
from benchmarks.measures import Bench, command

CLASSES, IMAGES = 4, (500, 20_000)
MANY_CLASSES, TEST_IMAGES = 1_000, (5_000, 50_000)


def run(bench: Bench) -> None:
    cache, model, folder = (
        bench.scratch / name for name in ("scored.h5", "model.h5", "evaluation")
    )
    on = "--device", bench.adapting_device
    for images in IMAGES:
        fifth = images // CLASSES // 5
        write_cache(cache, VIT_B, CLASSES, 4 * fifth, fifth)
        once = command("fit", cache, "-o", model, *on)[0]
        once += command("evaluate", model, cache, "-o", folder, *on)[0]
        folds, peak = command("evaluate", cache, "--folds", 5, "-o", folder, *on)
        print(
            f"{images:,} images: five folds {folds:.1f} s and {peak / 1e9:.1f} GB, which is "
            f"{folds / once:.1f} times one fit and one evaluation",
            flush=True,
        )
    for images in TEST_IMAGES:
        write_cache(cache, VIT_B, MANY_CLASSES, 2, images // MANY_CLASSES)
        command("fit", cache, "-o", model, *on)
        seconds, peak = command("evaluate", model, cache, "-o", folder, *on)
        print(
            f"{images:,} images in {MANY_CLASSES:,} classes: {seconds:.0f} s, {peak / 1e9:.1f} GB"
        )
