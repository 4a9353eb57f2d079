"""What users write today: open_clip's `encode_image` over a DataLoader, for the last layer."""

import open_clip
import torch
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from benchmarks.measures import Bench
from featcache.extraction.workers import usual_workers

BATCH_SIZE, TUNED_BATCH_SIZE = 32, 256


def images_a_second(bench: Bench, architecture: str, tuned: bool = False) -> float:
    """After one batch to warm up. `tuned` adds float16 autocast, pinned memory and a worker a core."""
    model, _, preprocess = open_clip.create_model_and_transforms(
        f"{architecture}-quickgelu", "openai", device=bench.device
    )
    model.eval()
    photos = ImageFolder(bench.images, preprocess)
    workers = usual_workers()
    tuning = {"num_workers": workers, "pin_memory": True, "multiprocessing_context": "fork"}
    loader = DataLoader(
        photos, TUNED_BATCH_SIZE if tuned else BATCH_SIZE, **(tuning if tuned else {})
    )

    @torch.no_grad()
    def loop(most_batches: int | None = None) -> None:
        for at, (batch, _) in enumerate(loader, 1):
            with torch.autocast(bench.device.type, enabled=tuned):
                model.encode_image(batch.to(bench.device, non_blocking=True)).cpu()
            if at == most_batches:
                return

    loop(most_batches=1)
    return len(photos) / bench.seconds(loop)
