"""Listing, reading and decoding the same pictures from a folder and from each kind of container."""

import io
import shutil
import statistics
import tarfile
import time
from pathlib import Path

import numpy as np
import pyarrow
from PIL import Image
from pyarrow import parquet

from benchmarks.measures import ROUNDS, Bench
from featcache.pixels.reader import Reader, Request
from featcache.rules import CLEAN, PixelRules, Preprocessing, ViewRecipe
from featcache.sources.layouts.files import find_images
from featcache.sources.source import read_source

IMAGES, SIDE = 1000, 224
INPUT = Preprocessing(
    size=(SIDE, SIDE), resize="crop", interpolation="bicubic", mean=(0, 0, 0), std=(1, 1, 1)
)


def run(bench: Bench) -> None:
    folder = bench.scratch / "contained"
    paths = find_images(bench.images)
    files = {}
    for at in range(IMAGES):
        files[f"class{at % 10}/{at}.jpg"] = (bench.images / paths[at % len(paths)]).read_bytes()
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    pairs = {
        "zip": (folder, Path(shutil.make_archive(str(folder), "zip", folder))),
        "WebDataset shards": (folder, _shards(files, bench.scratch / "shards")),
        "Parquet": (folder, _parquet(files, bench.scratch / "contained.parquet")),
        ".npz, against PNG files": _arrays(files, bench.scratch / "arrays"),
    }
    for kind, (plain, container) in pairs.items():
        times = [(_seconds(plain), _seconds(container)) for _ in range(ROUNDS)]
        ratio = statistics.median(ours / theirs for theirs, ours in times)
        each = 1000 * statistics.median(theirs for theirs, _ in times) / IMAGES
        print(f"{kind}: {ratio:.2f} of the time of a folder, which takes {each:.1f} ms an image")


def _seconds(source: Path) -> float:
    """Of one core, with the files in the system's cache."""
    started = time.process_time()
    listing = read_source(source).listing
    reader = Reader(listing.storage, PixelRules(), [INPUT], ViewRecipe())
    for path in listing.table.path:
        assert reader.read(Request(path, [CLEAN])).inputs
    return time.process_time() - started


def _shards(files: dict[str, bytes], folder: Path) -> Path:
    folder.mkdir()
    for shard in range(4):
        with tarfile.open(folder / f"{shard}.tar", "w") as archive:
            for at, data in list(enumerate(files.values()))[shard::4]:
                for name, content in ((f"{at}.jpg", data), (f"{at}.cls", b"%d" % (at % 10))):
                    header = tarfile.TarInfo(name)
                    header.size = len(content)
                    archive.addfile(header, io.BytesIO(content))
    return folder


def _parquet(files: dict[str, bytes], path: Path) -> Path:
    rows = [
        {"image": {"bytes": data, "path": name}, "label": name[:6]} for name, data in files.items()
    ]
    parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=100)
    return path


def _arrays(files: dict[str, bytes], folder: Path) -> tuple[Path, Path]:
    folder.mkdir()
    pictures = [Image.open(io.BytesIO(d)).convert("RGB").resize((64, 64)) for d in files.values()]
    for at, picture in enumerate(pictures):
        picture.save(folder / f"{at}.png")
    np.savez_compressed(folder, images=np.stack(pictures), labels=np.arange(IMAGES) % 10)
    return folder, folder.with_suffix(".npz")
