"""Joins sentences to classes, by label or wording and never by position."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from featcache.errors import FeatcacheError, name_some
from featcache.limits import MAX_SENTENCE_CHARACTERS, MAX_SENTENCES, refuse_past
from featcache.prompts.files import NamedPromptFile, PerClass, PerPair, PromptFile
from featcache.records import ClassName, PromptInfo, PromptOrigin, PromptSetName
from featcache.sources.names import folded
from featcache.store.cache import NO_CONFUSER, ClassTexts

DEFAULT_PROMPTS = NamedPromptFile(
    PromptFile(templates=["a photo of a {}."], negative=["a photo without a {}."]), "the defaults"
)
PLACEHOLDER = re.compile(r"\{ ?(|0|c|class|class_?name|label|name) ?\}", re.IGNORECASE)


class Sentence(NamedTuple):
    text: str
    label: int
    confuser: int = NO_CONFUSER


@dataclass(frozen=True)
class PromptSet:
    info: PromptInfo
    sentences: list[Sentence]


PromptSets = dict[PromptSetName, PromptSet]


def prompt_sets(
    files: Iterable[NamedPromptFile], classes: Sequence[ClassName], origin: PromptOrigin
) -> PromptSets:
    """Files that give the same set are pooled."""
    sets: PromptSets = {}
    for file in files:
        for name in file.content.set_names:
            found = _join(name, file, classes, origin)
            sets[name] = _pooled(sets[name], found) if name in sets else found
    return sets


def stored_sets(
    texts: ClassTexts, classes: Sequence[ClassName], names: Iterable[PromptSetName], cache: object
) -> PromptSets:
    """A cache's own sets, joined again to classes that may have changed since."""
    labels, index = texts.labels, {name.label: at for at, name in enumerate(classes)}
    new_index = {old: index[label] for old, label in enumerate(labels) if label in index}
    sets: PromptSets = {}
    for name in names:
        info, stored = texts.infos[name], texts.sets[name]
        where = f"the {name} stored in {cache} (replace them with `prompts={name}=FILE`)"
        if info.templates:
            sentences = _fill(info.templates, classes, where)
        else:
            sentences = [
                Sentence(text, new_index[label], new_index.get(confuser, NO_CONFUSER))
                for text, label, confuser in zip(
                    stored.sentence, stored.label, stored.confuser, strict=True
                )
                if label in new_index
            ]
        sets[name] = _checked(PromptSet(info, sentences), classes, where)
    return sets


def are_stored(sets: PromptSets, texts: ClassTexts) -> bool:
    """Whether `texts` holds just these sets. How many sentences are cut follows from them."""
    if texts.sets.keys() != sets.keys():
        return False
    for name, held in texts.sets.items():
        info = texts.infos[name]
        if sets[name].info.model_copy(update={"cut": info.cut}) != info:
            return False
        if sets[name].sentences != list(zip(held.sentence, held.label, held.confuser, strict=True)):
            return False
    return True


def require_known_labels(wording: Iterable[str], labels: Sequence[str]) -> None:
    if unknown := set(wording) - set(labels):
        raise FeatcacheError(
            f"`wording` names {name_some(sorted(unknown))}, but the labels are {name_some(labels, 10)}."
        )


class _ClassFinder:
    def __init__(self, classes: Sequence[ClassName]) -> None:
        self._classes = classes
        self._by_label = {name.label: at for at, name in enumerate(classes)}
        self._by_folded_name = defaultdict(list)
        for at, name in enumerate(classes):
            for key in {folded(name.label), folded(name.wording)}:
                self._by_folded_name[key].append(at)

    def named(self, key: str) -> list[int]:
        """Classes that share a wording all answer to it; a label names one class alone."""
        if key in self._by_label:
            return [self._by_label[key]]
        found = self._by_folded_name.get(folded(key), [])
        worded = [at for at in found if self._classes[at].wording.casefold() == key.casefold()]
        return worded or found

    def confuser_in(self, sentence: str, subject: int) -> int:
        """The other class whose wording the sentence holds; the longest, if there are several."""
        rest = sentence.casefold()
        own = self._classes[subject].wording.casefold()
        rest = re.sub(rf"(?<!\w){re.escape(own)}(?!\w)", "", rest, count=1)
        found = [
            (len(wording), at)
            for at, name in enumerate(self._classes)
            if at != subject
            and (wording := name.wording.casefold()) in rest
            and re.search(rf"(?<!\w){re.escape(wording)}(?!\w)", rest)
        ]
        return max(found)[1] if found else NO_CONFUSER


def _join(
    name: PromptSetName, file: NamedPromptFile, classes: Sequence[ClassName], origin: PromptOrigin
) -> PromptSet:
    content: list[str] | PerClass | PerPair = getattr(file.content, name)
    where = f"the {name} in {file.where}"
    if isinstance(content, list):
        info = PromptInfo(origin=origin, written_by=file.content.written_by, templates=content)
        return _checked(PromptSet(info, _fill(content, classes, where)), classes, where)
    finder, sentences = _ClassFinder(classes), []
    for key, entry in content.items():
        for label in finder.named(key):
            if isinstance(entry, dict):
                for other, texts in entry.items():
                    confuser = next(iter(finder.named(other)), NO_CONFUSER)
                    sentences += [Sentence(text, label, confuser) for text in texts]
            elif name == "contrastive":
                sentences += [Sentence(t, label, finder.confuser_in(t, label)) for t in entry]
            else:
                sentences += [Sentence(_filled(text, classes[label]), label) for text in entry]
    sentences.sort(key=lambda sentence: sentence.label)
    info = PromptInfo(origin=origin, written_by=file.content.written_by)
    return _checked(PromptSet(info, sentences), classes, where)


def _filled(template: str, name: ClassName) -> str:
    return PLACEHOLDER.sub(lambda _: name.wording, template)


def _fill(templates: list[str], classes: Sequence[ClassName], where: str) -> list[Sentence]:
    refuse_past(MAX_SENTENCES, len(templates) * len(classes), "sentences", where)
    if bare := [template for template in templates if not PLACEHOLDER.search(template)]:
        raise FeatcacheError(
            f"In {where}, {bare[0][:80]!r} has no {{}} for the class. Add one, or start a "
            "comment's line with #."
        )
    return [Sentence(_filled(t, name), at) for at, name in enumerate(classes) for t in templates]


def _checked(found: PromptSet, classes: Sequence[ClassName], where: str) -> PromptSet:
    covered = {sentence.label for sentence in found.sentences}
    if missing := [name.label for at, name in enumerate(classes) if at not in covered]:
        raise FeatcacheError(
            f"No sentence for the class {name_some(missing)} in {where}. Sentences are joined to "
            "classes by label or wording."
        )
    refuse_past(MAX_SENTENCES, len(found.sentences), "sentences", where)
    longest = max((len(sentence.text) for sentence in found.sentences), default=0)
    refuse_past(MAX_SENTENCE_CHARACTERS, longest, "characters in one sentence", where)
    return found


def _pooled(first: PromptSet, second: PromptSet) -> PromptSet:
    both = first.info.templates and second.info.templates
    authors = dict.fromkeys(filter(None, (first.info.written_by, second.info.written_by)))
    info = PromptInfo(
        origin=first.info.origin,
        written_by="; ".join(authors),
        templates=first.info.templates + second.info.templates if both else [],
    )
    return PromptSet(info, sorted(first.sentences + second.sentences, key=lambda s: s.label))
