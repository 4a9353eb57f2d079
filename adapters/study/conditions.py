"""What a run's scores depend on, so that runs under other conditions are never mixed with it."""

import hashlib
import json
from typing import Any

import numpy as np

from adapters.episodes.dataset import Dataset
from adapters.episodes.draws import Episode
from featcache import Cache
from featcache.internal import records

NOT_PICKED = -2
# What must be equal in two descriptions of a cache, and its name in a message.
COMPARED = {
    "images_sha256": "images, labels or splits",
    "catalogue_sha256": "labels, groups or copies",
    "layers": "layers",
    "prompts_sha256": "prompts",
    "views": "views",
}


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()


def draw_digest(dataset: Dataset, episode: Episode) -> str:
    labels = (dataset.labels[label] for label in episode.labels)
    return digest(sorted(zip(dataset.images.sha256[episode.support], labels, strict=True)))[:16]


def describe_cache(dataset: Dataset) -> dict[str, Any]:
    """No digest depends on the order of the rows, or on what files and groups are called."""
    cache, images = dataset.cache, dataset.images
    labels = np.where(images.picked, images.label, NOT_PICKED)
    rows = sorted(zip(images.sha256, labels.tolist(), images.split, strict=True))
    members: dict[str, list[str]] = {}
    for patient, sha256 in zip(images.patient, images.sha256, strict=True):
        members.setdefault(patient, []).append(sha256)
    groups = sorted(sorted(hashes) for patient, hashes in members.items() if patient)
    twins = sorted(
        {pair for pair in zip(images.sha256, images.picture, strict=True) if pair[0] != pair[1]}
    )
    sentences = {
        name: [found.sentence.tolist(), found.label.tolist(), found.confuser.tolist()]
        for name, found in sorted(dataset.texts.sets.items())
    }
    left_out: Any = {"dataset": {"classes", "source"}, "encoder": {"taps"}}
    left_out |= {"columns": True, "targets": True}
    return {
        "file": cache.path.name,
        "images": len(rows),
        "skipped": len(cache.skipped),
        "images_sha256": digest(rows),
        "catalogue_sha256": digest([rows, dataset.labels, groups, twins]),
        "prompts_sha256": digest([sentences, [name.wording for name in dataset.classes]]),
        "features_sha256": cache.features_digest(),
        "features_may_change": _features_may_change(cache),
        "layers": " ".join(cache.taps),
        **cache.header.model_dump(mode="json", exclude=left_out),
    }


def difference(earlier: dict[str, Any] | None, now: dict[str, Any] | None) -> str:
    """In what two descriptions of a cache differ. An older study recorded fewer things."""
    if earlier is None or now is None:
        return "" if earlier is now else "test images"
    for key, meaning in COMPARED.items():
        if key in earlier and key in now and earlier[key] != now[key]:
            return meaning
    if earlier.get("halved_for_pool", False) != now.get("halved_for_pool", False):
        return "test images (a study with a pool sets half of them aside)"
    for meaning, of in (("encoders", _identities), ("precisions", _precisions)):
        if of(earlier) != of(now):
            return meaning
    if "features_sha256" not in earlier and now.get("features_may_change"):
        return "features, perhaps (an older study cannot tell whether `from_arrays` was run again)"
    if "features_sha256" in earlier and earlier["features_sha256"] != now.get("features_sha256"):
        return "features (they were computed again)"
    return "" if earlier["dataset"]["modality"] == now["dataset"]["modality"] else "modalities"


def _features_may_change(cache: Cache) -> bool:
    """Whether other features could be stored for the same hashes and the same encoders.

    Those from arrays could, unless they are what was hashed.
    """
    if all(encoder.library != "arrays" for encoder in cache.header.encoders):
        return False
    first_row = b"".join(cache.features(layer, np.array([0])).tobytes() for layer in cache.taps)
    return bool(hashlib.sha256(first_row).hexdigest() != cache.images.sha256[0])


def _identities(described: dict[str, Any]) -> list[records.Identity]:
    encoders = [described["encoder"], *described.get("more_encoders", [])]
    return [records.Identity.model_validate(encoder["identity"]) for encoder in encoders]


def _precisions(described: dict[str, Any]) -> set[str]:
    return {run["precision"] for run in described["provenance"]}
