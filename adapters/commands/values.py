"""Lists, shares and pairs, as they are typed."""

import re
from collections.abc import Callable
from typing import Any

import typer


def numbers(texts: str | list[str] | None, flag: str, kind: Callable[[str], Any] = float) -> Any:
    if texts is None:
        return None
    text = texts if isinstance(texts, str) else ",".join(texts)
    try:
        return tuple(kind(item.strip()) for item in text.split(","))
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not a list of numbers", param_hint=flag) from None


def share(text: str) -> float:
    return float(text[:-1]) / 100 if text.endswith("%") else float(text)


def pairs(items: list[str] | None, flag: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for item in items or ():
        key, equals, value = item.rpartition("=")
        if not equals or found.setdefault(key, value) != value:
            fault = f"{key!r} is given twice" if equals else f"{item!r} has no '='"
            raise typer.BadParameter(fault, param_hint=flag)
    return found


def shares(items: list[str] | None, flag: str) -> dict[str, float]:
    """LABEL=0.1, repeated or with commas between."""
    parts = [part for item in items or () for part in re.split(r"(?<=[\d%]),(?=[^,]*=)", item)]
    try:
        return {label.strip(): share(text) for label, text in pairs(parts, flag).items()}
    except ValueError:
        raise typer.BadParameter("write LABEL=0.95 or LABEL=95%", param_hint=flag) from None
