"""From a table's cells to one label a row: gaps, spellings, class columns, and several labels."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence

from featcache.errors import FeatcacheError, name_some
from featcache.records import Columns
from featcache.sources.names import folded
from featcache.sources.tables.cells import JOIN, Grid
from featcache.textfiles import PLAIN_NUMBER

# Marks of width, direction and hyphenation. The joiners shape Persian and Indic words, so they go
# only from the ends.
INVISIBLE = re.compile("[\u00ad\u200b\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff]")
JOINERS = " \u200c\u200d"
# What spreadsheets, pandas and databases write for a gap. Among numbers, so do R's `NA` and others.
GAP = re.compile(r"#[A-Z/0]+[!?]?|(?i:n/a|<na>)|nan|NaN|NULL|null")
GAPS_AMONG_NUMBERS = {"NA", "?", "-", "."}
WHOLE_NUMBER = re.compile(r"(-?\d+)[.,]0+")
WITH_EXPONENT = re.compile(r"-?\d(\.\d+)?[eE][+-]\d\d?")
LIST = re.compile(r"\[(.*)\]")
MARKS = {"1": "yes", "true": "yes", "yes": "yes", "x": "yes", "-1": "unsure", "": "blank"}
MARKS |= dict.fromkeys(("0", "false", "no", "-"), "no")
NO_CLASS = "none"

# A row's labels. None if it is not labelled at all; UNSURE stands before one that is in doubt.
Findings = tuple[str, ...] | None
UNSURE = "\0"


def visible(text: str) -> str:
    """Without what cannot be seen, so that two cells that look alike are alike."""
    if text.isascii():
        return text
    text = INVISIBLE.sub("", unicodedata.normalize("NFC", text)).replace("\u00a0", " ")
    return text.strip().strip(JOINERS)


def whole(label: str) -> str:
    """`1` for `1.0`, and for NumPy's `1.000e+00`. Anything else stays, so `01` and `1.10` do."""
    if WITH_EXPONENT.fullmatch(label):
        label = str(float(label))
    match = WHOLE_NUMBER.fullmatch(label)
    return match[1] if match else label


def cleaned_labels(cells: Sequence[str], classes: Collection[str]) -> tuple[list[str], list[str]]:
    """One spelling for each class, and none for a gap; and notes. Existing `classes` stay."""
    typed = {cell: visible(cell) for cell in set(cells)}
    found = set(typed.values()) - {""}
    gaps = {label for label in found if GAP.fullmatch(label)}
    others = found - gaps - GAPS_AMONG_NUMBERS
    if len(others) > 1 and all(map(PLAIN_NUMBER.fullmatch, others)):
        gaps = found - others
    gaps -= set(classes)
    spellings = defaultdict(list)
    for label in sorted(found - gaps, key=len):
        spellings[whole(label)].append(label)
    known = {whole(label): label for label in classes}
    chosen = {
        label: label if label in classes else known.get(number, alike[0])
        for number, alike in spellings.items()
        for label in alike
    }
    notes = []
    if count := sum(typed[cell] in gaps for cell in cells):
        notes.append(f"Taking {name_some(sorted(gaps))} as no label, in {count:,} rows.")
    if merged := next((alike for alike in spellings.values() if len(alike) > 1), None):
        notes.append(f"Taking labels such as {name_some(merged)} as one class.")
    return [chosen.get(typed[cell], "") for cell in cells], notes


def is_class_column(cells: Sequence[str], slips: float = 0) -> bool:
    """Whether it holds marks, such as 0 and 1. That share of them may be text, but no other number."""
    counts = Counter(filter(None, cells))
    odd = [cell for cell in counts if not _mark(cell)]
    is_marked = any(_mark(cell) in ("yes", "no") for cell in counts)
    few_slips = sum(counts[cell] for cell in odd) <= slips * counts.total()
    return is_marked and few_slips and not any(map(PLAIN_NUMBER.fullmatch, odd))


