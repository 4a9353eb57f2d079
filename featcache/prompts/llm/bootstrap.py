"""Asks a language model for what a prompt file still lacks, saving as the answers come."""

import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tomli_w

from featcache.atomic import write_text
from featcache.errors import FeatcacheError, name_some
from featcache.prompts.files import read_prompt_file
from featcache.prompts.llm import questions
from featcache.prompts.llm.backends import Backend, Chat
from featcache.records import ClassName
from featcache.reporting import progress

log = logging.getLogger(__name__)

ATTEMPTS = 3
SAVE_EVERY_SECONDS = 2.0


def bootstrap(
    backend: Backend,
    path: Path,
    classes: Sequence[ClassName],
    pairs: list[tuple[int, int]],
    descriptions: int,
) -> None:
    content = _earlier_answers(path, written_by=f"model-written by {backend.name}")
    described, contrasted = content.get("descriptions", {}), content.get("contrastive", {})
    # (subject, confuser or None, question)
    asks: list[tuple[ClassName, ClassName | None, Chat]] = [
        (name, None, questions.description_chat(name.wording, number))
        for name in classes
        for number in range(len(described.get(name.label, [])), descriptions)
    ]
    asks += [
        (subject, confuser, questions.attribute_chat(subject.wording, confuser.wording))
        for subject, confuser in ((classes[a], classes[b]) for a, b in pairs)
        if not contrasted.get(subject.label, {}).get(confuser.label)
    ]
    log.info(f"Asking {backend.name} {len(asks):,} questions. The answers go to {path}.")
    unanswered, unsaved, saved_at = [], False, 0.0
    try:
        with progress("Asking", len(asks), "answers") as advance:
            for subject, confuser, chat in asks:
                if answer := _ask(backend, chat, subject):
                    _record(content, subject, confuser, answer)
                    unsaved = True
                else:
                    unanswered.append(
                        subject.label + (f" against {confuser.label}" if confuser else "")
                    )
                if unsaved and time.monotonic() - saved_at > SAVE_EVERY_SECONDS:
                    write_text(path, tomli_w.dumps(content))
                    unsaved, saved_at = False, time.monotonic()
                advance(1)
    except (FeatcacheError, KeyboardInterrupt):
        if saved_at or unsaved:
            log.warning(
                f"The answers so far are in {path}; the same command asks only for the rest."
            )
        raise
    finally:
        if unsaved:
            write_text(path, tomli_w.dumps(content))
    if unanswered:
        report = (
            f"{len(unanswered)} questions got no usable answer in {ATTEMPTS} tries "
            f"({name_some(unanswered, 3)}). Write those in {path}, or run the command again."
        )
        if not path.exists():
            raise FeatcacheError(report)
        log.warning(report)


def _ask(backend: Backend, chat: Chat, subject: ClassName) -> str:
    for attempt in range(ATTEMPTS):
        answer = questions.usable_answer(backend.answer(chat, attempt))
        if answer and not questions.copies_an_example(answer, subject.wording):
            return answer
    return ""


def _earlier_answers(path: Path, written_by: str) -> dict[str, Any]:
    if not path.exists():
        return {"written_by": written_by}
    earlier = read_prompt_file(path).content
    by_pair = all(isinstance(entry, dict) for entry in (earlier.contrastive or {}).values())
    if earlier.written_by != written_by or isinstance(earlier.descriptions, list) or not by_pair:
        raise FeatcacheError(
            f"{path} holds other prompts than those {written_by}. Choose another file with `save`, "
            "or embed this one as it is with `prompts`."
        )
    return earlier.model_dump(exclude_none=True)


def _record(
    content: dict[str, Any], subject: ClassName, confuser: ClassName | None, answer: str
) -> None:
    if confuser is None:
        named = subject.wording.lower() in answer.lower()
        sentence = answer if named else f"{subject.wording}: {answer}"
        content.setdefault("descriptions", {}).setdefault(subject.label, []).append(sentence)
    else:
        sentence = questions.contrastive_sentence(subject.wording, confuser.wording, answer)
        content.setdefault("contrastive", {}).setdefault(subject.label, {})[confuser.label] = (
            sentence
        )
