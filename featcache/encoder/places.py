"""Remembers, on this machine only, where each local model was last loaded from.

A cache or a fitted model is made to be shared, so it names its model by hash and holds no path.
"""

import os
from contextlib import suppress
from pathlib import Path

from featcache.errors import FeatcacheError
from featcache.store.atomic import write_text


def remember(weights_sha256: str, location: str) -> None:
    with suppress(FeatcacheError):  # a read-only home costs only a --model later
        write_text(_note(weights_sha256), location)


def recall(weights_sha256: str) -> str | None:
    note = _note(weights_sha256)
    return note.read_text(encoding="utf-8") if weights_sha256.isalnum() and note.is_file() else None


def _note(weights_sha256: str) -> Path:
    home = os.environ.get("FEATCACHE_HOME", "~/.cache/featcache")
    return Path(os.path.expanduser(home), "models", weights_sha256)
