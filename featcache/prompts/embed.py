"""Checks prompt sets against the encoder's context, and embeds them."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from featcache.errors import FeatcacheError
from featcache.prompts.sets import PromptSets
from featcache.records import ClassName
from featcache.store.cache import EmbeddedPrompts, EmbeddedSets

log = logging.getLogger(__name__)

if TYPE_CHECKING:
    from featcache.encoder.text import TextTower


def count_cuts(sets: PromptSets, classes: Sequence[ClassName], tower: "TextTower") -> PromptSets:
    """open_clip cuts long sentences silently. Record how many, and refuse to lose a class name."""
    counted: PromptSets = {}
    for name, found in sets.items():
        long = [sentence for sentence in found.sentences if not tower.fits(sentence.text)]
        for text, label, _ in long:
            wording = classes[label].wording
            start = text.lower().find(wording.lower())
            if start >= 0 and not tower.fits(text[: start + len(wording)]):
                raise FeatcacheError(
                    f"The encoder reads {tower.context_length} tokens, which would cut {wording!r} "
                    f"from a sentence of the {name}: {text[:60]!r}... Shorten it."
                )
        if long:
            log.warning(
                f"Cut {len(long)} of the {name} to the encoder's {tower.context_length} tokens."
            )
        counted[name] = replace(found, info=found.info.model_copy(update={"cut": len(long)}))
    return counted


def embed_sets(sets: PromptSets, tower: "TextTower", earlier: EmbeddedSets) -> EmbeddedSets:
    """Sentences that the `earlier` sets hold are not encoded again."""
    known: dict[str, np.ndarray] = {}
    for stored in earlier.values():
        known.update(zip(stored.sentence, stored.embedding, strict=True))
    new = sorted({s.text for found in sets.values() for s in found.sentences} - set(known))
    known.update(zip(new, tower.embed(new), strict=True))
    return {
        name: EmbeddedPrompts(
            sentence=np.array([s.text for s in found.sentences], dtype=object),
            label=np.array([s.label for s in found.sentences]),
            confuser=np.array([s.confuser for s in found.sentences]),
            embedding=np.stack([known[s.text] for s in found.sentences]),
        )
        for name, found in sets.items()
    }
