"""`add_prompts`: new prompt sets for a cache, with no images at hand."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from featcache.devices import pick_device
from featcache.encoder.loading import load_text_tower
from featcache.encoder.text import TextTower
from featcache.errors import FeatcacheError
from featcache.labels.choice import table_for
from featcache.labels.names import same_but_for_case
from featcache.limits import MAX_CLASSES, listed, refuse_past, require_within
from featcache.outputs import check_outputs
from featcache.prompts.embed import count_cuts, embed_sets
from featcache.prompts.files import read_prompt_argument, read_prompt_file
from featcache.prompts.llm.backends import open_backend
from featcache.prompts.llm.bootstrap import bootstrap
from featcache.prompts.llm.questions import DESCRIPTION_QUESTIONS, confusable_pairs
from featcache.prompts.sets import (
    DEFAULT_PROMPTS,
    PromptSets,
    prompt_sets,
    require_known_labels,
    stored_sets,
)
from featcache.records import ClassName
from featcache.sources.names import readable
from featcache.sources.source import check_spelling
from featcache.store.cache import Cache, ClassTexts
from featcache.store.container import stamp_of
from featcache.store.contents import Contents, same_rows, write_cache
from featcache.typed import Names, classes_in, pairs_in


def add_prompts(
    cache: str | os.PathLike[str],
    prompts: Sequence[str | Path] | str | Path = (),
    *,
    classes: Names = None,
    wording: Mapping[str, str] | Names = None,
    target: str | None = None,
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
        classes: Classes to add: a list, `A,B`, or a file. Those that the cache has stay.
        wording: The words that stand for a label in prompts.
        target: Another column than the labels, whose classes all this is for. They are its values,
            unless `classes` names them. The labels' own prompts stay as they are.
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
    arguments, added, words = (
        listed(prompts),
        classes_in(classes) or [],
        pairs_in(wording, "wording"),
    )
    require_within(0, len(DESCRIPTION_QUESTIONS), descriptions=descriptions)
    require_within(0, None, confusers=confusers, timeout=timeout)
    if not (arguments or added or words or target or (llm and (confusers or descriptions))):
        raise FeatcacheError(
            "There is nothing to add. Give `prompts`, `classes`, `wording`, `target` or `llm`."
        )
    path, on = Path(cache), pick_device(device)
    answers = Path(save) if save else path.with_suffix(".prompts.toml")
    if answers.suffix.lower() != ".toml":
        raise FeatcacheError(f"`save={answers}`: the name must end in .toml.")
    with Cache(path) as opened:
        earlier = opened.texts
        if target is not None:
            target = (
                same_but_for_case(target, [*opened.images.column_names, *opened.targets]) or target
            )
            earlier = opened.targets.get(target, ClassTexts())
            added = added or list(table_for(opened, target=target).classes)
        names = _with_classes(earlier.classes, added, words, path)
        check_outputs({"cache": path, "prompts": answers if llm else None}, [])
        texts = replace(earlier, classes=names)
        if opened.header.encoder.has_text or arguments or llm:
            sets = prompt_sets(map(read_prompt_argument, arguments), names, "user")
            given = set(sets)
            if names != earlier.classes:
                sets |= stored_sets(
                    earlier, names, [n for n in earlier.infos if n not in given], path
                )
                sets = prompt_sets([DEFAULT_PROMPTS], names, "default") | sets
            tower = load_text_tower(opened.header.encoder, path, model, on)
            texts = _with_sets(texts, sets, tower)
            if llm:
                wordings = [name.wording for name in names]
                pairs = confusable_pairs(texts.sets["templates"], wordings, confusers)
                backend = open_backend(llm, llm_model, timeout, on)
                bootstrap(backend, answers, names, pairs, descriptions)
                written = prompt_sets([read_prompt_file(answers)], names, "user")
                texts = _with_sets(
                    texts, {n: s for n, s in written.items() if n not in given}, tower
                )
        contents = Contents.of(opened)
        if target is None:
            contents = _with_own_texts(contents, texts, words)
        else:
            contents = replace(contents, targets={**contents.targets, target: texts})
        write_cache(
            path,
            contents,
            same_rows(opened, contents),
            still_wanted=lambda: stamp_of(path) == opened.stamp,
        )
    return {name: len(found.sentence) for name, found in texts.sets.items()}


def _with_classes(
    earlier: list[ClassName], added: list[str], words: dict[str, str], path: Path
) -> list[ClassName]:
    wording = {name.label: name.wording for name in earlier}
    labels = list(dict.fromkeys([*wording, *added]))
    if not labels:
        raise FeatcacheError(f"{path} has no classes to write prompts for. Name `classes`.")
    require_known_labels(words, labels)
    wording |= words
    refuse_past(MAX_CLASSES, len(labels), "classes", path)
    check_spelling(labels, path, settled=wording)
    return [
        ClassName(label=label, wording=wording.get(label) or readable(label)) for label in labels
    ]


def _with_sets(texts: ClassTexts, sets: PromptSets, tower: TextTower) -> ClassTexts:
    """Embed those sets, in place of any of the same names."""
    sets = count_cuts(sets, texts.classes, tower)
    infos = texts.infos | {name: found.info for name, found in sets.items()}
    return ClassTexts(texts.classes, infos, texts.sets | embed_sets(sets, tower, texts.sets))


def _with_own_texts(contents: Contents, texts: ClassTexts, words: dict[str, str]) -> Contents:
    """The next extraction keeps the new classes and their wording too."""
    dataset = contents.header.dataset
    changes: dict[str, object] = {"classes": texts.classes}
    if said := dataset.source:
        added = texts.labels[len(dataset.classes) :]
        also_said = {"classes": [*said.classes, *added], "wording": said.wording | words}
        changes["source"] = said.model_copy(update=also_said)
    dataset = dataset.model_copy(update=changes)
    header = contents.header.model_copy(update={"dataset": dataset, "prompts": texts.infos})
    return replace(contents, header=header, prompts=texts.sets)
