"""From a table's cells to one label a row: gaps, spellings, class columns, and several labels."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from featcache.errors import FeatcacheError, name_some
from featcache.limits import require_among
from featcache.records import Columns
from featcache.sources.names import folded
from featcache.sources.tables.typed import JOIN, is_nested, nested_export
from featcache.table.spelling import loosely, visible
from featcache.table.table import NO_ENTRY
from featcache.textfiles import PLAIN_NUMBER, unguarded

# What spreadsheets, pandas and databases write for a gap. Among numbers, so do R's `NA` and others.
GAP = re.compile(r"#[A-Z/0]+[!?]|(?i:#?n/a|<na>)|nan|NaN|NULL|null|\(no entry\)")
GAPS_AMONG_NUMBERS = {"NA", "?", "-", "."}
WHOLE_NUMBER = re.compile(r"(-?\d+)[.,]0+")
WITH_EXPONENT = re.compile(r"-?\d(\.\d+)?[eE][+-]\d\d?")
LIST = re.compile(r"\[(.*)\]")
MARKS = {"1": "yes", "true": "yes", "yes": "yes", "x": "yes", "-1": "unsure", "": "blank"}
MARKS |= dict.fromkeys(("0", "false", "no", "-"), "no")
NO_CLASS = "none"


class Findings(NamedTuple):
    """What one row says of its image.

    Attributes:
        present, unsure: The labels that it has, and those that it may have.
        is_blank: Its cells are empty: the image is unlabelled or, under `finding`, healthy.
        is_gap: Its cells say that nothing is known, as `#N/A` does.
        as_typed: The cell, if it may just as well be the name of one class, as `sea lion` may.
    """

    present: tuple[str, ...] = ()
    unsure: tuple[str, ...] = ()
    is_blank: bool = False
    is_gap: bool = False
    as_typed: str = ""

    @property
    def needs_a_choice(self) -> bool:
        is_single = len(self.present) == 1 and not self.unsure
        return not (is_single or self.is_blank or self.is_gap)


class RowLabels(NamedTuple):
    """Each row's label, or "". A row is `set_aside` if it has no single, certain label."""

    names: list[str]
    set_aside: list[bool]
    notes: list[str]


def labels_in(
    columns: Mapping[str, Sequence[str]],
    choice: Columns,
    where: object,
    classes: Collection[str] = (),
) -> RowLabels:
    """The label of each row.

    Args:
        columns: The cells of one column of labels, or of a column of 0 and 1 for each class.
        choice: Its `finding` or `several` says what to do with rows that have several labels.
        where: The table, for messages.
        classes: Labels that exist already. They are never split, or taken for gaps.
    """
    require_among(("drop", "keep"), several=choice.several or "drop")
    if choice.finding and choice.several:
        raise FeatcacheError("Pass `columns.finding` or `columns.several`, not both.")
    (name, cells), *others = columns.items()
    is_the_finding = folded(name) == folded(choice.finding or "") and is_class_column(cells)
    notes: list[str] = []
    if others or is_the_finding:
        rows = findings_in_columns(columns, where)
    else:
        if any(map(is_nested, set(cells))):
            raise nested_export(where, [name])
        rows, notes = findings_in_cells(cells, {*classes, choice.finding or ""} - {""})
    counts = Counter(rows)
    if choice.finding:
        label_of = _against_the_rest(counts, choice.finding, where, notes)
    else:
        label_of = _one_class_each(counts, choice.several, where)
    labels = [label_of[row] for row in rows]
    return RowLabels([label or "" for label in labels], [label is None for label in labels], notes)


def is_class_column(cells: Sequence[str], slips: float = 0) -> bool:
    """Whether it holds marks, such as 0 and 1. A share of `slips` may be text, but no other number."""
    counts = Counter(filter(None, cells))
    odd = [cell for cell in counts if not _mark(cell)]
    is_marked = any(_mark(cell) in ("yes", "no") for cell in counts)
    few_slips = sum(counts[cell] for cell in odd) <= slips * counts.total()
    return is_marked and few_slips and not any(map(PLAIN_NUMBER.fullmatch, odd))


# What the cells say


