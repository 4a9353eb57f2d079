"""`predict` on image files: the same pixels, encoder and float16 rounding as in `extract`."""

from pathlib import Path

import numpy as np
import torch

from adapters.episodes.features import Features
from adapters.fitted.model_file import SavedModel
from featcache.catalogue.scan import scan
from featcache.catalogue.table import Skipped
from featcache.devices import pick_device
from featcache.encoder.model import load_recorded_model
from featcache.errors import FeatcacheError
from featcache.extraction.stream import Job, Timing, encode_jobs
from featcache.pixels.loader import PixelLoader
from featcache.sources.source import list_for_prediction
from featcache.store.parts import CLEAN, split_taps


def score_images(
    saved: SavedModel,
    fitted: Path,
    inputs: list[Path],
    root: str | Path | None,
    name: str | None,
    device: str | None,
) -> tuple[list[str], np.ndarray, list[Skipped]]:
    adapter, encoder, view_info = saved.adapter, saved.description.encoder, saved.description.views
    views = view_info.per_test_image if adapter.needs.query_views else 0
    if adapter.needs.query_views and not views:
        raise FeatcacheError(
            f"{fitted} needs views of test images. Fit it on a cache with --test-views."
        )
    catalogue = scan(list_for_prediction(inputs, Path(root) if root else None))
    model = load_recorded_model(encoder, fitted, name, pick_device(device))
    adapter.text_tower = model.text.to(saved.device) if adapter.needs.text_tower else None
    identity = encoder.identity
    loader = PixelLoader(catalogue.root, identity.pixels, identity.preprocessing, view_info.recipe)
    distinct = dict(zip(catalogue.images.sha256, catalogue.images.path, strict=True))
    jobs = [Job(path, sha256, range(CLEAN, views)) for sha256, path in distinct.items()]
    scores: dict[str, np.ndarray] = {}
    unreadable: dict[str, str] = {}
    for batch in encode_jobs(jobs, loader, model.image_tower(), None, Timing()):
        unreadable |= batch.unreadable
        if batch.keys:
            taps = {
                tap: torch.tensor(values, device=saved.device).unflatten(0, (-1, 1 + views))
                for tap, values in split_taps(batch.features, model.info.taps)
            }
            clean = {tap: values[:, 0] for tap, values in taps.items()}
            features = Features.of(clean, {t: v[:, 1:] for t, v in taps.items()} if views else None)
            hashes = [sha256 for sha256, view in batch.keys if view == CLEAN]
            scores.update(zip(hashes, saved.probabilities(features), strict=True))
    catalogue = catalogue.without(unreadable)
    catalogue.check_losses()
    images = catalogue.images
    return (
        list(images.path),
        np.stack([scores[sha256] for sha256 in images.sha256]),
        catalogue.skipped,
    )