def findings_in_columns(grid: Grid, columns: Sequence[int]) -> list[Findings]:
    """From a column for each class."""
    names = [visible(grid.names[at]) for at in columns]
    marks: dict[str, str | None] = {}
    for at in columns:
        marks |= {cell: _mark(cell) for cell in set(grid.column(at))}
        if odd := [cell for cell, mark in marks.items() if not mark]:
            raise FeatcacheError(
                f"{grid.where}: the class column {grid.names[at]!r} holds {odd[0]!r}, not 0 or 1."
            )
    rows: list[Findings] = []
    for cells in grid.rows:
        row = {name: marks[cells[at]] for name, at in zip(names, columns, strict=True)}
        found = [name for name, mark in row.items() if mark == "yes"]
        found += [UNSURE + name for name, mark in row.items() if mark == "unsure"]
        rows.append(None if set(row.values()) == {"blank"} else tuple(found))
    return rows


def _mark(cell: str) -> str | None:
    if GAP.fullmatch(cell) or cell in GAPS_AMONG_NUMBERS - {"-"}:
        return "unsure"
    return MARKS.get(whole(visible(cell)).casefold())


def findings_in_labels(labels: Sequence[str], classes: Collection[str]) -> list[Findings]:
    """A bar or a list always joins labels. A comma or a space may be part of a name."""
    alone = set(labels)

    def parts_of(label: str) -> Findings:
        if not label or label in classes:
            return (label,) if label else None
        if listed := LIST.fullmatch(label):
            return _distinct(part.strip(" '\"") for part in listed[1].split(","))
        if JOIN in label:
            return _distinct(label.split(JOIN))
        for mark in ";,+&/ ":
            if len(parts := _distinct(label.split(mark))) > 1 and are_labels(parts, mark):
                return parts
        return (label,)

    def are_labels(parts: Sequence[str], mark: str) -> bool:
        return alone.issuperset(parts) or (mark == ";" and not alone.isdisjoint(parts))

    findings = {label: parts_of(label) for label in alone}
    return [findings[label] for label in labels]


def is_single(findings: Findings) -> bool:
    return findings is None or (len(findings) == 1 and not findings[0].startswith(UNSURE))


def one_label_each(rows: Sequence[Findings], choice: Columns, where: object) -> list[str | None]:
    """Empty for a row that is not labelled, and None for one that is set aside."""
    if choice.finding:
        return _against_the_rest(rows, choice.finding, where)
    odd = [row for row in rows if row is not None and not is_single(row)]
    if odd and not choice.several:
        raise _choice_needed(rows, odd, where)
    labels: list[str | None] = []
    for row in rows:
        if row is None or is_single(row):
            labels.append(row[0] if row else "")
        elif choice.several == "keep" and UNSURE not in "".join(row):
            labels.append(JOIN.join(sorted(row)) or NO_CLASS)
        else:
            labels.append(None)
    return labels


def _distinct(parts: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, map(str.strip, parts))))


def _counts(rows: Sequence[Findings]) -> Counter[str]:
    return Counter(label for row in rows for label in row or () if not label.startswith(UNSURE))


def _against_the_rest(rows: Sequence[Findings], finding: str, where: object) -> list[str | None]:
    counts = _counts(rows)
    spellings = {label for label in counts if folded(label) == folded(finding)}
    if not spellings:
        raise FeatcacheError(
            f"{where}: no row has `columns.finding={finding}`. The labels are {name_some(counts, 15)}."
        )
    name = min(spellings)

    def label_of(row: Findings) -> str | None:
        if row is None:
            return ""
        if spellings.intersection(row):
            return name
        return None if UNSURE + name in row else f"no {name}"

    return list(map(label_of, rows))


def _choice_needed(
    rows: Sequence[Findings], odd: list[tuple[str, ...]], where: object
) -> FeatcacheError:
    several = [row for row in odd if len(row) > 1 and UNSURE not in "".join(row)]
    faults = []
    if several:
        faults.append(f"{len(several):,} have several labels (such as {JOIN.join(several[0])!r})")
    if none := odd.count(()):
        faults.append(f"{none:,} have none of the classes")
    if unsure := len(odd) - len(several) - none:
        faults.append(f"{unsure:,} have an uncertain label (-1, or a gap)")
    counts = _counts(rows)
    example = max(counts, key=_counts(several).__getitem__, default="NAME")
    return FeatcacheError(
        f"{where}: of {len(rows):,} rows, {' and '.join(faults)}. Pass `columns.finding={example}` "
        "for one finding against the rest, `columns.several=drop` for the single-label rows alone, "
        "or `columns.several=keep` to make each combination a class. The labels are "
        f"{name_some(counts, 15)}."
    )