def findings_in_columns(columns: Mapping[str, Sequence[str]], where: object) -> list[Findings]:
    """Each row's findings, from a column of marks for each class."""
    for name, cells in columns.items():
        if odd := sorted(cell for cell in set(cells) if not _mark(cell)):
            raise FeatcacheError(
                f"{where}: the class column {name!r} holds {odd[0]!r}, not 0 or 1."
            )

    def findings_of(cells: tuple[str, ...]) -> Findings:
        marks = dict(zip(map(visible, columns), map(_mark, cells), strict=True))
        if set(marks.values()) == {"gap"}:
            return Findings(is_gap=True)
        return Findings(
            present=tuple(name for name, mark in marks.items() if mark == "yes"),
            unsure=tuple(name for name, mark in marks.items() if mark in ("unsure", "gap")),
            is_blank=not any(cells),
        )

    rows = list(zip(*columns.values(), strict=True))
    findings = {row: findings_of(row) for row in set(rows)}
    return [findings[row] for row in rows]


def findings_in_cells(
    cells: Sequence[str], classes: Collection[str]
) -> tuple[list[Findings], list[str]]:
    """Each row's findings, from one column of labels; and notes."""
    label_of, notes = cleaned_labels(cells, classes)
    labels = set(label_of.values()) - {""}
    findings = {
        cell: _parts(label, labels, classes) if label else Findings(is_gap=True)
        for cell, label in label_of.items()
    }
    blank = Findings(is_blank=True)
    return [findings.get(cell, blank) for cell in cells], notes


def cleaned_labels(
    cells: Sequence[str], classes: Collection[str] = ()
) -> tuple[dict[str, str], list[str]]:
    """The label for each cell that is not blank, in one spelling, or "" for a gap; and notes."""
    counts = Counter(cells)
    shown = {cell: text for cell in counts if (text := visible(unguarded(cell)))}
    gaps = _gaps(set(shown.values())) - set(classes)
    spelling = _one_spelling(set(shown.values()) - gaps, classes)
    notes = []
    if typed_gaps := gaps - {NO_ENTRY}:
        count = sum(counts[cell] for cell, text in shown.items() if text in typed_gaps)
        notes.append(f"Taking {name_some(sorted(typed_gaps))} as no label, in {count:,} rows.")
    if merged := sorted(pair for pair in spelling.items() if pair[0] != pair[1]):
        notes.append(f"Taking labels such as {name_some(merged[0])} as one class.")
    return {cell: spelling.get(text, "") for cell, text in shown.items()}, notes


def _mark(cell: str) -> str | None:
    if GAP.fullmatch(cell) or cell in GAPS_AMONG_NUMBERS - {"-"}:
        return "gap"
    return MARKS.get(_whole(visible(cell)).casefold())


def _whole(label: str) -> str:
    """`1` for `1.0`, and for NumPy's `1.000e+00`. Anything else stays, so `01` and `1.10` do."""
    if WITH_EXPONENT.fullmatch(label):
        label = str(float(label))
    match = WHOLE_NUMBER.fullmatch(label)
    return match[1] if match else label


def _gaps(texts: set[str]) -> set[str]:
    gaps = set(filter(GAP.fullmatch, texts))
    others = texts - gaps - GAPS_AMONG_NUMBERS
    are_numbers = len(others) > 1 and all(map(PLAIN_NUMBER.fullmatch, others))
    return texts - others if are_numbers else gaps


def _one_spelling(texts: set[str], classes: Collection[str]) -> dict[str, str]:
    """The label for each text. Of `1` and `1.0` it is an existing class, or else the shorter."""
    chosen = {_whole(label): label for label in classes}
    for text in sorted(texts, key=lambda text: (len(text), text)):
        chosen.setdefault(_whole(text), text)
    return {text: text if text in classes else chosen[_whole(text)] for text in texts}


