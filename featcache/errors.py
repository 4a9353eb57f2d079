"""The failures that featcache expects. Each message names the file, the cause and the fix.

Messages name a parameter as `overwrite` or `views=10`, and a function as `info()`. The command line
rewrites those as its own flags and commands.
"""

from collections.abc import Iterable

from pydantic import ValidationError


class FeatcacheError(Exception):
    """Something that the user can put right. The command line prints it without a traceback."""


class DamagedFileError(FeatcacheError):
    """A stored file fails a checksum or breaks the format."""


class UnreadableImageError(FeatcacheError):
    """One image cannot be used. The message is the reason, and holds no path."""


def name_some(names: Iterable[object], most: int = 5) -> str:
    """Quote the first few names, and count the rest."""
    quoted = [repr(str(name)) for name in names]
    rest = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest


def first_fault(error: ValidationError) -> str:
    """One line from pydantic's report: where the first fault is, and what it is."""
    fault = error.errors()[0]
    place = ".".join(str(step) for step in fault["loc"])
    message = fault["msg"].removeprefix("Value error, ")
    return f"{place}: {message}" if place else message
