"""Decides which runs a cache can serve, and says what it leaves out."""

import logging
from collections.abc import Sequence

from adapters.episodes.dataset import Dataset
from adapters.episodes.draws import Episode, Sampler
from adapters.episodes.noise import with_label_noise
from adapters.methods.base import Adapter
from adapters.methods.registry import Choice
from adapters.scores.needs import unmet_need
from adapters.study.jobs import Job
from adapters.study.scored import ScoredSet
from adapters.unlabelled.simulation import labelling_episodes
from featcache import FeatcacheError

log = logging.getLogger(__name__)

USUAL_SHOTS = (1, 2, 4, 8, 16)


def draw_episodes(
    sampler: Sampler,
    shots: Sequence[int] | None,
    seeds: range,
    label_noise: Sequence[float],
    simulated_on: Dataset | None,
) -> list[Episode]:
    """Given a data set to be `simulated_on`, the supports are those of a labelling loop."""
    if shots is None:
        shots = [k for k in USUAL_SHOTS if sampler.allows(k, seeds)] or [1]
        log.info(
            f"{sampler.where}: running {', '.join(map(str, shots))} shots, which the data allows."
        )
    if sampler.images.test_split == "val" and sampler.partition.scores_own_images:
        log.warning(
            f"{sampler.where} has no labelled test split, so its validation split is scored."
        )
    if simulated_on:
        return labelling_episodes(simulated_on, sampler, shots, seeds)
    episodes = []
    for k in shots:
        clean = [sampler.draw(seed, k) for seed in seeds]
        if len(clean) > 1 and len({frozenset(episode.support.tolist()) for episode in clean}) == 1:
            log.warning(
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
    scored_set: ScoredSet,
    strict: bool,
) -> list[Job]:
    """With `strict`, a method that the cache cannot serve at all is an error."""
    where = dataset.cache.path
    # A method runs on all of a table cell's draws or on none, so that cells stay paired by draw.
    unserved: set[tuple[str, int, float]] = set()
    for choice in choices:
        settings = dataset.settings(choice.name, episodes[0])
        if settings:
            listed = ", ".join(f"{name}={value}" for name, value in settings.items())
            log.info(f"{where} sets {choice.name}'s {listed}.")
        adapter = choice.create(settings)
        lacking = {
            (episode.shots, episode.label_noise): need
            for episode in episodes
            if (
                need := unmet_need(adapter, dataset, episode, choice.encoder or 0)
                or _scored_set_lacks(adapter, dataset, episode, scored_set)
            )
        }
        if not lacking:
            continue
        problem = f"{where}: {choice.label} needs {next(iter(lacking.values()))}"
        nowhere = all((episode.shots, episode.label_noise) in lacking for episode in episodes)
        if nowhere and strict and not choice.through_all:
            raise FeatcacheError(f"{problem}.")
        cells = [
            f"{k} shots" + (f" with {noise:.0%} wrong" if noise else "") for k, noise in lacking
        ]
        log.warning(f"{problem}. Leaving it out{'' if nowhere else ' at ' + ', '.join(cells)}.")
        unserved |= {(choice.label, *cell) for cell in lacking}
    jobs = [
        Job(choice, episode)
        for episode in episodes
        for choice in choices
        if (choice.label, episode.shots, episode.label_noise) not in unserved
    ]
    if not jobs:
        raise FeatcacheError(f"{where} can serve none of these methods.")
    return jobs


def _scored_set_lacks(
    adapter: Adapter, dataset: Dataset, episode: Episode, scored_set: ScoredSet
) -> str:
    needs, scored = adapter.needs, scored_set.dataset
    if needs.images:  # if they have moved, say so before anything is trained
        _ = dataset.token_maps, scored.token_maps
    if not set(dataset.layers_for(needs)) <= set(scored.cache.taps):
        return f"layers that {scored.cache.path} leaves out"
    if needs.query_views and not scored.query_views(scored_set.query(episode)):
        return "views of the test images (`test_views=N` in `extract()`)"
    return ""
