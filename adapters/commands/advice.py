"""Rewrites the library's advice for the command line, so that it can be pasted.

The library writes `views=10` and `info()`. Here those are --views 10 and `featcache info`. A whole
call at the end of a message, as in `evaluate('c.h5', folds=5)`, becomes a whole command.
"""

import ast
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any

import typer

from adapters.commands.app import app
from featcache.internal import limits, where_as_typed

MENTION = re.compile(r"`([a-z_.]+)(\(\))?(?:=([^`]*))?`")
WHOLE_CALL = re.compile(r"`(evaluate\(.+\))`$")
COMMANDS = {"add_prompts": "prompts", "load_study": "report", "list_methods": "methods"}
# By flag: the library's parameter, where it has another name.
PARAMETERS = {f"--{role}-column": f"columns.{role}" for role in ("path", "label", "split", "group")}
PARAMETERS |= {
    "--finding": "columns.finding",
    "--several-labels": "columns.several",
    "--range": "range",
}


def in_flags(message: str, command: str) -> str:
    """A flag that neither this `command` nor one in the message has is shown with its own command."""
    if call := WHOLE_CALL.search(message):
        with suppress(SyntaxError, ValueError, KeyError):  # a user's text may only look like one
            return in_flags(message[: call.start()], command) + _as_command(call[1])
    mentioned = [
        COMMANDS.get(name, name) for name, is_call, _ in MENTION.findall(message) if is_call
    ]

    def translated(match: re.Match[str]) -> str:
        name, is_call, value = match.groups()
        if is_call:
            return f"`featcache {COMMANDS.get(name, name)}`"
        flags = _flags().get(name)
        if not flags:
            return match[0]
        argument = f" {shlex.quote(value)}" if value else ""
        for at_hand in (command, *mentioned):
            if at_hand in flags:
                return flags[at_hand] + argument
        owner = next(iter(flags))
        return f"`featcache {owner} {flags[owner]}{argument}`"

    return MENTION.sub(translated, message)


def _as_command(code: str) -> str:
    call: Any = ast.parse(code, mode="eval").body
    command = call.func.id
    words = ["featcache", command, *map(ast.literal_eval, call.args)]
    for name, value in _keywords(call):
        for each in where_as_typed(value) if name == "where" else limits.listed(value):
            words += _flags()[name][command], str(each)
    return shlex.join(words)


def _keywords(call: ast.Call, prefix: str = "") -> Iterator[tuple[str, object]]:
    """Those of an inner call, such as `columns=Columns(label="dx")`, are named `columns.label`."""
    for keyword in call.keywords:
        if isinstance(keyword.value, ast.Call):
            yield from _keywords(keyword.value, f"{keyword.arg}.")
        else:
            yield f"{prefix}{keyword.arg}", ast.literal_eval(keyword.value)


@cache
def _flags() -> dict[str, dict[str, str]]:
    """By the library's parameter, and then by each command that has it."""
    group: Any = typer.main.get_command(app)
    flags: dict[str, dict[str, str]] = {}
    for name, command in group.commands.items():
        for parameter in command.params:
            if (flag := parameter.opts[0]).startswith("-"):
                flags.setdefault(PARAMETERS.get(flag, parameter.name), {})[name] = flag
    return flags
