"""Every command, through the command line and from a Python that has imported its libraries.

`label` is in labelling.py, and the rate of `extract` in extraction.py.
"""

import shutil
import statistics
from collections.abc import Callable
from pathlib import Path

import adapters
import featcache
from benchmarks.made_up_cache import VIT_B, write_cache
from benchmarks.measures import (
    ROUNDS,
    Bench,
    busy_core,
    command,
    importing,
    numbered_copies,
    spread,
)

MODEL, PHOTOS = "ViT-B-32/openai", 40
SIZES = {"small": (3, 20, 20), "large": (10, 400, 1600)}  # classes, then images in each split

Calls = dict[str, tuple[list[object], Callable[[], object]]]


def run(bench: Bench) -> None:
    floor = [importing("open_clip") / importing() for _ in range(ROUNDS)]
    print(f"`import open_clip` alone: {spread(floor, '.2f')} times `import torch`")
    _report(bench, _with_an_encoder(bench), ROUNDS)
    for size, (classes, train, test) in SIZES.items():
        print(f"{size}: {classes * train:,} labels and {classes * test:,} test images")
        cache = write_cache(bench.scratch / f"{size}.h5", VIT_B, classes, train, test)
        _report(bench, _on_a_cache(cache, bench.scratch / size), 1)


def real_cache(bench: Bench, **options: int) -> tuple[Path, Path]:
    """A few photographs in ten classes, and their cache."""
    photos, cache = bench.scratch / "few", bench.scratch / "few.h5"
    pictures = [path.read_bytes() for path in sorted(bench.images.glob("*/*"))[:PHOTOS]]
    numbered_copies(pictures, photos, range(PHOTOS))
    featcache.extract(photos, cache, model=MODEL, **options)
    return photos, cache


def _report(bench: Bench, calls: Calls, rounds: int) -> None:
    for name, (line, call) in calls.items():
        runs = [(importing(), *command(*line)) for _ in range(rounds)]
        unit, seconds, peak = map(statistics.median, zip(*runs, strict=True))
        with busy_core():
            busy, _ = command(*line)
        in_python = min(bench.seconds(call) for _ in range(1 + (rounds > 1)))
        print(
            f"{name}: {seconds:.1f} s, {seconds / unit:.2f} times `import torch`, {peak / 1e9:.1f} GB; "
            f"busy, {busy / seconds:.1f} times as long; in Python, {in_python:.2f} s",
            flush=True,
        )


def _with_an_encoder(bench: Bench) -> Calls:
    photos, cache = real_cache(bench)
    one, new = next(photos.glob("*/*")), bench.scratch / "new.h5"
    model, table, words = (bench.scratch / name for name in ("m.h5", "p.csv", "words.txt"))
    adapters.fit(cache, model)
    words.write_text("a picture of a {}.")
    worded = shutil.copy(cache, bench.scratch / "worded.h5")
    return {
        "methods": (["methods"], adapters.list_methods),
        "datasets": (["datasets"], featcache.datasets),
        f"extract, {PHOTOS} images": (
            ["extract", photos, "-o", new, "--model", MODEL, "--overwrite"],
            lambda: featcache.extract(photos, new, model=MODEL, overwrite=True),
        ),
        "extract, nothing new": (
            ["extract", photos, "-o", cache],
            lambda: featcache.extract(photos, cache),
        ),
        "prompts": (
            ["prompts", worded, "--prompts", words],
            lambda: featcache.add_prompts(worded, words),
        ),
        "predict, one image": (
            ["predict", model, one, "-o", table],
            lambda: adapters.predict(model, one, table),
        ),
    }


def _on_a_cache(cache: Path, folder: Path) -> Calls:
    folder.mkdir()
    names = "m.h5", "shared.h5", "both.h5", "p.csv", "study", "evaluation"
    model, shared, both, table, study, page = (folder / name for name in names)
    other = write_cache(folder / "other.h5", VIT_B, 3, 5, 5, labelled=False, first=10**6)
    merged = [cache, other]
    return {
        "info": (["info", cache], lambda: featcache.info(cache)),
        "verify": (["verify", cache], lambda: featcache.verify(cache)),
        "export": (
            ["export", cache, "-o", shared, "--overwrite"],
            lambda: featcache.export(cache, shared, overwrite=True),
        ),
        "merge": (
            ["merge", *merged, "-o", both, "--overwrite"],
            lambda: featcache.merge(merged, both, overwrite=True).close(),
        ),
        "suggest": (
            ["suggest", both, "-o", folder / "next.csv"],
            lambda: adapters.suggest(both),
        ),
        "fit": (["fit", cache, "-o", model], lambda: adapters.fit(cache, model)),
        "predict": (
            ["predict", model, cache, "-o", table],
            lambda: adapters.predict(model, cache, table),
        ),
        "evaluate": (
            ["evaluate", model, cache, "-o", page],
            lambda: adapters.evaluate(model, cache, page),
        ),
        "adapt, TCLA": (
            ["adapt", cache, "--method", "tcla", "-o", study, "--overwrite", "--no-report"],
            lambda: adapters.adapt(cache, method="tcla"),
        ),
        "report": (["report", study], lambda: adapters.load_study(study, study)),
    }
