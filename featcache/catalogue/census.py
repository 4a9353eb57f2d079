"""Counts by class and split, and the findings that a user should hear of."""

from collections import Counter
from dataclasses import dataclass

from featcache.errors import name_some
from featcache.records import ClassName
from featcache.table.table import SPLITS, UNLABELLED, Skipped, Table, member

NO_SPLIT = "all"


@dataclass(frozen=True)
class Census:
    """`columns` says how many different values each descriptive column has."""

    images: int
    classes: list[str]
    wording: dict[str, str]
    counts: dict[str, dict[str, int]]
    unlabelled: int
    groups: int
    columns: dict[str, int]
    copies: int
    twins: list[str]
    conflicts: list[str]
    leaks: list[str]
    skipped: list[Skipped]

    def losses(self) -> list[str]:
        lines = [f"Skipped {file.path}: {file.reason}" for file in self.skipped[:20]]
        if len(self.skipped) > 20:
            lines.append(f"Skipped {len(self.skipped) - 20} more; the cache lists them all.")
        return lines

    def findings(self) -> list[str]:
        lines = self.losses()
        if self.copies:
            lines.append(f"Copies of another file, which a draw counts once: {self.copies:,}.")
        if self.twins:
            lines.append(
                "Files that hold one picture saved again or resized, which count as copies: "
                f"{len(self.twins):,} ({name_some(self.twins, 4)})."
            )
        if self.conflicts:
            lines.append(
                f"Files whose image has two labels, which are never drawn: {len(self.conflicts):,} "
                f"({name_some(self.conflicts, 4)})."
            )
        if self.leaks:
            lines.append(
                "Copies of test images, or images of their groups, which are never drawn: "
                f"{len(self.leaks):,} ({name_some(self.leaks, 3)})."
            )
        if self.unlabelled and self.classes:
            lines.append(f"Images with no label, which are never scored: {self.unlabelled:,}.")
        for wording, count in Counter(self.wording.values()).items():
            if count > 1:
                alike = name_some(label for label, w in self.wording.items() if w == wording)
                lines.append(f"The classes {alike} share the wording {wording!r}.")
        return lines


def take_census(images: Table, classes: list[ClassName], skipped: list[Skipped]) -> Census:
    conflicts = images.path[images.conflicting() & images.picked]
    leaks = images.path[images.leaking() & images.picked]
    images = images.take(images.picked)
    tally = Counter(zip(images.split, images.label.tolist(), strict=True))
    present = set(images.split[images.labelled])
    twins = images.take(member(images.picture, images.picture[images.picture != images.sha256]))
    return Census(
        images=len(images),
        classes=[name.label for name in classes],
        wording={name.label: name.wording for name in classes},
        counts={
            split or NO_SPLIT: {name.label: tally[split, at] for at, name in enumerate(classes)}
            for split in (*SPLITS, "")
            if split in present
        },
        unlabelled=int((images.label == UNLABELLED).sum()),
        groups=len(set(images.patient) - {""}),
        columns={name: len(set(images.column(name)) - {""}) for name in images.columns},
        copies=len(images) - len(set(images.sha256)),
        twins=[path for _, path in sorted(zip(twins.picture, twins.path, strict=True))],
        conflicts=sorted(conflicts),
        leaks=sorted(leaks),
        skipped=skipped,
    )
