"""Folders that misbehave, or report on the worker process that reads them."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

from featcache.sources.storage.base import Folder


@dataclass(frozen=True)
class Deadly(Folder):
    victim: str
    signal: int | None

    def read(self, path):
        print("a decoder's chatter")
        if path == self.victim:
            if self.signal:
                os.kill(os.getpid(), self.signal)
            raise RuntimeError("no decoder today")
        return super().read(path)


@dataclass(frozen=True)
class Telling(Folder):
    def stamp(self, path):
        maps = Path("/proc/self/maps")
        uses_shm = maps.exists() and "/dev/shm" in maps.read_text()
        return f"{os.getpid()} torch={'torch' in sys.modules} shm={uses_shm}"
