"""Matches the names that a user types to a cache's own: its paths and its classes."""

import difflib
import os
import re
from collections.abc import Container, Sequence
from hashlib import sha256
from pathlib import Path

from featcache.errors import FeatcacheError
from featcache.sources.listing import is_absolute, spread
from featcache.sources.names import folded
from featcache.sources.tables.finder import Finder
from featcache.store.cache import Cache

SHORTEST_SLIP = 5  # letters; `cat` and `car` are two classes


class CacheFinder(Finder):
    """Finds a table's images among a cache's paths."""

    def __init__(self, cache: Cache) -> None:
        known = [*cache.images.path, *(file.path for file in cache.skipped)]
        super().__init__(lambda: known, set(known).__contains__)
        self._cache = cache

    def resolve(
        self,
        cells: Sequence[str],
        where: object,
        splits: Sequence[str] = (),
        labels: Sequence[str] = (),
    ) -> tuple[list[str], list[str]]:
        """Another hospital's `B/7.png` looks like this cache's `7.png`, unless the file is at hand."""
        found, notes = super().resolve(cells, where, splits, labels)
        images, folder = self._cache.images, Path(str(where)).parent
        tried = spread([pair for pair in zip(cells, found, strict=True) if pair[0] != pair[1]], 5)
        files = [
            folder / t for t, path in tried if path in images.path and os.path.isfile(folder / t)
        ]
        if files and not any(
            sha256(file.read_bytes()).hexdigest() in images.sha256 for file in files
        ):
            raise FeatcacheError(
                f"{where} lists {files[0]} and others, whose names are like those in "
                f"{self._cache.path}, but which are other files."
            )
        return found, notes


def paths_in(cache: Cache, typed: Sequence[str]) -> list[str]:
    """What the cache calls each of the paths in a table. One that it lacks stays as it is."""
    found, _ = CacheFinder(cache).resolve(typed, cache.path)
    known = set(cache.images.path)
    return [stored_as(path, known) for path in found]


def stored_as(path: str, known: Container[str]) -> str:
    """The known path that an absolute one ends in. A cache does not record where its paths start."""
    if not is_absolute(path):
        return path
    names = path.split("/")
    endings = ("/".join(names[at:]) for at in range(len(names)))
    return next((ending for ending in endings if ending in known), path)


def same_but_for_case(label: str, classes: Sequence[str]) -> str | None:
    """The class of that name, or else the only one that differs from it just in case."""
    if label in classes:
        return label
    alike = [known for known in classes if known.casefold() == label.casefold()]
    return alike[0] if len(alike) == 1 else None


def likely_slip_for(label: str, classes: Sequence[str]) -> str | None:
    """The class that a new label is probably a mistyping of. `stage II` is none of `stage I`."""

    def numbering(text: str) -> list[str]:
        return re.findall(r"\d+|\b[ivx]+\b|\b\w\b|[+-]$", text.casefold())

    def is_one_edit_from(known: str) -> bool:
        """A letter added, dropped or changed, or two swapped. A first letter may negate: atypical."""
        ours, theirs = folded(label), folded(known)
        longest = max(len(ours), len(theirs))
        blocks = difflib.SequenceMatcher(None, ours, theirs).get_matching_blocks()
        unmatched = longest - sum(block.size for block in blocks)
        edits_allowed = 1 if longest >= SHORTEST_SLIP else 0
        return ours[:1] == theirs[:1] and unmatched <= edits_allowed

    same_number = (known for known in classes if numbering(known) == numbering(label))
    return next(filter(is_one_edit_from, same_number), None)
