"""Shares the files among the tasks of a job array, or the ranks that torchrun starts."""

import hashlib
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from featcache.errors import FeatcacheError

POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Shard:
    index: int
    count: int
    under_torchrun: bool = False

    def owns(self, path: str) -> bool:
        # By path, so that a shard opens no other's files, and one added later moves no other.
        digest = hashlib.sha256(path.encode(errors="backslashreplace")).digest()
        return int.from_bytes(digest[:8]) % self.count == self.index


def find_shard(typed: str | None) -> Shard | None:
    launched = "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ["WORLD_SIZE"]) > 1
    rank, ranks = (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])) if launched else (0, 1)
    if typed is None:
        return Shard(rank, ranks, under_torchrun=True) if launched else None
    match = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", typed)
    if not match or int(match[1]) >= int(match[2]):
        raise FeatcacheError(f"`shard={typed}`: write I/N, with I from 0 to N-1.")
    index, count = int(match[1]), int(match[2])
    return Shard(index + count * rank, count * ranks)


@contextmanager
def meeting_of_ranks(shard: Shard, output: Path) -> Iterator[bool]:
    """For a rank whose share is done. Rank 0 gets True when all are, and assembles in the block.

    The others stay until it has: torchrun cannot restart a job that a node has left, and the node
    that leaves may be the one that holds the store.
    """
    from torch import distributed

    store, _, _ = next(distributed.rendezvous("env://"))
    # Keys outlive a restart of the ranks, as do the parts that they stand for.
    encoded = [f"featcache/{output}/{rank}" for rank in range(shard.count)]
    dismissed = f"featcache/{output}/dismissed"
    store.set(encoded[shard.index], "")

    def wait_for(keys: list[str]) -> None:
        while not store.check(keys):  # the store's own wait has a time limit, and ignores signals
            time.sleep(POLL_SECONDS)

    if shard.index > 0:
        with suppress(distributed.DistNetworkError):  # rank 0's node has gone, with the store
            wait_for([dismissed])
        yield False
        return
    wait_for(encoded)
    try:
        yield True
    except Exception:  # an interruption is torchrun's restart, which needs the others
        store.set(dismissed, "")
        raise
    store.set(dismissed, "")
