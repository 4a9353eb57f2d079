"""Joins the caches' prompts. Each class keeps those of the first cache that has it."""

import logging
from collections.abc import Sequence

import numpy as np

from featcache.errors import FeatcacheError, name_some
from featcache.records import PromptInfo, PromptSetName
from featcache.store.cache import NO_CONFUSER, Cache, EmbeddedPrompts

log = logging.getLogger(__name__)


def joined_prompts(
    caches: Sequence[Cache], labels: list[str]
) -> tuple[dict[PromptSetName, PromptInfo], dict[PromptSetName, EmbeddedPrompts]]:
    """caches: those whose prompts were embedded by the merged cache's first encoder."""
    home = {label: cache for cache in reversed(caches) for label in cache.classes}
    if not caches or not labels:
        return {}, {}
    if lacking := [label for label in labels if label not in home]:
        raise FeatcacheError(
            f"{caches[0].path} has no prompts for {name_some(lacking)}. Add them first, with "
            "`add_prompts()` and `classes`."
        )
    used = [cache for cache in caches if cache in home.values()]
    infos, prompts = {}, {}
    for name in dict.fromkeys(name for cache in used for name in cache.header.prompts):
        each = [cache.header.prompts.get(name) for cache in used]
        if None in each:
            log.warning(f"Leaving out the {name}, which only some of the classes have.")
            continue
        # Classes in other words would not compete fairly.
        if len({tuple(info.templates) for info in each if info}) > 1:
            raise FeatcacheError(
                f"{name_some(cache.path for cache in used)} have different classes and different "
                f"{name}. Give them the same, with `add_prompts()`."
            )
        infos[name] = used[0].header.prompts[name]
        parts = [_own_part(cache, name, home, labels) for cache in used]
        prompts[name] = EmbeddedPrompts(*map(np.concatenate, zip(*parts, strict=True)))
    return infos, prompts


def _own_part(
    cache: Cache, name: PromptSetName, home: dict[str, Cache], labels: list[str]
) -> list[np.ndarray]:
    stored, number = cache.prompts(name), {label: at for at, label in enumerate(labels)}
    renumber = np.array([*(number[label] for label in cache.classes), NO_CONFUSER])
    is_own = np.array([home[label] is cache for label in cache.classes])[stored.label]
    columns = stored.sentence, renumber[stored.label], renumber[stored.confuser], stored.embedding
    return [column[is_own] for column in columns]
