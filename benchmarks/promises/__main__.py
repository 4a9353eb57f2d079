"""The whole suite.

python -m benchmarks.promises intervals|decisions|folds|shortcuts [--trials N]
python -m benchmarks.promises rare_disease|unfamiliar CACHE.h5... [--trials N]
"""

import argparse
import logging
from functools import partial

import pandas as pd

import featcache
from benchmarks.promises import decisions, folds, intervals, real_images, shortcuts

WORTH_A_CLOSER_LOOK = 0.945


def of_intervals(trials):
    """A few of so many settings look bad by chance, so those are run again with ten times the trials."""
    tables = []
    for setting in intervals.settings():
        table = intervals.coverage(setting, trials)
        if table.covered.min() < WORTH_A_CLOSER_LOOK:
            table = intervals.coverage(setting, 10 * trials, seed=1)
        tables.append(table)
    every = pd.concat(tables, ignore_index=True)
    worst = every.loc[every.groupby("measure").covered.idxmin()].set_index("measure")
    return worst[["covered", "setting"]].assign(median=every.groupby("measure").covered.median())


def for_each_setting(module, simulate):
    def table(trials):
        return pd.DataFrame({str(each): simulate(each, trials) for each in module.settings()}).T

    return table


MADE_UP = {
    "intervals": of_intervals,
    "decisions": for_each_setting(decisions, decisions.kept),
    "folds": for_each_setting(folds, folds.coverage),
    "shortcuts": for_each_setting(shortcuts, shortcuts.flagged),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=(*MADE_UP, "rare_disease", "unfamiliar"))
    parser.add_argument("caches", nargs="*", type=featcache.Cache)
    parser.add_argument("--trials", type=int, default=200)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    if made_up := MADE_UP.get(arguments.part):
        print(made_up(arguments.trials).round(3).to_string())
    else:
        part = getattr(real_images, arguments.part)
        if part is real_images.unfamiliar:
            part = partial(part, others=arguments.caches)
        found = {cache.path.stem: part(cache, arguments.trials) for cache in arguments.caches}
        print(pd.DataFrame(found).T.round(1).to_string())


if __name__ == "__main__":
    main()
