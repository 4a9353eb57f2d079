"""What stays on this machine: where encoders and images lie, and the key that codes exported groups.

A cache or a fitted model is made to be shared, so it holds neither. With a read-only home both are
forgotten, which later costs only an error that says what to pass.
"""

import hashlib
import os
import secrets
from contextlib import suppress
from pathlib import Path

from featcache.atomic import atomic_file, write_text
from featcache.errors import FeatcacheError


def remember_place(key: str, location: str) -> None:
    """key: the hash of an encoder's weights, or any other text that names what lies there."""
    with suppress(FeatcacheError):
        write_text(_note(key), location)


def recall_place(key: str) -> str | None:
    note = _note(key)
    return note.read_text(encoding="utf-8") if note.is_file() else None


def _note(key: str) -> Path:
    if key.isalnum():
        return _home() / "models" / key
    return _home() / "places" / hashlib.sha256(os.fsencode(key)).hexdigest()


def group_key() -> bytes:
    """A secret, made at first use."""
    path, new = _home() / "group-key", secrets.token_hex(32).encode()
    if not path.is_file():
        with (
            suppress(FeatcacheError),
            atomic_file(path, private=True, still_wanted=lambda: not path.exists()) as file,
        ):
            file.write(new)
    return path.read_bytes().strip() if path.is_file() else new


def _home() -> Path:
    return Path(os.path.expanduser(os.environ.get("FEATCACHE_HOME", "~/.cache/featcache")))
