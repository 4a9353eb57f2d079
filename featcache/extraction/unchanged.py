"""Tells that a run would write the cache that exists, without the seconds that loading torch takes."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from featcache.catalogue.catalogue import Catalogue
from featcache.extraction.plan import Plan, facts_in
from featcache.prompts.sets import PromptSets
from featcache.records import DatasetInfo, EncoderInfo
from featcache.store.cache import Cache
from featcache.store.parts import PartFolder


def names_the_same(names: Sequence[str | Path], recorded: Sequence[EncoderInfo]) -> bool:
    """Never of a local encoder, whose weights may have been trained further since."""
    if any(encoder.local or encoder.library == "arrays" for encoder in recorded):
        return False
    asked = {str(name).removeprefix("hf-hub:") for name in names if not Path(name).exists()}
    held = {encoder.name.removeprefix("hf-hub:") for encoder in recorded}
    return not names or (asked == held and len(names) == len(recorded))


def unchanged_catalogue(
    earlier: Cache, plan: Plan, dataset: DatasetInfo, sets: PromptSets
) -> Catalogue | None:
    """The source's catalogue, if `earlier` holds just that. The cheap tests come first."""
    header = earlier.header
    same_settings = (
        earlier.format_version > 1
        and (header.dataset, header.views) == (dataset, plan.views)
        and header.encoder.identity.pixels == plan.reader.rules
        and (not header.encoder.has_text or _holds(earlier, sets))
    )
    if not same_settings or PartFolder(earlier.path).parts():
        return None
    plan.recorded = dict(facts_in(earlier))
    wanted = plan.wanted(earlier)
    paths = wanted.path
    if set(paths) - set(dict(earlier.skipped)) != set(earlier.images.path):
        return None
    plan.read(paths, decode=True)  # hashes every file, and decodes only those that have changed
    if set(plan.faults) - set(dict(earlier.skipped)):
        return None
    catalogue = plan.catalogue(wanted)
    same_rows = (
        catalogue.images.holds_the_same(earlier.images)
        and np.array_equal(plan.view_counts(catalogue.images), earlier.view_counts)
        and catalogue.skipped == earlier.skipped
    )
    return catalogue if same_rows else None


def _holds(earlier: Cache, sets: PromptSets) -> bool:
    """Apart from the count of sentences that are cut, which takes the tokenizer."""
    stored = earlier.all_prompts()
    if stored.keys() != sets.keys():
        return False
    for name, held in stored.items():
        info = earlier.header.prompts[name]
        sentences = list(zip(held.sentence, held.label, held.confuser, strict=True))
        if sets[name].info.model_copy(update={"cut": info.cut}) != info:
            return False
        if list(sets[name].sentences) != sentences:
            return False
    return True
