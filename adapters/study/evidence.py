"""What the report shows of a run beyond its scores. It is saved, so a later report can show it too."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from adapters.episodes.dataset import Dataset
from adapters.scores.metrics import Answers
from adapters.scores.needs import Suspect, suspects_of
from adapters.study.jobs import Fitted
from adapters.study.scored import ScoredSet
from featcache.internal import records

IMAGES_NAMED = 12
EXPLAINED_IMAGES = 1024
ROUTES_KEPT = 200

Cells = list[tuple[int, int, float]]
"""The entries of a matrix [classes, classes] that are not zero: row, column and value."""


class Evidence(records.Record):
    """`mistakes` and `suspects` are kept for the first seed alone."""

    confusion: Cells
    reliability: list[list[float]]
    layers: list[str] = []
    layer_scores: list[float] = []
    layers_chosen: list[float] = []
    routes: Cells = []
    mistakes: list[Suspect] = []
    suspects: list[Suspect] = []


@dataclass(frozen=True)
class MethodEvidence:
    """The evidence of a method's runs at one number of shots and one level of label noise."""

    shots: int
    calibrated: bool
    runs: Sequence[Evidence]
    label_noise: float = 0.0
    first_seed: int = 0

    def total(self, name: str) -> np.ndarray:
        return np.sum([getattr(run, name) for run in self.runs], 0)

    def cells(self, name: str) -> Counter[tuple[int, int]]:
        summed: Counter = Counter()
        for run in self.runs:
            summed.update({(row, column): value for row, column, value in getattr(run, name)})
        return summed


def evidence_of(
    fitted: Fitted, answers: Answers, dataset: Dataset, scored_set: ScoredSet
) -> Evidence:
    episode, adapter = fitted.job.episode, fitted.adapter
    scored, query = scored_set.dataset, scored_set.query(episode)
    pairs = Counter(zip(answers.labels.tolist(), answers.predicted.tolist(), strict=True))
    found: dict[str, object] = {
        "confusion": [(*pair, count) for pair, count in pairs.items()],
        "reliability": answers.reliability().tolist(),
        "layers": getattr(adapter, "candidates_", []),
    }
    every = -(-len(query) // EXPLAINED_IMAGES)
    sample = scored.features(query[::every]).of_encoder(fitted.job.choice.encoder)
    for name, values in adapter.explain(sample).items():
        found[name] = _busiest(values.cpu().numpy()) if name == "routes" else values.tolist()
    if episode.seed == 0:
        found["mistakes"] = _mistakes(scored, query, answers)
        found["suspects"] = suspects_of(adapter, dataset, episode)[:IMAGES_NAMED]
    return Evidence.model_validate(found)


def _busiest(routes: np.ndarray) -> Cells:
    """Pairs of classes, with their share of the weight that went to a runner-up."""
    between = np.triu(routes + routes.T, 1)
    rows, columns = between.nonzero()
    shares = between[rows, columns] / between.sum()
    busiest = np.argsort(-shares, kind="stable")[:ROUTES_KEPT]
    return [(int(rows[at]), int(columns[at]), float(shares[at])) for at in busiest]


def _mistakes(scored: Dataset, query: np.ndarray, answers: Answers) -> list[Suspect]:
    wrong = np.flatnonzero(answers.predicted != answers.labels)
    surest = wrong[np.argsort(-answers.confidence[wrong], kind="stable")[:IMAGES_NAMED]]
    return [
        Suspect(
            scored.images.path[query[at]],
            scored.labels[answers.labels[at]],
            scored.labels[answers.predicted[at]],
            float(answers.confidence[at]),
        )
        for at in surest
    ]
