"""Shares the images among the tasks of a job array, or the ranks that torchrun starts."""

import os
import re
import time
from dataclasses import dataclass
from pathlib import Path

from featcache.errors import FeatcacheError


@dataclass(frozen=True)
class Shard:
    index: int
    count: int
    under_torchrun: bool = False

    def owns(self, sha256: str) -> bool:
        # By hash, so that an image added between two shards' runs moves no other image.
        return int(sha256[-12:], 16) % self.count == self.index


def find_shard(typed: str | None) -> Shard | None:
    launched = "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ["WORLD_SIZE"]) > 1
    rank, ranks = (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])) if launched else (0, 1)
    if typed is None:
        return Shard(rank, ranks, under_torchrun=True) if launched else None
    match = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", typed)
    if not match or int(match[1]) >= int(match[2]):
        raise FeatcacheError(f"--shard {typed}: write I/N, with I from 0 to N-1.")
    index, count = int(match[1]), int(match[2])
    return Shard(index + count * rank, count * ranks)


def assembles_after_the_others(shard: Shard, output: Path) -> bool:
    """Tell torchrun's store that this share is done. Rank 0 waits for the rest, and gets True."""
    if not shard.under_torchrun:
        return False
    from torch.distributed import rendezvous

    store, _, _ = next(rendezvous("env://"))
    # Keys outlive a restart of the ranks, as do the parts that they stand for.
    keys = [f"featcache/{output}/{rank}" for rank in range(shard.count)]
    store.set(keys[shard.index], "done")
    while shard.index == 0 and not store.check(keys):
        time.sleep(0.2)
    return shard.index == 0
