"""Lists, shares and settings, as they are typed."""

import re
from collections.abc import Callable
from typing import Any

from featcache import FeatcacheError
from featcache.internal import numbers_in, pairs_in


def parsed(options: dict[str, Any]) -> dict[str, Any]:
    """A command's options, as the library takes them. Its parameters have the same names."""
    return {
        name: PARSERS[name](value) if name in PARSERS and isinstance(value, list) else value
        for name, value in options.items()
        if value is not None
    }


def _share(text: str) -> float:
    return float(text[:-1]) / 100 if text.endswith("%") else float(text)


def _shares(items: list[str], option: str) -> dict[str, float]:
    """LABEL=0.1, repeated or with commas between."""
    parts = [part for item in items for part in re.split(r"(?<=[\d%]),(?=[^,]*=)", item)]
    try:
        return {label.strip(): _share(text) for label, text in pairs_in(parts, option).items()}
    except ValueError:
        raise FeatcacheError(f"`{option}` takes LABEL=0.95 or LABEL=95%.") from None


def _settings(items: list[str]) -> Any:
    from adapters.methods.registry import parse_settings  # it imports torch

    return parse_settings(items)


PARSERS: dict[str, Callable[[list[str]], Any]] = {
    "method": ",".join,
    "settings": _settings,
    "shots": lambda items: numbers_in(",".join(items), "shots", int),
    "label_noise": lambda items: numbers_in(",".join(items), "label_noise", _share),
    "sensitivity": lambda items: _shares(items, "sensitivity"),
    "prevalence": lambda items: _shares(items, "prevalence"),
}
