"""The worst mistakes of an evaluation, each with the image to look at."""

import base64
import io
from typing import NamedTuple

import numpy as np

from adapters.evaluation.measures import Cases
from adapters.evaluation.result import Evaluation
from featcache import FeatcacheError, internal

MISTAKES_SHOWN, THUMBNAIL_SIDE = 24, 256


class Mistake(NamedTuple):
    """A case that was given the wrong class.

    Attributes:
        patient: Empty if the case is an image.
        path: Its image or, of a patient's, the one that was most wrong. Empty if only their mean was.
        jpeg: That image in base 64; empty if it was not asked for, or not found.
    """

    patient: str
    path: str
    label: str
    predicted: str
    probability: float
    jpeg: str


def worst_mistakes(evaluation: Evaluation, pictures: "internal.Pictures | None") -> list[Mistake]:
    """Those whose true class was thought least likely."""
    cases, classes, images = evaluation.cases, evaluation.classes, evaluation.by_image
    case_of_image = evaluation.scored.case_of_image
    answers = cases if case_of_image is None else images.cases(evaluation.prevalence)
    wrong_images = _by_doubt(answers)

    found = []
    for case in _by_doubt(cases)[:MISTAKES_SHOWN]:
        own = [case] if case_of_image is None else wrong_images[case_of_image[wrong_images] == case]
        predicted = cases.predicted[case]
        mistake = Mistake(
            patient="" if case_of_image is None else evaluation.names[case],
            path=images.names[own[0]] if len(own) else "",
            label=classes[cases.labels[case]],
            predicted=classes[predicted],
            probability=float(np.exp(cases.log_probabilities[case, predicted])),
            jpeg=_thumbnail(pictures, int(images.rows[own[0]])) if pictures and len(own) else "",
        )
        found.append(mistake)
    return found


def _by_doubt(cases: Cases) -> np.ndarray:
    """The cases that are wrong, in order of the probability of their true class."""
    wrong = np.flatnonzero(cases.predicted != cases.labels)
    return wrong[np.argsort(cases.log_probabilities[wrong, cases.labels[wrong]], kind="stable")]


def _thumbnail(pictures: "internal.Pictures", row: int) -> str:
    try:
        pictures.open(row, THUMBNAIL_SIDE).save(jpeg := io.BytesIO(), "jpeg", quality=88)
    except FeatcacheError:  # the page says so, and still names the file
        return ""
    return base64.b64encode(jpeg.getvalue()).decode()
