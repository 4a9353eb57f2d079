"""Whether a study's paired intervals hold, and how often it says that a method leads when none does.

python -m benchmarks.promises.leads [CACHE.h5...] [--trials N]

Each trial takes a few draws from a large population of them, in which all methods have one mean. The
population is made up or, for each cache, it is 300 real draws with each method's mean taken out.
"""

import argparse
import logging
from dataclasses import MISSING, fields
from itertools import product

import numpy as np
import pandas as pd

import adapters
from adapters.study.leads import standings
from adapters.study.results import Results, Run, paired_difference

SEEDS, METHODS = (3, 5), (2, 4, 12)
SHAPES = ("normal", "skewed", "one is constant", "20 test images")
MADE_UP_DRAWS, REAL_DRAWS = 20_000, 300
REAL_METHODS, REAL_SHOTS = "zero-shot,tcla,gda,layer-ridge", (2, 16)
BLANK_RUN = {field.name: "" for field in fields(Run) if field.default is MISSING}


def made_up(shape, methods):
    """Scores [draws, methods], whose true means are equal. A good draw helps every method."""
    generator, size = np.random.default_rng(0), (MADE_UP_DRAWS, methods)
    of_draw = 0.7 + 0.03 * generator.normal(size=(MADE_UP_DRAWS, 1))
    if shape == "20 test images":
        return generator.binomial(20, of_draw, size) / 20
    if shape == "normal":
        return of_draw + 0.02 * generator.normal(size=size)
    # Now and then a draw is very bad for a method.
    scores = of_draw - 0.03 * (generator.exponential(size=size) - 1)
    if shape == "one is constant":  # as zero-shot is
        scores[:, 0] = 0.7
    return scores


def real(cache):
    """By shots: scores [draws, methods], less each method's mean."""
    runs = adapters.adapt(cache, method=REAL_METHODS, shots=REAL_SHOTS, seeds=REAL_DRAWS).to_frame()
    for shots, own in runs.groupby("shots"):
        scores = own.pivot(index="seed", columns="method", values="balanced_accuracy")
        yield shots, (scores - scores.mean()).to_numpy()


def kept(population, seeds, trials):
    """The share of trials in which the first two methods' interval holds zero, and a lead is claimed."""
    generator = np.random.default_rng(seeds)
    covered = claimed = 0
    for _ in range(trials):
        results = _study_of(population[generator.choice(len(population), seeds, replace=False)])
        first, second, *_ = results.scores().values()
        difference = paired_difference(first, second)
        covered += abs(difference.mean) <= difference.interval + 1e-9
        (standing,) = standings(results).values()
        claimed += standing.leads
    return {"covered": covered / trials, "false leads": claimed / trials}


def _study_of(scores):
    runs = []
    for (seed, method), score in np.ndenumerate(scores):
        known = {"method": str(method), "seed": seed, "draw": str(seed), "balanced_accuracy": score}
        runs.append(Run(**BLANK_RUN | known))
    return Results(runs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("caches", nargs="*")
    parser.add_argument("--trials", type=int, default=4000)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    populations = {}
    for cache in arguments.caches:
        for shots, scores in real(cache):
            populations[f"{cache}, {shots} shots"] = scores
    if not arguments.caches:
        for shape, methods in product(SHAPES, METHODS):
            populations[f"{shape}, {methods} methods"] = made_up(shape, methods)
    found = {
        (name, seeds): kept(population, seeds, arguments.trials)
        for (name, population), seeds in product(populations.items(), SEEDS)
    }
    print(pd.DataFrame(found).T.round(3).to_string())


if __name__ == "__main__":
    main()
