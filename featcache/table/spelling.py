"""When two cells of a table say the same, and in what order they are listed."""

import re
import unicodedata

# Marks of width, direction and hyphenation. The joiners shape Persian and Indic words, so they go
# only from the ends.
INVISIBLE = re.compile("[\u00ad\u200b\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff]")
JOINERS = " \u200c\u200d"
# What people, spreadsheets and pandas write in place of a patient's id.
PLACEHOLDER = re.compile(
    r"anon(ymous|ymi[sz]ed)?|unknown|none|null|nan|<na>|#?n/?a|#[a-z/0]+[!?]|missing|[-?]*"
)
# `merge` puts this before the ids of caches whose patients are different people.
SITE = re.compile(r"(?:cache [0-9a-f]+/)*")


def visible(text: str) -> str:
    """The text without what cannot be seen, so that two cells that look alike are alike."""
    if text.isascii():
        return text
    text = INVISIBLE.sub("", unicodedata.normalize("NFC", text)).replace("\u00a0", " ")
    return text.strip().strip(JOINERS)


def natural_order(text: str) -> tuple[list[int | str], str]:
    """A sort key that gives 1, 2, 10, a, B."""
    pieces = re.split(r"([0-9]{1,18})", text.casefold())
    return [int(piece) if at % 2 else piece for at, piece in enumerate(pieces)], text


def loosely(text: str) -> str:
    """Equal for texts that differ only in case or spacing."""
    return " ".join(unicodedata.normalize("NFKC", visible(text)).casefold().split())


def site_and_id(group: str) -> tuple[str, str]:
    """A group's two parts: the mark of the cache that it was merged from, if any, and the rest."""
    own_id = SITE.sub("", group, count=1)
    return group.removesuffix(own_id), own_id


def comparable(group: str) -> str:
    """One spelling for `P1` and `p1`, or for `12`, `12.0` and `012`. Empty for `unknown`."""
    site, own_id = site_and_id(group)
    text = loosely(own_id)
    if PLACEHOLDER.fullmatch(text):
        return ""
    return site + "+".join(re.sub(r"^0*(\d+)([.,]0*)?$", r"\1", part) for part in text.split("+"))
