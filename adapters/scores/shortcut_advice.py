"""Says which columns give the target away, each with the call that tests it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from adapters.scores.shortcuts import FOLDS, Shortcut
from featcache import Columns
from featcache.internal import name_some

MOST_SENTENCES = 5


def shortcut_warnings(
    shortcuts: Sequence[Shortcut], cache: Path, table_options: Mapping[str, object]
) -> Iterator[str]:
    """table_options: the arguments that made the table, which the call must repeat."""
    flagged = [shortcut for shortcut in shortcuts if shortcut.flagged]
    for shortcut in flagged[:MOST_SENTENCES]:
        column = shortcut.column
        test = {"folds": column} if shortcut.can_be_held_out else {"folds": FOLDS, "by": column}
        output = "by-" + re.sub(r"\W+", "-", column)
        arguments = {**table_options, **test, "output": output}
        given = [f"{name}={text}" for name, value in arguments.items() if (text := _as_code(value))]
        yield f"{shortcut.sentence()} Test it: `evaluate({str(cache)!r}, {', '.join(given)})`"
    if others := [shortcut.column for shortcut in flagged[MOST_SENTENCES:]]:
        yield f"So do the columns {name_some(others, 20)}."


def _as_code(value: object) -> str:
    """As it is written in Python. Empty for an argument that was not given."""
    if isinstance(value, Columns):
        given = [f"{name}={text!r}" for name, text in vars(value).items() if text]
        return f"featcache.Columns({', '.join(given)})" if given else ""
    if isinstance(value, list | tuple):
        value = list(map(str, value))
    return repr(value) if value else ""
