"""Decides which runs a cache can serve, and says what it leaves out."""

from collections.abc import Sequence

import numpy as np

from adapters.episodes.dataset import Dataset
from adapters.episodes.draws import Episode, Sampler
from adapters.episodes.noise import with_label_noise
from adapters.methods.registry import Choice
from adapters.sweep.runner import Job
from adapters.sweep.target import Target
from featcache.console import say
from featcache.errors import FeatcacheError

USUAL_SHOTS = (1, 2, 4, 8, 16)


def draw_episodes(
    sampler: Sampler, shots: Sequence[int] | None, seeds: range, label_noise: Sequence[float]
) -> list[Episode]:
    if shots is None:
        shots = [k for k in USUAL_SHOTS if sampler.allows(k, seeds)] or [1]
        say(f"{sampler.where}: running {', '.join(map(str, shots))} shots, which the data allows.")
    if sampler.images.test_split == "val" and not sampler.outside:
        say(f"{sampler.where} has no labelled test split, so its validation split is scored.")
    episodes = []
    for k in shots:
        clean = [sampler.draw(seed, k) for seed in seeds]
        if len(clean) > 1 and len({frozenset(episode.support.tolist()) for episode in clean}) == 1:
            say(
                f"{k} shots use up the pool: every seed has the same support, so there is no interval."
            )
        for share in label_noise:
            episodes += [
                with_label_noise(e, share, sampler.images.sha256[e.support]) if share else e
                for e in clean
            ]
    return episodes


def plan_jobs(
    choices: Sequence[Choice],
    episodes: list[Episode],
    dataset: Dataset,
    target: Target,
    strict: bool,
) -> list[Job]:
    """With `strict`, a method that the cache cannot serve at all is an error."""
    where = dataset.cache.path
    unserved: set[tuple[str, int]] = set()
    for choice in choices:
        if settings := dataset.settings(choice.name, episodes[0]):
            say(
                f"{where} sets {choice.name}'s "
                + ", ".join(f"{k}={v}" for k, v in settings.items())
                + "."
            )
        lacking = {
            e.shots: need for e in episodes if (need := unmet_need(choice, dataset, e, target))
        }
        if lacking:
            problem = f"{choice.label} needs {next(iter(lacking.values()))}"
            if strict and not choice.through_all and all(e.shots in lacking for e in episodes):
                raise FeatcacheError(f"{where}: {problem}.")
            say(f"{where}: {problem}. Leaving it out at {', '.join(map(str, lacking))} shots.")
            unserved |= {(choice.label, shots) for shots in lacking}
    return [Job(c, e) for e in episodes for c in choices if (c.label, e.shots) not in unserved]


def unmet_need(choice: Choice, dataset: Dataset, episode: Episode, target: Target | None) -> str:
    needs, taps = choice.kind.needs, dataset.cache.taps
    if needs.layers and len(taps) == 1:
        return "the layers, which this export leaves out"
    if needs.layers and target and not set(taps) <= set(target.dataset.cache.taps):
        return f"layers that {target.dataset.cache.path} leaves out"
    if needs.query_views and target and not target.dataset.view_count(target.query(episode)):
        return "views of the test images (extract --test-views N)"
    adapter = choice.create(dataset.settings(choice.name, episode))
    return adapter.lacks(
        int(np.bincount(episode.labels, minlength=1).min()), dataset.view_count(episode.support)
    )
