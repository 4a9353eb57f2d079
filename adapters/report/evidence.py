"""Collects, while a sweep runs, what the report shows beyond the scores.

Details are kept for each method's largest shot count, at the lowest label noise.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from adapters.episodes.dataset import Dataset
from adapters.sweep.metrics import Answers
from adapters.sweep.runner import Fitted, Job
from adapters.sweep.target import Target

MISTAKES_SHOWN = 12
EXPLAINED_IMAGES = 1024


class Mistake(NamedTuple):
    path: str
    label: str
    predicted: str
    confidence: float


@dataclass
class MethodEvidence:
    """Sums over `runs` draws, but for `mistakes` and `suspects`, which are the first seed's."""

    shots: int
    calibrated: bool
    layers: list[str]
    mistakes: list[Mistake]
    suspects: list[Mistake]
    runs: int = 0
    sums: dict[str, np.ndarray] = field(default_factory=dict)


class Evidence:
    def __init__(
        self, name: str, dataset: Dataset, target: Target, jobs: list[Job], findings: list[str]
    ) -> None:
        self.name, self.dataset, self.target, self.findings = name, dataset, target, findings
        self.methods: dict[str, MethodEvidence] = {}
        self.query = target.query(jobs[0].episode) if jobs else np.empty(0, np.int64)
        by_detail = sorted(jobs, key=lambda job: (job.episode.shots, -job.episode.label_noise))
        self._detailed = {
            j.choice.label: (j.episode.shots, j.episode.label_noise) for j in by_detail
        }

    def add(self, fitted: Fitted, answers: Answers) -> None:
        label, episode, adapter = fitted.job.choice.label, fitted.job.episode, fitted.adapter
        if self._detailed[label] != (episode.shots, episode.label_noise):
            return
        scored, query = self.target.dataset, self.target.query(episode)
        if label not in self.methods:
            self.methods[label] = MethodEvidence(
                episode.shots,
                calibrated=adapter.temperature_ is not None,
                layers=getattr(adapter, "candidates_", []),
                mistakes=self._mistakes(query, answers),
                suspects=[Mistake(*found) for found in self.dataset.suspects(episode, adapter)],
            )
        classes = len(scored.labels)
        cells = np.bincount(answers.labels * classes + answers.predicted, minlength=classes**2)
        found = {"confusion": cells.reshape(classes, classes), "reliability": answers.reliability()}
        sample = scored.features(query[:: -(-len(query) // EXPLAINED_IMAGES)])
        found |= {name: values.cpu().numpy() for name, values in adapter.explain(sample).items()}
        method = self.methods[label]
        method.runs += 1
        method.sums = {name: method.sums.get(name, 0) + values for name, values in found.items()}

    def _mistakes(self, query: np.ndarray, answers: Answers) -> list[Mistake]:
        scored = self.target.dataset
        wrong = np.flatnonzero(answers.predicted != answers.labels)
        return [
            Mistake(
                scored.images.path[query[at]],
                scored.labels[answers.labels[at]],
                scored.labels[answers.predicted[at]],
                float(answers.confidence[at]),
            )
            for at in wrong[np.argsort(-answers.confidence[wrong], kind="stable")[:MISTAKES_SHOWN]]
        ]
