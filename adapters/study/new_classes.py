"""CoCoOp's base-to-new protocol: fit on the first half of the classes, then score the second half too.

Zhou et al., CVPR 2022: https://arxiv.org/abs/2203.05557
"""

import logging
import math
from dataclasses import dataclass, field

import numpy as np

from adapters.episodes.dataset import Dataset
from adapters.episodes.draws import NO_ROWS, Episode
from adapters.methods.zero_shot import ZeroShot
from adapters.scores.logits import log_probabilities
from adapters.study.jobs import Fitted
from featcache import FeatcacheError

log = logging.getLogger(__name__)


def halves(dataset: Dataset) -> tuple[list[str], list[str]]:
    """The base classes and the new ones."""
    if len(dataset.labels) < 4 or not dataset.prompts.sets or dataset.without_prompts:
        raise FeatcacheError(
            f"`base_to_new` needs four classes or more, each with prompts, and {dataset.cache.path} "
            "does not have them."
        )
    middle = math.ceil(len(dataset.labels) / 2)
    return dataset.labels[:middle], dataset.labels[middle:]


@dataclass
class NewClasses:
    """`dataset` has the new classes alone, and they compete only with each other.

    `whole` has the base classes too.
    """

    dataset: Dataset
    whole: Dataset
    _without_transfer: set[str] = field(default_factory=set)

    def accuracy(self, fitted: Fitted) -> tuple[float, bool]:
        """And whether the method carried anything over. If not, the score is zero-shot's."""
        dataset, images, episode = self.dataset, self.dataset.images, fitted.job.episode
        trained_on = np.zeros(len(images), bool)
        trained_on[np.concatenate([episode.support, episode.validation, episode.pool])] = True
        tested = images.labelled & images.in_split(images.test_split or "")
        rows = np.flatnonzero(tested & ~images.overlapping(trained_on))
        if not len(rows):
            raise FeatcacheError(f"{dataset.cache.path} has no test image of the new classes.")

        nothing = Episode(episode.seed, 0, NO_ROWS, NO_ROWS, NO_ROWS, rows)
        task = dataset.task(nothing, fitted.adapter.needs)
        carried = fitted.adapter.for_classes(task)
        if carried is None and fitted.job.label not in self._without_transfer:
            self._without_transfer.add(fitted.job.label)
            log.warning(
                f"{fitted.job.label} learns only its own classes; on new ones it is zero-shot."
            )
        adapter = carried or ZeroShot().fit(task)
        features = dataset.features(
            rows, views=dataset.query_views(rows) * adapter.needs.query_views
        )
        predicted = log_probabilities(adapter, features, task.classes).argmax(1).numpy()
        return float((predicted == images.label[rows]).mean()), carried is not None


def harmonic_mean(base: float, new: float) -> float:
    return 2 * base * new / (base + new) if base + new else 0.0
