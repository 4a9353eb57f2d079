"""A layer of features. This is the only place that knows how its name is made."""

import re
from typing import NamedTuple

EMBEDDING = "embedding"
NAME = re.compile(r"(?:(?P<encoder>\d+)/)?(?P<own_name>(?:block(?P<block>\d+)/)?(?P<pooling>.*))")


class Layer(NamedTuple):
    """It prints as its name: `embedding`, `block07/cls`, or a second encoder's `2/block07/cls`.

    Attributes:
        encoder: Its encoder's position in the cache, from 0.
        block: Counted from 1. The embedding has 0.
        pooling: How the block's tokens became one vector: `cls` or `mean`. Or else `embedding`.
        own_name: Its name in a cache of that encoder alone.
    """

    encoder: int
    block: int
    pooling: str
    own_name: str

    @classmethod
    def named(cls, name: str) -> "Layer":
        parts = NAME.match(name)
        assert parts  # every part is optional
        encoder, block = int(parts["encoder"] or 1) - 1, int(parts["block"] or 0)
        return cls(encoder, block, parts["pooling"], parts["own_name"])

    @property
    def is_embedding(self) -> bool:
        return self.pooling == EMBEDDING

    def __str__(self) -> str:
        return name_in_cache(self.own_name, self.encoder)


def name_in_cache(own_name: str, encoder: int) -> str:
    """What a cache calls a layer of its encoder at that position."""
    return f"{encoder + 1}/{own_name}" if encoder else own_name
