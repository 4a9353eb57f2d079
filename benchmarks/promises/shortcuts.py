"""How often columns of pure noise are flagged as shortcuts, and a telling column is."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

from adapters.scores.shortcuts import find_shortcuts
from featcache.internal import Table

COLUMNS_OF_NOISE = 20


@dataclass(frozen=True)
class Setting:
    """`patients` of each class, with so many `images` each. A patient has one value in a column."""

    patients: tuple[int, ...]
    images: int


def settings() -> Iterator[Setting]:
    patients = [(10, 10), (5, 100), (40, 250), (30, 30, 30, 30)]
    return (Setting(*each) for each in product(patients, (1, 10)))


def flagged(setting: Setting, trials: int) -> dict[str, float]:
    """The share of runs that flag any noise; and that flag a site with nine tenths of the first class."""
    generator, noise, site = np.random.default_rng(0), [], []
    class_of = np.repeat(np.arange(len(setting.patients)), setting.patients)
    units = np.repeat(np.arange(len(class_of)), setting.images)
    for _ in range(trials):
        values = {
            f"noise {at}": generator.integers((2, 3, 8, 60)[at % 4], size=len(class_of))
            for at in range(COLUMNS_OF_NOISE)
        }
        values["site"] = (class_of == 0) ^ (generator.random(len(class_of)) < 0.1)
        table = Table.of(
            map(str, range(len(units))),
            group=map(str, units),
            columns={name: map(str, cells[units]) for name, cells in values.items()},
        ).with_hashes(generator.bytes(8).hex() for _ in units)
        found = find_shortcuts(
            table, list(values), np.arange(len(units)), None, class_of[units], list("abcd")
        )
        names = {each.column for each in found if each.flagged}
        noise.append(bool(names - {"site"}))
        site.append("site" in names)
    return {"any noise": np.mean(noise), "the site": np.mean(site)}