def _parts(label: str, labels: set[str], classes: Collection[str]) -> Findings:
    """A bar or a list always joins labels. Other marks do where the parts are `labels` themselves."""
    if label in classes:
        return Findings((label,))
    if listed := LIST.fullmatch(label):
        return Findings(_distinct(part.strip(" '\"") for part in listed[1].split(",")))
    if JOIN in label:
        return Findings(_distinct(label.split(JOIN)))
    for mark in ";,+&/ ":
        parts = _distinct(label.split(mark))
        are_labels = labels.issuperset(parts) or (mark == ";" and not labels.isdisjoint(parts))
        if len(parts) > 1 and are_labels:
            return Findings(parts, as_typed="" if mark in ";," else label)
    return Findings((label,))


def _distinct(parts: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, map(str.strip, parts))))


# From findings to classes. "" is no label, and None sets the row aside.


def _one_class_each(
    rows: Counter[Findings], several: str | None, where: object
) -> dict[Findings, str | None]:
    if not several and any(row.needs_a_choice for row in rows):
        raise _choice_needed(rows, where)

    def label_of(row: Findings) -> str | None:
        if not row.needs_a_choice:
            return row.present[0] if row.present else ""
        if several == "drop" or row.unsure:
            return None
        return row.as_typed or JOIN.join(sorted(row.present)) or NO_CLASS

    return {row: label_of(row) for row in rows}


def _against_the_rest(
    rows: Counter[Findings], finding: str, where: object, notes: list[str]
) -> dict[Findings, str | None]:
    labels = list(dict.fromkeys(label for row in rows for label in row.present))
    name = _label_meant(finding, labels, where)

    def label_of(row: Findings) -> str | None:
        if row.is_gap:
            return ""
        if name in row.present:
            return name
        return None if name in row.unsure else f"no {name}"

    if blank := sum(count for row, count in rows.items() if row.is_blank):
        notes.append(
            f"Taking {blank:,} rows with no finding at all as 'no {name}'. For an image that nobody "
            "has looked at, write N/A."
        )
    if joined := [row.as_typed for row in rows if row.as_typed and name in row.present]:
        notes.append(f"Taking {name_some(joined)} as several labels, of which {name!r} is one.")
    as_a_word = re.compile(rf"(^|[ ,;+&/]){re.escape(name)}($|[ ,;&/])")
    if longer := [label for label in labels if label != name and as_a_word.search(label)]:
        notes.append(
            f"Taking {name_some(longer)} as other labels than {name!r}. If a cell holds several, "
            f"join them with {JOIN!r}."
        )
    return {row: label_of(row) for row in rows}


def _label_meant(finding: str, labels: list[str], where: object) -> str:
    """The label as typed, or else the only one that differs from it in case or punctuation."""
    alike = [label for label in labels if folded(label) == folded(finding)]
    if not alike:
        raise FeatcacheError(
            f"{where}: no row has the label {finding!r} that `columns.finding` names. The labels are "
            f"{name_some(labels, 15) or 'all empty'}."
        )
    if finding in alike:
        alike = [label for label in alike if loosely(label) == loosely(finding)]
    if len(alike) > 1:
        raise FeatcacheError(
            f"{where}: the finding {finding!r} may be any of {name_some(alike)}. Spell them alike or, "
            "if they are different findings, more differently."
        )
    return alike[0]


def _choice_needed(rows: Counter[Findings], where: object) -> FeatcacheError:
    kinds: dict[str, list[Findings]] = defaultdict(list)
    for row in (row for row in rows if row.needs_a_choice):
        kinds["unsure" if row.unsure else "several" if row.present else "none"].append(row)
    example = next(iter(kinds["several"]), Findings())
    faults = {
        "several": f"several labels (such as {example.as_typed or JOIN.join(example.present)!r})",
        "none": "none of the classes",
        "unsure": "an uncertain label (-1, or a gap)",
    }
    counted = [
        f"{sum(rows[row] for row in kinds[kind]):,} have {fault}"
        for kind, fault in faults.items()
        if kinds[kind]
    ]
    labels = list(dict.fromkeys(label for row in rows for label in row.present))
    finding = next(iter((*example.present, *labels)), "NAME")
    return FeatcacheError(
        f"{where}: of {rows.total():,} rows, {' and '.join(counted)}. Pass "
        f"`columns.finding={finding}` for one finding against the rest, `columns.several=drop` for "
        "the single-label rows alone, or `columns.several=keep` to make each combination a class. "
        f"The labels are {name_some(labels, 15)}."
    )
