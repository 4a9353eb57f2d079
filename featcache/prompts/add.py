"""`add_prompts`: new prompt sets for a cache, with no images at hand."""

import os
from collections.abc import Sequence
from pathlib import Path

from featcache.devices import pick_device
from featcache.encoder.loading import load_text_tower
from featcache.errors import FeatcacheError
from featcache.limits import MAX_CLASSES, listed, refuse_past, require_whole, require_within
from featcache.outputs import check_outputs
from featcache.prompts.embed import count_cuts, embed_sets
from featcache.prompts.files import read_prompt_argument, read_prompt_file
from featcache.prompts.llm.backends import open_backend
from featcache.prompts.llm.bootstrap import bootstrap
from featcache.prompts.llm.questions import DESCRIPTION_QUESTIONS, confusable_pairs
from featcache.prompts.sets import DEFAULT_PROMPTS, prompt_sets, stored_sets
from featcache.records import CacheHeader, ClassName
from featcache.sources.names import readable
from featcache.sources.source import check_spelling
from featcache.store.cache import Cache
from featcache.store.container import stamp_of
from featcache.store.rewrite import rewrite


def add_prompts(
    cache: str | os.PathLike[str],
    prompts: Sequence[str | Path] | str | Path = (),
    *,
    classes: Sequence[str] | None = None,
    llm: str | None = None,
    llm_model: str | None = None,
    save: str | Path | None = None,
    confusers: int = 3,
    descriptions: int = 5,
    timeout: float = 120,
    model: str | None = None,
    device: str | None = None,
) -> dict[str, int]:
    """Add or replace a cache's prompt sets, from files or a language model (docs/prompts.md).

    Args:
        cache: The cache to rewrite.
        prompts: Prompt files, each `FILE` or `SET=FILE`.
        classes: Classes to add. Those that the cache has stay.
        llm: The address of an OpenAI-compatible server, or a transformers model to run here.
        llm_model: The language model's name on that server.
        save: The TOML file that keeps the answers. By default it is beside the cache.
        confusers: How many confusable classes to ask about, for each class.
        descriptions: How many descriptions to ask for, for each class.
        timeout: Seconds to wait for one answer.
        model: Where the cache's encoder is, if not where the cache says.
        device: As for `extract`.

    Returns:
        How many sentences each set has afterwards.
    """
    arguments = listed(prompts)
    require_whole(0, len(DESCRIPTION_QUESTIONS), descriptions=descriptions)
    require_whole(0, None, confusers=confusers)
    require_within(0, None, timeout=timeout)
    if not arguments and not classes and not (llm and (confusers or descriptions)):
        raise FeatcacheError("There is nothing to add. Give `prompts`, `classes` or `llm`.")
    path, on = Path(cache), pick_device(device)
    answers = Path(save) if save else path.with_suffix(".prompts.toml")
    if answers.suffix.lower() != ".toml":
        raise FeatcacheError(f"`save={answers}`: the name must end in .toml.")
    with Cache(path) as opened:
        header = _with_classes(opened.header, listed(classes), path)
        names = header.dataset.classes
        if not names:
            raise FeatcacheError(f"{path} has no classes to write prompts for. Name `classes`.")
        check_outputs({"cache": path, "prompts": answers if llm else None}, [])
        unchanged = lambda: stamp_of(path) == opened.stamp  # noqa: E731
        if not (header.encoder.has_text or arguments or llm):
            rewrite(opened, path, header, opened.images, opened.skipped, {}, unchanged)
            return {}
        sets = prompt_sets(map(read_prompt_argument, arguments), names, "user")
        given = set(sets)
        if len(names) > len(opened.classes):
            sets |= stored_sets(opened, names, [n for n in header.prompts if n not in given])
            sets = prompt_sets([DEFAULT_PROMPTS], names, "default") | sets
        tower = load_text_tower(header.encoder, path, model, on)
        embedded = opened.all_prompts()
        sets = count_cuts(sets, names, tower)
        embedded |= embed_sets(sets, tower, opened)
        if llm:
            pairs = confusable_pairs(embedded["templates"], [c.wording for c in names], confusers)
            bootstrap(
                open_backend(llm, llm_model, timeout, on), answers, names, pairs, descriptions
            )
            written = prompt_sets([read_prompt_file(answers)], names, "user")
            written = count_cuts({n: s for n, s in written.items() if n not in given}, names, tower)
            embedded |= embed_sets(written, tower, opened)
            sets |= written
        infos = header.prompts | {name: found.info for name, found in sets.items()}
        header = header.model_copy(update={"prompts": infos})
        rewrite(opened, path, header, opened.images, opened.skipped, embedded, unchanged)
    return {name: len(found.sentence) for name, found in embedded.items()}


def _with_classes(header: CacheHeader, labels: Sequence[str], path: Path) -> CacheHeader:
    """The next extraction keeps the new classes too."""
    dataset = header.dataset
    added = [label for label in dict.fromkeys(labels) if label not in dataset.labels]
    if not added:
        return header
    refuse_past(MAX_CLASSES, len(dataset.labels) + len(added), "classes", path)
    check_spelling([*dataset.labels, *added], path, settled=dataset.labels)
    names = [ClassName(label=label, wording=readable(label)) for label in added]
    changes: dict[str, object] = {"classes": [*dataset.classes, *names]}
    if said := dataset.source:
        changes["source"] = said.model_copy(update={"classes": [*said.classes, *added]})
    return header.model_copy(update={"dataset": dataset.model_copy(update=changes)})
