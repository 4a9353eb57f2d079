"""Reads prompt files: templates one a line, JSON of class to sentences, or featcache's TOML."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict

from featcache.errors import FeatcacheError
from featcache.limits import MAX_PROMPT_FILE_BYTES, refuse_past
from featcache.records import PROMPT_SETS, PromptSetName
from featcache.textfiles import read_json, read_text, read_toml, validated


def _as_list(value: Any) -> Any:
    values = [value] if isinstance(value, str) else value
    if not isinstance(values, list):
        return values
    stripped = [text.strip() if isinstance(text, str) else text for text in values]
    return [text for text in stripped if text != ""]


Sentences = Annotated[list[str], BeforeValidator(_as_list)]
PerClass = dict[str, Sentences]
PerPair = dict[str, PerClass]


class PromptFile(BaseModel):
    """A set is a list of templates, or sentences by class; `contrastive` is by class and confuser."""

    model_config = ConfigDict(extra="forbid")

    written_by: str = ""
    templates: PerClass | Sentences | None = None
    descriptions: PerClass | Sentences | None = None
    negative: PerClass | Sentences | None = None
    contrastive: PerPair | PerClass | None = None

    @property
    def set_names(self) -> list[PromptSetName]:
        return [name for name in PROMPT_SETS if getattr(self, name) is not None]


@dataclass(frozen=True)
class NamedPromptFile:
    content: PromptFile
    where: str


def read_prompt_argument(argument: str | Path) -> NamedPromptFile:
    """argument: `FILE` or `SET=FILE`."""
    typed, equals, rest = str(argument).partition("=")
    if not equals or Path(argument).exists():
        return read_prompt_file(Path(argument))
    chosen = next((name for name in PROMPT_SETS if name == typed.strip().lower()), None)
    if chosen is None:
        raise FeatcacheError(f"`prompts={argument}`: the set is one of {', '.join(PROMPT_SETS)}.")
    return read_prompt_file(Path(rest).expanduser(), chosen)


def read_prompt_file(path: Path, chosen: PromptSetName | None = None) -> NamedPromptFile:
    if path.is_file():
        refuse_past(MAX_PROMPT_FILE_BYTES, path.stat().st_size, "bytes", path)
    content: dict[str, Any]
    match path.suffix.lower():
        case ".toml":
            content = read_toml(path)
            if chosen:
                content = {key: content[key] for key in ("written_by", chosen) if key in content}
        case ".json":
            found = read_json(path)
            content = {
                chosen or ("templates" if isinstance(found, list) else "descriptions"): found
            }
        case _:
            lines = [line.strip() for line in read_text(path).splitlines()]
            content = {chosen or "templates": [line for line in lines if not line.startswith("#")]}
    file = validated(PromptFile, content, f"{path} is not a prompt file")
    if not file.set_names:
        raise FeatcacheError(f"{path} holds no {chosen or 'prompts'}.")
    return NamedPromptFile(file, str(path))
