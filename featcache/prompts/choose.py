"""Decides which prompt sets an extraction stores."""

from collections.abc import Sequence
from pathlib import Path

from featcache.prompts.files import (
    NamedPromptFile,
    PromptFile,
    read_prompt_argument,
    read_prompt_file,
)
from featcache.prompts.sets import DEFAULT_PROMPTS, PromptSets, prompt_sets, stored_sets
from featcache.records import ClassName
from featcache.sources.source import Source
from featcache.store.cache import Cache


def choose_prompts(
    source: Source,
    classes: Sequence[ClassName],
    arguments: Sequence[str | Path],
    earlier: Cache | None,
) -> PromptSets:
    """For each set: the files given, else what the user stored earlier, the manifest, the default."""
    given = [read_prompt_argument(argument) for argument in arguments]
    if not classes:
        return {}
    sets = prompt_sets(given, classes, "user")
    if earlier:
        stored = earlier.header.prompts
        origins = ["user"] if source.manifest else ["user", "manifest"]
        kept = [name for name in stored if name not in sets and stored[name].origin in origins]
        sets |= stored_sets(earlier.texts, classes, kept, earlier.path)
    sets |= prompt_sets(_unless_in(sets, _manifest_files(source)), classes, "manifest")
    return sets | prompt_sets(_unless_in(sets, [DEFAULT_PROMPTS]), classes, "default")


def _manifest_files(source: Source) -> list[NamedPromptFile]:
    files = []
    if source.listing.templates:
        content = PromptFile(templates=source.listing.templates)
        files.append(NamedPromptFile(content, str(source.path)))
    if source.manifest and source.manifest.prompts:
        files.append(read_prompt_file(source.path.parent / source.manifest.prompts))
    return files


def _unless_in(sets: PromptSets, files: list[NamedPromptFile]) -> list[NamedPromptFile]:
    blank = {str(name): None for name in sets}
    return [NamedPromptFile(file.content.model_copy(update=blank), file.where) for file in files]
