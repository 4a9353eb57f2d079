"""Finds what names the patient or scene of each image, and says when two names are one."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from featcache.errors import FeatcacheError, name_some
from featcache.sources.tables.labels import visible

PATIENT_CODE = "patient-"
NOBODY = "anonymous"  # in place of a code, for a patient id that is a placeholder
PLACEHOLDER = re.compile(r"anon(ymous|ymi[sz]ed)?|unknown|none|null|nan|#?n/?a|missing|[-?]*")

_ID = r"(ids?|uid|no|nr|num|number|code|name|identifier|key)"
_UNIT = r"(patient|subject|participant|person|case|lesion|scene)"
PLAIN_COLUMN = re.compile(rf"(anon|{_ID})?{_UNIT}{_ID}?|(pat|pt|subj){_ID}|mrn|group{_ID}")
POSSIBLE_COLUMN = re.compile(rf"pid|(study|series|exam|slide|video|donor|animal|eye){_ID}?")
PLAIN_FOLDER = re.compile(rf"({_UNIT}|pat|pt|p|subj?|s|id)?[ _-]?\d+([ _-].*)?", re.IGNORECASE)
NAMED_UNIT = re.compile(rf"({_UNIT}|pat|pt|p|subj?)[ _-]?\d+.*", re.IGNORECASE)


def comparable(group: str) -> str:
    """One spelling for `P1` and `p1`, or for `12`, `12.0` and `012`. Empty for `unknown`."""
    text = " ".join(unicodedata.normalize("NFKC", visible(group)).casefold().split())
    if PLACEHOLDER.fullmatch(text):
        return ""
    return "+".join(re.sub(r"^0*(\d+)([.,]0*)?$", r"\1", part) for part in text.split("+"))


def one_patient_code(groups: Iterable[str]) -> bool:
    """Whether anonymising has left every DICOM file with the same patient id."""
    named = [group for group in groups if group]
    return len(named) > 1 and len(set(named)) == 1 and named[0].startswith(PATIENT_CODE)


def may_name_groups(column: str) -> bool:
    """column: a header, without case, spaces or punctuation."""
    return bool(PLAIN_COLUMN.fullmatch(column) or POSSIBLE_COLUMN.fullmatch(column))


def group_column(
    candidates: Mapping[str, Sequence[str]], labels: Sequence[str], where: object
) -> str | None:
    """The column that plainly names the groups. Of several, the one that holds the others.

    candidates: the cells under each header that `may_name_groups`.
    """
    cells = {name: list(map(comparable, column)) for name, column in candidates.items()}
    cells = {name: column for name, column in cells.items() if any(column)}
    repeating = [name for name, column in cells.items() if len(set(column)) < len(column)]
    # A column such as `lesion` or `case` may hold a kind of finding, and no id.
    kinds = max(len(set(labels)), 2)
    plain = [
        name
        for name, column in cells.items()
        if PLAIN_COLUMN.fullmatch(name)
        and (not re.fullmatch("case|lesion|scene", name) or len(set(column)) > kinds)
    ]
    for name in plain:
        if all(_holds(cells[name], cells[other]) for other in plain):
            return name
    if unclear := plain or repeating:
        raise FeatcacheError(
            f"{where}: cannot tell whether {name_some(unclear)} names the patient or scene, whose "
            "images must stay on one side of a split. Name the column with `columns.group`, or pass "
            "`groups=none`."
        )
    return None


def folder_groups(
    below_class: Mapping[str, tuple[str, Sequence[str]]], insist: bool, where: object
) -> dict[str, str]:
    """The group of each folder of images, given its class and the folders' names below that.

    With `insist`, the first of those names is the group, whatever it is.
    """
    chains = {folder: chain for folder, (_, chain) in below_class.items() if chain}
    for depth in range(max(map(len, chains.values()), default=0)):
        names = {folder: chain[depth] for folder, chain in chains.items() if len(chain) > depth}
        several = len(set(names.values())) > 1
        if insist or (several and all(map(PLAIN_FOLDER.fullmatch, names.values()))):
            return names
    inside = defaultdict(set)
    for folder, chain in chains.items():
        inside[below_class[folder][0]].add("/".join(chain))
    if unclear := next((sorted(names) for names in inside.values() if len(names) > 1), None):
        folder = next(folder for folder, chain in chains.items() if "/".join(chain) == unclear[0])
        level = folder.split("/").index(chains[folder][0]) + 1
        raise FeatcacheError(
            f"{where}: a class holds the folders {name_some(unclear, 3)}. If each is a patient or a "
            "scene, whose images must stay on one side of a split, pass `groups=folders`. If not, "
            f"pass `groups=none`. If they are the classes, pass `columns.label={level}`."
        )
    return {}


def _holds(outer: Sequence[str], inner: Sequence[str]) -> bool:
    """Whether rows that share an `inner` value always share an `outer` one."""
    seen: dict[str, str] = {}
    pairs = ((big, small) for big, small in zip(outer, inner, strict=True) if small)
    return all(big and seen.setdefault(small, big) == big for big, small in pairs)
