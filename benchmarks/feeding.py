"""What stands between the files and a GPU, measured with a stand-in that only takes time."""

import io
import statistics
import time
from unittest.mock import patch

import numpy as np
import open_clip
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

import featcache
from benchmarks.made_up_cache import VIT_B, encoder_of
from benchmarks.measures import ROUNDS, Bench, numbered_copies, spread
from featcache.catalogue.catalogue import FileFacts
from featcache.encoder.loading import resolve
from featcache.extraction import encoding
from featcache.extraction.stream import Rows, Timing, encode_readings
from featcache.pixels.reader import Reader, Reading, Request
from featcache.rules import CLEAN, PixelRules, ViewRecipe
from featcache.sources.layouts.files import find_images
from featcache.sources.storage.base import Folder
from featcache.store.parts import PartFolder, PartHeader, PartWriter
from tests.support.stand_in import StandIn
from tests.support.towers import save_tiny_model

READY_ROWS, MANY_FILES, X_RAYS = 50_000, 100_000, 24


def run(bench: Bench) -> None:
    rounds = [_main_process_alone(bench) for _ in range(ROUNDS)]
    print(f"the main process alone, ViT-B/16 rows into parts: {spread(rounds, ',.0f')} a second")
    kinds = {"photographs": bench.images}
    kinds |= {f"2500 x 2048 X-rays as {form}": _x_rays(bench, form) for form in ("JPEG", "PNG")}
    for kind, folder in kinds.items():
        times = [(_our_decoding(folder), _open_clips_decoding(folder)) for _ in range(ROUNDS)]
        ours, theirs = (1000 * statistics.median(each) for each in zip(*times, strict=True))
        ratio = spread([b / a for a, b in times], ".2f")
        print(f"one core, {kind}: {ours:.1f} ms against open_clip's {theirs:.1f}; ratio {ratio}")
    _many_files(bench)


def _main_process_alone(bench: Bench) -> float:
    """Rows a second, from ready pictures to parts that are synced to the disk."""
    width, folder = sum(VIT_B.values()), PartFolder(bench.scratch / "fed.h5")
    pictures = np.ones((1024, 224, 224, 3), np.uint8)
    readings = (
        Reading(
            f"{row}.jpg",
            FileFacts("", f"{row:064x}", "", bytes(36)),
            {CLEAN: [pictures[row % 1024]]},
        )
        for row in range(READY_ROWS)
    )
    header = PartHeader(identity=encoder_of(VIT_B).identity, recipe=ViewRecipe(), provenance=[])

    def feed() -> None:
        with PartWriter(folder, width, lambda: header) as parts:
            for event in encode_readings(readings, [StandIn(width)], [()], Timing()):
                if isinstance(event, Rows):
                    parts.add(event.keys, event.features)
                else:
                    parts.add_file(event.path, event.facts)

    seconds = bench.seconds(feed)
    folder.remove(folder.parts())
    return READY_ROWS / seconds


def _x_rays(bench: Bench, form: str):
    folder = bench.scratch / form / "all"
    folder.mkdir(parents=True)
    for at in range(X_RAYS):
        generator = np.random.default_rng(at)
        shadows = Image.fromarray(generator.integers(40, 220, (40, 50), np.uint8)).resize(
            (2500, 2048)
        )
        grain = generator.normal(0, 2, (2048, 2500))
        picture = Image.fromarray((np.asarray(shadows) + grain).clip(0, 255).astype(np.uint8))
        picture.save(folder / f"{at}.{form.lower()}", quality=90, compress_level=3)
    return folder.parent


def _our_decoding(folder) -> float:
    """Processor seconds for each image: read, hash, decode, fingerprint, resize and stack."""
    preprocessing = resolve("ViT-B-16/openai").preprocessing(None)
    reader, paths = (
        Reader(Folder(folder), PixelRules(), [preprocessing], ViewRecipe()),
        find_images(folder),
    )
    started = time.process_time()
    for start in range(0, len(paths), 32):
        np.stack(
            [reader.read(Request(p, [CLEAN])).inputs[CLEAN][0] for p in paths[start : start + 32]]
        )
    return (time.process_time() - started) / len(paths)


def _open_clips_decoding(folder) -> float:
    """The same for its transform, which is left to resize a grey picture before making it RGB."""
    images = ImageFolder(folder, open_clip.image_transform(224, is_train=False), loader=Image.open)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as in a DataLoader's worker
    started = time.process_time()
    for _ in DataLoader(images, 32):
        pass
    seconds = time.process_time() - started
    torch.set_num_threads(threads)
    return seconds / len(images)


def _many_files(bench: Bench) -> None:
    """Through worker processes, as one shard; then the run that assembles it."""
    noise = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    Image.fromarray(noise).save(small := io.BytesIO(), "JPEG")
    folder, output = bench.scratch / "fed", bench.scratch / "fed.h5"
    numbered_copies([small.getvalue()], folder, range(MANY_FILES))
    model = save_tiny_model("vit", bench.scratch / "fed-model")
    stand_in = StandIn(24 * 9, images_a_second=5000)
    with patch.object(encoding, "TowerRunner", return_value=stand_in):
        started = time.perf_counter()
        featcache.extract(folder, output, model=model, device="cpu", shard="0/1")
    waited = stand_in.first_batch_at - started
    print(f"{MANY_FILES:,} files: the first batch is at the encoder after {waited:.1f} s")
    with patch.object(Folder, "read", autospec=True, side_effect=Folder.read) as read:
        seconds = bench.seconds(
            lambda: featcache.extract(folder, output, model=model, device="cpu")
        )
    print(f"the run that assembles them: {seconds:.1f} s, and it reads {read.call_count:,} images")
